"""The dependence graph of fusion groups."""

from collections.abc import Iterable

import networkx as nx

from symcl.opt.ir.tensors import Tensor
from symcl.opt.scheduling.groups import Group

_SEARCH_BUDGET = 256  # groups visited in one test for a cycle, which keeps fusion near linear


class GroupGraph:
    """A DAG with an edge from each group to those that must follow it, and whose levels are above its own."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.dag: nx.DiGraph[Group] = nx.DiGraph()
        self.rank = {tensor: number for number, tensor in enumerate(tensors)}
        self.group_of: dict[Tensor, Group] = {}
        self.level: dict[Group, int] = {}

    def add(self, group: Group, earlier: Iterable[Tensor]) -> None:
        """Add a group, after those that compute the earlier tensors."""
        producers = list(dict.fromkeys(self.group_of[tensor] for tensor in earlier if tensor in self.group_of))
        self.group_of.update(dict.fromkeys(group.tensors, group))
        self.level[group] = 1 + max((self.level[producer] for producer in producers), default=0)
        self.dag.add_node(group)
        self.dag.add_edges_from((producer, group) for producer in producers)

    def has_indirect_path(self, start: Group, end: Group) -> bool:
        """Whether a path leads from one to the other through a third. A search that runs long counts as one."""
        pending = [group for group in self.dag.predecessors(end) if group is not start]
        seen = set(pending)
        while pending:
            group = pending.pop()
            if group is start or len(seen) > _SEARCH_BUDGET:
                return True
            if self.level[group] > self.level[start]:
                pending += (earlier := [g for g in self.dag.predecessors(group) if g not in seen])
                seen.update(earlier)
        return False

    def contract(self, host: Group, guest: Group) -> None:
        """Give the guest's tensors and edges to the host."""
        self.group_of.update(dict.fromkeys(guest.tensors, host))
        self.dag.add_edges_from([(g, host) for g in self.dag.predecessors(guest) if g is not host])
        self.dag.add_edges_from([(host, g) for g in self.dag.successors(guest) if g is not host])
        self.dag.remove_node(guest)
        self.level[host] = max(self.level[host], self.level.pop(guest))
        pending = [host]
        while pending:
            group = pending.pop()
            for later in self.dag.successors(group):
                if self.level[later] <= self.level[group]:
                    self.level[later] = self.level[group] + 1
                    pending.append(later)

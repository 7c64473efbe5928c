"""Joins roots into groups, each of which becomes one kernel, and puts the groups in order."""

from collections.abc import Collection, Sequence

import networkx as nx

from symcl.graph.shapes.integers import product
from symcl.opt.ir.anchors import Anchor
from symcl.opt.ir.expansion import Binding, Expander
from symcl.opt.ir.tensors import Reduction, Setting, Tensor, tensor_order
from symcl.opt.scheduling.alignment import alignments, column_alignments
from symcl.opt.scheduling.fusibility import reason_to_part
from symcl.opt.scheduling.groups import Group, Member, ReductionEpilogue
from symcl.opt.scheduling.inlining import choose_roots, is_elementwise
from symcl.opt.scheduling.ordering import order_launches
from symcl.opt.scheduling.recomputing import recompute_stored_maps

_SIBLINGS_TRIED = 4
_SEARCH_BUDGET = 256  # groups visited in one test for a cycle, which keeps fusion near linear
_LAUNCH_BOUND = 2**18  # elements below which a map's launch costs more than its work
_LEAST_TO_FOLLOW = 2**20  # elements; a smaller reduction takes no longer than the kernel that would finish it


def _single(root: Tensor, expand: Expander) -> Group:
    address = root.address(root.axes)
    if is_elementwise(root):
        return Group(root.shape, (), [Member(root, address, expand.element(root))])
    if isinstance(root, Reduction):
        return Group(
            root.shape, root.reduction_shape, [Member(root, address, expand(root.body), root.reducer, root.result)]
        )
    assert isinstance(root, Anchor)
    root.rewrite(expand)
    return Group(root.shape, (), [Member(root, address)], root)


class _Fusion:
    """The graph of groups. Each has a level above those of all the groups that it reads."""

    def __init__(self, tensors: Sequence[Tensor], setting: Setting) -> None:
        self.setting = setting
        self.graph: nx.DiGraph[Group] = nx.DiGraph()
        self.rank = {tensor: number for number, tensor in enumerate(tensors)}
        self.group_of: dict[Tensor, Group] = {}
        self.readers: dict[Tensor, list[Tensor]] = {}
        self.level: dict[Group, int] = {}
        self.move = Expander()

    def add(self, group: Group) -> None:
        """Add a group of one root, and join it to whichever neighbours it can."""
        (root,), sources = group.tensors, group.sources
        producers = list(dict.fromkeys(self.group_of[source] for source in sources if source in self.group_of))
        self.group_of[root] = group
        self.level[group] = 1 + max((self.level[producer] for producer in producers), default=0)
        self.graph.add_node(group)
        self.graph.add_edges_from((producer, group) for producer in producers)
        made = sorted((source for source in sources if source in self.group_of), key=lambda t: -self.rank[t])
        large = [s for s in sources if 4 * self.setting.estimate(s.size) >= self._volume(group) or not group.shape]
        siblings = [reader for source in large for reader in self.readers.get(source, [])[-_SIBLINGS_TRIED:]]
        for source in sources:
            self.readers.setdefault(source, []).append(root)
        if "fusion" in self.setting.excluding:
            return
        tried: set[Group] = set()
        for neighbour in made + siblings:
            other, own = self.group_of[neighbour], self.group_of[root]
            if other is not own and other not in tried:
                tried.add(other)
                refusal = self._try_to_join(other, own)
                if refusal and neighbour in made:
                    own.refusals.append((neighbour, refusal))

    def _volume(self, group: Group) -> int:
        return self.setting.estimate(product(group.shape + group.reduction_shape))

    def _try_to_join(self, first: Group, second: Group) -> str:
        """Join the groups, or say why not."""
        if first.runs_once != second.runs_once:
            return "it is the same at every step of the loop"
        host, guest = (second, first) if (second.anchor or second.reduces) and not first.reduces else (first, second)
        if guest.anchor or (host.anchor and (guest.reduces or not host.anchor.epilogue_hook(self.setting.target))):
            return "each needs a kernel of its own kind"
        is_welcome = self.graph.has_edge(host, guest) or self._volume(guest) <= _LAUNCH_BOUND
        if host.anchor and (self.graph.has_edge(guest, host) or not is_welcome):
            return "a product reads its operands many times, so they are stored"
        if host.anchor and "epilogue_fusion" in self.setting.excluding:
            return "the pass 'epilogue_fusion' is off"
        if self._has_detour(host, guest) or self._has_detour(guest, host):
            return "another kernel must run between them"
        refusal = "their shapes or positions differ"
        for binding in alignments(host, guest):
            joined = self._joined(host, guest, binding)
            refusal = reason_to_part(joined, self.setting)
            if not refusal:
                host.members = joined.members
                host.refusals += guest.refusals
                self._merge(host, guest)
                break
        return refusal

    def _joined(self, host: Group, guest: Group, binding: Binding) -> Group:
        members = host.members + [member.moved(self.move, binding) for member in guest.members]
        members.sort(key=lambda member: -1 if member.tensor is host.anchor else self.rank[member.tensor])
        return Group(host.shape, host.reduction_shape, members, host.anchor)

    def find_leader(self, guest: Group, wanted: Collection[Tensor]) -> None:
        """Let a finished group follow the kernel whose columns it reduces, as a normalisation's statistics do."""
        is_float32 = all(part.dtype == "float32" for part in guest.state)
        if not is_float32 or self._volume(guest) < _LEAST_TO_FOLLOW or any(guest.pass_numbers().values()):
            return
        for host in sorted(self.graph.predecessors(guest), key=lambda group: -self.level[group]):
            anchor, is_free = host.anchor, not host.reduction_epilogue and host.runs_once == guest.runs_once
            hook = anchor.epilogue_hook(self.setting.target) if anchor else None
            if not (anchor and hook and is_free) or self._has_detour(host, guest):
                continue
            for binding in column_alignments(host, [anchor.axes[axis] for axis in hook.m_axes], guest):
                if not reason_to_part(self._joined(host, guest, binding), self.setting, len(guest.state)):
                    read = {x for other in self.graph.successors(host) if other is not guest for x in other.sources}
                    spared = frozenset(x for x in host.stored if x not in read and x not in wanted)
                    host.reduction_epilogue = ReductionEpilogue(guest, binding, spared)
                    self._merge(host, guest)
                    return

    def _has_detour(self, start: Group, end: Group) -> bool:
        """Whether a path leads from one to the other through a third. A search that runs long counts as one."""
        pending = [group for group in self.graph.predecessors(end) if group is not start]
        seen = set(pending)
        while pending:
            group = pending.pop()
            if group is start or len(seen) > _SEARCH_BUDGET:
                return True
            if self.level[group] > self.level[start]:
                pending += (earlier := [g for g in self.graph.predecessors(group) if g not in seen])
                seen.update(earlier)
        return False

    def _merge(self, host: Group, guest: Group) -> None:
        self.group_of.update(dict.fromkeys(guest.tensors, host))
        self.graph.add_edges_from([(g, host) for g in self.graph.predecessors(guest) if g is not host])
        self.graph.add_edges_from([(host, g) for g in self.graph.successors(guest) if g is not host])
        self.graph.remove_node(guest)
        self.level[host] = max(self.level[host], self.level.pop(guest))
        pending = [host]
        while pending:
            group = pending.pop()
            for later in self.graph.successors(group):
                if self.level[later] <= self.level[group]:
                    self.level[later] = self.level[group] + 1
                    pending.append(later)


def _mark_invariants(groups: dict[Tensor, Group], changing: set[Tensor]) -> None:
    """The graph's own invariants have left the loop already. These are lowering's, such as a weight in panels."""
    for root, group in groups.items():
        if root in changing or not changing.isdisjoint(group.sources):
            changing.add(root)
        else:
            group.runs_once = True


def fuse(
    results: Sequence[Tensor], checks: Sequence[Tensor], setting: Setting, changing: Sequence[Tensor] | None = None
) -> list[list[Group]]:
    """The launches that compute the results and run the checks. Each launch is one or more independent groups.

    For a loop's body, `changing` holds the inputs that differ from step to step.
    """
    tensors = tensor_order(result for result in (*checks, *results) if 0 not in result.shape)
    if "fusion" not in setting.excluding:
        recompute_stored_maps(tensors, setting)
    roots, reasons = choose_roots(tensors, setting)
    kept = set(roots)
    expand = Expander(lambda tensor: is_elementwise(tensor) and tensor not in kept)
    groups = {root: _single(root, expand) for root in roots}
    if changing is not None and "loop_invariants" not in setting.excluding:
        _mark_invariants(groups, {*changing, *results})
    # A read that turned out to lie outside its mask may have been the only one.
    needed = {*results, *checks}
    for root in reversed(roots):
        if root in needed:
            needed.update(groups[root].sources)
    fusion = _Fusion(tensors, setting)
    for root in roots:
        if root in needed:
            fusion.add(groups[root])
    wanted = {*results, *checks, *(source for group in fusion.graph for source in group.sources)}
    for group in fusion.graph:
        group.stored = wanted.intersection(group.tensors)
        group.refusals += [(source, reasons[source]) for source in group.sources if source in reasons]
    if setting.target.heuristics.fuses_reduction_epilogues and setting.excluding.isdisjoint(
        {"fusion", "epilogue_fusion"}
    ):
        for group in [group for group in fusion.graph if group.reduces]:
            fusion.find_leader(group, {*results, *checks})
    return order_launches(fusion.graph, lambda group: fusion.rank[group.tensors[0]], setting)

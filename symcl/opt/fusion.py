"""Joins roots into groups, each of which becomes one kernel, and puts the groups in order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import networkx as nx

from symcl.graph.integers import Integer, Symbol, coefficient_of, product, symbol_of, symbols_of
from symcl.opt.expansion import Binding, Expander, bind
from symcl.opt.groups import CPU_LARGE, MOST_VALUES, Group, Member
from symcl.opt.inlining import choose_roots, is_elementwise, most_arguments
from symcl.opt.layout import stride_estimate
from symcl.opt.ordering import order_launches
from symcl.opt.recomputing import recompute_stored_maps
from symcl.opt.tensors import Product, Reduction, Routine, Setting, Tensor, Transform, address_of, tensor_order

_SIBLINGS_TRIED = 4
_SEARCH_BUDGET = 256  # groups visited in one test for a cycle, which keeps fusion near linear
_LAUNCH_BOUND = 2**18  # elements below which a map's launch costs more than its work
_CACHE_LINE = 16  # elements


def _single(root: Tensor, expand: Expander) -> Group:
    address = root.address(root.axes)
    if is_elementwise(root):
        return Group(root.shape, (), [Member(root, address, expand.element(root))])
    if isinstance(root, Reduction):
        return Group(root.shape, root.depth, [Member(root, address, expand(root.body), root.reducer, root.result)])
    assert isinstance(root, Product | Routine | Transform)
    if isinstance(root, Transform):
        root.parts = [(position, expand(body)) for position, body in root.parts]
    if isinstance(root, Product):
        root.left, root.right = expand(root.left), expand(root.right)
    return Group(root.shape, (), [Member(root, address)], root)


def _dense_strides(address: Integer) -> dict[Symbol, Integer] | None:
    """The stride of each loop index, if together they visit every address from 0 up exactly once."""
    pending = {s: coefficient_of(address, s) for s in symbols_of(address) if s.extent is not None}
    strides: dict[Symbol, Integer] = {}
    expected: Integer = 1
    while pending:
        symbol = next((symbol for symbol, stride in pending.items() if stride == expected), None)
        if symbol is None or symbol.extent is None:
            return None
        del pending[symbol]
        strides[symbol], expected = expected, expected * symbol.extent
    return strides


def _extents(axes: Sequence[Integer]) -> list[Integer]:
    return [symbol_of(axis).extent or 1 for axis in axes]


def _alignments(host: Group, guest: Group) -> Iterator[Binding]:
    """Ways to cover the guest's space exactly once from the host's, found through memory that both touch."""
    if host.axes == guest.axes and (host.depth_axes == guest.depth_axes or not guest.reduces):
        yield {}
    if guest.reduces:
        return
    outer, inner = (frozenset(map(symbol_of, axes)) for axes in (host.axes, host.depth_axes))
    touched: dict[Tensor, dict[Integer, None]] = {}
    for tensor, address in host.accesses():
        touched.setdefault(tensor, {})[address] = None
    for tensor, address in dict.fromkeys(guest.accesses()):
        for theirs in touched.get(tensor, ()):
            mine, covered = _dense_strides(address), _dense_strides(theirs)
            if mine is None or covered is None or frozenset(covered) not in (outer, outer | inner):
                continue
            if product(s.extent or 1 for s in mine) != product(s.extent or 1 for s in covered):
                continue
            binding = {symbol: theirs // stride % (symbol.extent or 1) for symbol, stride in mine.items()}
            rest = [axis for axis in guest.axes if symbol_of(axis) not in mine]
            if not rest:
                yield binding
            elif frozenset(covered) == outer and _extents(rest) == _extents(host.depth_axes):
                yield binding | bind(rest, host.depth_axes)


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
        return self.setting.estimate(product(group.shape + group.depth))

    def _try_to_join(self, first: Group, second: Group) -> str:
        """Join the groups, or say why not."""
        if first.runs_once != second.runs_once:
            return "it is the same at every step of the loop"
        host, guest = (second, first) if (second.anchor or second.reduces) and not first.reduces else (first, second)
        if isinstance(host.anchor, Routine | Transform) or guest.anchor or (host.anchor and guest.reduces):
            return "each needs a kernel of its own kind"
        is_welcome = self.graph.has_edge(host, guest) or self._volume(guest) <= _LAUNCH_BOUND
        if host.anchor and (self.graph.has_edge(guest, host) or not is_welcome):
            return "a product reads its operands many times, so they are stored"
        if host.anchor and "epilogue_fusion" in self.setting.excluding:
            return "the pass 'epilogue_fusion' is off"
        if self._has_detour(host, guest) or self._has_detour(guest, host):
            return "another kernel must run between them"
        refusal = "their shapes or positions differ"
        for binding in _alignments(host, guest):
            members = host.members + [member.moved(self.move, binding) for member in guest.members]
            members.sort(key=lambda member: -1 if member.tensor is host.anchor else self.rank[member.tensor])
            joined = Group(host.shape, host.depth, members, host.anchor)
            refusal = self._illegal(joined) or self._unprofitable(joined)
            if not refusal:
                self._merge(host, guest, members)
                break
        return refusal

    def _illegal(self, group: Group) -> str:
        own = {member.tensor: member for member in group.members}
        for member in group.members:
            for read in member.reads:
                if read.tensor in own and (read.lookups or address_of(read) != own[read.tensor].address):
                    return "one reads the other at different positions"
        if len(own) + len(group.sources) + len(group.sizes) > most_arguments(self.setting):
            return "the kernel would have too many arguments"
        if len({value for member in group.members for value in member.values}) > MOST_VALUES:
            return "the kernel would grow too large"
        return ""

    def _unprofitable(self, group: Group) -> str:
        if group.reduces and max(group.pass_numbers().values()) > 0 and not group.takes_whole_rows(self.setting):
            return "the reduction is spread over many work-groups, so its result comes too late"
        if isinstance(group.anchor, Product) and self.setting.target.is_cpu and group.anchor.has_rows_innermost:
            return "the product's results do not come in their order in memory"
        if self.setting.target.is_cpu and self._scatters_stores(group):
            return "it would write memory out of order"
        if isinstance(group.anchor, Product) and not self.setting.target.is_cpu:
            inner = [axis for axis in group.axes if axis in map(group.anchor.axes.__getitem__, group.anchor.columns)]
            column = min(inner, key=lambda axis: stride_estimate(group.members[0].address, axis, self.setting))
            for tensor, address in group.accesses():
                scattered = stride_estimate(address, column, self.setting) > 1 and tensor not in group.tensors
                if scattered and self.setting.estimate(tensor.size) > 65536:
                    return "the product's epilogue would read memory out of order"
        return ""

    def _scatters_stores(self, group: Group) -> bool:
        """Whether a large result would take a cache line for each element. A map of its own goes in strips instead."""
        copies = [m for m in group.members if m.tensor.pinned and self.setting.estimate(m.tensor.size) >= CPU_LARGE]
        if not (copies and group.axes and (group.anchor or group.reduces)):
            return False
        if group.anchor:
            inner = min(group.axes, key=lambda axis: stride_estimate(group.members[0].address, axis, self.setting))
        else:
            inner = replace(group, members=[m for m in group.members if m.reducer]).memory_order(self.setting)[-1]
        return any(stride_estimate(member.address, inner, self.setting) >= _CACHE_LINE for member in copies)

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

    def _merge(self, host: Group, guest: Group, members: list[Member]) -> None:
        host.members = members
        host.refusals += guest.refusals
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
    return order_launches(fusion.graph, lambda group: fusion.rank[group.tensors[0]], setting)

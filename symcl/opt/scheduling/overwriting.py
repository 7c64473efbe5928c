"""Updates in place: each takes over the memory of the array that it changes, once that array's other readers have run.

Lowering gives every update a copy of its own, which is always right. This pass elides the copies that it can.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import networkx as nx

from symcl.graph.shapes.integers import Symbol, from_factor, product, symbols_of
from symcl.graph.traversal import postorder
from symcl.opt.ir.expansion import Expander
from symcl.opt.ir.tensors import Source, Tensor, address_of, axes_of, integers_in
from symcl.opt.ir.updates import Copy, Update
from symcl.opt.ir.values import ALWAYS, Read, Value, reads, walk
from symcl.opt.scheduling.groups import Group, Member
from symcl.opt.scheduling.state import StageIR


def _loop_indices(value: Value) -> list[Symbol]:
    symbols = {symbol for integer in integers_in(walk([value])) for symbol in symbols_of(integer)}
    return sorted(symbol for symbol in symbols if symbol.extent is not None)


def _original(copy: Group) -> Tensor | None:
    """The tensor that already holds what the group would store."""
    (member,) = copy.members
    read = member.body
    if not isinstance(read, Read) or read.lookups or read.mask or read.tensor.size != member.tensor.size:
        return None
    return read.tensor if address_of(read) == member.address else None


class _Elider:
    """The elision of copies, from the last update to the first. Its graph has an edge for each order that must hold."""

    def __init__(self, stage: StageIR) -> None:
        self._stage, self._groups, self._heirs = stage, stage.groups, stage.heirs
        self._kept = stage.wanted  # and whatever has been taken over
        self._finally_holds: dict[Tensor, Tensor] = {}  # for a tensor's memory
        self.snapshots: dict[Tensor, list[Tensor]] = {}  # by their reader
        self._dag: nx.DiGraph[Tensor] = nx.DiGraph()
        self._dag.add_edges_from((source, tensor) for tensor, group in self._groups.items() for source in group.sources)

    def elide(self, update: Update) -> None:
        """Let the update write into the original of its copy, if that is allowed and costs less than the copy."""
        copy, final = update.base, self._finally_holds.get(update, update)
        original = _original(self._groups[copy])
        if original is None or original in self._kept:
            return
        if isinstance(original, Source) and self._heirs.get(original) is not final:
            return
        # Nothing may fail once an input has changed.
        checks = [x for x in self._stage.checks if x in self._groups] if isinstance(original, Source) else []
        others = [x for x in self._dag.successors(original) if x is not copy and original in self._groups[x].sources]
        later = {update, *(nx.descendants(self._dag, update) if checks or set(others) - {update} else ())}
        late_reads = {x: self._reads_of(original, x) for x in others if x in later and x is not update}
        if not later.isdisjoint(checks) or not self._can_read_early(late_reads, later, original):
            return
        early = [x for x in others if x not in later]
        for reader, values in late_reads.items():
            early += self._take_snapshots(reader, values)
        early += self._take_snapshots(update, self._clashing_formulas(update, original))
        del self._groups[copy]
        self._dag.remove_node(copy)
        update.overwrites, self._groups[update].after = original, [*early, *checks]
        self._dag.add_edges_from((x, update) for x in (original, *early, *checks))
        self._finally_holds[original] = final
        self._kept.add(original)

    def _reads_of(self, original: Tensor, reader: Tensor) -> list[Read]:
        found = reads(reader.bodies) if isinstance(reader, Update) else self._groups[reader].members[0].reads
        return [read for read in found if read.tensor is original]

    def _can_read_early(self, late_reads: dict[Tensor, list[Read]], later: set[Tensor], original: Tensor) -> bool:
        """Whether those that need both the old and the new values can do with a small snapshot of the old."""
        if any(self._groups[reader].anchor and not isinstance(reader, Update) for reader in late_reads):
            return False
        values, estimate = [read for found in late_reads.values() for read in found], self._stage.setting.estimate
        is_known = later.isdisjoint(read.tensor for read in reads(values))  # their look-ups, that is
        elements = sum(estimate(product(s.extent or 1 for s in _loop_indices(value))) for value in values)
        return is_known and 2 * elements <= estimate(original.size)

    @staticmethod
    def _clashing_formulas(update: Update, original: Tensor) -> list[Value]:
        """Those of the update's own formulas that read elements which another work-item may have written."""
        return [
            body
            for body in dict.fromkeys(update.bodies)
            if any(read.tensor is original and not update.is_own_element(read) for read in reads([body]))
        ]

    def _take_snapshots(self, reader: Tensor, values: Iterable[Value]) -> list[Tensor]:
        """Store each of the values in a tensor of its own, and let the reader load it from there."""
        loads: dict[Value, Read] = {}
        for value in values:
            indices = _loop_indices(value)
            shape = tuple(symbol.extent or 1 for symbol in indices)
            body = Expander()(value, dict(zip(indices, axes_of(shape), strict=True)))
            snapshot = Copy(shape, value.dtype, body, materialised=True, node=reader.node)
            self._groups[snapshot] = Group(shape, (), [Member(snapshot, snapshot.address(snapshot.axes), body)])
            self._dag.add_edges_from([(snapshot, reader), *((source, snapshot) for source in snapshot.sources)])
            self._stage.reasons[snapshot] = "it reads values that are then overwritten"
            loads[value] = Read(value.dtype, snapshot, tuple(map(from_factor, indices)), ALWAYS, ())
        if loads:
            self._rewrite(reader, Expander(replacements=loads))
        snapshots = [load.tensor for load in loads.values()]
        self.snapshots.setdefault(reader, []).extend(snapshots)
        return snapshots

    def _rewrite(self, tensor: Tensor, function: Callable[[Value], Value]) -> None:
        group = self._groups[tensor]
        if group.anchor:
            group.anchor.rewrite(function)
        group.members = [replace(member, body=member.body and function(member.body)) for member in group.members]


def overwrite_bases(stage: StageIR) -> None:
    """Elide the copies of updates, and put each such update after all other readers of what it overwrites."""
    updates = [tensor for tensor in stage.groups if isinstance(tensor, Update)]
    if not updates:
        return
    elider, groups = _Elider(stage), stage.groups
    for update in reversed(updates):
        elider.elide(update)
    stage.tensors = postorder(stage.tensors, lambda tensor: elider.snapshots.get(tensor, ()))
    in_order = postorder(groups, lambda tensor: [x for x in groups[tensor].predecessors if x in groups])
    stage.groups = {tensor: groups[tensor] for tensor in in_order}

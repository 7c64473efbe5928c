"""A reducer's state in a kernel's variables, and in the buffers between the two stages of a split reduction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from symcl.codegen.emit.block import Block, Lanes
from symcl.graph.shapes.integers import Integer, index
from symcl.opt.ir.reducers import Reducer, ReducerState
from symcl.opt.ir.tensors import Tensor, axes_of, reduction_axes
from symcl.opt.ir.values import ALWAYS, Read, Register, Value, choose
from symcl.opt.scheduling.groups import Group, Member, accumulators


def registers(reducer: Reducer, prefix: str) -> ReducerState:
    """Values that stand for a state."""
    return tuple(Register(value.dtype, f"{prefix}{number}") for number, value in enumerate(reducer.start()))


def held_in(block: Block, reducer: Reducer, state: Sequence[Lanes]) -> ReducerState:
    """Values that the block finds in these variables."""
    values = registers(reducer, block.writer.fresh())
    block.values.update(zip(values, state, strict=True))
    return values


def combined(block: Block, reducer: Reducer, first: Sequence[Lanes], second: Sequence[Lanes]) -> list[Lanes]:
    """The state of two together."""
    return list(map(block.evaluate, reducer.combine(held_in(block, reducer, first), held_in(block, reducer, second))))


def update(
    block: Block, reducer: Reducer, state: Sequence[Lanes], value: Value, position: Integer, counts: Sequence[Integer]
) -> None:
    """Take one value into the variables of `state`, where the conditions `counts` hold."""
    old = held_in(block, reducer, state)
    new = [choose(counts, a, b) for a, b in zip(reducer.update(old, value, position), old, strict=True)]
    for variable, code in list(zip(state, map(block.evaluate, new), strict=True)):
        block.assign(variable, code)


@dataclass(frozen=True)
class _SplitReducer(Reducer):
    """The reducer of one kernel of a split reduction: the first stores its state, and the second starts from those."""

    whole: Reducer
    partials: ReducerState = ()

    @property
    def counters(self) -> int:
        return 0 if self.partials else self.whole.counters  # splits differ in size, and lanes may take different ones

    @property
    def drifts(self) -> bool:
        return self.whole.drifts

    def start(self) -> ReducerState:
        return self.whole.start()

    def combine(self, first: ReducerState, second: ReducerState) -> ReducerState:
        return self.whole.combine(first, second)

    def combine_all(self, states: Sequence[ReducerState]) -> ReducerState:
        return self.whole.combine_all(states)

    def update(self, state: ReducerState, value: Value, position: Integer) -> ReducerState:
        return self.combine(state, self.partials) if self.partials else self.whole.update(state, value, position)

    def finish(self, state: ReducerState) -> tuple[Value, ...]:
        return self.whole.finish(state) if self.partials else state


def partial_results(
    group: Group, splits: Integer, dtype: str, order: Sequence[int], splits_innermost: bool = False
) -> tuple[Tensor, Integer, Read]:
    """A buffer with a result for each split: itself, where the first kernel writes, and what the second reads."""
    others = [axis + 1 for axis in order]
    partial = Tensor((splits, *group.shape), dtype, order=(*others, 0) if splits_innermost else (0, *others))
    position = axes_of(group.shape)
    read = Read(dtype, partial, (*reduction_axes((splits,)), *position), ALWAYS, ())
    return partial, partial.address((index("split", splits), *position)), read


def in_two_stages(
    group: Group, order: list[Integer], splits: Integer, splits_innermost: bool = False
) -> tuple[Group, Group]:
    """A group that stores the state of the split numbered `split`, and one that combines those and does the rest."""
    position = axes_of(group.shape)
    layout = sorted(range(len(position)), key=lambda axis: order.index(position[axis]) if position[axis] != 0 else -1)
    first = [member for member in group.members if not member.reducer and _is_early(member, group)]
    finishing = {}
    for (reducer, body), members in accumulators(group.members).items():
        buffers = [partial_results(group, splits, value.dtype, layout, splits_innermost) for value in reducer.start()]
        first += [
            Member(t, place, body, _SplitReducer(reducer.dtype, reducer), n) for n, (t, place, _) in enumerate(buffers)
        ]
        second = _SplitReducer(reducer.dtype, reducer, tuple(read for *_, read in buffers))
        finishing.update({member: replace(member, body=buffers[0][2], reducer=second) for member in members})
    stored = {m.tensor for m in first if m.reducer or (m.tensor in group.stored and group.spans_reduction(m))}
    late = [finishing.get(member, member) for member in group.members if not group.spans_reduction(member)]
    return Group(group.shape, group.reduction_shape, first, stored=stored), Group(
        group.shape, (splits,), late, stored=group.stored
    )


def _is_early(member: Member, group: Group) -> bool:
    """Whether the member needs no reduction's result."""
    late = set()
    for other in group.members:
        if other.reducer or any(read.tensor in late for read in other.reads):
            late.add(other.tensor)
    return member.tensor not in late

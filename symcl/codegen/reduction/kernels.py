"""Kernels for groups that reduce.

Work-items share out the results ("rows") and, on a GPU, the reduced axes of each. If that leaves the device idle, those
are also split among work-groups, whose states a second kernel combines in a fixed order, so that every run rounds
alike. A work-item adds a long sum in blocks, so that its rounding errors grow only with the root of its length.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from symcl.codegen.emit.block import Block, Lanes
from symcl.codegen.emit.indices import Indices
from symcl.codegen.emit.kernel import Kernel, LocalArray
from symcl.codegen.emit.space import IterationSpace, integers_of
from symcl.codegen.emit.statements import Comment, For, If, Let, Statement
from symcl.codegen.emit.writer import KernelWriter
from symcl.codegen.reduction.coarsening import coarsened
from symcl.codegen.reduction.schedule import BLOCK_TERMS, MOST_UNROLLED, ReductionSchedule, choose_schedule
from symcl.codegen.reduction.states import combined, held_in, in_two_stages, registers, update
from symcl.codegen.reduction.work_group import all_reduce
from symcl.graph.shapes.integers import Integer, bounds, ceiling_divide, flatten, index, product, substitute, symbol_of
from symcl.opt.ir.reducers import Reducer
from symcl.opt.ir.tensors import Setting, integers_in, reduction_axes
from symcl.opt.ir.values import walk
from symcl.opt.scheduling.groups import Group, Member, accumulators


class _Position(NamedTuple):
    """One position along the reduced axes, in the body of a pass."""

    start: Sequence[Statement]
    block: Block
    is_new: list[Integer]  # the conditions for a lane not to repeat an earlier element


class _ReductionWriter:
    """The kernel of one group under construction. It makes a pass over the reduced axes for each dependent result."""

    def __init__(self, group: Group, order: list[Integer], setting: Setting) -> None:
        self.group, self.setting = group, setting
        self.writer = writer = KernelWriter(setting)
        self.is_serial = writer.heuristics.serial_work_groups
        self.flat_position = flatten(reduction_axes(group.reduction_shape), group.reduction_shape)
        self.passes = group.pass_numbers()
        updates = [r.update(registers(r, ""), body, self.flat_position) for r, body in accumulators(group.members)]
        integers = integers_of(group.members) | set(integers_in(walk(value for state in updates for value in state)))
        self.is_inner = order[-1] in group.reduction_axes
        widths = (1, writer.lanes) if self.is_inner else (writer.lanes, 1)
        kept = [axis for axis in order if axis in group.axes]
        self.rows = IterationSpace(writer, "row", kept, integers, widths[0])
        while group.overwrites and self.rows.is_ragged:  # as the sum of a split-K matmul may; it must repeat no row
            self.rows = IterationSpace(writer, "row", kept, integers, self.rows.width // 2)
        axes = [axis for axis in order if axis in group.reduction_axes]
        may_coarsen = writer.heuristics.coarsens_reductions and not (self.is_inner or any(self.passes.values()))
        squares = coarsened(group, axes, setting) if may_coarsen else None
        corners, self.positions_in_step = squares or (axes, [{symbol_of(axis): axis for axis in axes}])
        self.reduced = IterationSpace(writer, "step", corners, set(corners) if squares else integers, widths[1])
        self.width = max(self.rows.width, self.reduced.width)
        self.local_arrays: list[LocalArray] = []

    def schedule(self, may_split: bool) -> ReductionSchedule:
        """How to share out the work."""
        return choose_schedule(self.group, self.rows, self.reduced, self.is_inner, may_split, self.setting)

    def _block_steps(self, schedule: ReductionSchedule) -> int:
        """The steps of a work-item in each block of its sums, or 0 if they are short enough to need no blocks."""
        steps = ceiling_divide(self.reduced.steps, schedule.splits * schedule.items_per_row)
        terms = steps * len(self.positions_in_step)
        if bounds(terms)[1] <= 2 * BLOCK_TERMS:
            return 0
        return max(BLOCK_TERMS, math.isqrt(self.setting.estimate(terms))) // len(self.positions_in_step)

    def _unrolled_steps(self, schedule: ReductionSchedule) -> list[Integer]:
        """A work-item's steps, if they are few and later passes would read them again. Otherwise none."""
        items, count = schedule.items_per_row, self.reduced.steps // schedule.items_per_row
        if not isinstance(count, int) or count > MOST_UNROLLED or count * items != self.reduced.steps:
            return []
        is_reread = any(self.passes.values()) and not self.is_serial
        return [index("row_item", items) + n * items for n in range(count)] if is_reread else []

    def _positions(self, outer: Block, steps: Sequence[Integer]) -> list[_Position]:
        positions = []
        for step in steps:
            start, binding, is_new = self.reduced.enter(step)
            shared = Block(self.writer, {}, self.width)
            for position in self.positions_in_step:
                moved = {symbol: substitute(integer, binding) for symbol, integer in position.items()}
                positions.append(
                    _Position(start, shared.elsewhere({**outer.binding, **moved}, self.group.members), is_new)
                )
        return positions

    def _loops(
        self, step: list[Statement], end_block: Sequence[Statement], schedule: ReductionSchedule
    ) -> list[Statement]:
        """The loop over a work-item's steps, inside one over blocks if there is something to do after each."""
        items, (first, end) = schedule.items_per_row, ("block", "block_end") if end_block else ("first", "end")
        unroll = 0 if self.is_serial else 1 if len(self.positions_in_step) > 1 else 4
        loop = step
        if not self._unrolled_steps(schedule):
            loop = [For("step", f"{first} + row_item", end, step, items, unroll)]
        if not end_block:
            return loop
        length = self._block_steps(schedule) * items
        return [
            For("block", "first", "end", [Let("block_end", f"min(block + {length}, end)"), *loop, *end_block], length)
        ]

    def _fold_lanes(self, reducer: Reducer, state: list[Lanes], outer: Block) -> list[Lanes]:
        """Lanes along a reduced axis belong to one result."""
        lanes = [[Lanes(own.dtype, (own.lane(lane),)) for own in state] for lane in range(self.reduced.width)]
        while len(lanes) > 1:
            lanes = [combined(outer, reducer, a, b) for a, b in zip(lanes[::2], lanes[1::2], strict=True)]
        return [outer.variable(own.dtype, own, per_lane=False) for own in lanes[0]]

    def _pass(
        self, members: list[Member], outer: Block, positions: list[_Position], schedule: ReductionSchedule
    ) -> list[Statement]:
        """One pass over the reduced axes, which leaves its members' results in `outer`."""
        accumulated, around = accumulators(members), Block(self.writer, {}, self.width)

        def declare(reducer: Reducer) -> list[Lanes]:
            counters = 0 if self.writer.heuristics.explicit_vectors else reducer.counters  # the same in all lanes
            return [around.variable(v.dtype, around.evaluate(v), n >= counters) for n, v in enumerate(reducer.start())]

        states = {key: declare(key[0]) for key in accumulated}
        totals = {key: declare(key[0]) for key in accumulated if key[0].drifts and self._block_steps(schedule)}
        step: list[Statement] = []
        for start, block, is_new in positions:
            block.results.update(outer.results)
            for (reducer, value), state in states.items():
                update(block, reducer, state, value, self.flat_position, is_new)
            block.store_members(m for m in members if not m.reducer and m.tensor in self.group.stored)
            step += [*start, *block.take()]
        statements = [*outer.take(), *around.take()]
        for key, total in totals.items():
            ended = [*combined(around, key[0], total, states[key]), *map(around.evaluate, key[0].start())]
            for variable, lanes in zip([*total, *states[key]], ended, strict=True):
                around.assign(variable, lanes)
        statements += self._loops(step, around.take(), schedule)
        states |= totals
        if self.reduced.width > 1:
            states = {key: self._fold_lanes(key[0], state, outer) for key, state in states.items()}
        statements += outer.take()
        if schedule.items_per_row > 1 and states:
            tree, arrays = all_reduce(
                Block(self.writer, {}, self.rows.width),
                [(reducer, state) for (reducer, _), state in states.items()],
                schedule.items_per_row,
                1 if self.is_inner else schedule.rows,
                schedule.rows * schedule.items_per_row,
            )
            statements.append(tree)
            self.local_arrays += arrays
        for key, state in states.items():
            final = held_in(outer, key[0], state)
            outer.results.update({m.tensor: outer.evaluate(key[0].finish(final)[m.result]) for m in accumulated[key]})
        return statements

    def _row(self, schedule: ReductionSchedule) -> tuple[list[Statement], list[Statement]]:
        """The passes over one row, and the statements that finish and store its results."""
        group, (start, binding, _) = self.group, self.rows.enter()
        outer, statements = Block(self.writer, binding, self.rows.width, group.members), list(start)
        per_row = [member for member in group.members if member not in self.passes]
        unrolled = self._positions(outer, self._unrolled_steps(schedule))  # shared by the passes, with their loads
        for number in range(max(self.passes.values()) + 1):
            for member in per_row:  # what a pass needs from earlier ones is worked out once, not at each step
                if number and all(r.tensor in outer.results or r.tensor not in group.tensors for r in member.reads):
                    outer.results[member.tensor] = outer.member(member)
            members = [member for member, own in self.passes.items() if own == number]
            statements += self._pass(members, outer, unrolled or self._positions(outer, [self.reduced.step]), schedule)
        outer.store_members(m for m in group.members if m.tensor in group.stored and not group.spans_reduction(m))
        return statements, outer.take()

    def kernel(self, schedule: ReductionSchedule, described: Group) -> Kernel:
        """The kernel, which reports describe as computing the given group."""
        (passes, results), text, items = self._row(schedule), Indices(self.writer).text, schedule.items_per_row
        row_groups = ceiling_divide(self.rows.steps, schedule.rows)
        rows, groups, steps = text(self.rows.steps), text(row_groups), text(self.reduced.steps)
        split_steps = text(ceiling_divide(self.reduced.steps, schedule.splits * items) * items)
        body: list[Statement] = [
            Let("split", f"group / {groups}"),
            Let("first_row", f"group % {groups} * {schedule.rows}"),
            Let("first", f"split * {split_steps}"),
            Let("end", f"min(first + {split_steps}, (index_t){steps})"),
        ]
        if self.is_serial:
            body += [
                Let("row_item", "0"),
                Let("end_row", f"min(first_row + {schedule.rows}, (index_t){rows})"),
                For("row", "first_row", "end_row", [*passes, *results]),
            ]
        else:
            body += [
                Comment("Spare work-items repeat the last row, since all must reach the barriers."),
                Let("row_item", f"item / {1 if self.is_inner else schedule.rows} % {items}"),
                Let("slot", f"first_row + item / {items}" if self.is_inner else f"first_row + item % {schedule.rows}"),
                Let("row", f"min(slot, (index_t)({rows} - 1))"),
                *passes,
                If("row_item == 0 && slot == row", results),
            ]
        size = 1 if self.is_serial else schedule.rows * items
        return self.writer.finish("reduction", [described], body, row_groups * schedule.splits, size, self.local_arrays)


def reduction_kernels(
    group: Group, setting: Setting, described: Group | None = None, may_split: bool = True
) -> list[Kernel]:
    """One kernel, or two for a split reduction. A second stage is `described` as the group that it ends."""
    order, described = group.memory_order(setting), described or group
    whole = _ReductionWriter(group, order, setting)
    schedule = whole.schedule(may_split)
    if schedule.splits == 1:
        kernels = [whole.kernel(schedule, described)]
    else:
        first, second = in_two_stages(group, order, schedule.splits)
        kernels = [
            _ReductionWriter(first, order, setting).kernel(schedule, described),
            *reduction_kernels(second, setting, described, may_split=False),
        ]
    kernels[0].flops = product(group.shape + group.reduction_shape) * len(accumulators(group.members))
    return kernels

"""Kernels for groups that reduce.

Work-items share out the results ("rows") and, on a GPU, the depth of each. If that leaves the device idle, the depth
is also cut into parts, whose states a second kernel combines in a fixed order, so that every run rounds alike.
A work-item with a long sum adds it in blocks, so that its rounding errors grow only with the root of its length.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from symcl.codegen.emit.block import Block, Code
from symcl.codegen.emit.indices import Indices
from symcl.codegen.emit.kernel import (
    Kernel,
    KernelWriter,
    LocalArray,
    largest_group,
    power_of_two_above,
    register_dtype,
)
from symcl.codegen.emit.space import Space, integers_of
from symcl.codegen.pointwise.maps import steps_for_one_core
from symcl.codegen.reduction.coarsening import squares
from symcl.codegen.reduction.states import combined, held_in, in_two_stages, registers, update
from symcl.graph.shapes.integers import Integer, bounds, ceiling_divide, flatten, index, product, substitute, symbol_of
from symcl.opt.ir.reducers import Reducer
from symcl.opt.ir.tensors import Setting, integers_in, reduction_axes
from symcl.opt.ir.values import Value, walk
from symcl.opt.scheduling.groups import Group, Member, accumulators

_MOST_UNROLLED = 4  # steps of a sweep that are written out, so that later sweeps find the row in registers
_CPU_CACHE_BYTES = 2**17
_BLOCK_TERMS = 512  # a sum of over twice as many is added in blocks of at least this many
_LONGEST_PART = _BLOCK_TERMS**2  # steps, on a CPU


@dataclass(frozen=True)
class _Schedule:
    rows: int  # row steps in a work-group: side by side on a GPU, one after the other on a CPU
    sharers: int = 1  # work-items on each row step
    parts: int = 1


class _Reduction:
    """Writes the kernel of one group."""

    def __init__(self, group: Group, order: list[Integer], setting: Setting) -> None:
        self.group, self.setting = group, setting
        self.writer = writer = KernelWriter(setting)
        self.position = flatten(reduction_axes(group.depth), group.depth)
        self.passes = group.pass_numbers()
        updates = [r.update(registers(r, ""), body, self.position) for r, body in accumulators(group.members)]
        integers = integers_of(group.members) | set(integers_in(walk(value for state in updates for value in state)))
        self.along_depth = order[-1] in group.reduction_axes
        widths = (1, writer.lanes) if self.along_depth else (writer.lanes, 1)
        self.rows = Space(writer, "row", [axis for axis in order if axis in group.axes], integers, widths[0])
        axes = [axis for axis in order if axis in group.reduction_axes]
        is_plain = self.along_depth or setting.target.is_cpu or any(self.passes.values())
        square = None if is_plain else squares(group, axes, setting)
        corners, self.neighbours = square or (axes, [{symbol_of(axis): axis for axis in axes}])
        self.depth = Space(writer, "step", corners, set(corners) if square else integers, widths[1])
        self.width = max(self.rows.width, self.depth.width)

    def schedule(self, may_split: bool) -> _Schedule:
        """How to share out the work."""
        target = self.setting.target
        rows, steps = self.setting.estimate(self.rows.steps), self.setting.estimate(self.depth.steps)
        may_split = (
            may_split
            and not any(self.passes.values())
            and rows * steps * self.width >= (65536 if target.is_cpu else 131072)
        )
        if target.is_cpu:
            if self.along_depth or not may_split:
                span = steps_for_one_core(rows, steps * self.width, self.setting)
                parts = max(4 * target.compute_units // rows, steps // _LONGEST_PART, 1)
                return _Schedule(span, 1, parts if may_split else 1)
            # Going down the columns, a work-item keeps to a block of the array that stays in its cache.
            span = min(rows, 64)
            return _Schedule(span, 1, max(steps * span * self.width * 4 // _CPU_CACHE_BYTES, 1))
        item_bytes = sum(np.dtype(register_dtype(value.dtype)).itemsize for value in self.group.state) * self.rows.width
        size = min(largest_group(self.setting), power_of_two_above(target.local_memory // item_bytes + 1) // 2) or 1
        sharers = min(size, power_of_two_above(-(-steps // _MOST_UNROLLED)))
        if not self.along_depth:
            busy = rows >= 1024 * target.compute_units
            # Wide work-groups read whole cache lines, but a small array is better spread over more compute units.
            wide = 16 if may_split or rows >= 16 * target.compute_units else max(8 // self.width, 2)
            if may_split and rows < 64 and rows % 4 == 0:
                wide = math.gcd(rows, wide)  # so that no work-item is spare
            sharers = 1 if busy else min(sharers, max(size // min(power_of_two_above(rows), wide), 1))
        span = size // sharers  # even for few rows, since only work-groups of one size can share a launch
        parts = min(4 * target.compute_units // -(-rows // span), steps // (4 * sharers))
        return _Schedule(span, sharers, parts if may_split and parts >= 3 else 1)

    def _block_steps(self, schedule: _Schedule) -> int:
        """The steps of a work-item in each block of its sums, or 0 if they are short enough to need no blocks."""
        terms = ceiling_divide(self.depth.steps, schedule.parts * schedule.sharers) * len(self.neighbours)
        if bounds(terms)[1] <= 2 * _BLOCK_TERMS:
            return 0
        return max(_BLOCK_TERMS, math.isqrt(self.setting.estimate(terms))) // len(self.neighbours)

    def _fold_lanes(self, reducer: Reducer, state: list[Code], outer: Block) -> list[Code]:
        """Lanes along the depth belong to one result."""
        lanes = [[Code(code.dtype, (code.lane(lane),)) for code in state] for lane in range(self.depth.width)]
        while len(lanes) > 1:
            lanes = [combined(outer, reducer, a, b) for a, b in zip(lanes[::2], lanes[1::2], strict=True)]
        return [outer.variable(code.dtype, code, lanes=False) for code in lanes[0]]

    def _steps(self, outer: Block, schedule: _Schedule) -> list[tuple[str, Block, list[Integer]]]:
        """The body of a sweep's loop, or one block for each step if the loop is written out."""
        count = self.depth.steps // schedule.sharers
        is_short = isinstance(count, int) and count <= _MOST_UNROLLED and count * schedule.sharers == self.depth.steps
        places: list[Integer | None] = [None]
        if is_short and isinstance(count, int) and any(self.passes.values()) and not self.setting.target.is_cpu:
            places = [index("sharer", schedule.sharers) + n * schedule.sharers for n in range(count)]
        steps = []
        for place in places:
            start, binding, fresh = self.depth.enter(place)
            block = Block(self.writer, {}, self.width)
            for position in self.neighbours:
                moved = {symbol: substitute(integer, binding) for symbol, integer in position.items()}
                steps.append((start, block.elsewhere({**outer.binding, **moved}, self.group.members), fresh))
        self.loops = places == [None]
        return steps

    def _sweep(self, members: list[Member], outer: Block, steps: list[Any], schedule: _Schedule) -> dict[str, Any]:
        accumulated = accumulators(members)
        declarations, is_cpu = Block(self.writer, {}, self.width), self.setting.target.is_cpu

        def declare(reducer: Reducer) -> list[Code]:
            return [
                declarations.variable(v.dtype, declarations.evaluate(v), lanes=n >= reducer.counters or is_cpu)
                for n, v in enumerate(reducer.start())
            ]

        states = {key: declare(key[0]) for key in accumulated}
        totals = {key: declare(key[0]) for key in accumulated if key[0].drifts and self._block_steps(schedule)}
        body = []
        for start, block, fresh in steps:
            block.results.update(outer.results)
            for (reducer, value), state in states.items():
                update(block, reducer, state, value, self.position, fresh)
            block.store_members(m for m in members if not m.reducer and m.tensor in self.group.stored)
            body.append(f"{start}\n{block.take()}")
        before = f"{outer.take()}\n{declarations.take()}"
        for key, total in totals.items():
            ended = [*combined(declarations, key[0], total, states[key]), *map(declarations.evaluate, key[0].start())]
            for variable, code in zip([*total, *states[key]], ended, strict=True):
                declarations.assign(variable, code)
        states |= totals
        if self.depth.width > 1:
            states = {key: self._fold_lanes(key[0], state, outer) for key, state in states.items()}
        sweep = {"before": before, "body": "\n".join(body), "after": outer.take(), "shared": [], "combine": ""}
        sweep["end_block"] = declarations.take()
        if schedule.sharers > 1:
            sweep.update(self._share(states))
        for key, state in states.items():
            final = held_in(outer, key[0], state)
            outer.results.update({m.tensor: outer.evaluate(key[0].finish(final)[m.result]) for m in accumulated[key]})
        return sweep

    def _share(self, states: dict[tuple[Reducer, Value], list[Code]]) -> dict[str, Any]:
        """Work-items combine their states pairwise, through one local array for each variable."""
        block, shared = Block(self.writer, {}, self.rows.width), []
        for (reducer, _), state in states.items():
            theirs = [Code(code.dtype, tuple(f"{name}_all[partner]" for name in code.names)) for code in state]
            theirs = [block.variable(code.dtype, code, lanes=True) for code in theirs]
            for variable, code in zip(state, combined(block, reducer, state, theirs), strict=True):
                block.assign(variable, code)
            shared += [(code.dtype, name) for code in state for name in code.names]
        return {"shared": shared, "combine": block.take()}

    def kernel(self, schedule: _Schedule, described: Group) -> Kernel:
        """The kernel, with a sweep over the depth for each pass."""
        group, indices = self.group, Indices(self.writer)
        start, binding, _ = self.rows.enter()
        outer = Block(self.writer, binding, self.rows.width, group.members)
        per_row = [member for member in group.members if member not in self.passes]
        steps, sweeps = self._steps(outer, schedule), []
        for number in range(max(self.passes.values()) + 1):
            for member in per_row:  # what a sweep needs from earlier ones is worked out once, not at each step
                if number and all(r.tensor in outer.results or r.tensor not in group.tensors for r in member.reads):
                    outer.results[member.tensor] = outer.member(member)
            members = [member for member, own in self.passes.items() if own == number]
            sweeps.append(self._sweep(members, outer, self._steps(outer, schedule) if self.loops else steps, schedule))
        results = outer.take()
        outer.store_members(m for m in group.members if m.tensor in group.stored and not group.varies_with_depth(m))
        row_groups = ceiling_divide(self.rows.steps, schedule.rows)
        size = 1 if self.setting.target.is_cpu else schedule.rows * schedule.sharers
        return self.writer.finish(
            "reduction/reduction",
            [described],
            row_groups * schedule.parts,
            size,
            local_arrays=[LocalArray(dtype, 1, f"{name}_all", size) for s in sweeps for dtype, name in s["shared"]],
            schedule=schedule,
            along_depth=self.along_depth,
            loops=self.loops,
            block_steps=self._block_steps(schedule) * schedule.sharers,
            unroll=1 if len(self.neighbours) > 1 else 4,
            rows=indices.text(self.rows.steps),
            row_groups=indices.text(row_groups),
            steps=indices.text(self.depth.steps),
            part_steps=indices.text(
                ceiling_divide(self.depth.steps, schedule.parts * schedule.sharers) * schedule.sharers
            ),
            start=start,
            sweeps=sweeps,
            results=f"{results}\n{outer.take()}",
        )


def reduction_kernels(
    group: Group, setting: Setting, described: Group | None = None, may_split: bool = True
) -> list[Kernel]:
    """One kernel, or two if the depth is cut into parts. A second stage is `described` as the group that it ends."""
    order, described = group.memory_order(setting), described or group
    whole = _Reduction(group, order, setting)
    schedule = whole.schedule(may_split)
    if schedule.parts == 1:
        kernels = [whole.kernel(schedule, described)]
    else:
        first, second = in_two_stages(group, order, schedule.parts)
        kernels = [
            _Reduction(first, order, setting).kernel(schedule, described),
            *reduction_kernels(second, setting, described, may_split=False),
        ]
    kernels[0].flops = product(group.shape + group.depth) * len(accumulators(group.members))
    return kernels

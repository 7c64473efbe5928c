"""A reduction's schedule: how its work is shared out among work-groups and work-items."""

import math
from dataclasses import dataclass

from symcl.codegen.emit.c_types import register_bytes
from symcl.codegen.emit.grids import largest_group, power_of_two_above, serial_steps
from symcl.codegen.emit.space import IterationSpace
from symcl.graph.shapes.integers import ceiling_divide
from symcl.opt.ir.tensors import Setting
from symcl.opt.scheduling.groups import Group

MOST_UNROLLED = 4  # steps of a pass that are written out, so that later passes find the row in registers
BLOCK_TERMS = 512  # a sum of over twice as many is added in blocks of at least this many
_LONGEST_SPLIT = BLOCK_TERMS**2  # steps of a serial work-group
_CACHE_BYTES = 2**17  # of a core


@dataclass(frozen=True)
class ReductionSchedule:
    """The mapping of a reduction to a grid. A row is one step of the results' space."""

    rows: int  # in a work-group: side by side, or one after the other if it is serial
    items_per_row: int = 1
    splits: int = 1  # of the reduced axes, among work-groups


def choose_schedule(
    group: Group, results: IterationSpace, reduced: IterationSpace, is_inner: bool, may_split: bool, setting: Setting
) -> ReductionSchedule:
    """The schedule for a group's two spaces. `is_inner` tells that a reduced axis is innermost in memory."""
    target, width = setting.target, max(results.width, reduced.width)
    rows, steps = setting.estimate(results.steps), setting.estimate(reduced.steps)
    is_large = rows * steps * width >= target.heuristics.least_elements_to_split
    may_split = may_split and is_large and not any(group.pass_numbers().values())
    if target.heuristics.serial_work_groups:
        if is_inner or not may_split:
            splits = max(4 * target.compute_units // rows, steps // _LONGEST_SPLIT, 1)
            return ReductionSchedule(serial_steps(rows, steps * width, setting), 1, splits if may_split else 1)
        # Going down the columns, a work-item keeps to a block of the array that stays in its cache.
        span = min(rows, 64)
        return ReductionSchedule(span, 1, max(steps * span * width * 4 // _CACHE_BYTES, 1))
    item_bytes = sum(register_bytes(value.dtype) for value in group.state) * results.width
    size = min(largest_group(setting), power_of_two_above(target.local_memory // item_bytes + 1) // 2) or 1
    items = min(size, power_of_two_above(ceiling_divide(steps, MOST_UNROLLED)))
    if not is_inner:
        is_busy = rows >= 1024 * target.compute_units
        # Wide work-groups read whole cache lines, but a small array is better spread over more compute units.
        wide = 16 if may_split or rows >= 16 * target.compute_units else max(8 // width, 2)
        if may_split and rows < 64 and rows % 4 == 0:
            wide = math.gcd(rows, wide)  # so that no work-item is spare
        items = 1 if is_busy else min(items, max(size // min(power_of_two_above(rows), wide), 1))
    span = size // items  # even for few rows, since only work-groups of one size can be fused horizontally
    splits = min(4 * target.compute_units // ceiling_divide(rows, span), steps // (4 * items))
    return ReductionSchedule(span, items, splits if may_split and splits >= 3 else 1)

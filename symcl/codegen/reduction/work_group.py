"""The combination of the states that a work-group's items hold for one result."""

from collections.abc import Sequence

from symcl.codegen.emit.block import Block, Lanes
from symcl.codegen.emit.kernel import LocalArray
from symcl.codegen.emit.statements import Assign, Barrier, Declare, If, Let, Scope, Statement, While
from symcl.codegen.reduction.states import combined
from symcl.opt.ir.reducers import Reducer


def all_reduce(
    block: Block, states: Sequence[tuple[Reducer, Sequence[Lanes]]], count: int, spacing: int, group_size: int
) -> tuple[Statement, list[LocalArray]]:
    """A tree reduction through local memory, with the arrays that it needs. All work-items must reach it.

    `count` work-items, a power of two, lie `spacing` apart and have their numbers in `row_item`. Each ends with the
    combination of all their states in its own variables. The order is fixed, so that every run rounds alike.
    """
    for reducer, state in states:
        theirs = [Lanes(own.dtype, tuple(f"{name}_all[partner]" for name in own.names)) for own in state]
        theirs = [block.variable(lanes.dtype, lanes, per_lane=True) for lanes in theirs]
        for variable, lanes in zip(state, combined(block, reducer, state, theirs), strict=True):
            block.assign(variable, lanes)
    variables = [(name, own.dtype) for _, state in states for own in state for name in own.names]
    publish = [Assign(f"{name}_all[item]", name) for name, _ in variables]
    combine = If("row_item < distance", [Let("partner", f"item + distance * {spacing}"), *block.take(), *publish])
    statements = [
        *publish,
        Barrier(),
        Declare("distance", str(count // 2)),
        While("distance > 0", [combine, Barrier(), Assign("distance", "2", "/")]),
        *(Assign(name, f"{name}_all[item - row_item * {spacing}]") for name, _ in variables),
    ]
    return Scope(statements), [LocalArray(dtype, 1, f"{name}_all", group_size) for name, dtype in variables]

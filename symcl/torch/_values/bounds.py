"""Interval arithmetic on integer and boolean expressions, which proves most indices valid without their values."""

import math
import operator
from collections.abc import Callable, Sequence

from symcl.graph.core import Apply, Array
from symcl.graph.dtypes import DTYPES, is_float
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.indexing import Gather, Scatter
from symcl.graph.ops.prefix_scans import Cumulative
from symcl.graph.ops.reductions import ArgReduce, Reduce
from symcl.graph.ops.slicing import SetSlice, Slice
from symcl.graph.ops.sorting import ArgSort, SearchSorted
from symcl.graph.ops.views import Broadcast, Concatenate, DimShuffle, Iota, MakeVector, Rebroadcast, Reshape, ShapeCheck

Bounds = tuple[int, int]  # no element is less than the first or greater than the second
TransferFunction = Callable[..., Bounds | None]

TRUE, FALSE = (1, 1), (0, 0)
# Each element of the result is one of the first input's.
SELECTING = Assert, Broadcast, ShapeCheck, DimShuffle, Gather, Rebroadcast, Reshape, Slice


def limits(dtype: str) -> Bounds:
    """The bounds of an integer or boolean dtype."""
    return DTYPES[dtype].integer_range


def measured(values: Array) -> Bounds:
    """The tightest bounds of an array."""
    return (int(values.min()), int(values.max())) if values.size else (0, 0)


def _union(*parts: Bounds) -> Bounds:
    return min(low for low, _ in parts), max(high for _, high in parts)


def _converted(x: Bounds | None, dtype: str) -> Bounds:
    if x is not None and dtype == "bool":
        return FALSE if x == FALSE else (0, 1) if x[0] <= 0 <= x[1] else TRUE
    low, high = limits(dtype)
    return x if x is not None and low <= x[0] and x[1] <= high else (low, high)


def _at_corners(function: Callable[[int, int], int]) -> TransferFunction:
    def transfer(x: Bounds, y: Bounds) -> Bounds:
        corners = [function(a, b) for a in x for b in y]
        return min(corners), max(corners)

    return transfer


def _less(x: Bounds, y: Bounds) -> Bounds:
    return int(x[1] < y[0]), int(x[0] < y[1])


def _equal(x: Bounds, y: Bounds) -> Bounds:
    return int(x[0] == x[1] == y[0] == y[1]), int(x[0] <= y[1] and y[0] <= x[1])


def _not(x: Bounds) -> Bounds:
    return 1 - x[1], 1 - x[0]


def _mask(x: Bounds, y: Bounds) -> Bounds | None:
    highs = [high for low, high in (x, y) if low >= 0]
    return (0, min(highs)) if highs else None


_times, _quotient, _shifted = map(_at_corners, (operator.mul, operator.floordiv, operator.rshift))
_TRANSFER_FUNCTIONS: dict[str, TransferFunction] = {
    "add": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "sub": lambda x, y: (x[0] - y[1], x[1] - y[0]),
    "neg": lambda x: (-x[1], -x[0]),
    "abs": lambda x: (max(x[0], -x[1], 0), max(-x[0], x[1])),
    "mul": _times,
    "int_div": lambda x, y: _quotient(x, y) if y[0] > 0 else None,
    "mod": lambda x, y: (0, y[1] - 1) if y[0] > 0 else None,
    "right_shift": lambda x, y: _shifted(x, y) if y[0] >= 0 and y[1] < 64 else None,
    "maximum": lambda x, y: (max(x[0], y[0]), max(x[1], y[1])),
    "minimum": lambda x, y: (min(x[0], y[0]), min(x[1], y[1])),
    "switch": lambda c, x, y: y if c == FALSE else _union(x, y) if c[0] <= 0 <= c[1] else x,
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "le": lambda x, y: _not(_less(y, x)),
    "ge": lambda x, y: _not(_less(x, y)),
    "eq": _equal,
    "neq": lambda x, y: _not(_equal(x, y)),
    "and": _mask,
}
_LOGICAL_TRANSFER_FUNCTIONS = _TRANSFER_FUNCTIONS | {
    "and": _TRANSFER_FUNCTIONS["minimum"],
    "or": _TRANSFER_FUNCTIONS["maximum"],
    "invert": _not,
}


def _elementwise(op: Elemwise, node: Apply) -> TransferFunction | None:
    name, dtypes = op.scalar_op.name, op.operand_dtypes(node)
    if name.startswith("cast_"):
        return lambda x: x
    transfer = (_LOGICAL_TRANSFER_FUNCTIONS if node.outputs[0].dtype == "bool" else _TRANSFER_FUNCTIONS).get(name)
    if transfer is None or any(map(is_float, dtypes)):
        return None
    return lambda *operands: transfer(*map(_converted, operands, dtypes))


def _sum(count: int, is_prefix_sum: bool) -> TransferFunction:
    return lambda x: x and _times(x, (1 if is_prefix_sum else count, count))


def _transfer_function(node: Apply, shapes: Sequence[tuple[int, ...]]) -> TransferFunction | None:
    op = node.op
    if isinstance(op, Elemwise):
        return _elementwise(op, node)
    if isinstance(op, SELECTING):
        return lambda x, *_: x
    if isinstance(op, Concatenate | MakeVector) and node.inputs:
        return _union
    if isinstance(op, Scatter | SetSlice) and not op.add:
        return lambda x, values, *_: _union(x, values)
    if isinstance(op, Iota):
        return lambda length: (0, max(length[1] - 1, 0))
    if isinstance(op, SearchSorted):
        return lambda *_: (0, shapes[0][0])
    if isinstance(op, ArgSort):
        return lambda x: (0, max(shapes[0][op.axis] - 1, 0))
    if isinstance(op, Cumulative) and op.kind == "sum":
        return _sum(shapes[0][op.axis], True)
    if isinstance(op, ArgReduce | Reduce) and (count := math.prod(shapes[0][axis] for axis in op.axes)):
        if isinstance(op, ArgReduce):
            return lambda x: (0, count - 1)
        if op.kind in ("max", "min") or node.inputs[0].dtype == op.dtype == "bool":
            return lambda x: x
        return _sum(count, False) if op.kind == "sum" else None
    return None


def transfer_function(node: Apply, shapes: Sequence[tuple[int, ...]]) -> Callable[..., Bounds]:
    """The bounds of a node's integer result, as a function of those of its inputs, which are None for floats."""
    transfer, dtype = _transfer_function(node, shapes), node.outputs[0].dtype
    return lambda *operands: _converted(transfer(*operands) if transfer else None, dtype)

"""NumPy's indexing, and writing through it with `set_subtensor` and `inc_subtensor`.

An indexing expression is up to three nodes: a Slice, a Gather and a DimShuffle. Its result's tag says how many,
so that a write can undo them one by one and stop at the array that was indexed.
"""

from types import EllipsisType
from typing import Literal, overload

import numpy as np

from symcl.graph.analysis.provenance import derived_from
from symcl.graph.constants import as_size, constant, constant_size
from symcl.graph.core import Constant, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops import indexing as primitive
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.indexing import Gather, Scatter, gather
from symcl.graph.ops.prefix_scans import Cumulative
from symcl.graph.ops.slicing import SetSlice, Slice, slice_operands
from symcl.graph.ops.sorting import SearchSorted
from symcl.graph.ops.views import (
    DimShuffle,
    Extent,
    Iota,
    MakeVector,
    Reshape,
    broadcast,
    dimshuffle,
    extents,
    pad_left,
    reshape,
)
from symcl.tensor import maths
from symcl.tensor.conversion import as_axis, as_integer, as_tensor_variable, checked, holds_variables, sizes_equal
from symcl.tensor.shapes import addbroadcast, flatten, stack, unbroadcast
from symcl.tensor.static_values import integer_entries, made_by_op
from symcl.tensor.typing import Axis, IndexLike, IntLike, TensorLike


def as_index(value: TensorLike) -> Variable:
    """An integer or bool array that is used as an index."""
    if isinstance(value, bool | int):
        return constant(value, "bool" if isinstance(value, bool) else "int64")
    if isinstance(value, list | tuple | range) and not holds_variables(value) and not np.size(value):
        value = np.asarray(value, "int64")
    index = as_tensor_variable(value)
    if is_float(index.dtype):
        raise TypeError(f"An index must be an integer or bool, but got a {index.type}. Cast it with .astype('int64').")
    return index


def flatnonzero(a: TensorLike) -> Variable:
    """The positions of the elements that are not zero, counted row by row."""
    a = as_tensor_variable(a)
    if isinstance(a, Constant):
        return unbroadcast(np.flatnonzero(a.data).astype("int64"), 0)
    marks = cast(cast(flatten(a), "bool"), "int64")
    return SearchSorted("right")(Cumulative(0, "sum")(marks), Iota()(marks.sum()))


@overload
def nonzero(a: TensorLike, return_matrix: Literal[False] = False) -> tuple[Variable, ...]: ...
@overload
def nonzero(a: TensorLike, return_matrix: Literal[True]) -> Variable: ...
@overload
def nonzero(a: TensorLike, return_matrix: bool = False) -> Variable | tuple[Variable, ...]: ...
def nonzero(a: TensorLike, return_matrix: bool = False) -> Variable | tuple[Variable, ...]:
    """The positions of the nonzero elements: a tuple with a vector for each axis, or those as a matrix."""
    a = as_tensor_variable(a)
    if not a.ndim:
        raise ValueError("nonzero needs at least one axis. Flatten the scalar first.")
    rest, positions = flatnonzero(a), []
    for extent in reversed(extents(a)[1:]):
        positions.append(rest % extent)
        rest = rest // extent
    found = [rest, *reversed(positions)]
    return stack(found) if return_matrix else tuple(found)


def nonzero_values(a: TensorLike) -> Variable:
    """The elements that are not zero, as a vector."""
    return subtensor(flatten(a), flatnonzero(a))


def _entries(key: IndexLike, ndim: int) -> list[Variable | slice | EllipsisType | None]:
    """The key as slices, None, index variables and exactly one Ellipsis followed by the slices that it stands for."""
    if isinstance(key, list) and any(item is None or item is ... or isinstance(item, slice) for item in key):
        key = tuple(key)
    entries = [
        item if item is None or item is ... or isinstance(item, slice) else as_index(item)
        for item in (key if isinstance(key, tuple) else (key,))
    ]
    if entries.count(...) > 1:
        raise IndexError("An index can hold only one Ellipsis (...).")
    used = sum(
        item.ndim if isinstance(item, Variable) and item.dtype == "bool" else item is not None and item is not ...
        for item in entries
    )
    if used > ndim:
        raise IndexError(f"Too many indices: the array has {ndim} axes, but {used} were indexed.")
    if ... not in entries:
        entries.append(...)
    after = entries.index(...) + 1
    return entries[:after] + [slice(None)] * (ndim - used) + entries[after:]


def _plain_slice(item: slice, broadcastable: bool) -> slice:
    """The slice with int64 bounds, or with none if it is known to take the whole axis."""
    bounds = [None if b is None else as_integer(b, "A slice bound") for b in (item.start, item.stop, item.step)]
    values = [None if bound is None else constant_size(bound) for bound in bounds]
    if values[2] == 0:
        raise ValueError("The step of a slice cannot be zero.")
    if broadcastable and values.count(None) == bounds.count(None) and range(1)[slice(*values)]:
        return slice(None)
    return slice(*bounds)


def _from_list(x: Variable, items: list[Variable], key: IndexLike) -> Variable | None:
    """Part of a shape, taken while the graph is built so that sizes stay scalar expressions."""
    if isinstance(key, slice):
        if not all(b is None or isinstance(b, int | np.integer) for b in (key.start, key.stop, key.step)):
            return None
        result = MakeVector(x.dtype)(*items[key])
    elif isinstance(key, int | np.integer) and not isinstance(key, bool):
        if not -len(items) <= key < len(items):
            return None  # as in Theano, the error belongs to a call that needs the value
        # The result is a new variable, because it remembers where it came from.
        item = items[key]
        if isinstance(item, Constant):
            result = constant(item.data)
        elif item.owner and made_by_op(item, Extent):
            result = item.owner.op(*item.owner.inputs)
        else:
            result = elementwise("identity", item)
    else:
        return None
    vars(result)["_taken_from"] = (x, key)
    return derived_from(result, x)


def subtensor(x: Variable, key: IndexLike) -> Variable:
    """`x[key]`."""
    items = integer_entries(x)
    listed = None if items is None else _from_list(x, items, key)
    return _select(x, key) if listed is None else listed


def _select(x: Variable, key: IndexLike) -> Variable:
    lengths = extents(x)
    slices: list[slice] = []
    indices: dict[int, Variable] = {}
    order: list[int | str] = []  # of the result's axes that no index array makes: an axis of `x`, or "x"
    index_entries, index_place = [], 0
    for number, item in enumerate(_entries(key, x.ndim)):
        axis = len(slices)
        if item is None:
            order.append("x")
        elif isinstance(item, slice):
            order.append(axis)
            slices.append(_plain_slice(item, x.broadcastable[axis]))
        elif item is not ...:
            index_entries.append(number)
            index_place = len(order)
            for index in _mask_positions(item, lengths, axis) if item.dtype == "bool" else [item]:
                indices[len(slices)] = index
                slices.append(slice(None))

    result, steps = x, 0
    given, bounds = slice_operands(slices, x.ndim)
    if bounds or (not indices and "x" not in order):
        result, steps = Slice(given)(x, *bounds), 1
    if indices:
        result, steps = gather(result, list(indices), list(indices.values())), steps + 1
    rank = result.ndim - (x.ndim - len(indices))
    remaining = iter(range(rank, result.ndim))
    order = ["x" if axis == "x" else next(remaining) for axis in order]
    # As in NumPy, the indices' axes stay in place if the indices are neighbours, and otherwise come first.
    neighbours = bool(indices) and index_entries[-1] - index_entries[0] == len(index_entries) - 1
    place = index_place if neighbours else 0
    final = dimshuffle(result, [*order[:place], *range(rank), *order[place:]])
    final.tag.index_steps = steps + (final is not result)
    return final


def _mask_positions(mask: Variable, lengths: list[Variable], axis: int) -> list[Variable]:
    if not mask.ndim:
        raise TypeError("A bool scalar cannot be an index. Cast it with .astype('int64'), or choose with switch.")
    first, *others = nonzero(mask)
    conditions = [sizes_equal(m, n) for m, n in zip(extents(mask), lengths[axis:])]
    message = f"A mask must have the extents of the axes that it indexes, from axis {axis} on."
    return [checked(first, message, *conditions, index_error=True), *others]


def inc_subtensor(
    x: Variable,
    y: TensorLike,
    inplace: bool = False,
    set_instead_of_inc: bool = False,
    tolerate_inplace_aliasing: bool = False,
) -> Variable:
    """`inc_subtensor(a[key], y)` is a copy of `a` with `y` added to `a[key]`. Repeated indices all count.

    The compiler decides what is written in place, so the two arguments about that have no effect.
    """
    x, values, add = as_tensor_variable(x), as_tensor_variable(y), not set_instead_of_inc
    if source := vars(x).get("_taken_from"):
        x = _select(*source)
    if values.ndim > x.ndim:
        raise TypeError(f"Cannot write values with {values.ndim} axes into a region with {x.ndim}.")
    values = pad_left(cast(values, x.dtype), x.ndim)
    steps: int | None = None  # how many nodes are left to undo, once the indexing expression is reached
    while steps != 0:
        if not x.owner or not made_by_op(x, (Slice, Gather, DimShuffle, Reshape)):
            raise TypeError(f"Expected the result of indexing, as in set_subtensor(a[1:3], values), but got {x}.")
        op, (array, *operands) = x.owner.op, x.owner.inputs
        steps = steps or getattr(x.tag, "index_steps", 1 if isinstance(op, Slice | Gather) else None)
        if isinstance(op, Slice):
            values, add = SetSlice(op.given, add)(array, values, *operands), False
        elif isinstance(op, Gather):
            values, add = Scatter(op.axes, add)(array, values, *operands), False
        elif isinstance(op, DimShuffle):
            values = addbroadcast(values, *(axis for axis, old in enumerate(op.new_order) if old == "x"))
            values = dimshuffle(values, [op.new_order.index(a) if a in op.kept else "x" for a in range(array.ndim)])
            if steps == 1 and getattr(x.tag, "index_steps", 0) == 1:
                values = SetSlice(slice_operands([], array.ndim)[0], add)(array, values)
        else:
            values = reshape(broadcast(values, extents(x)), extents(array))
        x, steps = array, steps and steps - 1
    return values


def set_subtensor(
    x: Variable, y: TensorLike, inplace: bool = False, tolerate_inplace_aliasing: bool = False
) -> Variable:
    """`set_subtensor(a[key], y)` is a copy of `a` with `a[key]` replaced by `y`. Of repeated indices the last wins."""
    return inc_subtensor(x, y, set_instead_of_inc=True)


def apply_index_mode(index: Variable, extent: IntLike, mode: str) -> Variable:
    """The index brought into range if `mode` is "clip" or "wrap"; with "raise", as it is."""
    if mode not in ("raise", "clip", "wrap"):
        raise ValueError(f"mode must be 'raise', 'clip' or 'wrap', but got {mode!r}.")
    if mode == "raise":
        return cast(index, "int8") if index.dtype == "bool" else index
    index, extent = cast(index, "int64"), as_size(extent)
    return index % maths.maximum(extent, 1) if mode == "wrap" else maths.clip(index, 0, extent - 1)


def take(a: TensorLike, indices: TensorLike, axis: Axis | None = None, mode: str = "raise") -> Variable:
    """The elements at `indices` along an axis, or of the flattened array. `mode` may also be "clip" or "wrap"."""
    a = flatten(a) if axis is None else as_tensor_variable(a)
    axis = 0 if axis is None else as_axis(axis, a.ndim)
    index = apply_index_mode(as_index(indices), extents(a)[axis], mode)
    key: tuple[slice | Variable, ...] = (*[slice(None)] * axis, index)
    return _select(a, key)


def take_along_axis(arr: TensorLike, indices: TensorLike, axis: Axis | None = -1) -> Variable:
    """For each line along an axis, the elements at that line's own indices, as `argsort` gives them."""
    arr, index = (
        flatten(arr) if axis is None else as_tensor_variable(arr),
        apply_index_mode(as_index(indices), 0, "raise"),
    )
    if index.ndim != arr.ndim:
        raise ValueError(f"The indices must have the array's rank {arr.ndim}, but have rank {index.ndim}.")
    return primitive.take_along_axis(arr, index, 0 if axis is None else as_axis(axis, arr.ndim))

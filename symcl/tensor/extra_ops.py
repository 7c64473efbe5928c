"""Cumulative sums, repeats, counts, searches and index arithmetic, as in `theano.tensor.extra_ops`."""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar, overload

from symcl.graph.constants import as_size, constant
from symcl.graph.core import Variable
from symcl.graph.ops.indexing import Scatter
from symcl.graph.ops.prefix_scans import Cumulative
from symcl.graph.ops.sorting import ArgSort, SearchSorted
from symcl.graph.ops.views import Iota, element_count, extents, filled_like, pad_left
from symcl.tensor import creation, maths
from symcl.tensor.conversion import (
    as_integer,
    as_shape,
    as_static_int,
    as_tensor_variable,
    checked,
    in_common_dtype,
    sizes_equal,
)
from symcl.tensor.diagonals import fill_diagonal, fill_diagonal_offset
from symcl.tensor.indexing import apply_index_mode, as_index, flatnonzero, take, take_along_axis
from symcl.tensor.maths import cast
from symcl.tensor.shapes import join, shape_padright, slice_axis, squeeze, stack, tile_and_repeat
from symcl.tensor.sorting import argsort, resolve_axis
from symcl.tensor.typing import Axis, DTypeLike, IntLike, ShapeLike, TensorLike

__all__ = [
    "Unique",
    "bartlett",
    "bincount",
    "compress",
    "cpu_contiguous",
    "cumprod",
    "cumsum",
    "diff",
    "fill_diagonal",
    "fill_diagonal_offset",
    "ravel_multi_index",
    "repeat",
    "searchsorted",
    "squeeze",
    "to_one_hot",
    "unique",
    "unravel_index",
]

_Item = TypeVar("_Item")


def _prefix_scan(kind: str, x: TensorLike, axis: Axis | None) -> Variable:
    x, axis = resolve_axis(x, axis)
    return Cumulative(axis, kind)(cast(x, "int64") if x.dtype == "bool" else x)


def cumsum(x: TensorLike, axis: Axis | None = None) -> Variable:
    """The cumulative sum along an axis, or of the flattened array. The dtype stays, but bool gives int64."""
    return _prefix_scan("sum", x, axis)


def cumprod(x: TensorLike, axis: Axis | None = None) -> Variable:
    """The cumulative product along an axis, or of the flattened array. The dtype stays, but bool gives int64."""
    return _prefix_scan("prod", x, axis)


def diff(x: TensorLike, n: IntLike = 1, axis: Axis | None = -1) -> Variable:
    """The differences of neighbours along an axis, taken `n` times."""
    x, axis = resolve_axis(x, axis)
    if (times := as_static_int(n, "n")) < 0:
        raise ValueError(f"The order of a difference cannot be negative, but got {n}.")
    for _ in range(times):
        x = (maths.neq if x.dtype == "bool" else maths.sub)(slice_axis(x, axis, 1), slice_axis(x, axis, None, -1))
    return x


def _vector(value: TensorLike, what: str, integers: bool = False) -> Variable:
    x = as_index(value) if integers else as_tensor_variable(value)
    if x.ndim != 1:
        raise TypeError(f"{what} must be a vector, but got a {x.type}.")
    return x


def repeat(x: TensorLike, repeats: TensorLike, axis: Axis | None = None) -> Variable:
    """Each element repeated along an axis, or in the flattened array. `repeats` is one count, or one for each."""
    x, axis = resolve_axis(x, axis)
    counts = as_index(repeats)
    if counts.broadcastable in ((), (True,)):
        ones = [as_size(1)] * x.ndim
        return tile_and_repeat(x, ones, [*ones[:axis], as_integer(squeeze(counts)), *ones[axis + 1 :]])
    counts = cast(_vector(counts, "repeats"), "int64")
    message = f"repeat needs one count for each position along axis {axis}, and none may be negative."
    counts = checked(counts, message, sizes_equal(extents(counts)[0], extents(x)[axis]), (counts >= 0).all())
    return take(x, SearchSorted("right")(cumsum(counts), Iota()(counts.sum())), axis)


def compress(condition: TensorLike, x: TensorLike, axis: Axis | None = None) -> Variable:
    """The positions along an axis, or of the flattened array, at which a vector is not zero."""
    return take(x, flatnonzero(_vector(condition, "The condition")), axis)


def choose(a: TensorLike, choices: TensorLike, out: None = None, mode: str = "raise") -> Variable:
    """For each element of `a`, the element at the same place of the choice with that number."""
    if out is not None:
        raise TypeError("A symbolic function cannot write into `out`. Use its result.")
    if isinstance(choices, list | tuple):
        options = [as_tensor_variable(choice) for choice in choices]
        model = maths.add(*(filled_like(option, 0, "int8") for option in options))
        choices = stack([maths.second(model, option) for option in options])
    choices, index = as_tensor_variable(choices), as_index(a)
    count, *lengths = extents(choices)
    index = apply_index_mode(index, count, mode)
    if mode == "raise":
        index = maths.switch(index < 0, count, cast(index, "int64"))  # a negative number is out of range too
    coordinates = [
        shape_padright(constant([0]) if flag else Iota()(n), len(lengths) - 1 - axis)
        for axis, (n, flag) in enumerate(zip(lengths, choices.broadcastable[1:]))
    ]
    return choices[(index, *coordinates)]


def bincount(
    x: TensorLike, weights: TensorLike | None = None, minlength: IntLike | None = None, assert_nonneg: bool = False
) -> Variable:
    """How often each of 0, 1, ... occurs in a vector, or the sum of its weights. Negative values are always refused."""
    x = _vector(x, "The input of bincount", integers=True)
    values = cast(x, "int64")
    values = checked(values, "bincount cannot count negative values.", (values >= 0).all())
    length = join(0, values + 1, stack([as_integer(0 if minlength is None else minlength)])).max()
    amounts = constant([1], "int64") if weights is None else _vector(weights, "The weights")
    if weights is not None:
        amounts = cast(amounts, "int64") if amounts.dtype == "bool" else amounts
        message = "bincount needs one weight for each value."
        amounts = checked(amounts, message, sizes_equal(extents(amounts)[0], extents(x)[0]))
    return Scatter((0,), add=True)(creation.zeros([length], amounts.dtype), amounts, values)


def searchsorted(x: TensorLike, v: TensorLike, side: str = "left", sorter: TensorLike | None = None) -> Variable:
    """Where each value of `v` would go in the sorted vector `x`, or in `x[sorter]`."""
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', but got {side!r}.")
    x = _vector(x, "The sorted array")
    return SearchSorted(side)(*in_common_dtype([x if sorter is None else take(x, sorter), v]))


def to_one_hot(y: TensorLike, nb_class: IntLike, dtype: DTypeLike | None = None) -> Variable:
    """Rows of `nb_class` zeros with a one at each label of `y`, by default of floatX. A bad label is an IndexError."""
    classes = Iota()(as_integer(nb_class, "nb_class"))
    return cast(maths.eq(shape_padright(take(classes, y)), classes), "floatX" if dtype is None else dtype)


@overload
def unique(
    x: TensorLike,
    return_index: Literal[False] = False,
    return_inverse: Literal[False] = False,
    return_counts: Literal[False] = False,
    axis: Axis | None = None,
) -> Variable: ...
@overload
def unique(
    x: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Axis | None = None,
) -> list[Variable]: ...
def unique(
    x: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Axis | None = None,
) -> Variable | list[Variable]:
    """The distinct elements in order, or the distinct slices along an axis. Each NaN counts as distinct.

    The flags add, in a list: where each first occurs, the positions that rebuild the input, and how often each occurs.
    """
    x, axis = resolve_axis(x, axis)
    rows = x.dimshuffle(axis, *(a for a in range(x.ndim) if a != axis))
    rows = rows.flatten(2) if x.ndim > 1 else shape_padright(rows)
    count = extents(rows)[0]
    order = ArgSort(0)(x) if x.ndim == 1 else _row_order(rows)
    ordered = rows[order]
    is_first = join(0, constant([True]), maths.neq(ordered[1:], ordered[:-1]).any(1))[:count]
    starts = flatnonzero(is_first)
    results = [take(x, order[starts], axis)]
    if return_index:
        results.append(order[starts])
    if return_inverse:
        results.append((cumsum(is_first) - 1)[ArgSort(0)(order)])
    if return_counts:
        results.append(diff(join(0, starts, stack([count]))))
    return results if len(results) > 1 else results[0]


def _row_order(rows: Variable) -> Variable:
    """The stable lexicographic order of a matrix's rows, from comparing every pair at their first difference."""
    count = extents(rows)[0]
    rows = join(1, rows, creation.zeros((count, 1), rows.dtype))  # so that there is a column to look at
    left, right = rows.dimshuffle(0, "x", 1), rows.dimshuffle("x", 0, 1)
    less = (right < left) | (maths.isnan(left) & ~maths.isnan(right))
    more = (right > left) | (maths.isnan(right) & ~maths.isnan(left))
    return ArgSort(0)((less.any(2) & (~more.any(2) | (less.argmax(2) < more.argmax(2)))).sum(1))


class Unique:
    """Theano's class for `unique`: `Unique(return_counts=True)(x)`."""

    def __init__(
        self,
        return_index: bool = False,
        return_inverse: bool = False,
        return_counts: bool = False,
        axis: Axis | None = None,
    ) -> None:
        self._options = (return_index, return_inverse, return_counts, axis)

    def __call__(self, x: TensorLike) -> Any:
        """`unique` of `x`."""
        return unique(x, *self._options)


def _in_order(items: Iterable[_Item], order: str) -> list[_Item]:
    if order not in ("C", "F"):
        raise ValueError(f"order must be 'C' or 'F', but got {order!r}.")
    return list(items)[:: 1 if order == "C" else -1]


def unravel_index(
    indices: TensorLike, dims: ShapeLike, order: str = "C", ndim: int | None = None
) -> tuple[Variable, ...]:
    """Flat positions in an array of shape `dims`, as one array of coordinates for each axis."""
    rest, lengths = cast(as_index(indices), "int64"), _in_order(as_shape(dims, ndim), order)
    inside = ((rest >= 0) & (rest < element_count(lengths))).all()
    rest = checked(rest, "unravel_index got a position outside the array.", inside)
    coordinates = []
    for length in reversed(lengths):
        coordinates.append(rest % length)
        rest = rest // length
    return tuple(_in_order(reversed(coordinates), order))


def ravel_multi_index(
    multi_index: Iterable[TensorLike], dims: ShapeLike, mode: str = "raise", order: str = "C"
) -> Variable:
    """One array of coordinates for each axis of an array of shape `dims`, as flat positions."""
    coordinates = [cast(as_index(index), "int64") for index in multi_index]
    position = as_size(0)
    for index, length in _in_order(zip(coordinates, as_shape(dims, len(coordinates))), order):
        if mode == "raise":
            inside = ((index >= 0) & (index < length)).all()
            index = checked(index, "ravel_multi_index got a coordinate outside the array.", inside)
        position = position * length + apply_index_mode(index, length, mode)
    return position


def bartlett(M: IntLike) -> Variable:
    """The triangular window of `M` points, as float64."""
    count = as_integer(M, "M")
    last = cast(count - 1, "float64")
    return maths.switch(last > 0, 1 - abs(2 * Iota()(count) - last) / last, 1)


def cpu_contiguous(x: TensorLike) -> Variable:
    """`x` itself: the compiler chooses layouts."""
    return as_tensor_variable(x)


def permute_row_elements(x: TensorLike, y: TensorLike, inverse: IntLike = 0) -> Variable:
    """Each row of `x` (its last axis) rearranged by the permutation in the matching row of `y`, or by its inverse."""
    x, y = as_tensor_variable(x), as_index(y)
    y = inverse_permutation(y) if as_static_int(inverse, "inverse") else y
    ndim = max(x.ndim, y.ndim)
    return take_along_axis(pad_left(x, ndim), pad_left(y, ndim), -1)


def inverse_permutation(perm: TensorLike) -> Variable:
    """The inverse of each permutation along the last axis."""
    perm = as_index(perm)
    return cast(argsort(perm), perm.dtype)

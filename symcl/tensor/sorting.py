"""Sorting and selecting the largest elements."""

from symcl.graph.core import Variable
from symcl.graph.dtypes import INTEGER_DTYPES, dtype_name
from symcl.graph.ops.indexing import take_along_axis
from symcl.graph.ops.sorting import ArgSort
from symcl.graph.ops.views import extents, rebroadcast
from symcl.tensor import maths
from symcl.tensor.conversion import as_axis, as_integer, as_tensor_variable, checked
from symcl.tensor.shapes import flatten, flip, slice_axis
from symcl.tensor.static_values import known_value
from symcl.tensor.typing import Axis, DTypeLike, IntLike, TensorLike


def resolve_axis(x: TensorLike, axis: Axis | None) -> tuple[Variable, int]:
    """An array and one of its axes, where None means the only axis of the flattened array."""
    x = as_tensor_variable(x)
    return (flatten(x), 0) if axis is None else (x, as_axis(axis, x.ndim))


def argsort(a: TensorLike, axis: Axis | None = -1, kind: str | None = "quicksort", order: None = None) -> Variable:
    """The positions that sort an axis. Every `kind` gives a stable sort, with NaN last."""
    if kind not in (None, "quicksort", "mergesort", "heapsort", "stable") or order:
        raise ValueError(f"Expected one of NumPy's kinds of sort and no order, but got {kind!r} and {order!r}.")
    a, axis = resolve_axis(a, axis)
    return ArgSort(axis)(a)


def sort(a: TensorLike, axis: Axis | None = -1, kind: str | None = "quicksort", order: None = None) -> Variable:
    """`a` in ascending order along an axis, with NaN last."""
    a, axis = resolve_axis(a, axis)
    return rebroadcast(take_along_axis(a, argsort(a, axis, kind, order), axis), a.broadcastable)


def topk_and_argtopk(
    x: TensorLike, kth: IntLike, axis: Axis | None = -1, sorted: bool = True, idx_dtype: DTypeLike = "int64"
) -> tuple[Variable, Variable]:
    """The `kth` largest elements along an axis (the `-kth` smallest if it is negative), and their positions.

    The most extreme comes first, whatever `sorted` says, and of equal elements the earliest. NaN counts as largest.
    """
    if dtype_name(idx_dtype) not in INTEGER_DTYPES:
        raise TypeError(f"idx_dtype must be an integer dtype, but got {idx_dtype}.")
    x, axis = resolve_axis(x, axis)
    k, extent = as_integer(kth, "kth"), extents(x)[axis]
    ascending = ArgSort(axis)(x)
    descending = extent - 1 - flip(ArgSort(axis)(flip(x, axis)), axis)
    known = known_value(k)
    ranked = maths.switch(k > 0, descending, ascending) if known is None else descending if known > 0 else ascending
    count = as_integer(abs(k))
    ranked = checked(ranked, f"topk cannot take more elements than axis {axis} has.", count <= extent)
    positions = slice_axis(ranked, axis, None, count)
    return take_along_axis(x, positions, axis), maths.cast(positions, idx_dtype)


def topk(
    x: TensorLike, kth: IntLike, axis: Axis | None = -1, sorted: bool = True, idx_dtype: DTypeLike = "int64"
) -> Variable:
    """The elements that `topk_and_argtopk` finds."""
    return topk_and_argtopk(x, kth, axis, sorted, idx_dtype)[0]


def argtopk(
    x: TensorLike, kth: IntLike, axis: Axis | None = -1, sorted: bool = True, idx_dtype: DTypeLike = "int64"
) -> Variable:
    """The positions that `topk_and_argtopk` finds."""
    return topk_and_argtopk(x, kth, axis, sorted, idx_dtype)[1]

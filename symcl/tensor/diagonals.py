"""Functions that read and write diagonals."""

from symcl.graph.core import Variable
from symcl.graph.ops.indexing import gather
from symcl.graph.ops.views import Iota, extents, rebroadcast
from symcl.tensor import maths
from symcl.tensor.conversion import as_axis_list, as_integer, as_tensor_variable, checked, sizes_equal
from symcl.tensor.creation import eye, zeros
from symcl.tensor.indexing import set_subtensor
from symcl.tensor.shapes import moveaxis
from symcl.tensor.typing import Axis, IntLike, TensorLike


def diagonal(a: TensorLike, offset: IntLike = 0, axis1: Axis = 0, axis2: Axis = 1) -> Variable:
    """The elements at (i, i + offset) of two axes, along a new last axis."""
    a = as_tensor_variable(a)
    if a.ndim < 2:
        raise ValueError(f"A diagonal needs at least 2 axes, but got a {a.type}.")
    axes, offset = as_axis_list([axis1, axis2], a.ndim), as_integer(offset, "The offset")
    starts = [as_integer(maths.maximum(start, 0)) for start in (-offset, offset)]
    steps = Iota()(maths.minimum(*(extents(a)[axis] - start for axis, start in zip(axes, starts))))
    pairs = sorted(zip(axes, starts), key=lambda pair: pair[0])
    return moveaxis(gather(a, sorted(axes), [steps + start for _, start in pairs]), 0, -1)


def trace(a: TensorLike, offset: IntLike = 0, axis1: Axis = 0, axis2: Axis = 1) -> Variable:
    """The sum of `diagonal`."""
    return diagonal(a, offset, axis1, axis2).sum(-1)


def diag(v: TensorLike, k: IntLike = 0) -> Variable:
    """A square matrix with a vector on diagonal `k`, or diagonal `k` of a matrix."""
    v = as_tensor_variable(v)
    if v.ndim != 1:
        return diagonal(v, k)
    size = extents(v)[0] + abs(as_integer(k, "A diagonal"))
    return set_subtensor(diagonal(zeros((size, size), v.dtype), k), v)


def _fill_value(a: Variable, val: TensorLike) -> Variable:
    value = as_tensor_variable(val)
    if value.ndim:
        raise TypeError(f"A diagonal is filled with a scalar, but got a {value.type}.")
    return maths.cast(value, a.dtype)


def fill_diagonal_offset(a: TensorLike, val: TensorLike, offset: IntLike) -> Variable:
    """A copy of a matrix with a scalar all along diagonal `offset`."""
    a = as_tensor_variable(a)
    if a.ndim != 2:
        raise TypeError(f"fill_diagonal_offset needs a matrix, but got a {a.type}.")
    rows, columns = extents(a)
    return rebroadcast(maths.switch(eye(rows, columns, offset, "bool"), _fill_value(a, val), a), a.broadcastable)


def fill_diagonal(a: TensorLike, val: TensorLike) -> Variable:
    """A copy of `a` with a scalar wherever all indices are equal. Above rank 2, all extents must be equal."""
    a = as_tensor_variable(a)
    if a.ndim <= 2:
        return fill_diagonal_offset(a, val, 0)
    first, *others = extents(a)
    a = checked(a, "fill_diagonal needs equal extents above rank 2.", *(sizes_equal(first, n) for n in others))
    return set_subtensor(a[(Iota()(first),) * a.ndim], _fill_value(a, val))

"""Arrays made from sizes: constant fills, ranges, and triangular and diagonal masks."""

from typing import overload

import numpy as np

from symcl.graph.analysis.provenance import derived_from
from symcl.graph.constants import constant
from symcl.graph.core import Variable
from symcl.graph.dtypes import dtype_name, is_float, upcast
from symcl.graph.ops.views import Iota, broadcast, extents, filled_like
from symcl.tensor import maths
from symcl.tensor.conversion import as_integer, as_shape, as_tensor_variable, checked
from symcl.tensor.maths import cast
from symcl.tensor.static_values import known_value
from symcl.tensor.typing import DTypeLike, IntLike, ShapeLike, TensorLike


def _or_floatx(dtype: DTypeLike | None) -> str:
    return dtype_name("floatX" if dtype is None else dtype)


def alloc(value: TensorLike, *shape: IntLike) -> Variable:
    """`value` broadcast to the given extents. An extent that is the constant 1 is broadcastable."""
    return broadcast(as_tensor_variable(value), as_shape(shape))


def zeros(shape: ShapeLike, dtype: DTypeLike | None = None) -> Variable:
    """An array of zeros, by default of floatX."""
    return broadcast(constant(0, _or_floatx(dtype)), as_shape(shape))


def ones(shape: ShapeLike, dtype: DTypeLike | None = None) -> Variable:
    """An array of ones, by default of floatX."""
    return broadcast(constant(1, _or_floatx(dtype)), as_shape(shape))


def _filled_like(model: TensorLike, value: int, dtype: DTypeLike | None) -> Variable:
    model = as_tensor_variable(model)
    return derived_from(filled_like(model, value, None if dtype is None else dtype_name(dtype)), model)


def zeros_like(model: TensorLike, dtype: DTypeLike | None = None, opt: bool = False) -> Variable:
    """Zeros with the shape, broadcast pattern and, by default, dtype of `model`. `opt` has no effect."""
    return _filled_like(model, 0, dtype)


def ones_like(model: TensorLike, dtype: DTypeLike | None = None, opt: bool = False) -> Variable:
    """Ones with the shape, broadcast pattern and, by default, dtype of `model`. `opt` has no effect."""
    return _filled_like(model, 1, dtype)


def arange(
    start: TensorLike, stop: TensorLike | None = None, step: TensorLike = 1, dtype: DTypeLike | None = None
) -> Variable:
    """The values from `start` up to but without `stop`, `step` apart. Integer arguments give int64."""
    given = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = bounds = [as_tensor_variable(bound) for bound in given]
    if any(bound.ndim for bound in bounds):
        raise TypeError(f"arange takes scalars, but got ranks {[bound.ndim for bound in bounds]}.")
    if known_value(step) == 0:
        raise ValueError("The step of a range cannot be zero.")
    from_zero, by_one = known_value(start) == 0, known_value(step) == 1
    if any(is_float(bound.dtype) for bound in bounds):
        dtype = dtype_name(dtype or upcast(*(bound.dtype for bound in bounds)))
        # Python floats count at their full precision, so that the length is NumPy's whatever floatX is.
        exact = [cast(np.float64(v) if isinstance(v, float) else v, "float64") for v in given]
        count = cast(maths.ceil((exact[1] - exact[0]) / exact[2]), "int64")
        working = upcast(dtype, "float32")
        start, step = (cast(v if isinstance(g, float) else g, working) for v, g in zip(exact[::2], given[::2]))
    else:
        dtype, working = dtype_name(dtype or "int64"), "int64"
        start, stop, step = map(as_integer, bounds)
        span = stop if from_zero else stop - start
        count = span if by_one else maths.switch(step, -(-span // step), 0)
    values = checked(Iota()(as_integer(count)), "The step of a range cannot be zero.", maths.neq(step, 0))
    values = cast(values, working) if by_one else cast(values, working) * step
    return cast(values if from_zero else values + start, dtype)


def _diagonal_numbers(rows: IntLike, columns: IntLike | None) -> Variable:
    """For each place of a matrix, the number of the diagonal that it lies on."""
    sizes = [as_integer(rows), as_integer(rows if columns is None else columns)]
    numbers = Iota()(sizes[1]).dimshuffle("x", 0) - Iota()(sizes[0]).dimshuffle(0, "x")
    return checked(numbers, "A matrix cannot have a negative number of rows or columns.", *(n >= 0 for n in sizes))


def eye(n: IntLike, m: IntLike | None = None, k: IntLike = 0, dtype: DTypeLike | None = None) -> Variable:
    """An `n` by `m` matrix with ones on diagonal `k` and zeros elsewhere."""
    return cast(maths.eq(_diagonal_numbers(n, m), as_integer(k, "A diagonal")), _or_floatx(dtype))


def identity_like(x: TensorLike) -> Variable:
    """`eye` with the shape and dtype of a matrix."""
    x = as_tensor_variable(x)
    if x.ndim != 2:
        raise TypeError(f"identity_like needs a matrix, but got a {x.type}.")
    rows, columns = extents(x)
    return eye(rows, columns, dtype=x.dtype)


def tri(N: IntLike, M: IntLike | None = None, k: IntLike = 0, dtype: DTypeLike | None = None) -> Variable:
    """An `N` by `M` matrix with ones on and below diagonal `k` and zeros above."""
    return cast(_diagonal_numbers(N, M) <= as_integer(k, "A diagonal"), _or_floatx(dtype))


def _triangle(m: TensorLike, k: IntLike, lower: bool) -> Variable:
    m = as_tensor_variable(m)
    if m.ndim < 2:
        raise TypeError(f"A triangle needs at least 2 axes, but got a {m.type}.")
    numbers, k = _diagonal_numbers(*extents(m)[-2:]), as_integer(k, "A diagonal")
    return maths.switch(numbers <= k if lower else numbers >= k, m, constant(0, m.dtype))


def tril(m: TensorLike, k: IntLike = 0) -> Variable:
    """`m` with zeros above diagonal `k` of its last two axes."""
    return _triangle(m, k, lower=True)


def triu(m: TensorLike, k: IntLike = 0) -> Variable:
    """`m` with zeros below diagonal `k` of its last two axes."""
    return _triangle(m, k, lower=False)


class _MeshGrid:
    """Coordinate arrays from slices, as in `mgrid[0:3, 0:5]`. Those of `ogrid` are left to broadcast."""

    def __init__(self, dense: bool) -> None:
        self._dense = dense

    @overload
    def __getitem__(self, key: slice) -> Variable: ...
    @overload
    def __getitem__(self, key: tuple[slice, ...]) -> list[Variable]: ...
    def __getitem__(self, key: slice | tuple[slice, ...]) -> Variable | list[Variable]:
        slices = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(s, slice) and s.stop is not None and not isinstance(s.step, complex) for s in slices):
            raise TypeError(f"A grid takes slices with a stop and a real step, but got {key}.")
        lines = [arange(0 if s.start is None else s.start, s.stop, 1 if s.step is None else s.step) for s in slices]
        axes = range(len(lines))
        grids = [line.dimshuffle([0 if a == axis else "x" for a in axes]) for axis, line in enumerate(lines)]
        if self._dense:
            grids = [broadcast(grid, [extents(line)[0] for line in lines]) for grid in grids]
        return grids if isinstance(key, tuple) else grids[0]


mgrid, ogrid = _MeshGrid(dense=True), _MeshGrid(dense=False)

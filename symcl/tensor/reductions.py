"""Sums, extremes and statistics over any axes."""

from symcl.graph.core import Variable
from symcl.graph.dtypes import dtype_name, is_float, is_narrow_float, sum_dtype, upcast, widened_dtype
from symcl.graph.ops.elementwise import cast
from symcl.graph.ops.reductions import ArgReduce, Moments, Reduce
from symcl.graph.ops.views import element_count, extents, restore_axes
from symcl.tensor import maths
from symcl.tensor.conversion import as_axes, as_tensor_variable, widened
from symcl.tensor.static_values import integer_entries
from symcl.tensor.typing import Axes, DTypeLike, TensorLike


def as_real(value: TensorLike) -> Variable:
    """The value as a variable of floats, where integers become float64 as statistics have them."""
    x = as_tensor_variable(value)
    return x if is_float(x.dtype) else cast(x, "float64")


def _count(x: Variable, axes: tuple[int, ...], dtype: str) -> Variable:
    lengths = extents(x)
    return cast(element_count(lengths[axis] for axis in axes), dtype)


def _with_keepdims(result: Variable, axes: tuple[int, ...], keepdims: bool) -> Variable:
    return restore_axes(result, axes) if keepdims else result


def _default_accumulator(dtype: str) -> str:
    if is_narrow_float(dtype):
        return widened_dtype(dtype)
    return "float64" if is_float(dtype) else sum_dtype(dtype)


def _accumulate(
    kind: str,
    input: TensorLike,
    axis: Axes | None,
    dtype: DTypeLike | None,
    keepdims: bool,
    acc_dtype: DTypeLike | None,
) -> Variable:
    x = as_tensor_variable(input)
    axes = as_axes(axis, x.ndim)
    dtype = sum_dtype(x.dtype) if dtype is None else dtype_name(dtype)
    if acc_dtype is None:
        accumulator = _default_accumulator(x.dtype)
        if is_float(dtype) and (dtype == "float64" or (kind == "prod" and not is_float(x.dtype))):
            accumulator = "float64"
    else:
        accumulator = dtype_name(acc_dtype)
        if upcast(x.dtype, accumulator) != accumulator and (is_float(x.dtype) or not is_float(accumulator)):
            raise TypeError(f"acc_dtype={accumulator} cannot hold the {x.dtype} input. Widen it, or cast the input.")
    return _reduce(kind, x, axes, dtype, accumulator, keepdims)


def _reduce(kind: str, x: Variable, axes: tuple[int, ...], dtype: str, accumulator: str, keepdims: bool) -> Variable:
    if not axes:
        return maths.tensor_copy(x) if x.dtype == dtype else cast(x, dtype)
    if (items := integer_entries(x)) and accumulator == "int64":
        # Arithmetic on a shape stays scalar arithmetic, which the host follows symbolically.
        combine = {"sum": maths.add, "prod": maths.mul, "max": maths.largest, "min": maths.smallest}[kind]
        return _with_keepdims(cast(combine(*(cast(n, "int64") for n in items)), dtype), axes, keepdims)
    return _with_keepdims(Reduce(axes, kind, dtype, accumulator)(x), axes, keepdims)


def sum(
    input: TensorLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    acc_dtype: DTypeLike | None = None,
) -> Variable:
    """The sum. Integers give 64 bits, and float32 is added as accurately as float64 unless `acc_dtype` is set."""
    return _accumulate("sum", input, axis, dtype, keepdims, acc_dtype)


def prod(
    input: TensorLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    acc_dtype: DTypeLike | None = None,
    no_zeros_in_input: bool = False,
) -> Variable:
    """The product, with the dtypes of `sum`. Its gradient is right at zeros, whatever `no_zeros_in_input` says."""
    return _accumulate("prod", input, axis, dtype, keepdims, acc_dtype)


def mean(
    input: TensorLike,
    axis: Axes | None = None,
    dtype: DTypeLike | None = None,
    op: bool = False,
    keepdims: bool = False,
    acc_dtype: DTypeLike | None = None,
) -> Variable:
    """The mean. Integers give float64 unless `dtype` names another float. `op` has no effect."""
    x = as_tensor_variable(input)
    wanted = x.dtype if dtype is None else dtype_name(dtype)
    wanted = wanted if is_float(wanted) else "float64"
    working = widened_dtype(wanted)
    total = sum(x, axis, working, keepdims, acc_dtype)
    return cast(total / _count(x, as_axes(axis, x.ndim), working), wanted)


def var(
    input: TensorLike, axis: Axes | None = None, ddof: TensorLike = 0, keepdims: bool = False, corrected: bool = False
) -> Variable:
    """The variance, with `count - ddof` as divisor. It is computed stably, whatever `corrected` says."""
    if isinstance(ddof, bool):
        raise ValueError("The third argument is ddof, but got a bool. Pass keepdims by name.")
    stored = as_real(input)
    x, axes = widened(stored), as_axes(axis, stored.ndim)
    result = Moments(axes)(x)[1] if axes else maths.sqr(x - x)
    if isinstance(ddof, Variable) or ddof:
        count = _count(x, axes, x.dtype)
        result = result * (count / maths.maximum(count - maths.cast(ddof, count.dtype), 0))
    return _with_keepdims(cast(result, stored.dtype), axes, keepdims)


def std(
    input: TensorLike, axis: Axes | None = None, ddof: TensorLike = 0, keepdims: bool = False, corrected: bool = False
) -> Variable:
    """The square root of `var`."""
    x = as_real(input)
    return cast(maths.sqrt(var(widened(x), axis, ddof, keepdims, corrected)), x.dtype)


def _reduce_exactly(kind: str, x: Variable, axis: Axes | None, keepdims: bool) -> Variable:
    return _reduce(kind, x, as_axes(axis, x.ndim), x.dtype, x.dtype, keepdims)


def max(x: TensorLike, axis: Axes | None = None, keepdims: bool = False) -> Variable:
    """The largest element, or NaN if there is one. Every element that ties gets the whole gradient."""
    return _reduce_exactly("max", as_tensor_variable(x), axis, keepdims)


def min(x: TensorLike, axis: Axes | None = None, keepdims: bool = False) -> Variable:
    """The smallest element, or NaN if there is one. Every element that ties gets the whole gradient."""
    return _reduce_exactly("min", as_tensor_variable(x), axis, keepdims)


def any(x: TensorLike, axis: Axes | None = None, keepdims: bool = False) -> Variable:
    """Whether some element is not zero."""
    return _reduce_exactly("sum", maths.cast(x, "bool"), axis, keepdims)


def all(x: TensorLike, axis: Axes | None = None, keepdims: bool = False) -> Variable:
    """Whether no element is zero."""
    return _reduce_exactly("prod", maths.cast(x, "bool"), axis, keepdims)


def _arg_reduce(kind: str, x: TensorLike, axis: Axes | None, keepdims: bool) -> Variable:
    x = as_tensor_variable(x)
    axes = as_axes(axis, x.ndim)
    if not axes:
        return ArgReduce((0,), kind)(restore_axes(x, [0]))
    return _with_keepdims(ArgReduce(axes, kind)(x), axes, keepdims)


def argmax(x: TensorLike, axis: Axes | None = None, keepdims: bool = False) -> Variable:
    """The position of the first largest element, counted row by row if there are several axes."""
    return _arg_reduce("max", x, axis, keepdims)


def argmin(x: TensorLike, axis: Axes | None = None, keepdims: bool = False) -> Variable:
    """The position of the first smallest element, counted row by row if there are several axes."""
    return _arg_reduce("min", x, axis, keepdims)


def max_and_argmax(a: TensorLike, axis: Axes | None = None, keepdims: bool = False) -> list[Variable]:
    """`max` and `argmax`."""
    return [max(a, axis, keepdims), argmax(a, axis, keepdims)]


def ptp(a: TensorLike, axis: Axes | None = None) -> Variable:
    """The largest element minus the smallest."""
    return max(a, axis) - min(a, axis)


def norm(x: TensorLike, L: float | Variable, axis: Axes | None = None, keepdims: bool = False) -> Variable:
    """The vector norm of order `L`, which may be 0 (the number of nonzero elements) or infinite."""
    x = as_real(x)
    if is_narrow_float(x.dtype):
        return cast(norm(widened(x), L, axis, keepdims), x.dtype)
    if not isinstance(L, Variable):
        if L == 0:
            return sum(maths.neq(x, 0), axis, x.dtype, keepdims)
        if abs(L) == float("inf"):
            return (max if L > 0 else min)(abs(x), axis, keepdims)
        if L == 1:
            return sum(abs(x), axis, keepdims=keepdims)
        if L == 2:
            return maths.sqrt(sum(maths.sqr(x), axis, keepdims=keepdims))
    order = maths.cast(L, x.dtype)
    return sum(abs(x) ** order, axis, keepdims=keepdims) ** maths.inv(order)


def allclose(
    a: TensorLike, b: TensorLike, rtol: TensorLike = 1e-05, atol: TensorLike = 1e-08, equal_nan: bool = False
) -> Variable:
    """Whether `isclose` holds everywhere."""
    return all(maths.isclose(a, b, rtol, atol, equal_nan))

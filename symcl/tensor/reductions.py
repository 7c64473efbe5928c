"""Sums, extremes and statistics over any axes."""

from typing import Any

from symcl.graph.core import Variable
from symcl.graph.dtypes import dtype_name, is_float, upcast
from symcl.graph.ops.elementwise import cast
from symcl.graph.ops.reductions import ArgReduce, Moments, Reduce
from symcl.graph.ops.views import element_count, extents, restore_axes
from symcl.tensor import maths
from symcl.tensor.conversion import as_axes, as_tensor_variable
from symcl.tensor.known import listed_integers


def as_real(value: Any) -> Variable:
    """The value as a variable of floats, where integers become float64 as statistics have them."""
    x = as_tensor_variable(value)
    return x if is_float(x.dtype) else cast(x, "float64")


def _widened(x: Variable) -> Variable:
    """float16 is only for storage: the square of 256 is beyond it."""
    return cast(x, upcast(x.dtype, "float32"))


def _count(x: Variable, axes: tuple[int, ...], dtype: str) -> Variable:
    lengths = extents(x)
    return cast(element_count(lengths[axis] for axis in axes), dtype)


def _kept(result: Variable, axes: tuple[int, ...], keepdims: bool) -> Variable:
    return restore_axes(result, axes) if keepdims else result


def _total_dtype(dtype: str) -> str:
    return dtype if is_float(dtype) else "uint64" if dtype.startswith("u") else "int64"


def _accumulate(kind: str, input: Any, axis: Any, dtype: Any, keepdims: bool, acc_dtype: Any) -> Variable:
    x = as_tensor_variable(input)
    axes = as_axes(axis, x.ndim)
    dtype = _total_dtype(x.dtype) if dtype is None else dtype_name(dtype)
    if acc_dtype is None:
        accumulator = {"float16": "float32", "float32": "float64"}.get(x.dtype, _total_dtype(x.dtype))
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
    if (items := listed_integers(x)) and accumulator == "int64":
        # Arithmetic on a shape stays scalar arithmetic, which the host follows symbolically.
        combine = {"sum": maths.add, "prod": maths.mul, "max": maths.largest, "min": maths.smallest}[kind]
        return _kept(cast(combine(*(cast(n, "int64") for n in items)), dtype), axes, keepdims)
    return _kept(Reduce(axes, kind, dtype, accumulator)(x), axes, keepdims)


def sum(input: Any, axis: Any = None, dtype: Any = None, keepdims: bool = False, acc_dtype: Any = None) -> Variable:
    """The sum. Integers give 64 bits, and float32 is accumulated as accurately as float64 unless `acc_dtype` is set."""
    return _accumulate("sum", input, axis, dtype, keepdims, acc_dtype)


def prod(
    input: Any,
    axis: Any = None,
    dtype: Any = None,
    keepdims: bool = False,
    acc_dtype: Any = None,
    no_zeros_in_input: bool = False,
) -> Variable:
    """The product, with the dtypes of `sum`. Its gradient is right at zeros, whatever `no_zeros_in_input` says."""
    return _accumulate("prod", input, axis, dtype, keepdims, acc_dtype)


def mean(
    input: Any, axis: Any = None, dtype: Any = None, op: bool = False, keepdims: bool = False, acc_dtype: Any = None
) -> Variable:
    """The mean. Integers give float64 unless `dtype` names another float. `op` has no effect."""
    x = as_tensor_variable(input)
    wanted = x.dtype if dtype is None else dtype_name(dtype)
    wanted = wanted if is_float(wanted) else "float64"
    working = upcast(wanted, "float32")
    total = sum(x, axis, working, keepdims, acc_dtype)
    return cast(total / _count(x, as_axes(axis, x.ndim), working), wanted)


def var(input: Any, axis: Any = None, ddof: Any = 0, keepdims: bool = False, corrected: bool = False) -> Variable:
    """The variance, with `count - ddof` as divisor. It is computed stably, whatever `corrected` says."""
    if isinstance(ddof, bool):
        raise ValueError("The third argument is ddof, but got a bool. Pass keepdims by name.")
    stored = as_real(input)
    x, axes = _widened(stored), as_axes(axis, stored.ndim)
    result = Moments(axes)(x)[1] if axes else maths.sqr(x - x)
    if isinstance(ddof, Variable) or ddof:
        count = _count(x, axes, x.dtype)
        result = result * (count / maths.maximum(count - maths.cast(ddof, count.dtype), 0))
    return _kept(cast(result, stored.dtype), axes, keepdims)


def std(input: Any, axis: Any = None, ddof: Any = 0, keepdims: bool = False, corrected: bool = False) -> Variable:
    """The square root of `var`."""
    x = as_real(input)
    return cast(maths.sqrt(var(_widened(x), axis, ddof, keepdims, corrected)), x.dtype)


def _reduce_exactly(kind: str, x: Variable, axis: Any, keepdims: bool) -> Variable:
    return _reduce(kind, x, as_axes(axis, x.ndim), x.dtype, x.dtype, keepdims)


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    """The largest element, or NaN if there is one. Every element that ties gets the whole gradient."""
    return _reduce_exactly("max", as_tensor_variable(x), axis, keepdims)


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    """The smallest element, or NaN if there is one. Every element that ties gets the whole gradient."""
    return _reduce_exactly("min", as_tensor_variable(x), axis, keepdims)


def any(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    """Whether some element is not zero."""
    return _reduce_exactly("sum", maths.cast(x, "bool"), axis, keepdims)


def all(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    """Whether no element is zero."""
    return _reduce_exactly("prod", maths.cast(x, "bool"), axis, keepdims)


def _position(kind: str, x: Any, axis: Any, keepdims: bool) -> Variable:
    x = as_tensor_variable(x)
    axes = as_axes(axis, x.ndim)
    if not axes:
        return ArgReduce((0,), kind)(restore_axes(x, [0]))
    return _kept(ArgReduce(axes, kind)(x), axes, keepdims)


def argmax(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    """The position of the first largest element, counted row by row if there are several axes."""
    return _position("max", x, axis, keepdims)


def argmin(x: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    """The position of the first smallest element, counted row by row if there are several axes."""
    return _position("min", x, axis, keepdims)


def max_and_argmax(a: Any, axis: Any = None, keepdims: bool = False) -> list[Variable]:
    """`max` and `argmax`."""
    return [max(a, axis, keepdims), argmax(a, axis, keepdims)]


def ptp(a: Any, axis: Any = None) -> Variable:
    """The largest element minus the smallest."""
    return max(a, axis) - min(a, axis)


def norm(x: Any, L: Any, axis: Any = None, keepdims: bool = False) -> Variable:
    """The vector norm of order `L`, which may be 0 (the number of nonzero elements) or infinite."""
    x = as_real(x)
    if x.dtype == "float16":
        return cast(norm(_widened(x), L, axis, keepdims), x.dtype)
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


def allclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Variable:
    """Whether `isclose` holds everywhere."""
    return all(maths.isclose(a, b, rtol, atol, equal_nan))

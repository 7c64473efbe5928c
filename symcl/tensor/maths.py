"""Elementwise functions."""

import functools
import math
from typing import Any

import numpy as np

from symcl.graph.analysis.provenance import derived_from
from symcl.graph.core import Variable
from symcl.graph.dtypes import dtype_name, is_float
from symcl.graph.ops import elementwise as primitive
from symcl.graph.ops.elementwise import Elemwise, elementwise
from symcl.graph.ops.views import broadcast, extents, filled_like, pad_left
from symcl.graph.scalar.table import FUNCTIONS
from symcl.tensor.conversion import as_tensor_variable
from symcl.tensor.typing import DTypeLike, TensorLike


class ElementwiseFunction:
    """A function applied to each element. It equals the `owner.op` of its results, as Theano's do."""

    def __init__(
        self, name: str, doc: str, row: str | None = None, variadic: bool = False, module: str = "symcl.tensor"
    ) -> None:
        self.__name__ = self.__qualname__ = name
        self.__doc__ = doc
        self.__module__ = module  # where pickle looks for it
        self.scalar_op = FUNCTIONS[row or name]
        self._variadic = variadic

    def __call__(self, *inputs: TensorLike, name: str | None = None) -> Variable:
        """The function of variables, arrays or numbers, which broadcast against each other."""
        operands = [as_tensor_variable(x) for x in inputs]
        if self._variadic and operands:
            first = operands[0] if len(operands) > 1 else elementwise("identity", operands[0])
            result = functools.reduce(functools.partial(elementwise, self.scalar_op), operands[1:], first)
        elif len(operands) == self.scalar_op.arity:
            result = elementwise(self.scalar_op, *operands)
        else:
            raise TypeError(f"{self.__name__} takes {self.scalar_op.arity} arguments, but got {len(operands)}.")
        result.name = name
        return result

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Elemwise | ElementwiseFunction) and other.scalar_op is self.scalar_op

    def __hash__(self) -> int:
        return hash(Elemwise(self.scalar_op))

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.__name__

    def __repr__(self) -> str:
        return f"Elemwise{{{self.scalar_op}}}"


add = ElementwiseFunction("add", "The sum of any number of arguments.", variadic=True)
mul = ElementwiseFunction("mul", "The product of any number of arguments.", variadic=True)
sub = ElementwiseFunction("sub", "`a - b`.")
true_div = ElementwiseFunction("true_div", "`a / b`. Integers give floatX.")
int_div = floor_div = ElementwiseFunction(
    "int_div", "`a // b`, rounded down. Dividing an integer by zero raises ZeroDivisionError."
)
mod = ElementwiseFunction("mod", "`a % b`, with the sign of `b`.")
pow = power = ElementwiseFunction("pow", "`a ** b`.")
neg = ElementwiseFunction("neg", "`-a`.")
abs_ = ElementwiseFunction("abs_", "The absolute value.", "abs")
sgn = ElementwiseFunction("sgn", "The sign: -1, 0 or 1.")
sqr = square = ElementwiseFunction("sqr", "`a * a`.")
inv = ElementwiseFunction("inv", "`1 / a`.")
tensor_copy = ElementwiseFunction("tensor_copy", "A new variable with the same value.", "identity")

switch = where = ElementwiseFunction("switch", "`switch(condition, a, b)`: `a` where the condition holds, else `b`.")
maximum = ElementwiseFunction("maximum", "The larger of two. At a tie the first gets the gradient.")
minimum = ElementwiseFunction("minimum", "The smaller of two. At a tie the first gets the gradient.")
largest = ElementwiseFunction("largest", "The largest of any number of arguments.", "maximum", variadic=True)
smallest = ElementwiseFunction("smallest", "The smallest of any number of arguments.", "minimum", variadic=True)

lt = ElementwiseFunction("lt", "`a < b`.")
le = ElementwiseFunction("le", "`a <= b`.")
gt = ElementwiseFunction("gt", "`a > b`.")
ge = ElementwiseFunction("ge", "`a >= b`.")
eq = ElementwiseFunction("eq", "Whether the elements are equal. `a == b` compares the variables themselves.")
neq = ElementwiseFunction("neq", "Whether the elements differ. `a != b` compares the variables themselves.")
isnan = ElementwiseFunction("isnan", "Whether an element is NaN.")
isinf = ElementwiseFunction("isinf", "Whether an element is infinite.")
and_ = bitwise_and = ElementwiseFunction("and_", "`a & b`.", "and")
or_ = bitwise_or = ElementwiseFunction("or_", "`a | b`.", "or")
xor = bitwise_xor = ElementwiseFunction("xor", "`a ^ b`.")
invert = bitwise_not = ElementwiseFunction("invert", "`~a`.")
left_shift = ElementwiseFunction("left_shift", "`a << b`.")
right_shift = ElementwiseFunction("right_shift", "`a >> b`.")

floor = ElementwiseFunction("floor", "Round down.")
ceil = ElementwiseFunction("ceil", "Round up.")
trunc = ElementwiseFunction("trunc", "Round towards zero.")
round_half_to_even = ElementwiseFunction("round_half_to_even", "Round, with halves to the even neighbour.")
round_half_away_from_zero = ElementwiseFunction("round_half_away_from_zero", "Round, with halves away from zero.")

sqrt = ElementwiseFunction("sqrt", "The square root.")
exp = ElementwiseFunction("exp", "`e ** a`.")
exp2 = ElementwiseFunction("exp2", "`2 ** a`.")
expm1 = ElementwiseFunction("expm1", "`exp(a) - 1`, accurate near zero.")
log = ElementwiseFunction("log", "The natural logarithm.")
log2 = ElementwiseFunction("log2", "The logarithm to base 2.")
log10 = ElementwiseFunction("log10", "The logarithm to base 10.")
log1p = ElementwiseFunction("log1p", "`log(1 + a)`, accurate near zero.")
sin = ElementwiseFunction("sin", "The sine.")
cos = ElementwiseFunction("cos", "The cosine.")
tan = ElementwiseFunction("tan", "The tangent.")
arcsin = ElementwiseFunction("arcsin", "The inverse sine.")
arccos = ElementwiseFunction("arccos", "The inverse cosine.")
arctan = ElementwiseFunction("arctan", "The inverse tangent.")
arctan2 = ElementwiseFunction("arctan2", "`arctan2(y, x)`: the angle of the point (x, y).")
sinh = ElementwiseFunction("sinh", "The hyperbolic sine.")
cosh = ElementwiseFunction("cosh", "The hyperbolic cosine.")
tanh = ElementwiseFunction("tanh", "The hyperbolic tangent.")
arcsinh = ElementwiseFunction("arcsinh", "The inverse hyperbolic sine.")
arccosh = ElementwiseFunction("arccosh", "The inverse hyperbolic cosine.")
arctanh = ElementwiseFunction("arctanh", "The inverse hyperbolic tangent.")
erf = ElementwiseFunction("erf", "The error function.")
erfc = ElementwiseFunction("erfc", "`1 - erf(a)`, accurate for large `a`.")


def cast(x: TensorLike, dtype: DTypeLike) -> Variable:
    """`x` in another dtype. Floats become integers by rounding towards zero."""
    return primitive.cast(as_tensor_variable(x), dtype_name(dtype))


def as_float(x: TensorLike) -> Variable:
    """`x` in the float dtype that `exp(x)` would have."""
    x = as_tensor_variable(x)
    return cast(x, FUNCTIONS["exp"].signature(x.dtype)[1])


def scaled(x: Variable, factor: float) -> Variable:
    """A float variable times a number that does not widen its dtype."""
    return x * np.asarray(factor, x.dtype)


def clip(x: TensorLike, min: TensorLike | None, max: TensorLike | None) -> Variable:
    """`x` limited to the interval from `min` to `max`, either of which may be None. At the ends the slope is 1."""
    x = as_tensor_variable(x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def round(a: TensorLike, mode: str | None = None) -> Variable:
    """Round to a whole number. `mode` is "half_to_even" (the default) or "half_away_from_zero"."""
    if mode not in (None, "half_to_even", "half_away_from_zero"):
        raise ValueError(f"The rounding mode must be 'half_to_even' or 'half_away_from_zero', but got {mode!r}.")
    a = as_tensor_variable(a)
    return elementwise(f"round_{mode or 'half_to_even'}", a) if is_float(a.dtype) else a


def iround(a: TensorLike, mode: str | None = None) -> Variable:
    """`round`, as int64."""
    return cast(round(a, mode), "int64")


def ceil_intdiv(a: TensorLike, b: TensorLike) -> Variable:
    """The quotient of integers, rounded up."""
    return int_div(a, b) + neq(mod(a, b), 0)


def divmod(x: TensorLike, y: TensorLike) -> tuple[Variable, Variable]:
    """`x // y` and `x % y`."""
    return int_div(x, y), mod(x, y)


def deg2rad(a: TensorLike) -> Variable:
    """Degrees as radians."""
    return scaled(as_float(a), math.pi / 180)


def rad2deg(a: TensorLike) -> Variable:
    """Radians as degrees."""
    return scaled(as_float(a), 180 / math.pi)


def isfinite(a: TensorLike) -> Variable:
    """Whether an element is neither NaN nor infinite."""
    return ~(isnan(a) | isinf(a))


def isclose(
    a: TensorLike, b: TensorLike, rtol: TensorLike = 1e-05, atol: TensorLike = 1e-08, equal_nan: bool = False
) -> Variable:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    a, b = as_float(a), as_float(b)
    close = (le(abs(a - b), atol + rtol * abs(b)) & isfinite(b)) | eq(a, b)
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def second(a: TensorLike, b: TensorLike) -> Variable:
    """`b`, broadcast against `a`."""
    a, b = as_tensor_variable(a), as_tensor_variable(b)
    ndim = a.ndim if a.ndim > b.ndim else b.ndim
    a, b = pad_left(a, ndim), pad_left(b, ndim)
    shape = [n if flag else m for flag, m, n in zip(a.broadcastable, extents(a), extents(b))]
    return derived_from(broadcast(b, shape) if ndim else elementwise("identity", b), a)


fill = second


def real(z: TensorLike) -> Variable:
    """`z` itself, since every dtype is real."""
    return as_tensor_variable(z)


conj = real


def imag(z: TensorLike) -> Variable:
    """Zeros, since every dtype is real."""
    return filled_like(as_tensor_variable(z), 0)

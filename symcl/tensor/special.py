"""The gamma family, inverse error functions and Bessel functions."""

from symcl.graph.core import Variable
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.typing import TensorLike
from symcl.tensor.conversion import as_tensor_variable
from symcl.tensor.maths import ElementwiseFunction, as_float

gamma = ElementwiseFunction("gamma", "The gamma function.")
gammaln = ElementwiseFunction("gammaln", "The logarithm of the gamma function's absolute value.")
psi = ElementwiseFunction("psi", "The digamma function, which is the derivative of `gammaln`.")
gammainc = ElementwiseFunction("gammainc", "`gammainc(k, x)`: the regularised lower incomplete gamma function.")
gammaincc = ElementwiseFunction("gammaincc", "`1 - gammainc(k, x)`, accurate for large `x`.")
erfcx = ElementwiseFunction("erfcx", "`exp(a ** 2) * erfc(a)`, without overflow for large `a`.")
erfinv = ElementwiseFunction("erfinv", "The inverse of `erf`.")
erfcinv = ElementwiseFunction("erfcinv", "The inverse of `erfc`.")
iv = ElementwiseFunction("iv", "`iv(v, x)`: the modified Bessel function of the first kind.")
jv = ElementwiseFunction("jv", "`jv(v, x)`: the Bessel function of the first kind.")


def tri_gamma(a: TensorLike) -> Variable:
    """The derivative of `psi`."""
    return elementwise("polygamma", 1, as_float(a))


def gammal(k: TensorLike, x: TensorLike) -> Variable:
    """The lower incomplete gamma function."""
    return elementwise("gammal", as_tensor_variable(k), as_tensor_variable(x))


def gammau(k: TensorLike, x: TensorLike) -> Variable:
    """The upper incomplete gamma function."""
    return elementwise("gammau", as_tensor_variable(k), as_tensor_variable(x))


def chi2sf(x: TensorLike, k: TensorLike) -> Variable:
    """The probability that a chi-squared variable with `k` degrees of freedom exceeds `x`."""
    return gammaincc(as_float(k) / 2, elementwise("maximum", as_float(x), 0) / 2)


def i0(x: TensorLike) -> Variable:
    """`iv` of order 0."""
    return iv(0, x)


def i1(x: TensorLike) -> Variable:
    """`iv` of order 1."""
    return iv(1, x)


def j0(x: TensorLike) -> Variable:
    """`jv` of order 0."""
    return jv(0, x)


def j1(x: TensorLike) -> Variable:
    """`jv` of order 1."""
    return jv(1, x)

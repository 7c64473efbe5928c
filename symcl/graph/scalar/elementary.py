"""Rows of the scalar table for arithmetic, comparisons, bits, rounding, the elementary functions and casts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from symcl.graph.dtypes import DTYPES
from symcl.graph.scalar import type_rules as types
from symcl.graph.scalar.c_source import CExpression, Helper
from symcl.graph.scalar.function import OperandGradients, Ops
from symcl.graph.scalar.function import ScalarFunction as Row

if TYPE_CHECKING:
    from symcl.graph.core import Variable

_FLOOR_DIVIDE = Helper("""
$T floor_divide_$T($T x, $T y) {
    if (y == 0) return x / y;
    const $T rest = fmod(x, y), whole = (x - rest) / y - (rest != 0 && (rest < 0) != (y < 0));
    return whole == 0 ? copysign(whole, x / y) : rint(whole);
}""")

_MODULO = Helper("""
$T modulo_$T($T x, $T y) {
    const $T rest = fmod(x, y);
    return rest == 0 ? copysign(rest, y) : (rest < 0) != (y < 0) ? rest + y : rest;
}""")

_INTEGER_POWER = Helper("""
$T power_$T($T x, $T y) {
    if (y < 0) return x == 1 || x == ($T)-1 ? (y & 1 ? x : 1) : 0;
    $W result = 1;
    for ($W base = x, rest = y; rest; rest >>= 1, base *= base) if (rest & 1) result *= base;
    return ($T)result;
}""")

# In PoCL's vector sine and its kin, one huge lane spoils the small ones, so those are computed apart.
_PERIODIC = Helper("""
$T $NAME_$T($T x) {
    const $T limit = 0x1p22f, small = $NAME(fabs(x) < limit ? x : ($T)0);
    return all(fabs(x) < limit) ? small : fabs(x) < limit ? small : $NAME(x);
}""")


def _builtin(
    name: str, numpy: Callable[..., ArrayLike], c_name: str, derivative: Callable[..., OperandGradients]
) -> Row:
    """A function of one float that OpenCL has built in."""
    call = c_name + "({0})"
    return Row(name, 1, types.floating, numpy, call, derivative, call, costly=True)


def _periodic(name: str, numpy: Callable[..., ArrayLike], derivative: Callable[..., OperandGradients]) -> Row:
    vector = CExpression(name + "_{T}({0})", (_PERIODIC.instantiated(NAME=name),))
    return Row(name, 1, types.floating, numpy, name + "({0})", derivative, vector, costly=True)


def _rounding(name: str, numpy: Callable[..., ArrayLike], c_name: str) -> Row:
    call = c_name + "({0})"
    return Row(name, 1, types.floating, numpy, call, vector=call)


def _comparison(name: str, numpy: Callable[..., ArrayLike], operator: str) -> Row:
    test = "{0} " + operator + " {1}"
    return Row(name, 2, types.comparison, numpy, test, vector="-convert_int{N}(" + test + ")")


def _bitwise(name: str, numpy: Callable[..., ArrayLike], operator: str) -> Row:
    c = "{0} " + operator + " {1}"
    return Row(name, 2, types.bitwise, numpy, c, vector=c)


def _identity(name: str, signature: Callable[..., types.Signature]) -> Row:
    return Row(name, 1, signature, lambda x: x, "{0}", lambda ops, g, z, x: [g], "{0}")


def _cast(dtype: str) -> Row:
    # The operand is cast on the way in, so the function itself has nothing left to do.
    return _identity(f"cast_{dtype}", lambda _: ((dtype,), dtype))


def _wrapping(operator: str) -> str:
    return "({T})(({W}){0} " + operator + " ({W}){1})"


def _first_wins_ties(ops: Ops, g: Variable, z: Variable, x: Variable, y: Variable) -> OperandGradients:
    first = ops.eq(z, x)
    return [ops.switch(first, g, 0), ops.switch(first, 0, g)]


def _power(x: NDArray[np.number], y: NDArray[np.number]) -> ArrayLike:
    """A negative power of an integer is truncated, where NumPy would refuse."""
    if x.dtype.kind != "i":
        return np.power(x, y)
    return np.where(y < 0, np.where(np.abs(x) == 1, np.power(x, y % 2), 0), np.power(x, np.maximum(y, 0)))


# fmt: off
ROWS = (
    # Arithmetic
    _identity("identity", types.promoted),
    Row("add", 2, types.promoted, np.add, {"f": "{0} + {1}", "iu": _wrapping("+"), "b": "{0} | {1}"},
        lambda ops, g, z, x, y: [g, g], {"f": "{0} + {1}"}),
    Row("sub", 2, types.numeric, np.subtract, {"f": "{0} - {1}", "iu": _wrapping("-")},
        lambda ops, g, z, x, y: [g, -g], {"f": "{0} - {1}"}),
    Row("mul", 2, types.promoted, np.multiply, {"f": "{0} * {1}", "iu": _wrapping("*"), "b": "{0} & {1}"},
        lambda ops, g, z, x, y: [g * y, g * x], {"f": "{0} * {1}"}),
    Row("fma", 3, types.floating, lambda x, y, w: x * y + w, "fma({0}, {1}, {2})",
        lambda ops, g, z, x, y, w: [g * y, g * x, g], "fma({0}, {1}, {2})"),
    Row("true_div", 2, types.division, np.true_divide, "{0} / {1}",
        lambda ops, g, z, x, y: [g / y, -(g / y) * z], "{0} / {1}"),
    Row("neg", 1, types.numeric, np.negative, {"f": "-{0}", "iu": "({T})(0 - ({W}){0})"},
        lambda ops, g, z, x: [-g], {"f": "-{0}"}),
    # A compiler may take the built-in abs to be positive, though the least integer wraps to itself.
    Row("abs", 1, types.promoted, np.abs, {"f": "fabs({0})", "i": "{0} < 0 ? ({T})(0 - ({W}){0}) : {0}", "ub": "{0}"},
        lambda ops, g, z, x: [g * ops.sgn(x)], {"f": "fabs({0})"}),
    Row("sgn", 1, types.bool_as_int, np.sign, "{0} > 0 ? ({T})1 : {0} < 0 ? ({T})-1 : {0}",
        vector={"f": "{0} > 0 ? ({T})1 : {0} < 0 ? ({T})-1 : {0}"}),
    Row("sqr", 1, types.promoted, lambda x: x * x, {"f": "{0} * {0}", "iub": "({T})(({W}){0} * ({W}){0})"},
        lambda ops, g, z, x: [g * (x * 2)], {"f": "{0} * {0}"}),
    Row("inv", 1, types.floating, np.reciprocal, "1 / {0}", lambda ops, g, z, x: [-(g * z) * z], "1 / {0}"),
    Row("int_div", 2, types.bool_as_int, np.floor_divide,
        {"f": CExpression("floor_divide_{T}({0}, {1})", (_FLOOR_DIVIDE,)), "u": "{1} ? {0} / {1} : 0",
         "i": "{1} == 0 ? 0 : {1} == -1 ? ({T})(0 - ({W}){0}) : "
              "{0} / {1} - ({0} % {1} != 0 && ({0} < 0) != ({1} < 0))"}),
    Row("mod", 2, types.bool_as_int, np.remainder,
        {"f": CExpression("modulo_{T}({0}, {1})", (_MODULO,)), "u": "{1} ? {0} % {1} : 0",
         "i": "{1} == 0 || {1} == -1 ? 0 : {0} % {1} + ({0} % {1} != 0 && ({0} < 0) != ({1} < 0) ? {1} : 0)"},
        lambda ops, g, z, x, y: [g, -g * ops.int_div(x, y)]),
    Row("pow", 2, types.bool_as_int, _power,
        {"f": "pow({0}, {1})", "iu": CExpression("power_{T}({0}, {1})", (_INTEGER_POWER,))},
        lambda ops, g, z, x, y: [ops.switch(ops.eq(y, 0), 0, g * y * x ** (y - 1)),
                                 ops.switch(ops.eq(x, 0), 0, g * z * ops.log(x))],
        {"f": "pow({0}, {1})"}, costly=True),

    # Selection. The built-in max and fmax lose NaN.
    Row("switch", 3, types.selection, np.where, "{0} ? {1} : {2}",
        lambda ops, g, z, c, x, y: [None, ops.switch(c, g, 0), ops.switch(c, 0, g)],
        "select({2}, {1}, convert_{M}({0}) != ({M})0)"),
    Row("maximum", 2, types.promoted, np.maximum,
        {"f": "{0} >= {1} || {0} != {0} ? {0} : {1}", "iub": "{0} >= {1} ? {0} : {1}"},
        _first_wins_ties, {"f": "select({1}, {0}, ({0} >= {1}) | ({0} != {0}))", "iub": "max({0}, {1})"}),
    Row("minimum", 2, types.promoted, np.minimum,
        {"f": "{0} <= {1} || {0} != {0} ? {0} : {1}", "iub": "{0} <= {1} ? {0} : {1}"},
        _first_wins_ties, {"f": "select({1}, {0}, ({0} <= {1}) | ({0} != {0}))", "iub": "min({0}, {1})"}),

    # Comparisons and bits
    _comparison("lt", np.less, "<"),
    _comparison("le", np.less_equal, "<="),
    _comparison("gt", np.greater, ">"),
    _comparison("ge", np.greater_equal, ">="),
    _comparison("eq", np.equal, "=="),
    _comparison("neq", np.not_equal, "!="),
    Row("isnan", 1, types.float_predicate, np.isnan, "{0} != {0}", vector="-convert_int{N}({0} != {0})"),
    Row("isinf", 1, types.float_predicate, np.isinf, "isinf({0}) != 0", vector="-convert_int{N}(isinf({0}))"),
    _bitwise("and", np.bitwise_and, "&"),
    _bitwise("or", np.bitwise_or, "|"),
    _bitwise("xor", np.bitwise_xor, "^"),
    Row("invert", 1, types.bitwise, np.invert, {"iu": "~{0}", "b": "{0} ^ 1"}, vector={"iu": "~{0}", "b": "{0} ^ 1"}),
    Row("left_shift", 2, types.shift, np.left_shift, "(ulong){1} < {BITS} ? ({T})(({W}){0} << {1}) : 0"),
    Row("right_shift", 2, types.shift, np.right_shift, "(ulong){1} < {BITS} ? {0} >> {1} : {0} < 0 ? -1 : 0"),

    # Rounding
    _rounding("floor", np.floor, "floor"),
    _rounding("ceil", np.ceil, "ceil"),
    _rounding("trunc", np.trunc, "trunc"),
    _rounding("round_half_to_even", np.rint, "rint"),
    _rounding("round_half_away_from_zero", lambda x: np.trunc(x) + np.sign(x) * (np.abs(x - np.trunc(x)) >= 0.5),
              "round"),

    # Roots, exponentials and trigonometry
    _builtin("sqrt", np.sqrt, "sqrt", lambda ops, g, z, x: [g / (z * 2)]),
    _builtin("rsqrt", lambda x: 1 / np.sqrt(x), "rsqrt", lambda ops, g, z, x: [ops.scale(g, -0.5) * (z * z * z)]),
    _builtin("exp", np.exp, "exp", lambda ops, g, z, x: [g * z]),
    _builtin("exp2", np.exp2, "exp2", lambda ops, g, z, x: [ops.scale(g, math.log(2)) * z]),
    _builtin("expm1", np.expm1, "expm1", lambda ops, g, z, x: [g * ops.exp(x)]),
    _builtin("log", np.log, "log", lambda ops, g, z, x: [g / x]),
    _builtin("log2", np.log2, "log2", lambda ops, g, z, x: [ops.scale(g, 1 / math.log(2)) / x]),
    _builtin("log10", np.log10, "log10", lambda ops, g, z, x: [ops.scale(g, 1 / math.log(10)) / x]),
    _builtin("log1p", np.log1p, "log1p", lambda ops, g, z, x: [g / (x + 1)]),
    _periodic("sin", np.sin, lambda ops, g, z, x: [g * ops.cos(x)]),
    _periodic("cos", np.cos, lambda ops, g, z, x: [-g * ops.sin(x)]),
    _periodic("tan", np.tan, lambda ops, g, z, x: [g * (1 + z * z)]),
    _builtin("arcsin", np.arcsin, "asin", lambda ops, g, z, x: [g / ops.sqrt(1 - x * x)]),
    _builtin("arccos", np.arccos, "acos", lambda ops, g, z, x: [-g / ops.sqrt(1 - x * x)]),
    _builtin("arctan", np.arctan, "atan", lambda ops, g, z, x: [g / (1 + x * x)]),
    _builtin("sinh", np.sinh, "sinh", lambda ops, g, z, x: [g * ops.cosh(x)]),
    _builtin("cosh", np.cosh, "cosh", lambda ops, g, z, x: [g * ops.sinh(x)]),
    _builtin("tanh", np.tanh, "tanh", lambda ops, g, z, x: [g * (1 - z * z)]),
    _builtin("arcsinh", np.arcsinh, "asinh", lambda ops, g, z, x: [g / ops.sqrt(x * x + 1)]),
    _builtin("arccosh", np.arccosh, "acosh", lambda ops, g, z, x: [g / ops.sqrt(x * x - 1)]),
    _builtin("arctanh", np.arctanh, "atanh", lambda ops, g, z, x: [g / (1 - x * x)]),
    Row("arctan2", 2, types.floating, np.arctan2, "atan2({0}, {1})",
        lambda ops, g, z, y, x: [g * x / (x * x + y * y), -g * y / (x * x + y * y)], "atan2({0}, {1})", costly=True),

    # Activations
    Row("sigmoid", 1, types.floating, lambda x: 1 / (1 + np.exp(-x)), "1 / (1 + exp(-{0}))",
        lambda ops, g, z, x: [g * (z * (1 - z))], "1 / (1 + exp(-{0}))", costly=True),
    Row("softplus", 1, types.floating, lambda x: np.logaddexp(0, x),
        "({0} > 0 ? {0} : ({T})0) + log1p(exp(-fabs({0})))", lambda ops, g, z, x: [g * ops.sigmoid(x)],
        "({0} > 0 ? {0} : ({T})0) + log1p(exp(-fabs({0})))", costly=True),

    *map(_cast, DTYPES),
)
# fmt: on

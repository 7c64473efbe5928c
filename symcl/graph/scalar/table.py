"""The table of scalar functions. One row holds a function's type rule, NumPy meaning, OpenCL C and derivative.

In a C snippet `{0}`, `{1}`, ... are the operands (always names or literals), `{T}` is their type, `{W}` the
unsigned type of at least 32 bits in which integers wrap, and `{BITS}` their width. In a vector snippet `{N}` is
the number of lanes and `{M}` the signed integer vector type that `select` wants. A bool is an `int` that is 0 or 1.
A snippet is one string, or one for each group of dtype kinds ("f", "i", "u", "b"). `support` holds C definitions
that the snippets call, with `$T` for the operand type; its names must end in `_$T`.

A derivative takes the output's gradient, the output and the operands, and returns one gradient for each operand.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from symcl.configuration import config
from symcl.graph.dtypes import DTYPES, is_float, upcast
from symcl.graph.scalar.c_source import CExpression, Helper

if TYPE_CHECKING:
    from symcl.graph.core import Variable

Snippet: TypeAlias = str | Mapping[str, str]
Signature: TypeAlias = tuple[tuple[str, ...], str]  # what the operands are cast to, and the result's dtype


@dataclass(frozen=True, eq=False)
class ScalarFunction:
    """One row of the table."""

    name: str
    arity: int
    signature: Callable[..., Signature]
    numpy: Callable[..., Any]
    c: Snippet
    derivative: Callable[..., Sequence[Variable | None]] | None = None  # None: zero everywhere
    vector: Snippet | None = None  # without one, a CPU computes lane by lane
    support: str = ""
    costly: bool = False  # slow or not correctly rounded, so computed once and never again in another kernel

    @property
    def is_identity(self) -> bool:
        """Whether the function gives its operand unchanged, once that has been cast as the signature says."""
        return self.c == "{0}"

    def expression(self, dtype: str, vector: bool = False) -> CExpression | None:
        """The C for scalars or for vectors of the dtype, if the row has any."""
        text = self.vector if vector else self.c
        if isinstance(text, Mapping):
            text = next((each for kinds, each in text.items() if DTYPES[dtype].kind in kinds), None)
        if text is None:
            return None
        is_used = "$T" not in self.support or "_{T}" in text
        parts = re.split(r"(?<=\n})\n", self.support) if is_used else []
        return CExpression(text, tuple(Helper(part) for part in parts if part.strip()))

    def __repr__(self) -> str:
        return self.name


FUNCTIONS: dict[str, ScalarFunction] = {}


def _same(*dtypes: str) -> Signature:
    return (upcast(*dtypes),) * len(dtypes), upcast(*dtypes)


def _numeric(*dtypes: str) -> Signature:
    if upcast(*dtypes) == "bool":
        raise TypeError("This arithmetic is not defined for bool. Use ^ or ~, or cast with .astype('int8').")
    return _same(*dtypes)


def _counting(*dtypes: str) -> Signature:
    return _same(*("int8" if dtype == "bool" else dtype for dtype in dtypes))


def _floating(*dtypes: str) -> Signature:
    dtype = "float16" if upcast(*dtypes) == "float16" else upcast("float32", *dtypes)
    return (dtype,) * len(dtypes), dtype


def _dividing(*dtypes: str) -> Signature:
    return _same(*dtypes) if is_float(upcast(*dtypes)) else ((config.floatX,) * 2, config.floatX)


def _comparing(*dtypes: str) -> Signature:
    return _same(*dtypes)[0], "bool"


def _testing(dtype: str) -> Signature:
    return (dtype if is_float(dtype) else "float32",), "bool"


def _bitwise(*dtypes: str) -> Signature:
    if is_float(upcast(*dtypes)):
        raise TypeError(f"Bitwise operations need integers or bool, not {' and '.join(dtypes)}. Compare or cast first.")
    return _same(*dtypes)


def _choosing(condition: str, *dtypes: str) -> Signature:
    return ("bool", *_same(*dtypes)[0]), upcast(*dtypes)


def _f(name: str, *operands: Any) -> Variable:
    from symcl.graph.ops.elementwise import elementwise  # the operation's rules read this table

    return elementwise(name, *operands)


def _times(gradient: Variable, factor: float) -> Variable:
    """Scale without the constant widening the dtype."""
    return _f("mul", gradient, np.asarray(factor, gradient.dtype))


def _row(name: str, *arguments: Any, **keywords: Any) -> None:
    FUNCTIONS[name] = ScalarFunction(name, *arguments, **keywords)


def _maths(name: str, numpy: Callable[..., Any], c_name: str, derivative: Any, costly: bool = True) -> None:
    """A function of one float that OpenCL has built in."""
    call = c_name + "({0})"
    rule = (lambda g, z, x: [derivative(g, z, x)]) if derivative else None
    _row(name, 1, _floating, numpy, call, rule, call, costly=costly)


def _periodic(name: str, numpy: Callable[..., Any], derivative: Any) -> None:
    """In PoCL's vector sine and its kin, one huge lane spoils the small ones, so those are computed apart."""
    support = f"""
$T {name}_$T($T x) {{
    const $T limit = 0x1p22f, small = {name}(fabs(x) < limit ? x : ($T)0);
    return all(fabs(x) < limit) ? small : fabs(x) < limit ? small : {name}(x);
}}"""
    call, vector = name + "({0})", name + "_{T}({0})"
    _row(name, 1, _floating, numpy, call, lambda g, z, x: [derivative(g, z, x)], vector, support, costly=True)


def _wrapping(operator: str) -> str:
    return "({T})(({W}){0} " + operator + " ({W}){1})"


def _by_element(function: Callable[[float], float]) -> Callable[[Any], Any]:
    return np.vectorize(function, otypes=[np.float64])


def _only_where(condition: Variable, gradient: Variable) -> Variable:
    return _f("switch", condition, gradient, 0)


def _first_wins_ties(g: Variable, z: Variable, x: Variable, y: Variable) -> list[Variable]:
    first = _f("eq", z, x)
    return [_only_where(first, g), _f("switch", first, 0, g)]


def _integer_power(x: Any, y: Any) -> Any:
    """A negative power of an integer is truncated, where NumPy would refuse."""
    if x.dtype.kind != "i":
        return np.power(x, y)
    return np.where(y < 0, np.where(np.abs(x) == 1, np.power(x, y & 1), 0), np.power(x, np.maximum(y, 0)))


# fmt: off
# Arithmetic
_row("identity", 1, _same, lambda x: x, "{0}", lambda g, z, x: [g], "{0}")
_row("add", 2, _same, np.add, {"f": "{0} + {1}", "iu": _wrapping("+"), "b": "{0} | {1}"},
     lambda g, z, x, y: [g, g], {"f": "{0} + {1}"})
_row("sub", 2, _numeric, np.subtract, {"f": "{0} - {1}", "iu": _wrapping("-")},
     lambda g, z, x, y: [g, -g], {"f": "{0} - {1}"})
_row("mul", 2, _same, np.multiply, {"f": "{0} * {1}", "iu": _wrapping("*"), "b": "{0} & {1}"},
     lambda g, z, x, y: [g * y, g * x], {"f": "{0} * {1}"})
_row("fma", 3, _floating, lambda x, y, w: x * y + w, "fma({0}, {1}, {2})",
     lambda g, z, x, y, w: [g * y, g * x, g], "fma({0}, {1}, {2})")
_row("true_div", 2, _dividing, np.true_divide, "{0} / {1}", lambda g, z, x, y: [g / y, -(g / y) * z], "{0} / {1}")
_row("neg", 1, _numeric, np.negative, {"f": "-{0}", "iu": "({T})(0 - ({W}){0})"}, lambda g, z, x: [-g], {"f": "-{0}"})
# A compiler may take the built-in abs to be positive, though the least integer wraps to itself.
_row("abs", 1, _same, np.abs, {"f": "fabs({0})", "i": "{0} < 0 ? ({T})(0 - ({W}){0}) : {0}", "ub": "{0}"},
     lambda g, z, x: [g * _f("sgn", x)], {"f": "fabs({0})"})
_row("sgn", 1, _counting, np.sign, "{0} > 0 ? ({T})1 : {0} < 0 ? ({T})-1 : {0}",
     vector={"f": "{0} > 0 ? ({T})1 : {0} < 0 ? ({T})-1 : {0}"})
_row("sqr", 1, _same, lambda x: x * x, {"f": "{0} * {0}", "iub": "({T})(({W}){0} * ({W}){0})"},
     lambda g, z, x: [g * (x * 2)], {"f": "{0} * {0}"})
_row("inv", 1, _floating, np.reciprocal, "1 / {0}", lambda g, z, x: [-(g * z) * z], "1 / {0}")
_row("int_div", 2, _counting, np.floor_divide,
     {"f": "floor_divide_{T}({0}, {1})", "u": "{1} ? {0} / {1} : 0",
      "i": "{1} == 0 ? 0 : {1} == -1 ? ({T})(0 - ({W}){0}) : {0} / {1} - ({0} % {1} != 0 && ({0} < 0) != ({1} < 0))"},
     support="""
$T floor_divide_$T($T x, $T y) {
    if (y == 0) return x / y;
    const $T rest = fmod(x, y), whole = (x - rest) / y - (rest != 0 && (rest < 0) != (y < 0));
    return whole == 0 ? copysign(whole, x / y) : rint(whole);
}""")
_row("mod", 2, _counting, np.remainder,
     {"f": "modulo_{T}({0}, {1})", "u": "{1} ? {0} % {1} : 0",
      "i": "{1} == 0 || {1} == -1 ? 0 : {0} % {1} + ({0} % {1} != 0 && ({0} < 0) != ({1} < 0) ? {1} : 0)"},
     lambda g, z, x, y: [g, -g * _f("int_div", x, y)],
     support="""
$T modulo_$T($T x, $T y) {
    const $T rest = fmod(x, y);
    return rest == 0 ? copysign(rest, y) : (rest < 0) != (y < 0) ? rest + y : rest;
}""")
_row("pow", 2, _counting, _integer_power, {"f": "pow({0}, {1})", "iu": "power_{T}({0}, {1})"},
     lambda g, z, x, y: [_f("switch", _f("eq", y, 0), 0, g * y * x ** (y - 1)),
                         _f("switch", _f("eq", x, 0), 0, g * z * _f("log", x))],
     {"f": "pow({0}, {1})"}, costly=True, support="""
$T power_$T($T x, $T y) {
    if (y < 0) return x == 1 || x == ($T)-1 ? (y & 1 ? x : 1) : 0;
    $W result = 1;
    for ($W base = x, rest = y; rest; rest >>= 1, base *= base) if (rest & 1) result *= base;
    return ($T)result;
}""")

# Choices. The built-in max and fmax lose NaN.
_row("switch", 3, _choosing, np.where, "{0} ? {1} : {2}",
     lambda g, z, c, x, y: [None, _only_where(c, g), _f("switch", c, 0, g)],
     "select({2}, {1}, convert_{M}({0}) != ({M})0)")
_row("maximum", 2, _same, np.maximum, {"f": "{0} >= {1} || {0} != {0} ? {0} : {1}", "iub": "{0} >= {1} ? {0} : {1}"},
     _first_wins_ties, {"f": "select({1}, {0}, ({0} >= {1}) | ({0} != {0}))", "iub": "max({0}, {1})"})
_row("minimum", 2, _same, np.minimum, {"f": "{0} <= {1} || {0} != {0} ? {0} : {1}", "iub": "{0} <= {1} ? {0} : {1}"},
     _first_wins_ties, {"f": "select({1}, {0}, ({0} <= {1}) | ({0} != {0}))", "iub": "min({0}, {1})"})

# Comparisons and bits
for _name, _numpy, _operator in (("lt", np.less, "<"), ("le", np.less_equal, "<="), ("gt", np.greater, ">"),
                                 ("ge", np.greater_equal, ">="), ("eq", np.equal, "=="), ("neq", np.not_equal, "!=")):
    _row(_name, 2, _comparing, _numpy, f"{{0}} {_operator} {{1}}", vector=f"-convert_int{{N}}({{0}} {_operator} {{1}})")
_row("isnan", 1, _testing, np.isnan, "{0} != {0}", vector="-convert_int{N}({0} != {0})")
_row("isinf", 1, _testing, np.isinf, "isinf({0}) != 0", vector="-convert_int{N}(isinf({0}))")
for _name, _operator in (("and", "&"), ("or", "|"), ("xor", "^")):
    _row(_name, 2, _bitwise, getattr(np, f"bitwise_{_name}"),
         f"{{0}} {_operator} {{1}}", vector=f"{{0}} {_operator} {{1}}")
_row("invert", 1, _bitwise, np.invert, {"iu": "~{0}", "b": "{0} ^ 1"}, vector={"iu": "~{0}", "b": "{0} ^ 1"})
_row("left_shift", 2, lambda *dtypes: _counting(*_bitwise(*dtypes)[0]), np.left_shift,
     "(ulong){1} < {BITS} ? ({T})(({W}){0} << {1}) : 0")
_row("right_shift", 2, lambda *dtypes: _counting(*_bitwise(*dtypes)[0]), np.right_shift,
     "(ulong){1} < {BITS} ? {0} >> {1} : {0} < 0 ? -1 : 0")

# Rounding
_maths("floor", np.floor, "floor", None, costly=False)
_maths("ceil", np.ceil, "ceil", None, costly=False)
_maths("trunc", np.trunc, "trunc", None, costly=False)
_maths("round_half_to_even", np.rint, "rint", None, costly=False)
_maths("round_half_away_from_zero", lambda x: np.trunc(x) + np.sign(x) * (np.abs(x - np.trunc(x)) >= 0.5), "round",
       None, costly=False)

# Roots, exponentials and trigonometry
_maths("sqrt", np.sqrt, "sqrt", lambda g, z, x: g / (z * 2))
_maths("rsqrt", lambda x: 1 / np.sqrt(x), "rsqrt", lambda g, z, x: _times(g, -0.5) * (z * z * z))
_maths("exp", np.exp, "exp", lambda g, z, x: g * z)
_maths("exp2", np.exp2, "exp2", lambda g, z, x: _times(g, math.log(2)) * z)
_maths("expm1", np.expm1, "expm1", lambda g, z, x: g * _f("exp", x))
_maths("log", np.log, "log", lambda g, z, x: g / x)
_maths("log2", np.log2, "log2", lambda g, z, x: _times(g, 1 / math.log(2)) / x)
_maths("log10", np.log10, "log10", lambda g, z, x: _times(g, 1 / math.log(10)) / x)
_maths("log1p", np.log1p, "log1p", lambda g, z, x: g / (x + 1))
_periodic("sin", np.sin, lambda g, z, x: g * _f("cos", x))
_periodic("cos", np.cos, lambda g, z, x: -g * _f("sin", x))
_periodic("tan", np.tan, lambda g, z, x: g * (1 + z * z))
_maths("arcsin", np.arcsin, "asin", lambda g, z, x: g / _f("sqrt", 1 - x * x))
_maths("arccos", np.arccos, "acos", lambda g, z, x: -g / _f("sqrt", 1 - x * x))
_maths("arctan", np.arctan, "atan", lambda g, z, x: g / (1 + x * x))
_maths("sinh", np.sinh, "sinh", lambda g, z, x: g * _f("cosh", x))
_maths("cosh", np.cosh, "cosh", lambda g, z, x: g * _f("sinh", x))
_maths("tanh", np.tanh, "tanh", lambda g, z, x: g * (1 - z * z))
_maths("arcsinh", np.arcsinh, "asinh", lambda g, z, x: g / _f("sqrt", x * x + 1))
_maths("arccosh", np.arccosh, "acosh", lambda g, z, x: g / _f("sqrt", x * x - 1))
_maths("arctanh", np.arctanh, "atanh", lambda g, z, x: g / (1 - x * x))
_row("arctan2", 2, _floating, np.arctan2, "atan2({0}, {1})",
     lambda g, z, y, x: [g * x / (x * x + y * y), -g * y / (x * x + y * y)], "atan2({0}, {1})", costly=True)
_maths("erf", _by_element(math.erf), "erf", lambda g, z, x: _times(g, 2 / math.sqrt(math.pi)) * _f("exp", -x * x))
_maths("erfc", _by_element(math.erfc), "erfc", lambda g, z, x: _times(g, -2 / math.sqrt(math.pi)) * _f("exp", -x * x))

# Activations
_row("sigmoid", 1, _floating, lambda x: 1 / (1 + np.exp(-x)), "1 / (1 + exp(-{0}))",
     lambda g, z, x: [g * (z * (1 - z))], "1 / (1 + exp(-{0}))", costly=True)
_row("softplus", 1, _floating, lambda x: np.logaddexp(0, x), "({0} > 0 ? {0} : ({T})0) + log1p(exp(-fabs({0})))",
     lambda g, z, x: [g * _f("sigmoid", x)], "({0} > 0 ? {0} : ({T})0) + log1p(exp(-fabs({0})))", costly=True)


# fmt: on
def _cast_row(dtype: str) -> None:
    # The operand is cast on the way in, so the function itself has nothing left to do.
    _row(f"cast_{dtype}", 1, lambda _: ((dtype,), dtype), lambda x: x, "{0}", lambda g, z, x: [g], "{0}")


for _name in DTYPES:
    _cast_row(_name)

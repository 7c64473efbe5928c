"""float32 exponentials and logarithms for CPUs, whose drivers' own are slow to run and slower to compile.

One text serves scalars and every vector width, and has no branches, so a value rounds alike wherever it is computed.
`$T` is the float type and `$I` and `$U` the integer types of as many lanes. The polynomials are minimax fits.
"""

from functools import cache

from symcl.codegen.emit.c_types import register_type
from symcl.graph.dtypes import DTYPES
from symcl.graph.scalar.c_source import CExpression, Helper
from symcl.graph.scalar.function import ScalarFunction
from symcl.graph.scalar.table import FUNCTIONS

_PARTS = {
    # exp(x) = 2^power * (1 + result). Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    "exp_reduced": """($T x, private $U *power) {
    const $T shifted = fma(x, ($T)1.442695f, ($T)0x1.8p23f), n = shifted - 0x1.8p23f;
    const $T r = fma(n, ($T)1.9046542e-9f, fma(n, ($T)-0.6931472f, x));
    $T p = fma(r, ($T)0.0013882581f, ($T)0.0083665205f);
    p = fma(r, p, ($T)0.0416672f);
    p = fma(r, p, ($T)0.16666543f);
    p = fma(r, p, ($T)0.49999997f);
    *power = as_$U(shifted) - 0x4b400000u;
    return fma(r * r, p, r);
}""",
    # Scaling in two steps reaches both the subnormal numbers and infinity. The comparisons let NaN through.
    # Reaching zero by underflow, as for every masked score of a softmax, is very slow on Intel's CPUs.
    "exp": """($T x) {
    x = x > 89.0f ? ($T)89.0f : x;
    x = x < -104.0f ? ($T)-104.0f : x;
    $U power;
    const $T rest = exp_reduced_$T(x, &power);
    const $U part = as_$U(as_$I(power) >> 1);
    const $T scale = x == -104.0f ? ($T)0.0f : as_$T((part + 127u) << 23);
    return fma(rest, scale, scale) * as_$T((power - part + 127u) << 23);
}""",
    # With e = exp(2x) - 1, tanh(x) = e / (e + 2), which stays accurate near zero.
    "tanh": """($T x) {
    const $T size = fabs(x), twice = size + size;
    $U power;
    const $T rest = exp_reduced_$T(twice > 20.0f ? ($T)20.0f : twice, &power), scale = as_$T((power + 127u) << 23);
    const $T e = fma(rest, scale, scale - 1.0f);
    return as_$T(as_$U(e / (e + 2.0f)) | (as_$U(x) & 0x80000000u));
}""",
    # x = 2^n * (1 + f), with 1 + f between the square roots of 1/2 and 2.
    "log": """($T x) {
    const $I is_tiny = x < FLT_MIN;
    const $U bits = as_$U(is_tiny ? x * 0x1p23f : x) - 0x3f3504f3u;
    const $T n = convert_$T(as_$I(bits) >> 23) - (is_tiny ? ($T)23.0f : ($T)0.0f);
    const $T f = as_$T((bits & 0x7fffffu) + 0x3f3504f3u) - 1.0f;
    $T p = fma(f, ($T)0.087348364f, ($T)-0.14307518f);
    p = fma(f, p, ($T)0.14917974f);
    p = fma(f, p, ($T)-0.16570508f);
    p = fma(f, p, ($T)0.19962072f);
    p = fma(f, p, ($T)-0.25001755f);
    p = fma(f, p, ($T)0.3333395f);
    p = fma(f, p, ($T)-0.4999999f);
    const $T result = fma(n, ($T)0.6931472f, fma(n, ($T)-1.9046542e-9f, fma(f * f, p, f)));
    return x > 0.0f ? (x < INFINITY ? result : x) : x == 0.0f ? ($T)-INFINITY : ($T)NAN;
}""",
    # The quotient makes up for the rounding of 1 + x. It is NaN only where the logarithm is not finite.
    "log1p": """($T x) {
    const $T sum = x + 1.0f, rough = log_$T(sum), lost = (x - (sum - 1.0f)) / sum;
    return sum == 1.0f ? x : lost == lost ? rough + lost : rough;
}""",
    # A tiny exp(-x) is lost beside 1, so one step of scaling serves. It makes half, whose double may overflow.
    "sigmoid": """($T x) {
    x = x < -89.0f ? ($T)-89.0f : x;
    x = x > 32.0f ? ($T)32.0f : x;
    $U power;
    const $T rest = exp_reduced_$T(-x, &power), scale = as_$T((power + 126u) << 23);
    return 1.0f / fma(fma(rest, scale, scale), ($T)2.0f, ($T)1.0f);
}""",
    "softplus": """($T x) {
    return (x > 0.0f ? x : ($T)0.0f) + log1p_$T(exp_$T(-fabs(x)));
}""",
}
_CALLS = {
    "exp": ("exp_reduced",),
    "tanh": ("exp_reduced",),
    "log": (),
    "log1p": ("log",),
    "sigmoid": ("exp_reduced",),
    "softplus": ("exp", "log1p"),
}


@cache
def _helper(name: str, lanes: int) -> Helper:
    calls = tuple(_helper(called, lanes) for called in _CALLS.get(name, ()))
    helper = Helper(f"static inline $T {name}_$T{_PARTS[name]}", calls, inline=True)
    return helper.instantiated(I=register_type("int32", lanes), U=register_type("uint32", lanes))


def own_function(function: ScalarFunction, dtype: str, lanes: int) -> CExpression | None:
    """Our C for a row of the scalar table, or None if the driver's function must serve."""
    if function.name not in _CALLS or FUNCTIONS[function.name] is not function or DTYPES[dtype].compute != "float32":
        return None
    return CExpression(function.name + "_{T}({0})", (_helper(function.name, lanes),))


def in_safe_pieces(function: ScalarFunction, text: str, dtype: str, lanes: int) -> str:
    """A vector expression that avoids PoCL's `pow` of eight doubles, which mixes up the exponents under AVX-512."""
    if function is not FUNCTIONS["pow"] or dtype != "float64" or lanes < 8:
        return text
    quarters = ("s0123", "s4567", "s89ab", "scdef")[: lanes // 4]
    return f"(double{lanes})({', '.join(text.format(f'{{0}}.{part}', f'{{1}}.{part}') for part in quarters)})"

"""Rows of the scalar table for special functions: the gamma family, inverse error functions and Bessel functions."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from symcl.graph import special_values as host
from symcl.graph.core import Variable
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.modifiers import NullType
from symcl.graph.scalars import FUNCTIONS, ScalarFunction, _floating, _times

_FLOAT_LITERAL = re.compile(r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)[fF]?(?![\w.])")


def typed_literals(source: str, type_name: str = "$T") -> str:
    """C source with each float literal cast to the operands' type, so that one text serves float and double."""
    return _FLOAT_LITERAL.sub(lambda match: f"(({type_name}){match[1]})", source)


def _row(
    name: str, arity: int, value: Callable[..., float], c: str, derivative: Callable[..., Any], support: str = ""
) -> None:
    """In `c` and `support`, `@` is a prefix for helpers that no other row uses, and EPSILON is the type's own."""
    support = support.replace("EPSILON", "(sizeof($T) == 4 ? 6e-8 : 1.2e-16)")
    by_element = np.vectorize(lambda *operands: value(*map(float, operands)), otypes=[np.float64])
    FUNCTIONS[name] = ScalarFunction(
        name,
        arity,
        _floating,
        by_element,
        c.replace("@", f"{name}_"),
        derivative,
        support=typed_literals(support.replace("@", f"{name}_")),
        costly=True,
    )


def _unknown(what: str) -> Variable:
    return NullType(f"The gradient with respect to {what} is not implemented. Wrap it in disconnected_grad.")()


_PSI = """
$T @value_$T($T x) {
    if (x <= 0 && x == floor(x)) return x == 0 ? -1 / x : NAN;
    $T total = 0;
    if (x < 0) {
        const $T rest = x - rint(x);
        total = -3.14159265358979323846 * cospi(rest) / sinpi(rest);
        x = 1 - x;
    }
    for (; x < 10; x += 1) total -= 1 / x;
    const $T r = 1 / (x * x);
    const $T tail = 1.0 / 240 - r * (1.0 / 132 - r * (691.0 / 32760 - r / 12));
    return total + log(x) - 0.5 / x - r * (1.0 / 12 - r * (1.0 / 120 - r * (1.0 / 252 - r * tail)));
}"""

# The Hurwitz zeta function by the Euler-Maclaurin formula. Its sum over all integers has period 1, which serves x < 0.
_POLYGAMMA = """
$T @zeta_$T(int s, $T x) {
    const $T bernoulli[7] = {1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30, 5.0 / 66, -691.0 / 2730, 7.0 / 6};
    $T total = 0;
    for (int k = 0; k < 10 + s; k++) total += pown(x + k, -s);
    x += 10 + s;
    const $T power = pown(x, -s);
    total += pown(x, 1 - s) / (s - 1) + power / 2;
    $T term = power * s / (2 * x);
    for (int k = 1; k <= 7; k++) {
        total += bernoulli[k - 1] * term;
        term *= (s + 2 * k - 1) * (s + 2 * k) / ((2 * k + 1) * (2 * k + 2) * x * x);
    }
    return total;
}
$T @value_$T(int n, $T x) {
    $T factor = n & 1 ? 1 : -1;
    if (x <= 0 && x == floor(x)) return isinf(x) ? NAN : factor * INFINITY;
    $T total = @zeta_$T(n + 1, x < 0 ? x - floor(x) : x);
    if (x < 0) total += factor * (@zeta_$T(n + 1, ceil(x) - x) - @zeta_$T(n + 1, 1 - x));
    for (int k = 2; k <= n; k++) factor *= k;
    return factor * total;
}"""

_ERFCX = """
$T @value_$T($T x) {
    if (x < -27) return INFINITY;
    if (x < 8) return exp(x * x) * (1 + fma(x, x, -(x * x))) * erfc(x);
    $T fraction = x;
    for (int k = 16; k > 0; k--) fraction = x + 0.5 * k / fraction;
    return 0.56418958354775628695 / fraction;
}"""

_LOG_ERFC = """
$T @log_$T($T x) {
    return x < 0.5 ? log1p(-erf(x)) : x < 8 ? log(erfc(x)) : log(@value_$T(x)) - x * x;
}"""

# Winitzki's approximation, then Newton's method: on erf in the middle, and on log(erfc) in the tails.
_INVERSE_ERF = """
$T @value_$T($T signed_y, $T q) {
    const $T y = fabs(signed_y);
    if (!(q > 0)) return q == 0 ? signed_y * INFINITY : NAN;
    const $T l = y < 0.5 ? log1p(-y * y) : log(q * (2 - q));
    const $T t = 4.3307467508 + l / 2, u = -l / 0.147, root = sqrt(t * t + u);
    $T x = sqrt(t > 0 ? u / (root + t) : root - t);
    for (int k = 0; k < (sizeof($T) == 4 ? 2 : 3); k++) {
        const $T slope = 1.1283791670955125739 * exp(-x * x), rest = y < 0.5 ? y - erf(x) : erfc(x);
        if (y < 0.5) x += rest / slope;
        else if (rest > 0) x += log(rest / q) * (rest / slope);
    }
    return copysign(x, signed_y);
}"""

# A series below x = a + 1, and Lentz's method for the continued fraction above.
_INCOMPLETE_GAMMA = """
$T @value_$T($T a, $T x, int upper) {
    if (!(a > 0 && x >= 0) || (isinf(a) && isinf(x))) return NAN;
    if (x == 0 || isinf(a) || isinf(x)) return (isinf(x) != 0) != upper;
    const $T scale = exp(a * log(x) - x - lgamma(a));
    if (x < a + 1) {
        $T total = 1 / a, term = total;
        for (int k = 1; k < 100000 && term > total * EPSILON; k++) total += term *= x / (a + k);
        return upper ? 1 - scale * total : scale * total;
    }
    $T b = x + 1 - a, c = INFINITY, d = 1 / b, total = d;
    for (int k = 1; k < 100000; k++) {
        b += 2;
        c = b + k * (a - k) / c;
        d = 1 / (b + k * (a - k) * d);
        total *= c * d;
        if (fabs(c * d - 1) <= 4 * EPSILON) break;
    }
    return upper ? scale * total : 1 - scale * total;
}"""

# The power series; for J further out, Miller's downward recurrence and then Hankel's expansion.
_BESSEL = """
$T @series_$T($T v, $T x, $T sign) {
    if (x == 0) return v == 0 ? 1 : v > 0 ? 0 : INFINITY * tgamma(v + 1);
    $T term = v < 15 ? pow(x / 2, v) / tgamma(v + 1) : exp(v * log(x / 2) - lgamma(v + 1)), total = term;
    for (int k = 1; k < 100000 && !isinf(total); k++) {
        total += term *= sign * (x / 2 / k) * (x / 2 / (v + k));
        if (k > -v && !(fabs(term) > fabs(total) * EPSILON)) break;
    }
    return total;
}
$T @far_$T($T v, $T x) {
    $T term = 1, p = 1, q = 0;
    for (int k = 1; k < 30; k++) {
        term *= (4 * v * v - (2 * k - 1) * (2 * k - 1)) / (8 * k * x) * (k & 1 ? 1 : -1);
        if (k & 1) q += term;
        else p += term;
    }
    const $T c = cospi(v / 2 + 0.25), s = sinpi(v / 2 + 0.25);
    return sqrt(0.63661977236758134308 / x) * (cos(x) * (p * c + q * s) + sin(x) * (p * s - q * c));
}
$T @downwards_$T($T v, $T x) {
    const int order = (int)floor(v);
    const $T fraction = v - order, top = fmax(x, v);
    $T above = 0, here = 1e-10, total = 0, found = 0;
    for (int n = (int)(top + 20 + 10 * cbrt(top)); n >= min(order, 0); n--) {
        if (n == order) found = here;
        if (n == 0) total += here;
        else if (n > 0 && n % 2 == 0) total = (fraction + n) * here + total * (fraction + n / 2) / (n / 2 + 1);
        const $T below = 2 * (fraction + n) / x * here - above, scale = n > 0 && fabs(below) > 1e10 ? 1e-10 : 1;
        above = here * scale, here = below * scale, total *= scale, found *= scale;
    }
    return found / total * pow(x / 2, fraction) / tgamma(fraction + 1);
}
$T @value_$T($T v, $T x, int modified) {
    const int whole = v == floor(v);
    if (x != x || !(fabs(v) <= 1000) || (x < 0 && !whole)) return NAN;
    const $T sign = whole && ((int)v & 1) && (x < 0) != (v < 0 && !modified) ? -1 : 1;
    v = whole ? fabs(v) : v, x = fabs(x);
    if (isinf(x)) return modified ? sign * x : 0;
    if (modified || x < 2) return sign * @series_$T(v, x, modified ? 1 : -1);
    return sign * (x > 30 + v * v / 2 ? @far_$T(v, x) : @downwards_$T(v, x));
}"""


def _gamma_density(a: Variable, x: Variable) -> Variable:
    return elementwise("exp", elementwise("xlogy0", a - 1, x) - x - elementwise("gammaln", a))


def _inverse_erf_slope(g: Variable, z: Variable) -> Variable:
    return _times(g, math.sqrt(math.pi) / 2) * elementwise("exp", z * z)


def _bessel_gradients(name: str, sign: int, g: Variable, v: Variable, x: Variable) -> list[Variable]:
    slope = elementwise(name, v - 1, x) + sign * elementwise(name, v + 1, x)
    return [_unknown(f"the order of {name}"), _times(g, 0.5) * slope]


def _xlogy0_gradients(g: Variable, z: Variable, x: Variable, y: Variable) -> list[Variable]:
    both_zero = elementwise("eq", x, 0) & elementwise("eq", y, 0)
    return [g * elementwise("log", y), g * x / elementwise("switch", both_zero, 1, y)]


# fmt: off
_row("gammaln", 1, host.gammaln, "lgamma({0})", lambda g, z, x: [g * elementwise("psi", x)])
_row("gamma", 1, host.gamma, "tgamma({0})", lambda g, z, x: [g * z * elementwise("psi", x)])
_row("psi", 1, host.psi, "@value_{T}({0})", lambda g, z, x: [g * elementwise("polygamma", 1, x)], _PSI)
_row("polygamma", 2, host.polygamma, "@value_{T}((int){0}, {1})",
     lambda g, z, n, x: [None, g * elementwise("polygamma", n + 1, x)], _POLYGAMMA)
_row("gammainc", 2, lambda a, x: host.incomplete_gamma(a, x)[0], "@value_{T}({0}, {1}, 0)",
     lambda g, z, a, x: [_unknown("the first argument of gammainc"), g * _gamma_density(a, x)], _INCOMPLETE_GAMMA)
_row("gammaincc", 2, lambda a, x: host.incomplete_gamma(a, x)[1], "@value_{T}({0}, {1}, 1)",
     lambda g, z, a, x: [_unknown("the first argument of gammaincc"), -g * _gamma_density(a, x)], _INCOMPLETE_GAMMA)

_row("erfcx", 1, host.erfcx, "@value_{T}({0})",
     lambda g, z, x: [g * (2 * x * z) - _times(g, 2 / math.sqrt(math.pi))], _ERFCX)
_row("inv_erfcx", 1, lambda x: 1 / host.erfcx(x) if x != math.inf else x, "1 / @value_{T}({0})",
     lambda g, z, x: [g * (z * (_times(z, 2 / math.sqrt(math.pi)) - 2 * x))], _ERFCX)
_row("log_erfc", 1, host.log_erfc, "@log_{T}({0})",
     lambda g, z, x: [_times(g, -2 / math.sqrt(math.pi)) * elementwise("inv_erfcx", x)], _ERFCX + _LOG_ERFC)
_row("erfinv", 1, host.erfinv, "@value_{T}({0}, 1 - fabs({0}))",
     lambda g, z, x: [_inverse_erf_slope(g, z)], _INVERSE_ERF)
_row("erfcinv", 1, host.erfcinv, "@value_{T}(1 - {0}, {0} > 1 ? 2 - {0} : {0})",
     lambda g, z, x: [-_inverse_erf_slope(g, z)], _INVERSE_ERF)

_row("iv", 2, lambda v, x: host.bessel(v, x, True), "@value_{T}({0}, {1}, 1)",
     lambda g, z, v, x: _bessel_gradients("iv", 1, g, v, x), _BESSEL)
_row("jv", 2, lambda v, x: host.bessel(v, x, False), "@value_{T}({0}, {1}, 0)",
     lambda g, z, v, x: _bessel_gradients("jv", -1, g, v, x), _BESSEL)

FUNCTIONS["xlogy0"] = ScalarFunction(
    "xlogy0", 2, _floating, lambda x, y: np.where(x == 0, 0, x * np.log(y)), "{0} == 0 ? ({T})0 : {0} * log({1})",
    _xlogy0_gradients, costly=True)
FUNCTIONS["xlogx"] = ScalarFunction(
    "xlogx", 1, _floating, lambda x: np.where(x == 0, 0, x * np.log(x)), "{0} == 0 ? ({T})0 : {0} * log({0})",
    lambda g, z, x: [g * (1 + elementwise("log", x))], costly=True)
# fmt: on

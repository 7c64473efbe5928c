"""Rows of the scalar table for special functions: the gamma family, inverse error functions and Bessel functions."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from symcl.graph.core import Variable
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.modifiers import NullType
from symcl.graph.scalar import bessel
from symcl.graph.scalar import special_values as host
from symcl.graph.scalar.table import FUNCTIONS, ScalarFunction, _floating, _times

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

# x ** a * exp(-x) / gamma(a). For large a, Stirling's series leaves only the deviance, in which nothing cancels.
_GAMMA_SCALE = """
$T @deviance_$T($T a, $T x) {
    const $T v = (a - x) / (a + x);
    $T odd = 0;
    for (int k = 29; k > 1; k -= 2) odd = odd * v * v + 1.0 / k;
    return fabs(v) < 0.25 ? (a - x) * v + 2 * (a * v) * v * v * odd : a * log(a / x) - (a - x);
}
$T @scale_$T($T a, $T x) {
    if (a < 15) return exp(a * log(x) - x - lgamma(a));
    const $T r = 1 / (a * a), stirling = 1.0 / 12 - r * (1.0 / 360 - r * (1.0 / 1260 - r * (1.0 / 1680 - r / 1188)));
    return exp(-@deviance_$T(a, x) - stirling / a) * sqrt(a / 6.28318530717958647693);
}"""

_GAMMA_DENSITY = """
$T @value_$T($T a, $T x) {
    if (!(a > 0 && x >= 0)) return NAN;
    if (isinf(a) || isinf(x)) return 0;
    return a < 15 ? exp((a == 1 ? 0 : (a - 1) * log(x)) - x - lgamma(a)) : x == 0 ? 0 : @scale_$T(a, x) / x;
}"""

# A series below x = a + 1, and Lentz's method for the continued fraction above. For large a, Temme's expansion;
# for tiny a, a series of the upper function, since the lower is near 1.
_INCOMPLETE_GAMMA = """
$T @temme_$T($T a, $T x, $T side) {
    const $T deviance = @deviance_$T(a, x), eta = copysign(fmin(sqrt(2 * deviance / a), 1.0), x - a);
    const $T table[3][10] = {TEMME};
    $T total = 0;
    for (int k = 2; k >= 0; k--) {
        $T term = 0;
        for (int j = 9; j >= 0; j--) term = term * eta + table[k][j];
        total = total / a + term;
    }
    const $T rest = exp(-deviance) * total * rsqrt(6.28318530717958647693 * a);
    return erfc(side * copysign(sqrt(deviance), x - a)) / 2 + side * rest;
}
$T @tiny_$T($T a, $T x) {
    const $T zetas = 0.82246703342411322 - a * (0.40068563438653143 - a * (0.27058080842778455 - a * 0.20738555102867));
    const $T exponent = a * (log(x) + 0.57721566490153286 - a * zetas);
    $T total = 0, term = 1;
    for (int k = 1; k < 20; k++) total += (term *= -x / k) / (a + k);
    return -expm1(exponent) - exp(exponent) * a * total;
}
$T @sum_$T($T a, $T x) {
    if (x < a + 1) {
        $T total = 1 / a, term = total;
        for (int k = 1; k < 100000 && term > total * EPSILON; k++) total += term *= x / (a + k);
        return total;
    }
    $T b = x + 1 - a, c = INFINITY, d = 1 / b, total = d;
    for (int k = 1; k < 100000; k++) {
        b += 2;
        c = b + k * (a - k) / c;
        d = 1 / (b + k * (a - k) * d);
        total *= c * d;
        if (fabs(c * d - 1) <= 4 * EPSILON) break;
    }
    return total;
}
$T @value_$T($T a, $T x, int upper) {
    if (!(a > 0 && x >= 0) || (isinf(a) && isinf(x))) return NAN;
    if (x == 0 || isinf(a) || isinf(x)) return (isinf(x) != 0) != upper;
    if (a > 1e4) return @temme_$T(a, x, upper ? 1 : -1);
    if (upper && x < a + 1 && a < (sizeof($T) == 4 ? 0.1 : 0.005)) return @tiny_$T(a, x);
    const $T part = @scale_$T(a, x) * @sum_$T(a, x);
    return (x < a + 1) == upper ? 1 - part : part;
}
$T @integral_$T($T a, $T x, int upper) {
    const int is_part = a > 0 && x > 0 && isfinite(a) && isfinite(x) && (x < a + 1) != upper;
    if (is_part) return exp(a * log(x) - x + log(@sum_$T(a, x)));
    const $T share = @value_$T(a, x, upper);
    return share == 0 ? share : share * tgamma(a);
}""".replace("TEMME", ", ".join("{" + ", ".join(map(repr, row)) + "}" for row in host.TEMME))


def _gamma_density_gradients(g: Variable, z: Variable, a: Variable, x: Variable) -> list[Variable]:
    slope = (a - 1 - x) / elementwise("switch", elementwise("eq", x, 0), 1, x)
    # At 0 the quotient is lost, and the slope is the density of the shape one less, less this one.
    lower = elementwise("switch", a > 1, elementwise("gamma_density", a - 1, x), 0)
    by_x = elementwise("switch", elementwise("eq", x, 0), lower - z, z * slope)
    return [g * z * (elementwise("log", x) - elementwise("psi", a)), g * by_x]


def _gamma_integrand(a: Variable, x: Variable) -> Variable:
    return elementwise("exp", elementwise("xlogy0", a - 1, x) - x)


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
_row("gamma_density", 2, host.gamma_density, "@value_{T}({0}, {1})", _gamma_density_gradients,
     _GAMMA_SCALE + _GAMMA_DENSITY)
_row("gammainc", 2, lambda a, x: host.incomplete_gamma(a, x)[0], "@value_{T}({0}, {1}, 0)",
     lambda g, z, a, x: [_unknown("the first argument of gammainc"), g * elementwise("gamma_density", a, x)],
     _GAMMA_SCALE + _INCOMPLETE_GAMMA)
_row("gammaincc", 2, lambda a, x: host.incomplete_gamma(a, x)[1], "@value_{T}({0}, {1}, 1)",
     lambda g, z, a, x: [_unknown("the first argument of gammaincc"), -g * elementwise("gamma_density", a, x)],
     _GAMMA_SCALE + _INCOMPLETE_GAMMA)
_row("gammal", 2, lambda a, x: host.gamma_integral(a, x, False), "@integral_{T}({0}, {1}, 0)",
     lambda g, z, a, x: [_unknown("the first argument of gammal"), g * _gamma_integrand(a, x)],
     _GAMMA_SCALE + _INCOMPLETE_GAMMA)
_row("gammau", 2, lambda a, x: host.gamma_integral(a, x, True), "@integral_{T}({0}, {1}, 1)",
     lambda g, z, a, x: [_unknown("the first argument of gammau"), -g * _gamma_integrand(a, x)],
     _GAMMA_SCALE + _INCOMPLETE_GAMMA)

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

_row("iv", 2, lambda v, x: bessel.value(v, x, True), "@value_{T}({0}, {1}, 1)",
     lambda g, z, v, x: _bessel_gradients("iv", 1, g, v, x), bessel.SOURCE)
_row("jv", 2, lambda v, x: bessel.value(v, x, False), "@value_{T}({0}, {1}, 0)",
     lambda g, z, v, x: _bessel_gradients("jv", -1, g, v, x), bessel.SOURCE)

FUNCTIONS["xlogy0"] = ScalarFunction(
    "xlogy0", 2, _floating, lambda x, y: np.where(x == 0, 0, x * np.log(y)), "{0} == 0 ? ({T})0 : {0} * log({1})",
    _xlogy0_gradients, costly=True)
FUNCTIONS["xlogx"] = ScalarFunction(
    "xlogx", 1, _floating, lambda x: np.where(x == 0, 0, x * np.log(x)), "{0} == 0 ? ({T})0 : {0} * log({0})",
    lambda g, z, x: [g * (1 + elementwise("log", x))], costly=True)
# fmt: on

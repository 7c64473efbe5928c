"""The Bessel functions I and J of any real order, in Python for the interpreter and in OpenCL C.

Up to order 100 they take the power series; J further out takes Miller's downward recurrence and then Hankel's
expansion. Larger orders, and I from 30 on, take Debye's expansions.
"""

import math
from functools import reduce

from numpy.polynomial import Polynomial

from symcl.graph.scalar.special_values import EPSILON, exp, gamma, gammaln


def _debye_polynomials(count: int) -> list[list[float]]:
    """u_k(p) / p ** k for k from 1, as coefficients of falling powers of p ** 2."""
    p, u, rows = Polynomial([0, 1]), Polynomial([1]), []
    for k in range(1, count + 1):
        u = p**2 * (1 - p**2) * u.deriv() / 2 + ((1 - 5 * p**2) * u).integ() / 8
        rows.append(u.coef[k::2][::-1].tolist())
    return rows


_DEBYE = _debye_polynomials(10)


def _series(v: float, x: float, sign: int) -> float:
    if x == 0:
        return 1.0 if v == 0 else 0.0 if v > 0 else math.inf * math.sin(-math.pi * math.fmod(v, 2))
    total = term = math.copysign(exp(v * math.log(x / 2) - gammaln(v + 1)), gamma(v + 1))
    for k in range(1, 100000):
        if math.isinf(total):
            break
        term *= sign * (x / 2 / k) * (x / 2 / (v + k))
        total += term
        if k > -v and not abs(term) > abs(total) * EPSILON:
            break
    return total


def _far(v: float, x: float) -> float:
    """Hankel's expansion."""
    term, total = 1 + 0j, 1 + 0j
    for k in range(1, 30):
        term *= 1j * (v - k + 0.5) / x * (v + k - 0.5) / (2 * k)
        total += term
    phase = math.pi * (math.fmod(v, 4) / 2 + 0.25)
    wave = complex(math.cos(x), math.sin(x)) * complex(math.cos(phase), -math.sin(phase))
    return math.sqrt(2 / math.pi / x) * (total * wave).real


def _downwards(v: float, x: float) -> float:
    """Miller's method: recur down from an order where the function is negligible, then normalise by Neumann's sum."""
    order, fraction = math.floor(v), v % 1
    top = max(x, v)
    above, here, total, found = 0.0, 1e-10, 0.0, 0.0
    for n in range(int(top + 20 + 10 * top ** (1 / 3)), min(order, 0) - 1, -1):
        if n == order:
            found = here
        if n == 0:
            total += here
        elif n > 0 and n % 2 == 0:
            total = (fraction + n) * here + total * (fraction + n / 2) / (n / 2 + 1)
        above, here = here, 2 * (fraction + n) / x * here - above
        if abs(here) > 1e10:
            above, here, total, found = above * 1e-10, here * 1e-10, total * 1e-10, found * 1e-10
    return found / total * (x / 2) ** fraction / math.gamma(fraction + 1)


def _debye_sums(square: float, s: float, turn: int) -> tuple[float, float]:
    """The even and the odd terms of Debye's series. With a `turn` of -1, the signs of each alternate."""
    sums, power = [1.0, 0.0], 1.0
    for k, row in enumerate(_DEBYE, 1):
        power *= (1 if k % 2 else turn) / s
        sums[k % 2] += power * reduce(lambda total, coefficient: total * square + coefficient, row)
    return sums[0], sums[1]


def _debye(v: float, gap: float, x: float, first: float, second: float) -> float:
    """`first * J + second * Y`, at an order far from `x`. `gap` is `v - x`, without its rounding."""
    s, sign = math.sqrt(abs(gap)) * math.sqrt(v + x), 1 if gap > 0 else -1
    w, size = s / v, math.sqrt(2 / math.pi / s)
    even, odd = _debye_sums(sign / (w * w), s, sign)
    if w < 0.25:
        excess = s * w * w * sum((sign * w * w) ** k / (2 * k + 3) for k in range(14))
    else:
        excess = v * math.log((v + s) / x) - s if gap > 0 else s - v * math.atan(w)
    if gap > 0:
        growing = second and second * exp(excess + math.log(size)) * (even - odd)
        return first * exp(-excess) * size / 2 * (even + odd) - growing
    c, d = math.cos(excess - math.pi / 4), math.sin(excess - math.pi / 4)
    return size * (first * (c * even + d * odd) + second * (d * even - c * odd))


def _across(gap: float, x: float, side: int) -> float:
    """J or Y at an order near `x`, by the stable recurrence from where Debye's series holds: above for J, else below.

    Far out, both are Airy functions of `gap / cbrt(x)`, so a smaller `x` with fewer steps stands in.
    """
    shrink = max(x / 1e12, 1) ** (1 / 3)
    gap, x = gap / shrink, min(x, 1e12)
    steps = int(11 * x ** (1 / 3) - side * gap) + 1
    here, beyond = (_debye(x + gap + side * n, gap + side * n, x, side > 0, side < 0) for n in (steps, steps + 1))
    change = here - beyond
    for n in range(steps, 0, -1):
        change += 2 * (gap + side * n) / x * here
        here += change
    return here / shrink


def _large(v: float, x: float, modified: bool) -> float:
    """For a large order. A negative one adds a multiple of the function of the second kind."""
    size, angle = abs(v), math.pi * (-v % 2 if v < 0 else 0)
    first, second = math.cos(angle), -math.sin(angle)
    if modified:
        s = math.hypot(v, x)
        exponent, scale = s - size * math.asinh(size / x), math.log(2 * math.pi * s) / 2
        even, odd = _debye_sums((v / s) ** 2, s, 1)
        return exp(exponent - scale) * (even + odd) - (second and 2 * second * exp(-exponent - scale) * (even - odd))
    if abs(size - x) >= 11 * x ** (1 / 3):
        return _debye(size, size - x, x, first, second)
    return first * _across(size - x, x, 1) + (second and second * _across(size - x, x, -1))


def value(v: float, x: float, modified: bool) -> float:
    """The Bessel function of the first kind and order `v`: I if `modified`, else J."""
    whole = v % 1 == 0
    if x != x or not math.isfinite(v) or (x < 0 and not whole):
        return math.nan
    sign = -1 if v % 2 == 1 and (x < 0) != (v < 0 and not modified) else 1
    v, x = abs(v) if whole else v, abs(x)
    if x == math.inf:
        return sign * x if modified else 0.0
    if x > 0 and (math.hypot(v, x) > 30 if modified else abs(v) > 100 and x <= v * v):
        return sign * _large(v, x, modified)
    if modified or x < 2:
        return sign * _series(v, x, 1 if modified else -1)
    return sign * (_far(v, x) if x > 30 + v * v / 2 else _downwards(v, x))


# The same, as a row's `support`.
SOURCE = """
$T @series_$T($T v, $T x, $T sign) {
    if (x == 0) return v == 0 ? 1 : v > 0 ? 0 : INFINITY * sinpi(-fmod(v, 2.0));
    $T term = fabs(v) < 15 ? pow(x / 2, v) / tgamma(v + 1)
        : copysign(exp(v * log(x / 2) - lgamma(v + 1)), v < 0 ? sinpi(-v) : 1);
    $T total = term;
    for (int k = 1; k < 100000 && !isinf(total); k++) {
        total += term *= sign * (x / 2 / k) * (x / 2 / (v + k));
        if (k > -v && !(fabs(term) > fabs(total) * EPSILON)) break;
    }
    return total;
}
$T @far_$T($T v, $T x) {
    $T term = 1, p = 1, q = 0;
    for (int k = 1; k < 30; k++) {
        term *= (v - k + 0.5) / x * (v + k - 0.5) / (2 * k) * (k & 1 ? 1 : -1);
        if (k & 1) q += term;
        else p += term;
    }
    const $T c = cospi(fmod(v, 4.0) / 2 + 0.25), s = sinpi(fmod(v, 4.0) / 2 + 0.25);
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
        const $T below = 2 * (fraction + n) / x * here - above, scale = fabs(below) > 1e10 ? 1e-10 : 1;
        above = here * scale, here = below * scale, total *= scale, found *= scale;
    }
    return found / total * pow(x / 2, fraction) / tgamma(fraction + 1);
}
void @debye_sums_$T($T square, $T s, $T turn, $T *even, $T *odd) {
    const $T table[] = {TABLE};
    $T sign = 1;
    *even = 1, *odd = 0;
    for (int k = 1, at = 0; k <= TERMS; k++) {
        $T term = 0, power = 1;
        for (int j = 0; j <= k; j++, power /= s) term = term * (square / s) + table[at++] * power;
        if (k & 1) *odd += sign * term;
        else *even += (sign *= turn) * term;
    }
}
$T @debye_$T($T v, $T gap, $T x, $T first, $T second) {
    const $T s = sqrt(fabs(gap)) * sqrt(v + x), w = s / v, sign = gap > 0 ? 1 : -1;
    $T even, odd, excess = 0;
    @debye_sums_$T(sign / (w * w), s, sign, &even, &odd);
    for (int k = 29; k > 1; k -= 2) excess = excess * sign * w * w + 1.0 / k;
    excess = w < 0.25 ? s * w * w * excess : gap > 0 ? v * log((v + s) / x) - s : s - v * atan(w);
    const $T size = sqrt(0.63661977236758134308 / s);
    if (gap > 0) {
        const $T growing = second == 0 ? 0 : second * exp(excess + log(size)) * (even - odd);
        return first * exp(-excess) * size / 2 * (even + odd) - growing;
    }
    const $T c = cos(excess - 0.78539816339744830962), d = sin(excess - 0.78539816339744830962);
    return size * (first * (c * even + d * odd) + second * (d * even - c * odd));
}
$T @across_$T($T gap, $T x, $T side) {
    const $T shrink = cbrt(fmax(x / 1e12, 1.0));
    gap /= shrink, x = fmin(x, 1e12);
    const int steps = (int)(11 * cbrt(x) - side * gap) + 1;
    const $T start = gap + side * steps;
    $T here = @debye_$T(x + start, start, x, side > 0, side < 0);
    $T change = here - @debye_$T(x + start + side, start + side, x, side > 0, side < 0);
    for (int n = steps; n > 0; n--) here += change += 2 * (gap + side * n) / x * here;
    return here / shrink;
}
$T @large_$T($T v, $T x, int modified) {
    const $T size = fabs(v), first = v < 0 ? cospi(fmod(size, 2.0)) : 1, second = v < 0 ? -sinpi(fmod(size, 2.0)) : 0;
    if (modified) {
        const $T s = hypot(v, x), exponent = s - size * asinh(size / x), scale = 0.5 * log(6.28318530717958647693 * s);
        $T even, odd;
        @debye_sums_$T((v / s) * (v / s), s, 1, &even, &odd);
        const $T decaying = second == 0 ? 0 : 2 * second * exp(-exponent - scale) * (even - odd);
        return exp(exponent - scale) * (even + odd) - decaying;
    }
    const $T gap = size - x;
    if (fabs(gap) >= 11 * cbrt(x)) return @debye_$T(size, gap, x, first, second);
    return first * @across_$T(gap, x, 1) + (second == 0 ? 0 : second * @across_$T(gap, x, -1));
}
$T @value_$T($T v, $T x, int modified) {
    const int whole = v == floor(v);
    if (x != x || !isfinite(v) || (x < 0 && !whole)) return NAN;
    const $T sign = fabs(fmod(v, 2.0)) == 1 && (x < 0) != (v < 0 && !modified) ? -1 : 1;
    v = whole ? fabs(v) : v, x = fabs(x);
    if (isinf(x)) return modified ? sign * x : 0;
    const int is_large = modified ? hypot(v, x) > 30 : fabs(v) > 100 && x <= v * v;
    if (is_large && x > 0) return sign * @large_$T(v, x, modified);
    if (modified || x < 2) return sign * @series_$T(v, x, modified ? 1 : -1);
    return sign * (x > 30 + v * v / 2 ? @far_$T(v, x) : @downwards_$T(v, x));
}""".replace("TABLE", ", ".join(repr(c) for row in _DEBYE for c in row)).replace("TERMS", str(len(_DEBYE)))

"""The Bessel functions I and J of any real order, in OpenCL C.

Up to order 100 they take the power series; J further out takes Miller's downward recurrence and then Hankel's
expansion. Larger orders, and I from 30 on, take Debye's expansions.
"""

from numpy.polynomial import Polynomial

from symcl.graph.scalar.c_source import EPSILON, Helper, float_initialiser


def _debye_polynomials(count: int) -> list[list[float]]:
    """u_k(p) / p ** k for k from 1, as coefficients of falling powers of p ** 2."""
    p, u, rows = Polynomial([0, 1]), Polynomial([1]), []
    for k in range(1, count + 1):
        u = p**2 * (1 - p**2) * u.deriv() / 2 + ((1 - 5 * p**2) * u).integ() / 8
        rows.append(u.coef[k::2][::-1].tolist())
    return rows


_DEBYE = _debye_polynomials(10)

# fmt: off
# The power series: of I if `sign` is 1, of J if it is -1
_BESSEL_SERIES = Helper("""
$T bessel_series_$T($T v, $T x, $T sign) {
    if (x == 0) return v == 0 ? 1 : v > 0 ? 0 : INFINITY * sinpi(-fmod(v, ($T)2));
    $T term = fabs(v) < 15 ? pow(x / 2, v) / tgamma(v + 1)
        : copysign(exp(v * log(x / 2) - lgamma(v + 1)), v < 0 ? sinpi(-v) : 1);
    $T total = term;
    for (int k = 1; k < 100000 && !isinf(total); k++) {
        total += term *= sign * (x / 2 / k) * (x / 2 / (v + k));
        if (k > -v && !(fabs(term) > fabs(total) * $EPSILON)) break;
    }
    return total;
}""").instantiated(EPSILON=EPSILON)

# Hankel's expansion of J for large x
_BESSEL_HANKEL = Helper("""
$T bessel_hankel_$T($T v, $T x) {
    $T term = 1, p = 1, q = 0;
    for (int k = 1; k < 30; k++) {
        term *= (v - k + ($T)0.5) / x * (v + k - ($T)0.5) / (2 * k) * (k & 1 ? 1 : -1);
        if (k & 1) q += term;
        else p += term;
    }
    const $T c = cospi(fmod(v, ($T)4) / 2 + ($T)0.25), s = sinpi(fmod(v, ($T)4) / 2 + ($T)0.25);
    return sqrt(($T)0.63661977236758134308 / x) * (cos(x) * (p * c + q * s) + sin(x) * (p * s - q * c));
}""")

# Miller's method: recur down from an order where J is negligible, then normalise by Neumann's sum.
_BESSEL_MILLER = Helper("""
$T bessel_miller_$T($T v, $T x) {
    const int order = (int)floor(v);
    const $T fraction = v - order, top = fmax(x, v);
    $T above = 0, here = ($T)1e-10, total = 0, found = 0;
    for (int n = (int)(top + 20 + 10 * cbrt(top)); n >= min(order, 0); n--) {
        if (n == order) found = here;
        if (n == 0) total += here;
        else if (n > 0 && n % 2 == 0) total = (fraction + n) * here + total * (fraction + n / 2) / (n / 2 + 1);
        const $T below = 2 * (fraction + n) / x * here - above, scale = fabs(below) > ($T)1e10 ? ($T)1e-10 : 1;
        above = here * scale, here = below * scale, total *= scale, found *= scale;
    }
    return found / total * pow(x / 2, fraction) / tgamma(fraction + 1);
}""")

# The even and the odd terms of Debye's series. With a `turn` of -1, the signs of each alternate.
_BESSEL_DEBYE_SUMS = Helper("""
void bessel_debye_sums_$T($T square, $T s, $T turn, $T *even, $T *odd) {
    const $T table[] = $POLYNOMIALS;
    $T sign = 1;
    *even = 1, *odd = 0;
    for (int k = 1, at = 0; k <= $COUNT; k++) {
        $T term = 0, power = 1;
        for (int j = 0; j <= k; j++, power /= s) term = term * (square / s) + table[at++] * power;
        if (k & 1) *odd += sign * term;
        else *even += (sign *= turn) * term;
    }
}""").instantiated(POLYNOMIALS=float_initialiser(c for row in _DEBYE for c in row), COUNT=str(len(_DEBYE)))

# first * J + second * Y, at an order far from x. `gap` is v - x, without its rounding.
_BESSEL_DEBYE = Helper("""
$T bessel_debye_$T($T v, $T gap, $T x, $T first, $T second) {
    const $T s = sqrt(fabs(gap)) * sqrt(v + x), w = s / v, sign = gap > 0 ? 1 : -1;
    $T even, odd, excess = 0;
    bessel_debye_sums_$T(sign / (w * w), s, sign, &even, &odd);
    for (int k = 29; k > 1; k -= 2) excess = excess * sign * w * w + ($T)1 / k;
    excess = w < ($T)0.25 ? s * w * w * excess : gap > 0 ? v * log((v + s) / x) - s : s - v * atan(w);
    const $T size = sqrt(($T)0.63661977236758134308 / s);
    if (gap > 0) {
        const $T growing = second == 0 ? 0 : second * exp(excess + log(size)) * (even - odd);
        return first * exp(-excess) * size / 2 * (even + odd) - growing;
    }
    const $T c = cos(excess - ($T)0.78539816339744830962), d = sin(excess - ($T)0.78539816339744830962);
    return size * (first * (c * even + d * odd) + second * (d * even - c * odd));
}""", calls=(_BESSEL_DEBYE_SUMS,))

# J or Y at an order near x, by the stable recurrence from where Debye's series holds: above for J, and below for Y.
# Far out, both are Airy functions of gap / cbrt(x), so a smaller x with fewer terms stands in.
_BESSEL_TRANSITION = Helper("""
$T bessel_transition_$T($T gap, $T x, $T side) {
    const $T shrink = cbrt(fmax(x / ($T)1e12, ($T)1));
    gap /= shrink, x = fmin(x, ($T)1e12);
    const int steps = (int)(11 * cbrt(x) - side * gap) + 1;
    const $T start = gap + side * steps;
    $T here = bessel_debye_$T(x + start, start, x, side > 0, side < 0);
    $T change = here - bessel_debye_$T(x + start + side, start + side, x, side > 0, side < 0);
    for (int n = steps; n > 0; n--) here += change += 2 * (gap + side * n) / x * here;
    return here / shrink;
}""", calls=(_BESSEL_DEBYE,))

# A negative order adds a multiple of the function of the second kind.
_BESSEL_LARGE_ORDER = Helper("""
$T bessel_large_order_$T($T v, $T x, int modified) {
    const $T size = fabs(v);
    const $T first = v < 0 ? cospi(fmod(size, ($T)2)) : 1, second = v < 0 ? -sinpi(fmod(size, ($T)2)) : 0;
    if (modified) {
        const $T s = hypot(v, x), exponent = s - size * asinh(size / x);
        const $T scale = ($T)0.5 * log(s) + ($T)0.91893853320467274178;
        $T even, odd;
        bessel_debye_sums_$T((v / s) * (v / s), s, 1, &even, &odd);
        const $T decaying = second == 0 ? 0 : 2 * second * exp(-exponent - scale) * (even - odd);
        return exp(exponent - scale) * (even + odd) - decaying;
    }
    const $T gap = size - x;
    if (fabs(gap) >= 11 * cbrt(x)) return bessel_debye_$T(size, gap, x, first, second);
    return first * bessel_transition_$T(gap, x, 1) + (second == 0 ? 0 : second * bessel_transition_$T(gap, x, -1));
}""", calls=(_BESSEL_DEBYE_SUMS, _BESSEL_DEBYE, _BESSEL_TRANSITION))

# I if `modified`, else J
BESSEL_FIRST_KIND = Helper("""
$T bessel_first_kind_$T($T v, $T x, int modified) {
    const int whole = v == floor(v);
    if (x != x || !isfinite(v) || (x < 0 && !whole)) return NAN;
    const $T sign = fabs(fmod(v, ($T)2)) == 1 && (x < 0) != (v < 0 && !modified) ? -1 : 1;
    v = whole ? fabs(v) : v, x = fabs(x);
    if (isinf(x)) return modified ? sign * x : 0;
    const int is_large = modified ? hypot(v, x) > 30 : fabs(v) > 100 && x <= v * v;
    if (is_large && x > 0) return sign * bessel_large_order_$T(v, x, modified);
    if (modified || x < 2) return sign * bessel_series_$T(v, x, modified ? 1 : -1);
    return sign * (x > 30 + v * v / 2 ? bessel_hankel_$T(v, x) : bessel_miller_$T(v, x));
}""", calls=(_BESSEL_LARGE_ORDER, _BESSEL_SERIES, _BESSEL_HANKEL, _BESSEL_MILLER))
# fmt: on

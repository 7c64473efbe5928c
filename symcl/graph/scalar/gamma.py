"""The gamma family in OpenCL C: digamma, polygamma, the gamma density and the incomplete gamma functions."""

from symcl.graph.scalar.c_source import EPSILON, Helper, float_initialiser

# The Taylor series of the first three coefficients in Temme's expansion of the incomplete gamma function
_TEMME_SERIES = (
    (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515, -571 / 261273600, -281 / 151559100,
     163879 / 197522841600),
    (-1 / 540, -1 / 288, 1 / 378, -77 / 77760, 1 / 4860),
    (25 / 6048, -139 / 51840),
)  # fmt: skip

# fmt: off
# Reflection for x < 0, the recurrence up to 10, and then the asymptotic series
PSI_VALUE = Helper("""
$T psi_value_$T($T x) {
    if (x <= 0 && x == floor(x)) return x == 0 ? -1 / x : NAN;
    $T total = 0;
    if (x < 0) {
        const $T rest = x - rint(x);
        total = -($T)3.14159265358979323846 * cospi(rest) / sinpi(rest);
        x = 1 - x;
    }
    for (; x < 10; x += 1) total -= 1 / x;
    const $T r = 1 / (x * x);
    const $T tail = ($T)1 / 240 - r * (($T)1 / 132 - r * (($T)691 / 32760 - r / 12));
    return total + log(x) - ($T)0.5 / x - r * (($T)1 / 12 - r * (($T)1 / 120 - r * (($T)1 / 252 - r * tail)));
}""")

# The sum of (x + k) ** -s over k = 0, 1, ..., by the Euler-Maclaurin formula
_HURWITZ_ZETA = Helper("""
$T hurwitz_zeta_$T(int s, $T x) {
    const $T bernoulli[7] = {($T)1 / 6, -($T)1 / 30, ($T)1 / 42, -($T)1 / 30, ($T)5 / 66, -($T)691 / 2730, ($T)7 / 6};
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
}""")

# The same sum over all integers has period 1, which serves x < 0.
POLYGAMMA_VALUE = Helper("""
$T polygamma_value_$T(int n, $T x) {
    $T factor = n & 1 ? 1 : -1;
    if (x <= 0 && x == floor(x)) return isinf(x) ? NAN : factor * INFINITY;
    $T total = hurwitz_zeta_$T(n + 1, x < 0 ? x - floor(x) : x);
    if (x < 0) total += factor * (hurwitz_zeta_$T(n + 1, ceil(x) - x) - hurwitz_zeta_$T(n + 1, 1 - x));
    for (int k = 2; k <= n; k++) factor *= k;
    return factor * total;
}""", calls=(_HURWITZ_ZETA,))

# a * log(a / x) - a + x, without its cancellation
_GAMMA_DEVIANCE = Helper("""
$T gamma_deviance_$T($T a, $T x) {
    const $T v = (a - x) / (a + x);
    $T odd = 0;
    for (int k = 29; k > 1; k -= 2) odd = odd * v * v + ($T)1 / k;
    return fabs(v) < ($T)0.25 ? (a - x) * v + 2 * (a * v) * v * v * odd : a * log(a / x) - (a - x);
}""")

# x ** a * exp(-x) / gamma(a). For large a, Stirling's series leaves only the deviance.
_GAMMA_PREFACTOR = Helper("""
$T gamma_prefactor_$T($T a, $T x) {
    if (a < 15) return exp(a * log(x) - x - lgamma(a));
    const $T r = 1 / (a * a);
    const $T stirling = ($T)1 / 12 - r * (($T)1 / 360 - r * (($T)1 / 1260 - r * (($T)1 / 1680 - r / 1188)));
    return exp(-gamma_deviance_$T(a, x) - stirling / a) * sqrt(a / ($T)6.28318530717958647693);
}""", calls=(_GAMMA_DEVIANCE,))

GAMMA_DENSITY = Helper("""
$T gamma_density_$T($T a, $T x) {
    if (!(a > 0 && x >= 0)) return NAN;
    if (isinf(a) || isinf(x)) return 0;
    return a < 15 ? exp((a == 1 ? 0 : (a - 1) * log(x)) - x - lgamma(a)) : x == 0 ? 0 : gamma_prefactor_$T(a, x) / x;
}""", calls=(_GAMMA_PREFACTOR,))

# Temme's expansion of the regularised functions for large a: the upper if `side` is 1, the lower if it is -1
_GAMMA_TEMME = Helper("""
$T gamma_temme_$T($T a, $T x, $T side) {
    const $T deviance = gamma_deviance_$T(a, x), eta = copysign(fmin(sqrt(2 * deviance / a), ($T)1), x - a);
    const $T table[3][10] = {$SERIES};
    $T total = 0;
    for (int k = 2; k >= 0; k--) {
        $T term = 0;
        for (int j = 9; j >= 0; j--) term = term * eta + table[k][j];
        total = total / a + term;
    }
    const $T rest = exp(-deviance) * total * rsqrt(($T)6.28318530717958647693 * a);
    return erfc(side * copysign(sqrt(deviance), x - a)) / 2 + side * rest;
}""", calls=(_GAMMA_DEVIANCE,)).instantiated(SERIES=", ".join(map(float_initialiser, _TEMME_SERIES)))

# A series of the regularised upper function for tiny a, where the lower is too near 1 to subtract
_GAMMA_TINY_SHAPE = Helper("""
$T gamma_tiny_shape_$T($T a, $T x) {
    const $T zetas = ($T)0.82246703342411322
        - a * (($T)0.40068563438653143 - a * (($T)0.27058080842778455 - a * ($T)0.20738555102867));
    const $T exponent = a * (log(x) + ($T)0.57721566490153286 - a * zetas);
    $T total = 0, term = 1;
    for (int k = 1; k < 20; k++) total += (term *= -x / k) / (a + k);
    return -expm1(exponent) - exp(exponent) * a * total;
}""")

# Over x ** a * exp(-x): the lower function below x = a + 1, by its series, and the upper function above, by Lentz's
# method for its continued fraction
_GAMMA_SUM = Helper("""
$T gamma_sum_$T($T a, $T x) {
    if (x < a + 1) {
        $T total = 1 / a, term = total;
        for (int k = 1; k < 100000 && term > total * $EPSILON; k++) total += term *= x / (a + k);
        return total;
    }
    $T b = x + 1 - a, c = INFINITY, d = 1 / b, total = d;
    for (int k = 1; k < 100000; k++) {
        b += 2;
        c = b + k * (a - k) / c;
        d = 1 / (b + k * (a - k) * d);
        total *= c * d;
        if (fabs(c * d - 1) <= 4 * $EPSILON) break;
    }
    return total;
}""").instantiated(EPSILON=EPSILON)

REGULARISED_GAMMA = Helper("""
$T regularised_gamma_$T($T a, $T x, int upper) {
    if (!(a > 0 && x >= 0) || (isinf(a) && isinf(x))) return NAN;
    if (x == 0 || isinf(a) || isinf(x)) return (isinf(x) != 0) != upper;
    if (a > ($T)1e4) return gamma_temme_$T(a, x, upper ? 1 : -1);
    if (upper && x < a + 1 && a < (sizeof($T) == 4 ? ($T)0.1 : ($T)0.005)) return gamma_tiny_shape_$T(a, x);
    const $T part = gamma_prefactor_$T(a, x) * gamma_sum_$T(a, x);
    return (x < a + 1) == upper ? 1 - part : part;
}""", calls=(_GAMMA_TEMME, _GAMMA_TINY_SHAPE, _GAMMA_PREFACTOR, _GAMMA_SUM))

# The functions that are not regularised, which may be finite where gamma(a) is not
GAMMA_INTEGRAL = Helper("""
$T gamma_integral_$T($T a, $T x, int upper) {
    const int is_part = a > 0 && x > 0 && isfinite(a) && isfinite(x) && (x < a + 1) != upper;
    if (is_part) return exp(a * log(x) - x + log(gamma_sum_$T(a, x)));
    const $T share = regularised_gamma_$T(a, x, upper);
    return share == 0 ? share : share * tgamma(a);
}""", calls=(_GAMMA_SUM, REGULARISED_GAMMA))
# fmt: on

"""The relatives of the error function in OpenCL C: the scaled `erfc`, its logarithm, and the inverses."""

from symcl.graph.scalar.c_source import Helper

# fmt: off
# exp(x * x) * erfc(x), by a continued fraction from 8 on
SCALED_ERFC = Helper("""
$T scaled_erfc_$T($T x) {
    if (x < -27) return INFINITY;
    if (x < 8) return exp(x * x) * (1 + fma(x, x, -(x * x))) * erfc(x);
    $T fraction = x;
    for (int k = 16; k > 0; k--) fraction = x + ($T)0.5 * k / fraction;
    return ($T)0.56418958354775628695 / fraction;
}""")

LOG_ERFC_VALUE = Helper("""
$T log_erfc_value_$T($T x) {
    return x < ($T)0.5 ? log1p(-erf(x)) : x < 8 ? log(erfc(x)) : log(scaled_erfc_$T(x)) - x * x;
}""", calls=(SCALED_ERFC,))

# The x with erf(x) = signed_y and erfc(|x|) = q. Winitzki's approximation, then Newton's method: on erf in the middle,
# and on log(erfc) in the tails.
INVERSE_ERF = Helper("""
$T inverse_erf_$T($T signed_y, $T q) {
    const $T y = fabs(signed_y);
    if (!(q > 0)) return q == 0 ? signed_y * INFINITY : NAN;
    const $T l = y < ($T)0.5 ? log1p(-y * y) : log(q * (2 - q));
    const $T t = ($T)4.3307467508 + l / 2, u = -l / ($T)0.147, root = sqrt(t * t + u);
    $T x = sqrt(t > 0 ? u / (root + t) : root - t);
    for (int k = 0; k < (sizeof($T) == 4 ? 2 : 3); k++) {
        const $T slope = ($T)1.1283791670955125739 * exp(-x * x), rest = y < ($T)0.5 ? y - erf(x) : erfc(x);
        if (y < ($T)0.5) x += rest / slope;
        else if (rest > 0) x += log(rest / q) * (rest / slope);
    }
    return copysign(x, signed_y);
}""")
# fmt: on

"""The special functions of one float at a time, for the NumPy interpreter. `special.py` has them in OpenCL C."""

import math
from statistics import NormalDist

_ROOT_PI = math.sqrt(math.pi)
_EPSILON = 2.0**-53
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # numbers 2, 4, 6, ...


def _is_pole(x: float) -> bool:
    return x <= 0 and x % 1 == 0


def _exp(x: float) -> float:
    return math.inf if x > 709.78 else math.exp(x)


def gammaln(x: float) -> float:
    """The logarithm of the gamma function's absolute value."""
    return math.inf if _is_pole(x) or x > 2.5e305 else math.lgamma(x)


def gamma(x: float) -> float:
    """The gamma function."""
    if abs(x) < 6e-309 or x > 171.624:
        return math.copysign(math.inf, x)
    return math.nan if _is_pole(x) or x == -math.inf else math.gamma(x)


def psi(x: float) -> float:
    """The derivative of `gammaln`."""
    if _is_pole(x) or x == -math.inf:
        return -math.copysign(math.inf, x) if x == 0 else math.nan
    total = 0.0
    if x < 0:
        total, x = -math.pi / math.tan(math.pi * math.remainder(x, 1)), 1 - x
    while x < 10:
        total, x = total - 1 / x, x + 1
    return total + math.log(x) - 0.5 / x - sum(b / (2 * k) * (1 / x) ** (2 * k) for k, b in enumerate(_BERNOULLI, 1))


def _zeta(s: float, x: float) -> float:
    """The sum of (x + k) ** -s over k = 0, 1, ... for positive x, by the Euler-Maclaurin formula."""
    if -s * math.log(x) > 709:
        return math.inf
    count = 10 + int(s)
    total, x = sum((x + k) ** -s for k in range(count)), x + count
    term = x**-s * s / (2 * x)
    total += x ** (1 - s) / (s - 1) + x**-s / 2
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        total += bernoulli * term
        term *= (s + 2 * k - 1) * (s + 2 * k) / ((2 * k + 1) * (2 * k + 2) * x * x)
    return total


def polygamma(n: float, x: float) -> float:
    """Derivative `n` (at least 1) of `psi`."""
    sign = 1 if n % 2 else -1
    if _is_pole(x):
        return sign * math.inf
    if x < 0:
        total = _zeta(n + 1, x % 1) + sign * (_zeta(n + 1, -x % 1) - _zeta(n + 1, 1 - x)) if x % 1 else math.nan
    else:
        total = _zeta(n + 1, x)
    return sign * math.gamma(n + 1) * total


def erfcx(x: float) -> float:
    """`exp(x ** 2) * erfc(x)`."""
    if x < 8:
        return _exp(x * x) * math.erfc(x)
    fraction = x
    for k in range(16, 0, -1):
        fraction = x + k / 2 / fraction
    return 1 / _ROOT_PI / fraction


def log_erfc(x: float) -> float:
    """`log(erfc(x))`."""
    if x < 8:
        return math.log1p(-math.erf(x)) if x < 0.5 else math.log(math.erfc(x))
    return -x if x == math.inf else math.log(erfcx(x)) - x * x


def erfcinv(q: float) -> float:
    """The inverse of `erfc`."""
    if not 0 < q / 2 < 1:
        return math.inf if q / 2 == 0 else -math.inf if q == 2 else math.nan
    return 0.0 - NormalDist().inv_cdf(q / 2) / math.sqrt(2)


def erfinv(y: float) -> float:
    """The inverse of `erf`."""
    x = erfcinv(1 - abs(y))
    if abs(y) < 0.5:  # a Newton step restores the digits that 1 - y lost
        x = x if abs(y) > 1e-6 else 0.0
        for _ in range(2):
            x -= (math.erf(x) - abs(y)) * _ROOT_PI / 2 * math.exp(x * x)
    return math.copysign(x, y)


def incomplete_gamma(a: float, x: float) -> tuple[float, float]:
    """The regularised lower and upper incomplete gamma functions."""
    if not (a > 0 and x >= 0) or a == x == math.inf:
        return math.nan, math.nan
    if x == 0 or math.inf in (a, x):
        return float(x == math.inf), float(x != math.inf)
    scale = _exp(a * math.log(x) - x - gammaln(a))
    if x < a + 1:
        total = term = 1 / a
        for k in range(1, 100000):
            term *= x / (a + k)
            total += term
            if term <= total * _EPSILON:
                break
        return scale * total, 1 - scale * total
    b = x + 1 - a
    c, d = math.inf, 1 / b
    total = d
    for k in range(1, 100000):  # a continued fraction, by Lentz's method
        b += 2
        c, d = b + k * (a - k) / c, 1 / (b + k * (a - k) * d)
        total *= c * d
        if abs(c * d - 1) <= 2 * _EPSILON:
            break
    return 1 - scale * total, scale * total


def _bessel_series(v: float, x: float, sign: int) -> float:
    if x == 0:
        return 1.0 if v == 0 else 0.0 if v > 0 else math.inf * gamma(v + 1)
    total = term = math.copysign(_exp(v * math.log(x / 2) - gammaln(v + 1)), gamma(v + 1))
    for k in range(1, 100000):
        if math.isinf(total):
            break
        term *= sign * (x / 2 / k) * (x / 2 / (v + k))
        total += term
        if k > -v and not abs(term) > abs(total) * _EPSILON:
            break
    return total


def _bessel_far(v: float, x: float) -> float:
    """Hankel's expansion."""
    term, total = 1 + 0j, 1 + 0j
    for k in range(1, 30):
        term *= 1j * (4 * v * v - (2 * k - 1) ** 2) / (8 * k * x)
        total += term
    phase = math.pi * (v / 2 + 0.25)
    wave = complex(math.cos(x), math.sin(x)) * complex(math.cos(phase), -math.sin(phase))
    return math.sqrt(2 / math.pi / x) * (total * wave).real


def _bessel_downwards(v: float, x: float) -> float:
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
        if n > 0 and abs(here) > 1e10:
            above, here, total, found = above * 1e-10, here * 1e-10, total * 1e-10, found * 1e-10
    return found / total * (x / 2) ** fraction / math.gamma(fraction + 1)


def bessel(v: float, x: float, modified: bool) -> float:
    """The Bessel function of the first kind and order `v`: I if `modified`, else J."""
    whole = v % 1 == 0
    if x != x or not abs(v) <= 1000 or (x < 0 and not whole):
        return math.nan
    sign = -1 if v % 2 == 1 and (x < 0) != (v < 0 and not modified) else 1
    v, x = abs(v) if whole else v, abs(x)
    if x == math.inf:
        return sign * x if modified else 0.0
    if modified or x < 2:
        return sign * _bessel_series(v, x, 1 if modified else -1)
    return sign * (_bessel_far(v, x) if x > 30 + v * v / 2 else _bessel_downwards(v, x))

"""The special functions of one float at a time, for the NumPy interpreter. `special.py` has them in OpenCL C."""

import math
from statistics import NormalDist

_ROOT_PI = math.sqrt(math.pi)
EPSILON = 2.0**-53
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # numbers 2, 4, 6, ...
# The Taylor series of the first three coefficients in Temme's expansion of the incomplete gamma function
TEMME = (
    (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515, -571 / 261273600, -281 / 151559100,
     163879 / 197522841600),
    (-1 / 540, -1 / 288, 1 / 378, -77 / 77760, 1 / 4860),
    (25 / 6048, -139 / 51840),
)  # fmt: skip


def _is_pole(x: float) -> bool:
    return x <= 0 and x % 1 == 0


def exp(x: float) -> float:
    """The exponential, which overflows to infinity."""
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
        return exp(x * x) * math.erfc(x)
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


def _deviance(a: float, x: float) -> float:
    """`a * log(a / x) - a + x`, without its cancellation."""
    v = (a - x) / (a + x)
    if abs(v) < 0.25:
        return (a - x) * v + 2 * (a * v) * v * v * sum(v ** (2 * k) / (2 * k + 3) for k in range(14))
    return a * (math.log(a) - math.log(x)) - (a - x)


def _gamma_scale(a: float, x: float) -> float:
    """`x ** a * exp(-x) / gamma(a)`."""
    if a < 15:
        return exp(a * math.log(x) - x - gammaln(a))
    stirling = sum(b / (2 * k * (2 * k - 1)) * (1 / a) ** (2 * k - 1) for k, b in enumerate(_BERNOULLI, 1))
    return exp(-_deviance(a, x) - stirling) * math.sqrt(a / 2 / math.pi)


def gamma_density(a: float, x: float) -> float:
    """The density of the gamma distribution of shape `a`."""
    if not (a > 0 and x >= 0):
        return math.nan
    if x == 0 or math.inf in (a, x):
        return 0.0 if x or a > 1 else 1.0 if a == 1 else math.inf
    return exp((a - 1) * math.log(x) - x - gammaln(a)) if a < 15 else _gamma_scale(a, x) / x


def _temme(a: float, x: float) -> tuple[float, float]:
    """`incomplete_gamma` by Temme's expansion, for large `a`."""
    deviance = _deviance(a, x)
    root, eta = (math.copysign(y, x - a) for y in (math.sqrt(deviance), min(math.sqrt(2 * deviance / a), 1)))
    total = sum(c * eta**j * (1 / a) ** k for k, row in enumerate(TEMME) for j, c in enumerate(row))
    rest = exp(-deviance) * total / math.sqrt(2 * math.pi * a)
    return math.erfc(-root) / 2 - rest, math.erfc(root) / 2 + rest


def _upper_gamma_of_tiny_shape(a: float, x: float) -> float:
    zetas = 0.82246703342411322 - a * (0.40068563438653143 - a * (0.27058080842778455 - a * 0.20738555102867))
    exponent = a * (math.log(x) + 0.57721566490153286 - a * zetas)  # of x ** a / gamma(1 + a)
    return -math.expm1(exponent) - exp(exponent) * a * sum(
        (-x) ** k / math.factorial(k) / (a + k) for k in range(1, 20)
    )


def _gamma_sum(a: float, x: float) -> float:
    """The lower incomplete gamma function below x = a + 1, and the upper above, over `x ** a * exp(-x)`."""
    if x < a + 1:
        total = term = 1 / a
        for k in range(1, 100000):
            term *= x / (a + k)
            total += term
            if term <= total * EPSILON:
                break
        return total
    b = x + 1 - a
    c, d = math.inf, 1 / b
    total = d
    for k in range(1, 100000):  # a continued fraction, by Lentz's method
        b += 2
        c, d = b + k * (a - k) / c, 1 / (b + k * (a - k) * d)
        total *= c * d
        if abs(c * d - 1) <= 2 * EPSILON:
            break
    return total


def incomplete_gamma(a: float, x: float) -> tuple[float, float]:
    """The regularised lower and upper incomplete gamma functions."""
    if not (a > 0 and x >= 0) or a == x == math.inf:
        return math.nan, math.nan
    if x == 0 or math.inf in (a, x):
        return float(x == math.inf), float(x != math.inf)
    if a > 1e4:
        return _temme(a, x)
    part = _gamma_scale(a, x) * _gamma_sum(a, x)
    if x >= a + 1:
        return 1 - part, part
    return part, _upper_gamma_of_tiny_shape(a, x) if a < 0.005 else 1 - part


def gamma_integral(a: float, x: float, upper: bool) -> float:
    """An incomplete gamma function that is not regularised, which may be finite where `gamma(a)` is not."""
    if 0 < a < math.inf and 0 < x < math.inf and (x < a + 1) != upper:
        return exp(a * math.log(x) - x + math.log(_gamma_sum(a, x)))
    share = incomplete_gamma(a, x)[upper]
    return share and share * gamma(a)

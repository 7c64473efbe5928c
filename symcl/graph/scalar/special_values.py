"""The special functions for the interpreter. They come from SciPy, which makes them an oracle for our OpenCL C.

Each takes float64 arrays of one shape. The wrappers give the kernels' values at poles and infinities where SciPy has
others, and keep results finite where a factor of them is not.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import special

Floats = NDArray[np.float64]

gamma, psi = special.gamma, special.psi
erf, erfc, erfcx, erfinv, erfcinv = special.erf, special.erfc, special.erfcx, special.erfinv, special.erfcinv


def gammaln(x: Floats) -> Floats:
    """The logarithm of the gamma function's absolute value. At minus infinity it is plus infinity, as in C."""
    return np.where(np.isinf(x), np.inf, special.gammaln(x))


def polygamma(n: Floats, x: Floats) -> Floats:
    """Derivative `n` (at least 1) of `psi`."""
    # SciPy's time grows with -x, so below zero it is asked only near the origin and beyond: the sum of
    # (x + k) ** -(n + 1) over all integers k has period 1.
    sign = np.where(n % 2 == 1, 1, -1)
    periodic = special.polygamma(n, x % 1) + sign * special.polygamma(n, -x % 1)
    reflected = periodic - sign * special.polygamma(n, 1 + abs(x))
    return np.where(x > 0, special.polygamma(n, abs(x)), np.where(x % 1 == 0, sign * np.inf, reflected))


def gamma_density(a: Floats, x: Floats) -> Floats:
    """The density of the gamma distribution of shape `a`."""
    direct = special.xlogy(a - 1, x) - x - special.gammaln(a)
    # That form, which is also SciPy's, cancels for large shapes. Stirling's series leaves only the deviance.
    v = (a - x) / (a + x)
    near = (a - x) * v + 2 * (a * v) * v * v * np.polyval(1 / np.arange(29, 1, -2), v * v)
    deviance = np.where(abs(v) < 0.25, near, special.kl_div(a, x))
    stirling = np.polyval([1 / 1260, -1 / 360, 1 / 12], 1 / (a * a)) / a
    logarithm = np.where((a < 100) | (x == 0), direct, np.log(a / (2 * np.pi)) / 2 - deviance - stirling - np.log(x))
    return np.where((a > 0) & (x >= 0), np.where(np.isinf(a) | np.isinf(x), 0, np.exp(logarithm)), np.nan)


def gammainc(a: Floats, x: Floats) -> Floats:
    """The regularised lower incomplete gamma function, for positive `a`."""
    return np.where(a > 0, special.gammainc(a, x), np.nan)


def gammaincc(a: Floats, x: Floats) -> Floats:
    """The regularised upper incomplete gamma function, for positive `a`."""
    return np.where(a > 0, special.gammaincc(a, x), np.nan)


def gammal(a: Floats, x: Floats) -> Floats:
    """The lower incomplete gamma function."""
    return _unregularised(gammainc(a, x), a, x, lambda a, x: special.hyp1f1(1, a + 1, x) / a)


def gammau(a: Floats, x: Floats) -> Floats:
    """The upper incomplete gamma function."""
    return _unregularised(gammaincc(a, x), a, x, lambda a, x: special.hyperu(1, a + 1, x))


def _unregularised(share: Floats, a: Floats, x: Floats, kummer: Callable[[Floats, Floats], Floats]) -> Floats:
    """`share * gamma(a)`. Where the share underflows, that is `x ** a * exp(-x) * kummer(a, x)` (DLMF 8.5.1, 8.5.3)."""
    result = np.where(share == 0, 0, np.exp(np.log(share) + special.gammaln(a)))
    exponent = a * np.log(x) - x
    underflows = (share < 1e-290) & np.isfinite(a) & np.isfinite(x)
    result[underflows] = np.exp(exponent[underflows])
    matters = underflows & (abs(exponent) < 1500)  # beyond that, no factor brings the result into range
    result[matters] = np.exp(exponent[matters] + np.log(kummer(a[matters], x[matters])))
    return result


def inv_erfcx(x: Floats) -> Floats:
    """`1 / erfcx(x)`."""
    return 1 / special.erfcx(x)


def log_erfc(x: Floats) -> Floats:
    """`log(erfc(x))`."""
    return np.where(x < 0.5, np.log1p(-special.erf(x)), np.log(special.erfcx(x)) - x * x)


def iv(v: Floats, x: Floats) -> Floats:
    """The modified Bessel function of the first kind."""
    overflows = abs(x) > 1000 + 2 * abs(v)  # SciPy gives NaN for many of these
    return _bessel(np.where(overflows, np.inf, special.iv(v, abs(x))), v, x)


def jv(v: Floats, x: Floats) -> Floats:
    """The Bessel function of the first kind."""
    is_far = (abs(x) > 1e8) & (abs(x) > 1.001 * abs(v))  # SciPy gives 0 or the wrong phase for many of these
    value = np.where(np.isinf(x), 0, np.where(is_far, _debye(v, abs(x)), special.jv(v, abs(x))))
    # Far below the order it underflows, or overflows if the order is a negative fraction. SciPy gives NaN for some.
    limit = np.where((v < 0) & (v % 1 != 0), special.gammasgn(v + 1) * np.inf, 0)
    return _bessel(np.where(np.isnan(value) & (abs(x) < abs(v)), limit, value), v, x)


def _debye(v: Floats, x: Floats) -> Floats:
    """J for large `x` beyond the turning point, by two terms of Debye's expansion."""
    w = np.sqrt(x - v) * np.sqrt(x + v)
    phase = v * (np.arcsin(v / x) - v / x / (1 + w / x)) - (v % 4 + 0.5) * np.pi / 2  # `x` is added without rounding
    wave = np.exp(1j * x) * np.exp(1j * phase)
    return np.sqrt(2 / np.pi) / np.sqrt(w) * (wave.real + (3 + 5 * (v / w) ** 2) / 24 / w * wave.imag)


def _bessel(at_abs_x: Floats, v: Floats, x: Floats) -> Floats:
    """I or J from its value at `abs(x)`. Near zero, where SciPy loses values and signs, both equal their first term."""
    is_integer = v % 1 == 0
    is_tiny = (abs(x) < 1e-100) & ~(is_integer & (v < 0))
    value = np.where(is_tiny, abs(x / 2) ** v * special.rgamma(v + 1), at_abs_x)
    return np.where(np.isfinite(v) & ((x >= 0) | is_integer), np.where((x < 0) & (v % 2 == 1), -value, value), np.nan)

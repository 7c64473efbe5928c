"""The Bessel and incomplete gamma functions against SciPy and mpmath, from small orders to huge ones."""

import mpmath
import numpy as np
import pytest
from scipy import special, stats

import symcl
import symcl.tensor as T

everywhere = pytest.mark.parametrize(
    ("device", "dtype"),
    [("numpy", "float64"), (None, "float32"), pytest.param(None, "float64", marks=pytest.mark.full)],
)


def assert_near(got, right, tolerance, dtype, *points):
    floor = 1e-34 if dtype == "float32" else 1e-280  # SciPy gives 0 below the latter
    with np.errstate(over="ignore", invalid="ignore"):
        is_right = (abs(got - right) <= tolerance + floor) | (got == right.astype(dtype))
    assert is_right.all(), np.c_[(*points, got, right)][~is_right][:12].tolist()


@everywhere
def test_bessel_functions(device, dtype):
    orders = np.array([0, 3, 20.5, 24.75, 35.5, 70.25, 99, 99.5, 101, 150.25, 1000, 1001, 2500.75, 30_000, 10**6])
    ratios = [1e-3, 0.1, 0.5, 0.655, 0.6627, 0.67, 0.9, 1.1, 2, 10, 90]
    points = [
        (v, x) for v in orders for x in [*(max(v, 1) * np.array(ratios)), *(v + np.arange(-12, 13, 3) * v ** (1 / 3))]
    ]
    points = [(sign * v, x) for v, x in [*points, (101, 2e4), (150.25, 1e7)] for sign in (1, -1) if x > 0]
    v, x = np.array(points, dtype).T.astype("float64")
    a, b, eps = T.vector(dtype=dtype), T.vector(dtype=dtype), max(np.finfo(dtype).eps, 3e-14)
    i, j = symcl.function([a, b], [T.iv(a, b), T.jv(a, b)], device=device)(v.astype(dtype), x.astype(dtype))
    # The error allowed is that of a few roundings of the argument, also at an extremum.
    # SciPy gives no sign to some overflows.
    for got, function, slope in [(i, special.iv, special.ivp), (j, special.jv, special.jvp)]:
        with np.errstate(all="ignore"):
            right = function(v, x)
            tolerance = 12 * eps * (abs(right) * (10 + 2 * abs(v) ** (2 / 3)) + abs(x * slope(v, x)))
        known = np.isfinite(tolerance)
        assert not np.c_[v, x][np.isnan(got)].tolist()
        assert not np.c_[v, x, got][np.isinf(right) & (abs(got) < 1e37)].tolist()
        assert_near(got[known], right[known], tolerance[known], dtype, v[known], x[known])


def test_the_interpreters_bessel_function_far_beyond_its_order():
    points = [(v, x) for v in (0, 2.5, -2.5, -3, 100, 1e4) for x in (2e8, 1e10, 1e16, 1e100)] + [(1e5, 1e11)]
    (v, x), (a, b) = np.array(points).T, T.dvectors(2)
    right = np.array([float(mpmath.besselj(*point)) for point in points])
    assert (abs(symcl.function([a, b], T.jv(a, b), device="numpy")(v, x) - right) < 1e-14 / np.sqrt(x)).all()


@everywhere
def test_the_bessel_function_at_its_turning_point(device, dtype):
    x, points = T.vector(dtype=dtype), np.array([1e8, 1e11, 1e15, 1e30], dtype)
    right = 2 ** (1 / 3) * special.airy(0)[0] / np.cbrt(points)
    np.testing.assert_allclose(
        symcl.function([x], T.jv(x, x), device=device)(points), right, 1e-2 if dtype == "float32" else 1e-8
    )


@everywhere
def test_incomplete_gamma_functions(device, dtype):
    shapes = [1e-7, 0.004, 0.09, 0.5, 1, 14.5, 15, 200, 9000, 10_001, 10**5, 10**9, 1e15]
    points = [(a, a + z * a**0.5) for a in shapes for z in (-30, -9, -2, -0.5, 0, 0.1, 3, 9, 30) if z > -(a**0.5)]
    a, x = np.array([*points, (1e6, 1), (1e6, 1e30)], dtype).T.astype("float64")
    first, second = T.vector(dtype=dtype), T.vector(dtype=dtype)
    outputs = [T.gammainc(first, second), T.gammaincc(first, second)]
    function = symcl.function([first, second], [*outputs, symcl.grad(outputs[0].sum(), second)], device=device)
    with mpmath.workdps(50):
        pairs = [(mpmath.mpf(k), mpmath.mpf(y)) for k, y in zip(a, x)]
        density = np.array([float(mpmath.exp((k - 1) * mpmath.log(y) - y - mpmath.loggamma(k))) for k, y in pairs])
    # SciPy's series for the far tails stop short where the shape is huge.
    trusted = (a <= 10**5) | (abs(x - a) < 4 * a**0.5) | (density == 0)
    rights = [stats.gamma(a).cdf(x), stats.gamma(a).sf(x), density]
    for got, right, known in zip(function(a.astype(dtype), x.astype(dtype)), rights, [trusted, trusted, a > 0]):
        tolerance = right * (1e-4 if dtype == "float32" else 1e-10)
        assert_near(got[known], right[known], tolerance[known], dtype, a[known], x[known])


@everywhere
def test_gamma_integrals_are_finite_where_the_gamma_function_is_not(device, dtype):
    a, x = np.array(np.meshgrid([1e-6, 3, 40, 200], [0, 1e-7, 0.9, 5, 21, 100, 1000, 1e21]), dtype).reshape(2, -1)
    first, second = T.vector(dtype=dtype), T.vector(dtype=dtype)
    results = symcl.function([first, second], [T.gammal(first, second), T.gammau(first, second)], device=device)(a, x)
    pairs = list(zip(a.tolist(), x.tolist()))
    lower, upper = (
        [float(mpmath.gammainc(k, *ends(y))) for k, y in pairs] for ends in (lambda y: (0, y), lambda y: (y,))
    )
    for got, right in zip(results, np.array([lower, upper])):
        assert_near(got, right, np.nan_to_num(right, posinf=0) * (1e-4 if dtype == "float32" else 1e-10), dtype, a, x)

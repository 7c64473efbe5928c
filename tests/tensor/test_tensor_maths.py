import pickle

import numpy as np
import pytest
import scipy.special
from tensor.comparing import agree, array, gradients_agree, normal, value_of

import symcl
import symcl.tensor as T
from symcl.errors import NullTypeGradError

SMOOTH = """
    x + y, x - y, x * y, x / y, -x, abs(x), p**y, x**2, x**3, 2**x, 1 / x, x % p, x // p
    xp.exp(x), xp.exp2(x), xp.expm1(x), xp.log(p), xp.log2(p), xp.log10(p), xp.log1p(p), xp.sqrt(p), xp.square(x)
    xp.sin(x), xp.cos(x), xp.tan(p), xp.arcsin(p), xp.arccos(p), xp.arctan(x), xp.arctan2(x, y)
    xp.sinh(x), xp.cosh(x), xp.tanh(x), xp.arcsinh(x), xp.arccosh(p + 1), xp.arctanh(p), xp.deg2rad(x), xp.rad2deg(x)
    xp.maximum(x, y), xp.minimum(x, y), xp.clip(x, -0.5, p), xp.clip(x, None, 0), xp.where(x > y, x, p)
    T.inv(x), T.add(x, y, p), T.mul(x, y, p), T.fill(x, y) ~~ 1 / x, x + y + p, x * y * p, np.broadcast_to(y, x.shape)
    T.largest(x, y, p), T.smallest(x, y, p) ~~ np.maximum(x, np.maximum(y, p)), np.minimum(x, np.minimum(y, p))
    T.xlogx.xlogx(p), T.xlogx.xlogy0(x, p) ~~ p * np.log(p), x * np.log(p)
"""
POINT = {
    "x": np.array([[-1.33, 0.45, 1.71], [0.83, -0.62, -0.97]]),
    "y": np.array([0.7, -1.2, 1.4]),
    "p": np.array([[0.1, 0.35, 0.5], [0.65, 0.8, 0.9]]),
}
EDGES = np.array([-np.inf, -2.5, -1.5, -0.5, -0.0, 0.0, 0.5, 1.5, 2.5, 2.75, np.inf, np.nan])


@pytest.mark.parametrize("dtype, tolerance", [("float64", 1e-12), ("float32", 1e-5)])
def test_float_functions(dtype, tolerance):
    agree(SMOOTH, tolerance=tolerance, **{name: value.astype(dtype) for name, value in POINT.items()})


@pytest.mark.parametrize("second", [False, pytest.param(True, marks=pytest.mark.full)])
def test_gradients_of_float_functions(second):
    gradients_agree(SMOOTH.replace("xp.rad2deg(x)", "xp.rad2deg(x) / 64"), second=second, **POINT)


def test_rounding_and_comparing_at_edges():
    cases = """
        xp.floor(x), xp.ceil(x), xp.trunc(x), xp.round(x), xp.isnan(x), xp.isinf(x), xp.isfinite(x)
        T.sgn(x), T.eq(x, y), T.neq(x, y) ~~ np.sign(x), x == y, x != y
        x < y, x <= y, x > y, x >= y, xp.maximum(x, y), xp.minimum(x, y), x.astype("bool"), x / x, x - x, x * 0
        xp.isclose(x, x + 1e-9), xp.isclose(x, y), xp.isclose(x, x, equal_nan=True), xp.allclose(x[:-1], x[:-1])
        T.round(x, "half_away_from_zero") ~~ np.copysign(np.floor(abs(x) + 0.5), x)
        T.xlogx.xlogx(x), T.xlogx.xlogy0(x[4:6], y[4:6]) ~~ np.where(x == 0, 0, x * np.log(x)), np.zeros(2)
    """
    agree(cases, x=EDGES, y=np.roll(EDGES, 1))


ALL_INTEGERS = ["int16", "int32", "uint8", "uint16", "uint32", "uint64"]


@pytest.mark.parametrize("dtype", ["int8", "int64", *(pytest.param(d, marks=pytest.mark.full) for d in ALL_INTEGERS)])
def test_integer_arithmetic_wraps_and_floors(dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, 0, 1, 2, 7], dtype)
    values = np.concatenate([values, -values[3:]])
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    cases = """
        a + b, a - b, a * b, a // d, a % d, -a, abs(a), a & b, a | b, a ^ b, ~a, a << n, a >> n, a**n
        a < b, xp.maximum(a, b), xp.minimum(a, b), a.astype("int16"), a.astype("float64"), a.astype("bool")
        T.sgn(a), T.sqr(a) ~~ np.sign(a), a * a
    """
    agree(cases, a=a, b=b, d=np.where(b, b, 3), n=(np.arange(a.size) % 7).astype(dtype))


def test_bool_and_mixed_dtypes():
    cases = """
        a + b, a * b, a & b, a | b, a ^ b, ~a, a * f, xp.where(a, i, f), i / 2, f + i, divmod(i, 3)[1], f > 0.25
        T.ceil_intdiv(i, 2), T.round(i) ~~ -(-i // 2), i
    """
    a, b = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    agree(cases, a=a, b=b, f=np.float32([0.1, 0.3, -1, 2]), i=np.int32([-7, 7, 0, 4]))


def test_float16_is_stored_as_such():
    x, y = normal(2, 5, dtype="float16")
    agree("x * y + x, xp.exp(x), x.sum(), x.mean(), x.max(), xp.dot(x, y), x[::-1]", tolerance=4e-3, x=x, y=y)


WIDE = np.concatenate([[-170.5, -20.3, -3.75, -0.4, 1e-6, 1e-3], np.linspace(0.1, 12, 25), [26.1, 30.5, 90.2, 1e4]])
ORDERS = np.array([-7, -2.5, -1, -0.3, 0, 0.5, 1, 2, 3.25, 12, 40])[:, None]
SPECIAL = [
    ("erf erfc gammaln psi erfcx", "x", {"x": WIDE}),
    ("gamma", "x", {"x": WIDE[1:-2]}),
    ("erfinv", "x", {"x": np.array([-1, -0.999999, -0.7, -1e-20, 0, 1e-8, 0.2, 0.5, 0.9, 0.999, 1, 1.5, np.nan])}),
    ("erfcinv", "x", {"x": np.array([-1, 0, 1e-30, 1e-9, 0.01, 0.4, 0.999, 1, 1.3, 1.9999, 2, 3])}),
    ("gammainc gammaincc", "a, x", {"a": np.array([[0.1], [1], [2.5], [30]]), "x": np.r_[0, WIDE[4:], np.inf]}),
    ("i0 i1 j0 j1", "x", {"x": np.r_[0, WIDE[1:-2]]}),
    ("iv", "a, x", {"a": ORDERS, "x": WIDE[1:-2]}),
    ("jv", "a, x", {"a": ORDERS, "x": np.r_[WIDE, 45, 500]}),
]


@pytest.mark.parametrize(
    "dtype, tolerance", [("float64", 1e-11), pytest.param("float32", 1e-4, marks=pytest.mark.full)]
)
@pytest.mark.parametrize("names, operands, arrays", SPECIAL, ids=[row[0] for row in SPECIAL])
def test_special_functions(names, operands, arrays, dtype, tolerance):
    def exact(name, *values):
        return getattr(scipy.special, name)(*(value.astype("float64") for value in values)).astype(dtype)

    cases = [f"T.{name}({operands}) ~~ exact({name!r}, {operands})" for name in names.split()]
    spread = dict(zip(arrays, np.broadcast_arrays(*(value.astype(dtype) for value in arrays.values()))))
    agree(cases, tolerance=tolerance, reference={"exact": exact}, **spread)


def test_relatives_of_gamma():
    cases = """
        T.tri_gamma(x), T.grad(T.tri_gamma(x).sum(), x) ~~ sp.polygamma(1, x), sp.polygamma(2, x)
        T.gammal(3, p), T.gammau(3, p), T.chi2sf(p, 3) ~~ 2 * sp.gammainc(3, p), 2 * sp.gammaincc(3, p), sp.chdtrc(3, p)
        T.gammaln(z), T.psi(z), T.gamma(z) ~~ sp.gammaln(z), sp.psi(z), sp.gamma(z)
    """
    agree(cases, reference={"sp": scipy.special}, x=WIDE[1:], p=WIDE[4:], z=[0, -1, np.inf, np.nan])


def test_inverse_error_functions_keep_their_digits_in_the_tails():
    tiny = np.array([1e-300, 1e-100, 1e-12])
    near, far = value_of(T.erfinv(array(tiny)), T.erfcinv(array(tiny)))
    np.testing.assert_allclose([near, far], [scipy.special.erfinv(tiny), scipy.special.erfcinv(tiny)], 1e-13)


@pytest.mark.parametrize("second", [False, pytest.param(True, marks=pytest.mark.full)])
def test_gradients_of_special_functions(second):
    cases = """
        T.erf(x), T.erfc(x), T.erfcx(x), T.erfinv(p), T.erfcinv(p), T.gamma(p + 1), T.gammaln(x), T.psi(p + 1)
        T.tri_gamma(p + 1), T.gammainc(2.5, p), T.gammaincc(0.5, p), T.gammal(2, p), T.gammau(2, p), T.chi2sf(p, 3)
        T.i0(x), T.i1(x), T.j0(x * 4), T.j1(x), T.iv(1.5, p), T.jv(0.5, p * 5)
    """
    gradients_agree(cases, second=second, x=POINT["y"], p=POINT["p"][0] + 0.2)


@pytest.mark.parametrize("function", [T.gammainc, T.gammaincc, T.iv, T.jv])
def test_a_missing_gradient_is_an_error_and_not_zero(function):
    a, x = T.dscalar(), T.dvector()
    for result in (function(a, x), T.switch(x > 0, function(a * 2, x), 0)):
        with pytest.raises(NullTypeGradError, match="not implemented"):
            symcl.grad(result.sum(), a)
        assert symcl.grad(result.sum(), x).type == x.type


def test_functions_are_their_own_ops_and_pickle_by_name():
    x = T.vector()
    assert (x + 1).owner.op == T.add and (x + 1).owner.op != T.mul
    assert {T.tanh: "found"}[T.tanh(x).owner.op] == "found"
    for function in (T.tanh, T.abs_, T.gammaln, T.xlogx.xlogy0, T.sum, T.matrix):
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize(
    "build, error, words",
    [
        (lambda x: T.exp(x, x), TypeError, "takes 1 arguments"),
        (lambda x: x + "a", TypeError, "Expected a symbolic variable"),
        (lambda x: x + None, TypeError, "Expected a symbolic variable"),
        (lambda x: x + 1j, TypeError, "real numbers"),
        (lambda x: x & x, TypeError, "Bitwise"),
        (lambda x: x.astype("complex64"), TypeError, "no dtype"),
        (lambda x: T.round(x, "up"), ValueError, "half_to_even"),
    ],
)
def test_bad_operands(build, error, words):
    with pytest.raises(error, match=words):
        build(T.vector())

"""Reductions, prefix sums and scatter-adds, none of which may drift however many terms it has."""

import numpy as np
import pytest
import scipy.special
from support.targets import device_for, launches

import symcl
import symcl.tensor as T
from structured.patterns import BOUND, PATTERNS, array, assert_sums, assert_within
from symcl.tensor.nnet.bn import batch_normalization_train

full = pytest.mark.full
TWO_ROUNDINGS = 2**-23


@pytest.fixture(params=["real", pytest.param("gpu", marks=full), pytest.param("small", marks=full), "numpy"])
def device(request):
    return "numpy" if request.param == "numpy" else device_for(request.param)


def assert_like_sum(function, reference, x, name):
    """As accurate as a float64 sum that is rounded once. Only a far larger cancellation would show."""
    with np.errstate(invalid="ignore"):
        pairs = zip(reference(x.astype("float64")), reference(np.abs(x.astype("float64"))), strict=True)
    first = function(x)
    for got, (exact, size) in zip(first, pairs, strict=True):
        assert_within(got, np.asarray(exact), TWO_ROUNDINGS * np.abs(exact) + 1e-10 * size, name)
    for got, again in zip(first, function(x), strict=True):
        np.testing.assert_array_equal(got, again)


@pytest.mark.parametrize(
    "shape", [(3, 200_001), pytest.param((70_001, 8), marks=full), pytest.param((1500, 1100), marks=full)]
)
def test_sums_and_prefix_sums(device, shape):
    x = T.fmatrix()
    function = symcl.function([x], [x.sum(), x.sum(0), x.sum(1), x.cumsum(0), x.cumsum(1)], device=device)
    for name in PATTERNS:
        reference = lambda x: [x.sum(), x.sum(0), x.sum(1), x.cumsum(0), x.cumsum(1)]  # noqa: E731
        assert_like_sum(function, reference, array(name, shape), name)


@pytest.mark.parametrize("device", ["real", "numpy"], indirect=True)
def test_float64_sums_down_columns(device):
    x, values = T.dmatrix(), np.tile([[0.1, 0.3], [0.3, 0.1]], (100_000, 1))
    total, variance = symcl.function([x], [x.sum(0), x.var(0)], device=device)(values)
    np.testing.assert_allclose([total, variance], [[40_000] * 2, [0.01] * 2], rtol=1e-13)


def test_scatter_adds_and_histograms(device):
    count = 20_000
    targets = np.random.default_rng(0).choice(4, count, p=[0.98, 0.01, 0.01, 0]).astype("int32")
    x, table, i = T.fvector(), T.zeros((4,), "float32"), symcl.shared(targets)
    outputs = [T.inc_subtensor(table[i], x), T.extra_ops.bincount(i, x, 4).astype("float32")]
    outputs.append(symcl.grad(None, table, known_grads={table[i]: x}))
    function = symcl.function([x], outputs, device=device)
    for name in PATTERNS:
        assert_like_sum(function, lambda x: [np.bincount(targets, x, 4)] * 3, array(name, (count,)), name)


@full
def test_three_million_tenths_added_to_one_target():
    x, i = T.fvector(), T.ivector()
    got = T.inc_subtensor(T.zeros((1,), "float32")[i], x).eval(
        {x: np.full(3_000_000, 0.1, "f"), i: np.zeros(3_000_000, "i")}
    )
    np.testing.assert_allclose(got, [3_000_000 * np.float64(np.float32(0.1))], TWO_ROUNDINGS)


def test_thirty_million_tenths(device):
    x = T.fvector()
    got = symcl.function([x], x.cumsum()[999::1000], device=device)(np.full(30_000_000, 0.1, "float32"))
    np.testing.assert_allclose(got, np.arange(1, 30_001) * 1000 * np.float64(np.float32(0.1)), TWO_ROUNDINGS)


@pytest.mark.parametrize("target", ["gpu", pytest.param("real", marks=full)])
def test_a_prefix_product_overflows_only_where_the_true_one_does(target):
    values, x = 1 + array("normal", (4, 20_000)) / 1000, T.fmatrix()
    values[0, [5, 300, 301, 17_000]] = 1e-30, 1e30, 1e30, 1e-20
    values[1, [5, 300, 301]] = 0, 1e30, 1e30
    values[2, [5, 9000]] = -2, np.inf
    values[3, 700] = np.nan
    exact = values.cumprod(1, "float64")
    got = symcl.function([x], x.cumprod(1), device=device_for(target))(values)
    assert_within(got, exact, BOUND * np.abs(exact), target)


def test_a_prefix_sum_near_the_largest_float(device):
    values, x = np.zeros((40_000, 300), "float32"), T.fmatrix()
    values[0, 255:258], values[1, :2], values[1, 256:258] = [-3e38, 3e38, 3e38], 3e38, -1e38
    exact = np.where(np.abs(wide := values.cumsum(1, "float64")) > 3.5e38, np.inf, wide)
    assert_within(symcl.function([x], x.cumsum(1), device=device)(values), exact, 1e32, "")


def test_a_float16_scatter_add_is_rounded_once(device):
    x, values = T.vector(dtype="float16"), T.vector(dtype="float16")
    function = symcl.function([x, values], T.inc_subtensor(x[np.array([0, 0, 1])], values), device=device)
    np.testing.assert_array_equal(function([-60000, 1], [45056, 45056, 1]), [30112, 2])


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((4, 600_000), 1), pytest.param((300_000, 8), 0, marks=full), pytest.param((3000, 1100), 0, marks=full)],
)
def test_sums_in_float32(device, shape, axis):
    """Gradients, softmax and variances accumulate in their own dtype, and may keep a whole row in one work-group."""
    x = T.fmatrix()
    plain = symcl.function([x], [x.sum(axis, acc_dtype="float32")], device=device)
    normalised = symcl.function([x], [T.nnet.softmax(x, axis=axis), x.var(axis)], device=device)
    for name in PATTERNS:
        values = array(name, shape)
        assert_sums(plain, lambda x: [x.sum(axis)], [values], name)
    for name in ("normal", "holes", "constant", "sparse", "nan"):
        values = array(name, shape) + np.float32(100) * (name == "normal")
        exact = scipy.special.softmax(values.astype("float64"), axis), values.var(axis, dtype="float64")
        for got, wanted in zip(normalised(values), exact):
            assert_within(got, wanted, BOUND * wanted + 1e-25, name)


@full
def test_statistics_in_the_epilogue_of_a_matmul():
    x, w = T.fmatrices(2)
    ones = T.ones((16,), "float32")
    _, mean, inverse_deviation = batch_normalization_train(x @ w, ones, ones, epsilon=1e-5)
    with symcl.change_flags(vendor_kernels=False):
        function = symcl.function([x, w], [mean, inverse_deviation], device=device_for("gpu"))
    for name in ("holes", "outliers", "decades", "slopes", "constant", "absorbing", "nan"):
        values = array(name, (70_000, 16))
        got, exact = function(values, np.eye(16, dtype="float32")), values @ np.eye(16)
        assert_within(got[0], exact.mean(0), BOUND * np.abs(exact).mean(0), name)
        wanted = (exact.var(0) + 1e-5) ** -0.5
        assert_within(got[1], wanted, BOUND * wanted, name)
    assert any(len(kernel.groups) > 1 for kernel in function._runner.kernels()), launches(function)


def test_a_value_equal_to_its_mean_deviates_by_nothing(device):
    """So that an infinite gradient of the variance gives it NaN, and not an infinity of either sign."""
    x, g = T.fmatrix(), T.fvector()
    function = symcl.function([x, g], symcl.grad(None, x, known_grads={x.var(1): g}), device=device)
    np.testing.assert_array_equal(function([[0, 2.625, -2.625]], [-np.inf]), [[np.nan, -np.inf, np.inf]])

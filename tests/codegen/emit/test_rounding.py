"""Sums whose rounding or order could part a device from the interpreter. Both are compared with float64."""

import numpy as np
import pytest
from support.targets import device_for, numbers

import symcl
import symcl.tensor as T
from symcl.tensor.signal.pool import pool_2d


@pytest.fixture(params=["numpy", "real", "gpu"])
def device(request):
    return "numpy" if request.param == "numpy" else device_for(request.param)


def test_float16_is_summed_in_float32(device):
    """A float16 total of 2,048 no longer grows by ones, whichever end the sum starts from."""
    terms = np.array([2048, *[1] * 40, 2048], "float16")
    x, y, count = T.vector(dtype="float16"), T.vector(dtype="float16"), len(terms)
    windows = pool_2d(y[None, None], (1, count), True, (1, 1), (0, count - 1), "sum")[0, 0]
    ones = T.tile(y, count)
    outputs = [
        T.inc_subtensor(T.zeros_like(y)[T.zeros((count,), "int32")], x)[0],
        symcl.grad((T.inc_subtensor(x[:], y) * x).sum(), y)[0],
        symcl.grad((T.cumprod(ones) * x).sum(), ones)[0],
        symcl.grad((windows * x).sum(), y)[0],
    ]
    np.testing.assert_array_equal(symcl.function([x, y], outputs, device=device)(terms, [1]), 4136)


def test_moments_do_not_depend_on_where_an_infinity_is(device):
    x, values = T.fmatrix(), numbers(5, 4)
    values[0, 0] = values[2, 1] = values[4, 2] = np.inf
    _, mean, _ = T.nnet.bn.batch_normalization_train(x, T.ones((4,), "float32"), T.zeros((4,), "float32"))
    got = symcl.function([x], mean, device=device)(values)
    np.testing.assert_allclose(got, [np.nan] * 3 + [values[:, 3].mean()], 1e-6)


def test_a_running_total_of_sorted_numbers_is_as_accurate_as_numpys(device):
    """The total sinks far before it returns to about zero, so its error is relative to the terms and not to itself."""
    x, values = T.fmatrix(), numbers(3, 1000)
    got = symcl.function([x], T.cumsum(T.sort(x), 1), device=device)(values)
    exact = np.sort(values).cumsum(1, "float64")
    assert np.abs(got - exact).max() <= 2 * np.abs(np.sort(values).cumsum(1) - exact).max()


def test_a_convolution_of_an_empty_image_is_zero_whatever_the_filter_holds(device):
    x, w = T.ftensor4s(2)
    function = symcl.function([x, w], T.nnet.conv2d(x, w, border_mode=2), device=device)
    got = function(np.ones((1, 1, 0, 2), "float32"), np.full((1, 1, 2, 2), np.inf, "float32"))
    np.testing.assert_array_equal(got, np.zeros((1, 1, 3, 5), "float32"), strict=True)


@pytest.mark.parametrize("target", ["real", "gpu", "large_gpu", "cpu"])
def test_the_variance_of_a_long_array_weighs_its_shorter_last_part_less(target):
    values = numbers(524596)
    values[-20000:] += 10
    variance = symcl.function([], symcl.shared(values).var(), device=device_for(target))()
    np.testing.assert_allclose(variance, values.var(dtype="float64"), 1e-5)

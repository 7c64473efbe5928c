"""The CPU product's blocks, chunks, parts and panel widths, at sizes that leave each of them ragged."""

import pytest

import symcl
import symcl.tensor as T
from tests.backend.targets import assert_close, checked_function, device_for, launches, numbers

CPUS = ["cpu", *(pytest.param(name, marks=pytest.mark.full) for name in ("narrow_cpu", "wide_cpu"))]


@pytest.mark.parametrize("target", CPUS)
def test_ragged_products(target):
    cases = [
        (2, 2, 2, "float32"),
        (203, 601, 21, "float32"),  # several blocks and chunks, three vectors
        (7, 9001, 50, "float32"),  # the depth is cut into parts
        (101, 700, 11, "float64"),
        (13, 300, 35, "float16"),  # no plain pointer to the left operand
    ]
    arrays = [numbers(*shape, dtype=dtype) for m, k, n, dtype in cases for shape in ((m, k), (k, n))]
    inputs = [T.matrix(dtype=array.dtype.name) for array in arrays]
    function = symcl.function(inputs, list(map(T.dot, inputs[::2], inputs[1::2])), device=device_for(target))
    for got, a, b in zip(function(*arrays), arrays[::2], arrays[1::2], strict=True):
        tolerance = {"float16": 1e-3, "float32": 1e-6, "float64": 1e-14}[a.dtype.name]
        assert_close([got], [a.astype("float64") @ b.astype("float64")], tolerance)
    assert launches(function).count("cpu_product") == len(cases) and "reduction" in launches(function)


@pytest.mark.parametrize("target", CPUS)
def test_a_convolution_whose_taps_and_channels_are_one_loop(target):
    x, w = T.ftensor4(), T.ftensor4()
    y = T.nnet.conv2d(x, w, border_mode=(1, 2))
    outputs = [y, *symcl.grad((y * y).sum(), [x, w])]
    checked_function([x, w], outputs, [numbers(3, 37, 9, 11), numbers(20, 37, 3, 4)], device_for(target))


@pytest.mark.parametrize("target", CPUS)
def test_large_transpositions_and_packings_reach_every_element(target):
    x, y, a, b = T.fmatrix(), T.ftensor3(), T.fmatrix(), T.fmatrix()
    arrays = [numbers(403, 331), numbers(48, 50, 70), numbers(3, 516), numbers(516, 320)]
    checked_function([x, y, a, b], [x.T + 1, y.dimshuffle(2, 1, 0), a @ b], arrays, device_for(target))

"""The CPU matmul's blocks, chunks, split-K and panel widths, at sizes that leave each of them ragged."""

import pytest
from support.targets import assert_close, checked_function, device_for, launches, numbers

import symcl
import symcl.tensor as T

CPUS = ["cpu", *(pytest.param(name, marks=pytest.mark.full) for name in ("narrow_cpu", "wide_cpu"))]


@pytest.mark.parametrize("target", CPUS)
def test_ragged_matmuls(target):
    cases = [
        (2, 2, 2, "float32"),
        (203, 601, 21, "float32"),  # several blocks and chunks, three vectors
        (7, 9001, 50, "float32"),  # split-K
        (101, 700, 11, "float64"),
        (13, 300, 35, "float16"),  # no plain pointer to the left operand
    ]
    arrays = [numbers(*shape, dtype=dtype) for m, k, n, dtype in cases for shape in ((m, k), (k, n))]
    inputs = [T.matrix(dtype=array.dtype.name) for array in arrays]
    function = symcl.function(inputs, list(map(T.dot, inputs[::2], inputs[1::2])), device=device_for(target))
    for got, a, b in zip(function(*arrays), arrays[::2], arrays[1::2], strict=True):
        tolerance = {"float16": 1e-3, "float32": 1e-6, "float64": 1e-14}[a.dtype.name]
        assert_close([got], [a.astype("float64") @ b.astype("float64")], tolerance)
    assert launches(function).count("matmul_cpu") == len(cases) and "reduction" in launches(function)


@pytest.mark.parametrize("target", CPUS)
def test_few_rows_read_their_weights_in_place(target):
    """The last panel is ragged in each, and the last case has split-K."""
    cases = [(2, 70, 65), (9, 333, 203), (64, 45, 1301), (3, 9001, 67)]
    arrays = [numbers(*shape) for m, k, n in cases for shape in ((m, k), (k, n), (n,))]
    inputs = [T.TensorType("float32", [False] * array.ndim)() for array in arrays]
    outputs = [T.tanh(a @ b / 8 + c) for a, b, c in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)]
    function = checked_function(inputs, outputs, arrays, device_for(target), 1e-4)
    assert "map" not in launches(function)


@pytest.mark.parametrize("target", CPUS)
def test_few_rows_times_a_transposed_weight_pack_the_rows(target):
    x, w, bias = T.ftensor3(), T.fmatrix(), T.fvector()
    arrays = [numbers(3, 7, 301), numbers(403, 301), numbers(403)]
    function = checked_function([x, w, bias], [T.tanh(x @ w.T / 8 + bias)], arrays, device_for(target))
    assert function.explain(*arrays).peak_bytes < 1.5 * arrays[1].nbytes


@pytest.mark.parametrize("target", CPUS)
def test_few_rows_times_views_of_a_weight(target):
    x, w = T.ftensor3(), T.ftensor3()
    views = [
        w,
        w[:, :, 3:-5],
        w[::-1, ::-1],
        w[:, :, ::2],
        w.dimshuffle(1, 0, 2).reshape(w.shape),
        w.dimshuffle(0, 2, 1),
    ]
    arrays = [numbers(3, 5, 260), numbers(3, 260, 260)]
    checked_function([x, w], [T.batched_dot(x, view) for view in views[:3]], arrays, device_for(target))
    checked_function([x, w], [T.batched_dot(x, view) for view in views[3:]], arrays, device_for(target))


def test_few_rows_of_changing_sizes():
    x, w = T.fmatrix(), T.fmatrix()
    function = symcl.function([x, w], [x @ w, x[:, :1].repeat(w.shape[1], 1) @ w.T], device=device_for("cpu"))
    for m, k, n in [(2, 40, 1100), (3, 50, 1201), (4, 60, 1302), (5, 70, 1403), (15, 900, 1025), (2, 16, 9000)]:
        a, b = numbers(m, k), numbers(k, n)
        assert_close(function(a, b), [a @ b, a[:, :1].repeat(n, 1) @ b.T])


def test_a_loop_that_is_unrolled_packs_its_weight_once():
    h = x = T.fmatrix()
    w = T.fmatrix()
    for _ in range(6):
        h = T.tanh(h @ w)
    function = checked_function([x, w], [h], [numbers(4, 64), numbers(64, 64) / 8], device_for("cpu"))
    (packing,) = (kernel for kernel in function._runner.kernels() if kernel.name.startswith("map"))
    assert len(packing.written) == 1


@pytest.mark.parametrize("target", CPUS)
def test_a_convolution_whose_taps_and_channels_are_one_loop(target):
    x, w = T.ftensor4(), T.ftensor4()
    y = T.nnet.conv2d(x, w, border_mode=(1, 2))
    outputs = [y, *symcl.grad((y * y).sum(), [x, w])]
    checked_function([x, w], outputs, [numbers(3, 37, 9, 11), numbers(20, 37, 3, 4)], device_for(target))


@pytest.mark.parametrize("target", CPUS)
def test_large_transpositions_and_packings_reach_every_element(target):
    x, y, a, b = T.fmatrix(), T.ftensor3(), T.fmatrix(), T.fmatrix()
    arrays = [numbers(403, 331), numbers(48, 50, 70), numbers(67, 516), numbers(516, 320)]
    checked_function([x, y, a, b], [x.T + 1, y.dimshuffle(2, 1, 0), a @ b], arrays, device_for(target))

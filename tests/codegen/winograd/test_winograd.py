"""Winograd convolutions against float64, and against the direct kernels that they replace."""

import numpy as np
import pytest
from support.targets import device_for, numbers

import symcl
import symcl.tensor as T
from symcl.opt.ir.winograd import Transform


def three_passes(x, w, border, dtype):
    images, filters = symcl.shared(x.astype(dtype)), symcl.shared(w.astype(dtype))
    y = T.nnet.conv2d(images, filters, border_mode=border)
    grad_output = symcl.shared(
        numbers(len(x), len(w), *(n + 2 * b - 2 for n, b in zip(x.shape[2:], border))).astype(dtype)
    )
    return [y, *symcl.grad(None, [images, filters], known_grads={y: grad_output})]


def run(x, w, border, target="real", **flags):
    with symcl.change_flags(vendor_kernels=False, **flags):
        function = symcl.function([], three_passes(x, w, border, "float32"), device=device_for(target))
    results = function()
    groups = [group for kernel in function._runner.kernels() for group in kernel.groups]
    return results, sum(isinstance(group.anchor, Transform) for group in groups)


@pytest.mark.parametrize(
    ("border", "target"),
    [
        ((1, 1), "real"),
        pytest.param((0, 3), "real", marks=pytest.mark.full),
        pytest.param((2, 0), "gpu", marks=pytest.mark.full),
    ],
)
def test_errors_are_within_ten_times_the_direct_kernels(border, target):
    x, w = numbers(13, 35, 15, 18), numbers(40, 35, 3, 3)
    exact = symcl.function([], three_passes(x, w, border, "float64"), device="numpy")()
    (fast, transforms), (direct, none) = run(x, w, border, target, winograd=True), run(x, w, border, target)
    assert (transforms, none) == (9, 0)
    for ours, theirs, wanted in zip(fast, direct, exact):
        assert np.linalg.norm(ours - wanted) <= 10 * np.linalg.norm(theirs - wanted) <= 1e-4 * np.linalg.norm(wanted)


def test_by_default_an_infinity_reaches_only_its_own_windows():
    x, w = numbers(13, 35, 15, 18), numbers(40, 35, 3, 3)
    x[2, 4, 6, 6] = np.inf
    touched = np.zeros((13, 40, 15, 18), bool)
    touched[2, :, 5:8, 5:8] = True
    np.testing.assert_array_equal(np.isinf(run(x, w, (1, 1))[0][0]), touched)
    assert np.isfinite(np.delete(run(x, w, (1, 1), winograd=True)[0][0], 2, axis=0)).all()

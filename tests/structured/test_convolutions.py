"""Under default flags, each element of a convolution and of its gradients is within 1e-4 of its own window's terms."""

import itertools
from functools import partial

import numpy as np
import pytest
from support.targets import atom_devices, device_for

import symcl
import symcl.tensor as T
from structured.patterns import PAIRS, array, assert_sums, assert_within

full = pytest.mark.full


def three_passes(x, w, g, pad, stride, dilation, groups):
    """The output and both gradients, tap by tap."""
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    padded = padded.reshape(len(x), groups, -1, *padded.shape[2:])
    filters, grad_output = w.reshape(groups, -1, *w.shape[1:]), g.reshape(len(g), groups, -1, *g.shape[2:])
    y, grad_x, grad_w = np.zeros_like(grad_output), np.zeros_like(padded), np.zeros_like(filters)
    for tap in itertools.product(*map(range, w.shape[2:])):
        window = (..., *(slice(t * dilation, t * dilation + n * stride, stride) for t, n in zip(tap, g.shape[2:])))
        y += np.einsum("ngchw,gfc->ngfhw", padded[window], filters[(..., *tap)])
        grad_x[window] += np.einsum("ngfhw,gfc->ngchw", grad_output, filters[(..., *tap)])
        grad_w[(..., *tap)] = np.einsum("ngchw,ngfhw->gfc", padded[window], grad_output)
    grad_x = grad_x.reshape(len(x), -1, *padded.shape[3:])[..., pad : pad + x.shape[2], pad : pad + x.shape[3]]
    return y.reshape(g.shape), grad_x, grad_w.reshape(w.shape)


def in_channels(chosen, passes, *arrays):
    """The image gradient's windows include the zeros around and between the output's elements. So a weight that is not
    finite may reach all of its own channel, and only the others are compared."""
    y, grad_x, grad_w = passes(*arrays)
    return y, grad_x[:, chosen], grad_w


def check(device, image, features, size=3, pad=1, stride=1, dilation=1, groups=1, pairs=PAIRS):
    x, w, g = T.ftensor4s(3)
    options = {"subsample": stride, "filter_dilation": dilation, "num_groups": groups, "filter_flip": False}
    y = T.nnet.conv2d(x, w, border_mode=pad, **options)
    function = symcl.function([x, w, g], [y, *symcl.grad(None, [x, w], known_grads={y: g})], device=device)
    filters = (features, image[1] // groups, size, size)
    output = (image[0], features, *((n + 2 * pad - dilation * (size - 1) - 1) // stride + 1 for n in image[2:]))

    def reference(*arrays):
        return three_passes(*arrays, pad, stride, dilation, groups)

    for first, second in pairs:
        for shapes in ((first, second, first), (first, "normal", second)):
            arrays = list(map(array, shapes, (image, filters, output)))
            finite = np.isfinite(arrays[1]).reshape(groups, -1, *filters[1:]).all((1, 3, 4)).ravel()
            assert_sums(*(partial(in_channels, finite, f) for f in (function, reference)), arrays, " ".join(shapes))


LAYERS = {
    "3x3 of a size that suits Winograd": {"image": (1, 32, 32, 32), "features": 32},
    "strided colour image": {"image": (2, 3, 30, 30), "features": 8, "size": 7, "pad": 3, "stride": 2},
    "strided and dilated groups": {"image": (2, 8, 17, 16), "features": 12, "stride": 2, "dilation": 2, "groups": 2},
    "1x1": {"image": (4, 24, 9, 9), "features": 16, "size": 1, "pad": 0},
    "many channels": {"image": (1, 2048, 4, 4), "features": 4},
    "one large image": {"image": (2, 2, 200, 200), "features": 2},
    "depthwise": {"image": (4, 4, 90, 90), "features": 4, "groups": 4},
}
QUICK = [("real", "strided and dilated groups"), ("real", "many channels")]

CASES = [("real", layer) for layer in LAYERS] + [("gpu", layer) for layer in list(LAYERS)[1:4]]


@pytest.mark.parametrize(
    ("target", "layer"), [pytest.param(*case, marks=[full] * (case not in QUICK)) for case in CASES]
)
def test_each_element_depends_on_its_own_window_alone(target, layer):
    check(device_for(target), **LAYERS[layer])


@full
def test_on_matrix_instructions():
    for device in atom_devices():
        check(device, (1, 8, 8, 8), 8, pairs=PAIRS[:5])


def test_a_hole_in_an_image_gives_exact_zeros_and_a_pixel_stays_in_its_windows():
    x, w = T.ftensor4s(2)
    function = symcl.function([x, w], T.nnet.conv2d(x, w, border_mode="half"))
    image, filters = np.ones((1, 32, 32, 32), "float32"), np.ones((32, 32, 3, 3), "float32")
    image[..., 5:18, 9:22] = 0
    result = function(image, filters)
    assert ((result == 0).sum((2, 3)) == 121).all() and not np.isnan(np.sqrt(result + 1e-6)).any()

    image, filters = array("normal", image.shape), array("normal", filters.shape)
    plain, is_outside = function(image, filters), np.ones((32, 32), bool)
    is_outside[12:15, 12:15] = False
    for value in (1e6, np.nan):
        image[0, 3, 13, 13] = value
        assert_within(function(image, filters)[..., is_outside], plain[..., is_outside], 0, value)

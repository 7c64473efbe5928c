"""Convolutions of every rank, and their gradients as operations."""

import inspect

import numpy as np
import pytest
import torch
from support.torch_reference import check_against_torch, check_by_differences, evaluate, random_arrays
from torch.nn import functional as F

import symcl
import symcl.tensor as T
from symcl.tensor import nnet, signal
from symcl.tensor.nnet import abstract_conv

PLAIN = random_arrays((2, 3, 7, 6), (4, 3, 3, 2))
GROUPED = random_arrays((2, 4, 6, 5), (6, 2, 3, 3))
VOLUMES = random_arrays((2, 2, 4, 5, 3), (3, 2, 2, 3, 2))
LINES = random_arrays((2, 3, 9), (2, 3, 3))
UNSHARED = {"border_mode": (1, 0), "subsample": (2, 1), "filter_dilation": (1, 2), "num_groups": 2, "unshared": True}
LOCAL = random_arrays((2, 4, 5, 5), (6, 3, 3, 2, 3, 2))


def flipped(w, rank=2):
    return w.flip(list(range(-rank, 0)))


def conv(arrays, pad=(0, 0, 0, 0), **settings):
    """A `conv2d` case. `pad` is what the border mode should add: left, right, top, bottom."""
    names = {"subsample": "stride", "filter_dilation": "dilation", "num_groups": "groups"}
    theirs = {names[name]: value for name, value in settings.items() if name in names}
    prepare = flipped if settings.get("filter_flip", True) else torch.clone
    return (
        lambda x, w: nnet.conv2d(x, w, **settings),
        lambda x, w: F.conv2d(F.pad(x, pad), prepare(w), **theirs),
        arrays,
    )


def locally_connected(x, w):
    patches = F.unfold(x, (3, 2), dilation=(1, 2), padding=(1, 0), stride=(2, 1)).reshape(2, 2, 2, 3, 2, 3, 3)
    return torch.einsum("bgcijyx,gfyxcij->bgfyx", patches, flipped(w).unflatten(0, (2, 3))).flatten(1, 2)


def transposed(function, position, arrays):
    """The gradient of `function` for one argument, as a function of the other and the output's gradient."""

    def gradient(other, given):
        arguments = [other]
        arguments.insert(position, torch.tensor(arrays[position], requires_grad=True))
        return torch.autograd.grad(function(*arguments), arguments[position], given, create_graph=True)[0]

    return gradient, [arrays[1 - position], *random_arrays(function(*map(torch.tensor, arrays)).shape)]


def strided(x, w):
    return F.conv2d(x, flipped(w), stride=2, padding=1, groups=2)


def volume(x, w):
    return F.conv3d(x, flipped(w, 3), stride=(1, 2, 1), padding=(1, 1, 1))


CASES = {
    "valid": conv(PLAIN),
    "half, strided": conv(PLAIN, (1, 1, 1, 1), border_mode="half", subsample=(2, 3), filter_flip=False),
    "grouped, dilated": conv(GROUPED, (2, 2, 2, 2), border_mode="half", filter_dilation=(2, 2), num_groups=2),
    "full": conv(PLAIN, (1, 1, 2, 2), border_mode="full"),
    "same": conv(PLAIN, (0, 1, 1, 1), border_mode="same"),
    "same, strided": conv(PLAIN, (0, 0, 1, 1), border_mode="same", subsample=(2, 3)),
    "uneven": conv(PLAIN, (3, 3, 0, 2), border_mode=((0, 2), 3), input_shape=(None, 3, 7, 6)),
    "pointwise": conv(random_arrays((2, 3, 4, 5), (4, 3, 1, 1)), subsample=(2, 2)),
    "depthwise": conv(random_arrays((2, 3, 5, 5), (6, 1, 3, 3)), (1, 1, 1, 1), border_mode=1, num_groups=3),
    "old": (lambda x, w: nnet.conv.conv2d(x, w, (2, 3, 7, 6), unroll_batch=2), *conv(PLAIN)[1:]),
    "1-d": (lambda x, w: nnet.conv1d(x, w, subsample=2), lambda x, w: F.conv1d(x, flipped(w, 1), stride=2), LINES),
    "causal": (
        lambda x, w: nnet.causal_conv1d(x, w, (2, 3, 3), filter_dilation=2),
        lambda x, w: F.conv1d(F.pad(x, (4, 0)), flipped(w, 1), dilation=2),
        LINES,
    ),
    "3-d": (lambda x, w: nnet.conv3d(x, w, border_mode="half", subsample=(1, 2, 1)), volume, VOLUMES),
    "transposed": (
        lambda x, w: nnet.conv2d_transpose(x, w, (None, 2, 8, 9), None, 1, (2, 2), filter_flip=False),
        lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1, output_padding=(1, 0)),
        random_arrays((2, 3, 4, 5), (3, 2, 3, 3)),
    ),
    "gradInputs": (
        lambda w, g: abstract_conv.AbstractConv2d_gradInputs(None, None, 1, (2, 2), num_groups=2)(
            w, g, g.shape[2:] + np.array([3, 2])
        ),
        *transposed(strided, 0, GROUPED),
    ),
    "gradWeights": (
        lambda x, g: abstract_conv.conv2d_grad_wrt_weights(x, g, (6, 2, 3, 3), None, 1, (2, 2), num_groups=2),
        *transposed(strided, 1, GROUPED),
    ),
    "3-d gradInputs": (
        lambda w, g: abstract_conv.conv3d_grad_wrt_inputs(g, w, VOLUMES[0].shape, None, "half", (1, 2, 1)),
        *transposed(volume, 0, VOLUMES),
    ),
    "3-d gradWeights": (
        lambda x, g: abstract_conv.conv3d_grad_wrt_weights(x, g, VOLUMES[1].shape, None, "half", (1, 2, 1)),
        *transposed(volume, 1, VOLUMES),
    ),
    "separable": (
        lambda x, d, p: nnet.separable_conv2d(x, d, p, 3),
        lambda x, d, p: F.conv2d(F.conv2d(x, flipped(d), groups=3), p),
        random_arrays((2, 3, 5, 5), (6, 1, 2, 3), (2, 6, 1, 1)),
    ),
    "separable 3-d": (
        lambda x, d, p: nnet.separable_conv3d(x, d, p, 2),
        lambda x, d, p: F.conv3d(F.conv3d(x, flipped(d, 3), groups=2), p),
        random_arrays((1, 2, 3, 3, 3), (2, 1, 2, 2, 2), (3, 2, 1, 1, 1)),
    ),
    "unshared": (lambda x, w: nnet.conv2d(x, w, **UNSHARED), locally_connected, LOCAL),
    "unshared gradInputs": (
        lambda w, g: abstract_conv.conv2d_grad_wrt_inputs(g, w, LOCAL[0].shape, **UNSHARED),
        *transposed(locally_connected, 0, LOCAL),
    ),
    "unshared gradWeights": (
        lambda x, g: abstract_conv.conv2d_grad_wrt_weights(x, g, LOCAL[1].shape, **UNSHARED),
        *transposed(locally_connected, 1, LOCAL),
    ),
    "signal": (
        signal.conv.conv2d,
        lambda x, w: F.conv2d(x[:, None], flipped(w)[None, None])[:, 0],
        random_arrays((2, 4, 5), (2, 3)),
    ),
}
SAMPLE = {name: CASES[name] for name in ("half, strided", "grouped, dilated", "transposed")}


def image(height, width):
    return symcl.shared(np.arange(height * width, dtype="float64").reshape(1, 1, height, width))


def test_a_sample():
    check_against_torch(SAMPLE)


@pytest.mark.full
def test_values_and_gradients():
    check_against_torch({name: case for name, case in CASES.items() if name not in SAMPLE})


@pytest.mark.full
def test_finite_differences():
    check_by_differences({name: CASES[name] for name in ("valid", "causal", "gradInputs", "gradWeights")})


def test_theanos_values():
    w = symcl.shared(np.array([[[[1, 10]]]], "float32"))
    convolved, correlated = evaluate(nnet.conv2d(image(1, 3), w), nnet.conv2d(image(1, 3), w, filter_flip=False))
    assert (convolved.tolist(), convolved.dtype) == ([[[[1, 12]]]], "float64")
    assert correlated.tolist() == [[[[10, 21]]]]
    assert nnet.conv2d(T.tensor4(), T.tensor4(), (1, 1, 5, 5), (1, 1, 3, 3)).broadcastable == (False,) * 4
    assert inspect.signature(nnet.conv2d).parameters["num_groups"].default == 1


def test_theanos_shapes():
    rows = [
        ((5, 5), (2, 3), "valid", 1, 1, (4, 3)),
        ((5, 5), (2, 3), "full", 1, 1, (6, 7)),
        ((5, 5), (2, 3), "half", 1, 1, (6, 5)),
        ((5, 5), (2, 3), 1, 1, 1, (6, 5)),
        ((5, 5), (2, 3), (2, 0), 1, 1, (8, 3)),
        ((6, 6), (3, 3), "valid", 2, 1, (2, 2)),
        ((6, 6), (3, 3), "half", 1, 2, (6, 6)),
        ((5, 6), (3, 1), "same", 2, 1, (3, 3)),
    ]
    shapes = evaluate(
        *(nnet.conv2d(image(*n), image(*k), None, None, b, s, filter_dilation=d).shape for n, k, b, s, d, _ in rows)
    )
    for shape, (n, k, border, stride, dilation, expected) in zip(shapes, rows):
        assert tuple(shape) == (1, 1, *expected)
        assert abstract_conv.get_conv_output_shape((None, 1, *n), (4, 1, *k), border, stride, dilation) == (
            None,
            4,
            *expected,
        )


@pytest.mark.parametrize(
    ("settings", "error", "complaint"),
    [
        ({"input_shape": (2, 1, 5, 5)}, ValueError, r"input_shape=\(2, 1, 5, 5\)(?s:.*)\(1, 1, 5, 5\)"),
        ({"filter_shape": (1, 1, None, 2)}, ValueError, "filter_shape"),
        ({"num_groups": 2}, ValueError, "channels"),
        ({"filter_dilation": 4}, ValueError, "larger than"),
        ({"border_mode": "wrap"}, ValueError, "border_mode must be"),
        ({"border_mode": -1}, ValueError, "at least 0"),
        ({"subsample": (1, 1, 1)}, ValueError, "2 entries"),
        ({"subsample": (0, 1)}, ValueError, "at least 1"),
        ({"subsample": (1.5, 1)}, TypeError, "integers"),
        ({"stride": 2}, TypeError, "subsample"),
        ({"unshared": True}, TypeError, "6 axes"),
    ],
)
def test_bad_settings(settings, error, complaint):
    with pytest.raises(error, match=complaint):
        nnet.conv2d(image(5, 5), image(3, 3), **settings).eval()

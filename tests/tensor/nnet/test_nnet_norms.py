"""Normalisation, attention and upsampling."""

import numpy as np
import pytest
import torch
from support.torch_reference import check_against_torch, check_by_differences, evaluate, random_arrays
from torch.nn import functional as F

import symcl
import symcl.tensor as T
from symcl.graph.ops.reductions import Reduce
from symcl.graph.traversal import toposort
from symcl.tensor import nnet
from symcl.tensor.nnet import bn

IMAGES = random_arrays((3, 2, 3, 4), 2, 2)
STATISTICS = [torch.tensor([0.5, -1.0]).double(), torch.tensor([2.0, 0.25]).double()]
HEADS = random_arrays((2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3))
MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool)


def batch_norm(x, gamma, beta):
    return F.batch_norm(x, None, None, gamma, beta, training=True, eps=1e-4)


def penalty(x, gamma, beta):
    """A gradient, whose own gradient is a second derivative."""
    return symcl.grad(T.sin(bn.batch_normalization_train(x, gamma, beta, "spatial")[0]).sum(), x)


def interpolate(x, times, step=1):
    """Theano's bilinear upsampling, as a matmul with matrices of NumPy's interpolation weights."""
    rows, columns = (
        torch.tensor(
            np.array(
                [np.interp((np.arange(0, n * times, step) - (times - 1) // 2) / times, range(n), e) for e in np.eye(n)]
            )
        )
        for n in x.shape[2:]
    )
    return rows.T @ x @ columns


NORMS = {
    "spatial": (lambda *a: bn.batch_normalization_train(*a, "spatial")[0], batch_norm, IMAGES),
    "per activation": (lambda *a: bn.batch_normalization_train(*a)[0], batch_norm, random_arrays((5, 3), 3, 3)),
    "stored": (
        lambda *a: bn.batch_normalization_test(*a, *(s.numpy().astype(a[0].dtype) for s in STATISTICS), (0, 2, 3)),
        lambda x, gamma, beta: F.batch_norm(x, *STATISTICS, gamma, beta, eps=1e-4),
        IMAGES,
    ),
    "layer": (nnet.layer_norm, lambda x, *p: F.layer_norm(x, (4,), *p), random_arrays((2, 3, 4), 4, 4)),
    "causal": (
        lambda *a: nnet.attention(*a, causal=True),
        lambda *a: F.scaled_dot_product_attention(*a, is_causal=True),
        HEADS,
    ),
    "bilinear": (lambda x: nnet.abstract_conv.bilinear_upsampling(x, 2), lambda x: interpolate(x, 2), IMAGES[:1]),
    "nearest": (lambda x: nnet.nearest_upsampling(x, (2, 3)), lambda x: F.interpolate(x, (6, 12)), IMAGES[:1]),
}
MORE = {
    "parameters of full rank": (
        lambda *a: bn.batch_normalization_train(*a, (0, 2, 3))[0],
        lambda x, gamma, beta: batch_norm(x, gamma.flatten(), beta.flatten()),
        random_arrays((3, 2, 3, 4), (1, 2, 1, 1), (1, 2, 1, 1)),
    ),
    "second derivative": (
        penalty,
        lambda x, *p: torch.autograd.grad(batch_norm(x, *p).sin().sum(), x, create_graph=True)[0],
        IMAGES,
    ),
    "given": (bn.batch_normalization, lambda x, g, b, m, s: (x - m) * g / s + b, random_arrays((2, 3), 3, 3, 3, 3)),
    "two axes": (lambda x: nnet.layer_norm(x, axis=(2, 3)), lambda x: F.layer_norm(x, (3, 4)), IMAGES[:1]),
    "channels": (
        lambda *a: nnet.layer_norm(*a, axis=1),
        lambda x, *p: F.layer_norm(x.movedim(1, -1), (2,), *p).movedim(-1, 1),
        IMAGES,
    ),
    "attention": (nnet.attention, F.scaled_dot_product_attention, HEADS),
    "masked": (
        lambda *a: nnet.attention(*a, MASK, scale=0.3),
        lambda *a: F.scaled_dot_product_attention(*a, torch.tensor(MASK), scale=0.3),
        HEADS,
    ),
    "biased": (nnet.attention, F.scaled_dot_product_attention, HEADS + random_arrays((3, 5))),
    "odd ratio": (
        lambda x: nnet.bilinear_upsampling(x, 3),
        lambda x: F.interpolate(x, scale_factor=3, mode="bilinear"),
        IMAGES[:1],
    ),
    "fraction": (lambda x: nnet.bilinear_upsampling(x, frac_ratio=(5, 3)), lambda x: interpolate(x, 5, 3), IMAGES[:1]),
}


def test_values_and_gradients():
    check_against_torch(NORMS)


@pytest.mark.full
def test_more_values_and_gradients():
    check_against_torch(MORE, "float64")


@pytest.mark.full
def test_finite_differences():
    check_by_differences(NORMS)


def test_statistics_survive_a_large_mean():
    x, gamma, beta = (array.astype("float32") for array in IMAGES)
    x += 1000
    running = [s.clone() for s in STATISTICS]
    expected = F.batch_norm(torch.tensor(x).double(), *running, *map(torch.tensor, IMAGES[1:]), True, 0.3, 1e-4)
    old = [symcl.shared(s.numpy().astype("float32")) for s in STATISTICS]
    outputs = bn.batch_normalization_train(symcl.shared(x), gamma, beta, "spatial", 1e-4, 0.3, *old)
    y, mean, inverse, *new = evaluate(*outputs)
    assert [v.type for v in outputs[3:]] == [v.type for v in old]
    np.testing.assert_allclose(y, expected, atol=1e-3)
    np.testing.assert_allclose(mean, x.mean((0, 2, 3), "float64"), 1e-6)
    np.testing.assert_allclose(inverse, (x.var((0, 2, 3), "float64") + 1e-4) ** -0.5, 1e-3)
    np.testing.assert_allclose(new, torch.stack(running), 1e-3)


def test_the_backward_pass_of_batch_norm_sums_twice():
    x, gamma, beta, given = T.ftensor4(), T.fvector(), T.fvector(), T.ftensor4()
    y = bn.batch_normalization_train(x, gamma, beta, "spatial")[0]
    gradients = symcl.grad(None, [x, gamma, beta], known_grads={y: given})
    assert sum(isinstance(node.op, Reduce) for node in toposort(gradients)) == 2


def test_bilinear_values_are_theanos():
    x = symcl.shared(np.array([[[[0.0, 4.0]]]]))
    kernels = nnet.abstract_conv.bilinear_kernel_1D(3, normalize=False), nnet.abstract_conv.bilinear_kernel_2D(2)
    fourfold, line, square = evaluate(nnet.bilinear_upsampling(x, 4), *kernels)
    assert fourfold.tolist() == [[[[0, 0, 1, 2, 3, 4, 4, 4]] * 4]]
    assert line.tolist() == [1, 2, 3, 2, 1]
    assert square.tolist() == np.outer([0.5, 1, 0.5], [0.5, 1, 0.5]).tolist()


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda x, v: bn.batch_normalization_train(x, v, v), "gamma must have"),
        (lambda x, v: bn.batch_normalization_train(x, v, v, "channels"), "axes must be"),
        (lambda x, v: bn.batch_normalization_train(x, v, v, "spatial", running_mean=v), "or neither"),
        (lambda x, v: nnet.layer_norm(x, epsilon=-1), "epsilon"),
        (lambda x, v: nnet.bilinear_upsampling(x), "exactly one"),
        (lambda x, v: nnet.nearest_upsampling(x, 0), "at least 1"),
    ],
)
def test_bad_settings(call, complaint):
    with pytest.raises(ValueError, match=complaint):
        call(T.tensor4(), T.vector())


def test_upsampling_keeps_an_infinity_out_of_the_pixel_before_it():
    image = np.array([[[[1, 2, np.inf]]]])
    row = nnet.bilinear_upsampling(symcl.shared(image), 2).eval()[0, 0, 0]
    assert row.tolist() == [1, 1.5, 2, np.inf, np.inf, np.inf]

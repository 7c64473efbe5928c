"""Activations and losses."""

import numpy as np
import pytest
import torch
from support.torch_reference import check_against_torch, check_by_differences, evaluate, random_arrays
from torch.nn import functional as F

import symcl
import symcl.tensor as T
from symcl.tensor import nnet

X = [3 * random_arrays((2, 3, 4))[0]]
LABELS = np.array([[3, 0, 1], [1, 1, 2]], "int32")
CHANCES = [np.random.default_rng(seed).uniform(0.1, 0.9, (3, 4)).astype("float32").astype("float64") for seed in (0, 1)]

CASES = {
    "sigmoid": (nnet.sigmoid, torch.sigmoid, X),
    "ultra_fast_sigmoid": (nnet.ultra_fast_sigmoid, torch.sigmoid, X),
    "hard_sigmoid": (nnet.hard_sigmoid, lambda x: (0.2 * x + 0.5).clamp(0, 1), X),
    "softplus": (nnet.softplus, F.softplus, X),
    "softsign": (nnet.nnet.softsign, F.softsign, X),
    "relu": (nnet.relu, F.relu, X),
    "relu as in torch": (lambda x: nnet.relu(x, grad_at_zero=0), F.relu, X),
    "leaky": (lambda x: nnet.relu(x, 0.2), lambda x: F.leaky_relu(x, 0.2), X),
    "parametric": (lambda x, a: nnet.relu(x, a.dimshuffle(0, "x")), F.prelu, X + random_arrays(3)),
    "elu": (lambda x: nnet.elu(x, 0.7), lambda x: F.elu(x, 0.7), X),
    "selu": (nnet.selu, F.selu, X),
    "gelu": (nnet.gelu, F.gelu, X),
    "gelu tanh": (lambda x: nnet.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh"), X),
    "silu": (nnet.silu, F.silu, X),
    "softmax": (nnet.softmax, lambda x: x.softmax(-1), X),
    "softmax of axis 1": (lambda x: nnet.softmax(x, axis=1), lambda x: x.softmax(1), X),
    "logsoftmax": (lambda x: nnet.logsoftmax(x, axis=0), lambda x: x.log_softmax(0), X),
    "binary": (nnet.binary_crossentropy, lambda p, t: -(t * p.log() + (1 - t) * (1 - p).log()), CHANCES),
    "binary from logits": (
        nnet.sigmoid_binary_crossentropy,
        lambda x, t: F.binary_cross_entropy_with_logits(x, t, reduction="none"),
        CHANCES,
    ),
    "distributions": (nnet.categorical_crossentropy, lambda p, t: -(t * p.log()).sum(-1), CHANCES),
    "labels": (
        lambda x: nnet.categorical_crossentropy(nnet.softmax(x), LABELS),
        lambda x: F.cross_entropy(x.transpose(1, 2), torch.tensor(LABELS).long(), reduction="none"),
        X,
    ),
    "labels with bias": (
        lambda x, b: nnet.crossentropy_softmax_1hot_with_bias(x, b, LABELS[0])[0],
        lambda x, b: F.cross_entropy(x + b, torch.tensor(LABELS[0]).long(), reduction="none"),
        random_arrays((3, 4), 4),
    ),
}


def two_level_softmax(x, w1, b1, w2, b2):
    within = (torch.einsum("bi,cio->bco", x, w2) + b2).softmax(-1)
    return ((x @ w1 + b1).softmax(-1)[:, :, None] * within).flatten(1)[:, :5]


LEVELS = random_arrays((3, 4), (4, 2), 2, (2, 4, 3), (2, 3))
HIERARCHICAL = {
    "all": (lambda x, *p: nnet.h_softmax(x, 3, 5, 2, 3, *p), two_level_softmax, LEVELS),
    "targets": (
        lambda x, *p: nnet.h_softmax(x, 3, 5, 2, 3, *p, target=[4, 0, 2]),
        lambda *p: two_level_softmax(*p)[[0, 1, 2], [4, 0, 2]],
        LEVELS,
    ),
}


def V(value, dtype="float64"):
    return symcl.shared(np.array(value, dtype))


def G(function, value):
    x = V(value)
    return symcl.grad(function(x).sum(), x)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.full)])
def test_values_and_gradients(dtype):
    check_against_torch(CASES, dtype)


@pytest.mark.full
def test_hierarchical_softmax():
    check_against_torch(HIERARCHICAL)


@pytest.mark.full
def test_finite_differences():
    check_by_differences(CASES | HIERARCHICAL)


def test_theanos_values_and_the_edges():
    inf, nan = np.inf, np.nan
    rows = [
        (nnet.softmax(V([0, 0])), [[0.5, 0.5]]),
        (nnet.softmax(V([0, 0]), axis=0), [0.5, 0.5]),
        (nnet.softmax(V([[-inf, 800]])), [[0, 1]]),
        (V([[1, 3], [3, 0]]).argmax(), 1),
        (V([[3, 3], [0, 1]]).argmax(1, keepdims=True), [[0], [1]]),
        (nnet.hard_sigmoid(V([-3, 1, 3])), [0, 0.7, 1]),
        (nnet.softplus(V([-800, 800])), [0, 800]),
        (nnet.relu(V([inf, -inf, nan])), [inf, 0, nan]),
        (nnet.relu(V([inf, -inf, nan]), 0.1), [inf, -inf, nan]),
        (nnet.elu(V([inf, -inf, nan])), [inf, -1, nan]),
        (G(nnet.relu, [-1, 0, 1]), [0, 0.5, 1]),
        (G(lambda x: nnet.relu(x, grad_at_zero=0), [-1, 0, 1]), [0, 0, 1]),
        (G(lambda x: nnet.relu(x, grad_at_zero=1), [-1, 0, 1]), [0, 1, 1]),
        (G(lambda x: nnet.relu(x, 0.2), [0]), [0.6]),
        (G(lambda x: nnet.relu(x, 0.2, grad_at_zero=0), [0]), [0.2]),
        (G(nnet.elu, [0, 800]), [1, 1]),
        (nnet.categorical_crossentropy(nnet.softmax(V([[0, 800]])), V([0], "int32")), [800]),
        (G(lambda x: nnet.categorical_crossentropy(nnet.softmax(x), V([0], "int32")), [[0, 800]]), [[-1, 1]]),
        (G(lambda x: nnet.categorical_crossentropy(nnet.softmax(x), V([[1, 0]])), [[0, 800]]), [[-1, 1]]),
        (G(lambda p: nnet.categorical_crossentropy(p, V([-1], "int8")), [[0, 0.5]]), [[0, -2]]),
        (nnet.binary_crossentropy(nnet.sigmoid(V([800])), V([0])), [800]),
        (G(lambda x: nnet.binary_crossentropy(nnet.sigmoid(x), V([0])), [800]), [1]),
        (nnet.sigmoid_binary_crossentropy(V([800, -800]), V([0, 0])), [800, 0]),
    ]
    for number, (value, (_, expected)) in enumerate(zip(evaluate(*(row[0] for row in rows)), rows)):
        np.testing.assert_allclose(value, np.array(expected, value.dtype), 1e-12, strict=True, err_msg=f"row {number}")


def test_confusion_matrix():
    counts, order = evaluate(*nnet.confusion_matrix(V([7, 0, 7, 7, 0, 1], "int32"), V([0, 0, 7, 7, 0, 7], "int32")))
    assert counts.tolist() == [[2, 0, 0], [0, 0, 1], [1, 0, 2]]
    assert order.tolist() == [0, 1, 7]


def test_labels_are_checked():
    p, y = T.fmatrix(), T.ivector()
    loss = symcl.function([p, y], nnet.categorical_crossentropy(p, y))
    with pytest.raises(IndexError, match="out of range"):
        loss(np.ones((2, 3), "float32"), [0, 3])
    with pytest.raises(ValueError, match="differ on axis 0"):
        loss(np.ones((2, 3), "float32"), [0])
    with pytest.raises(TypeError, match="must be integers"):
        nnet.categorical_crossentropy(p, T.fvector())
    with pytest.raises(TypeError, match="one fewer"):
        nnet.categorical_crossentropy(p, T.iscalar())


def test_bad_settings():
    with pytest.raises(ValueError, match="grad_at_zero"):
        nnet.relu(T.vector(), grad_at_zero=0.3)
    with pytest.raises(ValueError, match="approximate"):
        nnet.gelu(T.vector(), "erf")
    with pytest.raises(ValueError, match="out of range"):
        nnet.softmax(T.matrix(), axis=2)

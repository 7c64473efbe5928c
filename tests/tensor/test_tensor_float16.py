"""Operations of several steps round to float16 only at the end. In each case a step on the way is beyond 65504."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import symcl
import symcl.tensor as T
from symcl.tensor import nnet
from symcl.tensor.signal.pool import pool_2d


def random(*shape, scale=1.0):
    return np.random.default_rng(sum(shape)).standard_normal(shape) * scale


CASES = {
    "mean": (T.mean, torch.mean, [np.full(1024, 100)]),
    "variance": (T.var, lambda x: x.var(correction=0), [2048 + 2 * np.arange(4)]),
    "deviation": (lambda x: T.std(x, ddof=1), torch.std, [random(64, scale=1e3)]),
    "norm 1": (lambda x: x.norm(1), lambda x: x.norm(1), [random(8, scale=1e3)]),
    "norm 2": (lambda x: x.norm(2), lambda x: x.norm(2), [random(8, scale=1e3)]),
    "norm 3": (lambda x: x.norm(3), lambda x: x.norm(3), [random(8, scale=1e3)]),
    "pooling": (
        lambda x: pool_2d(x, (32, 32), True, (1, 1), mode="average_inc_pad"),
        lambda x: functional.avg_pool2d(x, 32, 1),
        [np.full((1, 34, 34), 100)],
    ),
    "chain": (
        lambda *x: T.einsum("ij,jk,kl->il", *x),
        lambda a, b, c: a @ b @ c,
        [np.full((1, 2), 200), np.full((2, 1), 200), np.full((1, 1), 2**-6)],
    ),
    "sum, then contraction": (
        lambda *x: T.einsum("ij,k->ik", *x),
        lambda a, b: a.sum(1, keepdim=True) * b,
        [np.full((1, 4), 2e4), np.full(1, 2**-6)],
    ),
    "normalisation": (
        nnet.bn.batch_normalization,
        lambda x, gamma, beta, mean, deviation: (x - mean) * gamma / deviation + beta,
        [np.full(2, value) for value in (6e4, 1, 0, -6e4, 100)],
    ),
    "attention": (
        lambda *x: nnet.attention(*x, scale=2**-16),
        lambda *x: functional.scaled_dot_product_attention(*x, scale=2**-16),
        [random(1, 3, 8, scale=200), random(1, 4, 8, scale=200), random(1, 4, 2)],
    ),
}


@pytest.mark.parametrize("device", ["numpy", pytest.param(None, marks=pytest.mark.full)])
def test_results_and_gradients_match_float64(device):
    inputs, outputs, expected = {}, [], []
    for name, (ours, theirs, arrays) in CASES.items():
        variables = [T.tensor("float16", [False] * array.ndim) for array in arrays]
        tensors = [torch.tensor(array.astype("float16"), dtype=torch.float64, requires_grad=True) for array in arrays]
        inputs |= {x: array.astype("float16") for x, array in zip(variables, arrays)}
        result, exact = ours(*variables), theirs(*tensors)
        weights = (np.cos(np.arange(exact.numel())).reshape(exact.shape) / 2).astype("float16")
        outputs += [result, *symcl.grad(T.sum(result * weights), variables)]
        expected += [(name, x) for x in (exact.detach(), *torch.autograd.grad(exact, tensors, torch.tensor(weights)))]
    function = symcl.function(list(inputs), outputs, device=device)
    for found, (name, exact) in zip(function(*inputs.values()), expected, strict=True):
        assert found.dtype == "float16", name
        # Attention's weights are float16, to be operands of matrix instructions.
        slack = 6e-8 + (2e-3 if name == "attention" else 1e-6) * float(exact.abs().max())
        np.testing.assert_allclose(found, exact.numpy(), 1e-3, slack, err_msg=name)

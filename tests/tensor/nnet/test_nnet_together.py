"""A network of all the layers, at the edges: half precision, empty and changing batches, and what fuses."""

import numpy as np
import pytest
from support.torch_reference import random_arrays

import symcl
import symcl.tensor as T
from symcl.tensor import nnet
from symcl.tensor.shared_randomstreams import RandomStreams
from symcl.tensor.signal.pool import pool_2d


def network(dtype, device=None):
    x = T.tensor4(dtype=dtype)
    w, gamma, beta = (
        symcl.shared(array.astype("float16").astype(dtype)) for array in random_arrays((4, 2, 3, 3), 4, 4)
    )
    y = nnet.bn.batch_normalization_test(
        nnet.conv2d(x, w, border_mode="same", subsample=2), gamma, beta, beta, gamma**2, "spatial"
    )
    y = pool_2d(nnet.gelu(y), 3, True, 2, 1, "average_exc_pad") + pool_2d(nnet.relu(y, 0.1), 2, ties="first")
    rows = nnet.layer_norm(y.flatten(3))
    result = nnet.attention(rows, rows, rows, causal=True)
    assert result.dtype == dtype
    return symcl.function([x], [result, symcl.grad(T.sin(result).sum(), w)], device=device)


def assert_close(results, references, tolerance):
    for result, reference in zip(results, references, strict=True):
        assert result.shape == reference.shape
        assert np.linalg.norm(result - reference) <= tolerance * np.linalg.norm(reference)


@pytest.mark.full
def test_half_precision():
    x = random_arrays((3, 2, 9, 10))[0].astype("float16")
    assert_close(network("float16")(x), network("float64", "numpy")(x), 0.03)


@pytest.mark.full
def test_changing_and_empty_shapes():
    ours, reference = network("float32"), network("float64", "numpy")
    for shape in [(2, 2, 9, 10), (0, 2, 9, 10), (3, 2, 12, 7), (1, 2, 11, 13), (5, 2, 10, 9)]:
        x = random_arrays(shape)[0].astype("float32")
        assert_close(ours(x), reference(x), 1e-4)


def test_dropout_fuses_with_its_neighbours():
    x = T.fmatrix()
    dropout = symcl.function(
        [x], T.tanh(x) * RandomStreams(1).binomial(x.shape, p=0.5, dtype="float32") * 2, no_default_updates=True
    )
    assert set(np.unique(dropout(np.full((30, 50), 100, "float32")))) == {0, 2}
    assert len(dropout._runner.kernels()) == 1

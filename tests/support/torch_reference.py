"""Checks expressions and their gradients against PyTorch in float64, many to a compiled function."""

import numpy as np
import torch

import symcl
import symcl.tensor as T


def random_arrays(*shapes, seed=0):
    """Values that float32 holds exactly, so that both precisions see the same input."""
    generator = np.random.default_rng(seed)
    return [generator.standard_normal(shape, "float32").astype("float64") for shape in shapes]


def evaluate(*outputs):
    return symcl.function([], list(outputs))()


def check_against_torch(cases, dtype="float32"):
    """Each case is `name: (ours, theirs, arrays)`, where both functions take the arrays and give one result."""
    outputs, expected = [], []
    for name, (ours, theirs, arrays) in cases.items():
        variables = [symcl.shared(array.astype(dtype)) for array in arrays]
        tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
        result, reference = ours(*variables), theirs(*tensors)
        assert result.dtype == dtype, name
        (weights,) = random_arrays(reference.shape, seed=1)
        outputs += [result, *symcl.grad(T.sum(result * symcl.shared(weights.astype(dtype))), variables)]
        gradients = torch.autograd.grad(reference, tensors, torch.tensor(weights))
        expected += [(name, reference.detach()), *((f"{name}, gradient {i}", g) for i, g in enumerate(gradients))]
    tolerance = {"float32": 2e-5, "float64": 1e-11}[dtype]
    for value, (name, reference) in zip(evaluate(*outputs), expected, strict=True):
        assert value.shape == reference.shape, name
        scale = max(1, float(reference.abs().max())) if value.size else 1
        np.testing.assert_allclose(value, reference.numpy(), tolerance, tolerance * scale, err_msg=name)


def check_by_differences(cases):
    """`verify_grad` of all the cases at once, with each array moved along a random direction of its own."""

    def moved(array, step):
        return symcl.shared(array) + step * symcl.shared(*random_arrays(array.shape, seed=2))

    def together(*steps):
        remaining = iter(steps)
        return [ours(*(moved(a, next(remaining)) for a in arrays)) for ours, _, arrays in cases.values()]

    symcl.gradient.verify_grad(together, [np.zeros(()) for _, _, arrays in cases.values() for _ in arrays])

"""The optimisers follow PyTorch's, step for step."""

import numpy as np
import pytest
import torch
from support.torch_reference import random_arrays

import symcl
import symcl.tensor as T
from symcl import optim

RULES = [
    (lambda c, p: optim.sgd(c, p, 0.1), lambda p: torch.optim.SGD(p, 0.1)),
    (lambda c, p: optim.sgd(symcl.grad(c, p), p, symcl.shared(0.1), 0.9), lambda p: torch.optim.SGD(p, 0.1, 0.9)),
    (
        lambda c, p: optim.sgd(c, p, 0.1, 0.8, nesterov=True, weight_decay=0.1),
        lambda p: torch.optim.SGD(p, 0.1, 0.8, nesterov=True, weight_decay=0.1),
    ),
    (optim.adam, torch.optim.Adam),
    (
        lambda c, p: optim.adam(c, p, 0.1, 0, 0.9, 1e-3, 0.2),
        lambda p: torch.optim.Adam(p, 0.1, (0.0, 0.9), 1e-3, 0.2),
    ),
    (lambda c, p: optim.adamw(c, p, 0.1), lambda p: torch.optim.AdamW(p, 0.1)),
]


def test_steps_match_pytorch():
    start = random_arrays((3, 2), ())
    updates, pairs = {}, []
    for ours, theirs in RULES:
        w, b = (symcl.shared(array.astype("float32")) for array in start)
        updates |= ours(T.sin(w * b + w).sum(), [w, b])
        twins = [torch.tensor(array, requires_grad=True) for array in start]
        optimizer = theirs(twins)
        for _ in range(6):
            optimizer.zero_grad()
            (twins[0] * twins[1] + twins[0]).sin().sum().backward()
            optimizer.step()
        pairs += zip([w, b], twins)
    step = symcl.function([], [], updates=updates)
    for _ in range(6):
        step()
    for variable, twin in pairs:
        np.testing.assert_allclose(variable.get_value(), twin.detach(), 1e-5, 1e-6)


def test_state_is_named_and_half_precision_gets_wider_state():
    w = symcl.shared(np.ones((1, 2), "float16"), "w", broadcastable=(True, False))
    updates = optim.adam(w.sum(), [w])
    assert {v.name: v.dtype for v in updates} == {
        "w": "float16",
        "w.mean": "float32",
        "w.square": "float32",
        "w.steps": "int64",
    }
    assert all(variable.type == value.type for variable, value in updates.items())


def test_bad_arguments():
    w, x = symcl.shared(np.ones(2)), T.vector()
    with pytest.raises(TypeError, match="shared variables"):
        optim.sgd(x.sum(), [x], 0.1)
    with pytest.raises(ValueError, match="listed once"):
        optim.sgd(w.sum(), [w, w], 0.1)
    with pytest.raises(ValueError, match="one gradient for each"):
        optim.sgd([w, w], [w], 0.1)
    with pytest.raises(ValueError, match="beta2"):
        optim.adam(w.sum(), [w], beta2=1)
    with pytest.raises(ValueError, match="learning_rate"):
        optim.sgd(w.sum(), [w], -0.1)

"""Tables of expressions with their right values, compiled together because each compiled function is slow to build."""

import numpy as np
import pytest

import symcl


def V(value, dtype="float64"):
    """A variable with a known value that the optimiser cannot fold."""
    return symcl.shared(np.array(value, dtype))


def G(function, value, dtype="float64"):
    """The gradient of `function(x).sum()` at a value."""
    x = V(value, dtype)
    return symcl.grad(function(x).sum(), x)


def table_test(rows, rtol=1e-10, atol=0):
    """A test for each row of {name: (function that builds an expression, its value)}, on the device and in NumPy."""
    results = {}

    @pytest.mark.parametrize("device", [None, "numpy"], ids=["device", "numpy"])
    @pytest.mark.parametrize("name", rows)
    def test(name, device):
        if device not in results:
            results[device] = dict(zip(rows, symcl.function([], [row[0]() for row in rows.values()], device=device)()))
        got, expected = results[device][name], np.asarray(rows[name][1], "float64")
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, rtol=rtol if got.dtype == "float64" else 1e-5, atol=atol)

    return test

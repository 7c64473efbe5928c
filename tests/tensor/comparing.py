"""Runs the same expressions through symcl and through NumPy, many to a compiled function.

A case is an expression in which `xp` is `symcl.tensor` or `numpy`, or two expressions joined by " ~~ " where the
libraries spell it differently. Several cases are given as the lines of a string.
"""

import numpy as np

import symcl
import symcl.tensor as T
from symcl.gradient import verify_grad


def normal(*shape, dtype="float64"):
    return np.random.default_rng(sum(shape) + len(shape)).normal(size=shape).astype(dtype)


def written(array, key, values, add=False):
    """What `set_subtensor` and `inc_subtensor` should give."""
    result = array.copy()
    if add:
        np.add.at(result, key, values)
    else:
        result[key] = values
    return result


def _lines(cases):
    return [line.strip() for line in (cases.strip().splitlines() if isinstance(cases, str) else cases)]


def _results(text, xp, names):
    result = eval(f"[{text}]", {"xp": xp, "np": np, "T": T, "E": T.extra_ops, "s_": np.s_, "written": written, **names})
    return [item for part in result for item in (part if isinstance(part, list | tuple) else [part])]


def variables_for(arrays):
    return {name: T.TensorType(value.dtype, [False] * value.ndim)(name) for name, value in arrays.items()}


def compiled(cases, arrays, device=None):
    """Each case's symbolic results, and one function of all the arrays that computes them."""
    inputs = variables_for(arrays)
    outputs = [_results(line.split(" ~~ ")[0], T, inputs) for line in _lines(cases)]
    flat = [output for group in outputs for output in group]
    return outputs, symcl.function(list(inputs.values()), flat, on_unused_input="ignore", device=device)


def agree(cases, *, tolerance=1e-11, dtypes=True, device=None, reference=None, **arrays):
    """Values, shapes and (unless `dtypes` is false) dtypes must be NumPy's. `reference` adds names for NumPy's side."""
    arrays = {name: np.asarray(value) for name, value in arrays.items()}
    compare(cases, *compiled(cases, arrays, device), arrays, tolerance, dtypes, reference)


def compare(cases, outputs, function, arrays, tolerance=1e-11, dtypes=True, reference=None):
    """One call of a function from `compiled` must agree with NumPy."""
    values = iter(function(*arrays.values()))
    for line, group in zip(_lines(cases), outputs, strict=True):
        with np.errstate(all="ignore"):
            wanted = _results(line.split(" ~~ ")[-1], np, {**arrays, **(reference or {})})
        for output, expected in zip(group, map(np.asarray, wanted), strict=True):
            value = next(values)
            assert (value.shape, value.dtype) == (expected.shape, output.dtype), line
            assert all(n == 1 for n, flag in zip(value.shape, output.broadcastable, strict=True) if flag), line
            assert not dtypes or value.dtype == expected.dtype, line
            if value.dtype.kind == "f":
                np.testing.assert_allclose(value, expected, tolerance, tolerance, err_msg=line)
            else:
                np.testing.assert_array_equal(value, expected, line)


def gradients_agree(cases, *, second=False, device=None, **arrays):
    """The gradients of the cases' float results, or their own gradients, must match finite differences."""
    arrays = {name: np.asarray(value) for name, value in arrays.items()}
    floats = {name: value for name, value in arrays.items() if value.dtype.kind == "f"}
    fixed = {name: symcl.shared(value) for name, value in arrays.items() if name not in floats}

    def build(*inputs):
        names = {**dict(zip(floats, inputs, strict=True)), **fixed}
        outputs = [y for line in _lines(cases) for y in _results(line.split(" ~~ ")[0], T, names) if "float" in y.dtype]
        if not second:
            return outputs
        return symcl.grad(T.add(*(T.sin(y).sum() for y in outputs)), list(inputs), disconnected_inputs="ignore")

    with symcl.change_flags(device=device or symcl.config.device):
        verify_grad(build, list(floats.values()), n_tests=1)


def value_of(*outputs):
    """The values of expressions over shared variables, as lists."""
    return [value.tolist() for value in symcl.function([], list(outputs))()]


def array(values, dtype="float64"):
    return symcl.shared(np.array(values, dtype))

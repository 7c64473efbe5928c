"""Integers wrap in their own width, also when the result is then compared, reduced or widened."""

import numpy as np
import pytest
from support.targets import device_for

import symcl
import symcl.tensor as T
from structured.patterns import extremes
from symcl.graph.dtypes import INTEGER_DTYPES

# A compiler that takes overflow to be impossible shows it only in what follows the operation.
WRAPPING = {
    "abs": lambda a, b: abs(a),
    "neg": lambda a, b: -a,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "square": lambda a, b: a * a,
    "quotient": lambda a, b: a // (b | np.ones((), b.dtype)),
    "remainder": lambda a, b: a % (b | np.ones((), b.dtype)),
    "shift": lambda a, b: a << (b & np.full((), 7, b.dtype)),
    "negative constant factor": lambda a, b: a * ~np.zeros((), b.dtype),
    "narrowed negation": lambda a, b: (-a.astype("int64")).astype(a.dtype),
    "invert": lambda a, b: ~a,
}


def consumers(xp, y, small):
    return [y.astype("int64"), y < 0, xp.maximum(y.max(1), small), xp.minimum(y.min(0).astype("float32"), 9)]


def cases():
    for target in ("real", "gpu"):
        for dtype in INTEGER_DTYPES:
            yield pytest.param(target, dtype, marks=[pytest.mark.full] * ((target, dtype) != ("real", "int16")))


@pytest.mark.parametrize(("target", "dtype"), list(cases()))
def test_arithmetic_then_widening(target, dtype):
    def outputs(xp, a, b, small):
        return [z for function in WRAPPING.values() for z in consumers(xp, function(a, b), small)]

    values = (
        extremes(dtype, (67, 8)),
        extremes(dtype, (67, 8), 1),
        np.array(9, "uint32" if dtype[0] == "u" else "int32"),
    )
    values[0][:2] = np.iinfo(dtype).min
    inputs = [T.TensorType(x.dtype, [False] * x.ndim)() for x in values]
    results = symcl.function(inputs, outputs(T, *inputs), device=device_for(target))(*values)
    with np.errstate(all="ignore"):
        for number, (got, wanted) in enumerate(zip(results, outputs(np, *values))):
            np.testing.assert_array_equal(got, wanted, f"{list(WRAPPING)[number // 4]}, consumer {number % 4}")


@pytest.mark.parametrize(("target", "dtype"), list(cases()))
def test_operands_that_share_a_register(target, dtype):
    """Narrow lanes come from one load, which for `a` is the same in every work-item."""
    random = np.random.default_rng(0)
    values = extremes(dtype, (1, 4)), random.integers(10, size=(20_000, 4)).astype(dtype), random.permutation(20_000)
    values[0][0, 1:] = 8, 3, 2

    def outputs(a, b, rows):
        b = b[rows]
        results = [a**b, b**b, a << (b & np.full((), 7, dtype)), a >> (b & np.full((), 7, dtype)), b.astype("uint64")]
        return [*results, (a**b).sum(1, dtype=dtype)]

    inputs = [T.row(dtype=dtype), T.matrix(dtype=dtype), T.lvector()]
    with np.errstate(all="ignore"):
        expected = outputs(*values)
    results = symcl.function(inputs, outputs(*inputs), device=device_for(target))(*values)
    for number, (got, wanted) in enumerate(zip(results, expected)):
        np.testing.assert_array_equal(got, wanted, f"output {number}")


@pytest.mark.parametrize(("target", "dtype"), [*cases(), ("gpu", "int32")])
def test_extremes_of_negated_values(target, dtype):
    """Two maxima in a row may become one instruction, which must still negate each operand."""
    values = np.random.default_rng(0).integers(-9, 10, (3, 37, 16)).astype(dtype)

    def outputs(xp, x):
        zero = np.zeros((), dtype)
        for y in (-x, abs(x), zero - x, x * ~zero):
            first = xp.where(y[0] > y[1], y[0], y[1])
            yield from (
                y.max(2),
                y.min(2),
                xp.maximum(xp.maximum(y[0], y[1]), y[2]),
                xp.where(first > y[2], first, y[2]),
            )

    x = T.tensor3(dtype=dtype)
    results = symcl.function([x], list(outputs(T, x)), device=device_for(target))(values)
    for number, (got, wanted) in enumerate(zip(results, outputs(np, values), strict=True)):
        np.testing.assert_array_equal(got, wanted, f"output {number}")


@pytest.mark.parametrize(("target", "dtype"), list(cases()))
def test_sums_scans_scatters_and_sorts(target, dtype):
    values, places = extremes(dtype, (3, 50_001)), np.random.default_rng(0).integers(3, size=300)
    one = np.ones((), dtype)
    odd, scattered = values | one, np.zeros(3, dtype)
    np.add.at(scattered, places, values[0, :300])
    x, line = T.matrix(dtype=dtype), values[0, :300]
    expected = {
        x.sum(1, dtype=dtype, acc_dtype=dtype): values.sum(1, dtype),
        x.sum(): values.sum(),
        (x | one).prod(0, dtype=dtype, acc_dtype=dtype): odd.prod(0, dtype),
        x.cumsum(1): values.cumsum(1, dtype),
        (x | one).cumprod(1): odd.cumprod(1, dtype),
        x @ x.T: values @ values.T,
        x.argmax(1): values.argmax(1),
        x.argmin(0): values.argmin(0),
        T.inc_subtensor(T.zeros((3,), dtype)[places], x[0, :300]): scattered,
        T.argsort(x[0, :300]): line.argsort(kind="stable"),
        T.extra_ops.searchsorted(T.sort(x[0, :300]), x[1]): np.sort(line).searchsorted(values[1]),
    }
    results = symcl.function([x], list(expected), device=device_for(target))(values)
    for number, (got, wanted) in enumerate(zip(results, expected.values())):
        np.testing.assert_array_equal(got, wanted, f"output {number}")

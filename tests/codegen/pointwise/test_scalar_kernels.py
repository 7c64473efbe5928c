"""Each row of the scalar table on awkward numbers, in vectors whose lanes hold very different ones."""

import itertools

import numpy as np
import pytest
from support.targets import device_for

import symcl
import symcl.tensor as T
from symcl.graph.dtypes import DTYPES, FLOAT_DTYPES, is_float
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.scalar import elementary
from symcl.graph.scalar.table import FUNCTIONS

# The other special functions are compared with SciPy in graph/scalar/test_special_values.py.
ROWS = [row for row in elementary.ROWS if row.arity <= 2 and not row.name.startswith("cast_")]
ROWS += [FUNCTIONS[name] for name in ("erf", "erfc", "relu")]


def awkward(dtype):
    if dtype == "bool":
        return np.array([False, True])
    limits = DTYPES[dtype]
    if not is_float(dtype):
        found = [0, 1, 2, 3, 7, -1, -2, -7, limits.bits - 1, limits.bits, 100, limits.min, limits.max, limits.max - 1]
        return np.array([n for n in found if n >= limits.min], dtype)
    sizes = [0, 1e-30, 1e-4, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 20, 100, 1000, 1e4, 1e7, 1e20, np.inf]
    sizes = [size for size in sizes if size in (0, np.inf) or limits.smallest_normal < size < limits.max]
    return np.array([np.nan, *sizes, *(-float(size) for size in sizes)], dtype)


def cases():
    quick = ("float32", "float64", "int8", "int64", "uint32")
    for target, dtype in itertools.product(("real", "gpu"), DTYPES):
        yield pytest.param(target, dtype, marks=[] if target == "real" and dtype in quick else pytest.mark.full)


@pytest.mark.parametrize(("target", "dtype"), list(cases()))
def test_rows_agree_with_numpy(target, dtype):
    pairs = np.array(list(itertools.product(awkward(dtype), repeat=2)), dtype)
    a, b = np.random.default_rng(0).permutation(np.tile(pairs, (5, 1))).T
    x, y = T.vector(dtype=dtype), T.vector(dtype=dtype)
    outputs = {}
    for row in ROWS:
        try:
            result = elementwise(row, *(x, y)[: row.arity])
        except TypeError:
            continue  # not defined for the dtype
        if row.name in ("int_div", "mod") and not is_float(dtype):
            result = T.switch(y, result, 0)
        if is_float(dtype) or not is_float(result.dtype):
            outputs[row.name] = result
    got, wanted = (symcl.function([x, y], outputs, device=device)(a, b) for device in (device_for(target), "numpy"))
    wrong = {}
    for name, right in wanted.items():
        if right.dtype.kind == "f":
            limits = np.finfo(right.dtype)
            agree = np.isclose(got[name], right, 64 * limits.eps, 4 * limits.tiny, equal_nan=True)
        else:
            agree = got[name] == right
        if not agree.all():
            wrong[name] = {f"({a[i]}, {b[i]}): {got[name][i]} for {right[i]}" for i in np.flatnonzero(~agree)[:6]}
    assert not wrong, "\n".join(f"{name}{sorted(lines)}" for name, lines in wrong.items())


@pytest.mark.parametrize("target", ["real", pytest.param("gpu", marks=pytest.mark.full)])
def test_casts_agree_with_numpy(target):
    values = {dtype: np.resize(awkward(dtype), 37) for dtype in DTYPES}
    values.update({dtype: (np.arange(37) * 3.3).astype(dtype) for dtype in FLOAT_DTYPES})
    inputs = [T.vector(dtype=dtype) for dtype in DTYPES]
    function = symcl.function(inputs, [x.astype(dtype) for x in inputs for dtype in DTYPES], device=device_for(target))
    for (old, new), got in zip(itertools.product(DTYPES, repeat=2), function(*values.values())):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(got, values[old].astype(new), f"{old} to {new}", strict=True)


@pytest.mark.parametrize("target", ["cpu", "wide_cpu"])
def test_the_lanes_of_a_float64_power_are_independent(target):
    a, b = np.random.default_rng(0).integers(-24, 25, (2, 16384)) / 8
    x, y = T.dvectors(2)
    got = symcl.function([x, y], [x**y, (abs(x) + 1) ** y], device=device_for(target))(a, b)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, [a**b, (abs(a) + 1) ** b], 1e-14)

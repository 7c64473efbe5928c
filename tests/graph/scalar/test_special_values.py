"""The kernels of the special functions against the interpreter, and so against SciPy, at awkward points."""

import subprocess
import sys

import numpy as np
import pytest

import symcl
import symcl.tensor as T
from symcl.graph.dtypes import DTYPES
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.scalar import special

SIZES = [0, 1e-30, 1e-8, 0.3, 0.5, 1, 1.5, 2, 2.25, 3, 7.9, 8, 20, 26.75, 100, 200.25, np.inf]
ORDERS = [np.nan, 0, 1e-7, 0.5, 1, 2, 14.5, 15, 40, 200, np.inf, -0.5, -1, -2, -2.5, -99.5, -np.inf]


def points(row, dtype):
    sizes = SIZES if row.name == "jv" else [*SIZES, 1e4, 1e20, DTYPES[dtype].max]  # rounding loses J's phase there
    x = [np.nan, *sizes, *(-float(size) for size in sizes)]
    grids = [x] if row.arity == 1 else [[1, 2, 3] if row.name == "polygamma" else ORDERS, x]
    return [np.ravel(grid).astype(dtype) for grid in np.meshgrid(*grids)]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-9), pytest.param("float32", 2e-3, marks=pytest.mark.full)]
)
def test_kernels_agree_with_scipy(dtype, tolerance):
    inputs = [[T.vector(dtype=dtype) for _ in range(row.arity)] for row in special.ROWS]
    outputs = [elementwise(row, *operands) for row, operands in zip(special.ROWS, inputs)]
    arguments = [points(row, dtype) for row in special.ROWS]
    flat_inputs, flat_arguments = ([x for each in nested for x in each] for nested in (inputs, arguments))
    got, wanted = (symcl.function(flat_inputs, outputs, device=device)(*flat_arguments) for device in (None, "numpy"))
    wrong = []
    for row, operands, value, right in zip(special.ROWS, arguments, got, wanted, strict=True):
        agree = np.isclose(value, right, tolerance, 1e-34 if dtype == "float32" else 1e-280, equal_nan=True)
        wrong += [f"{row}{at}: {a} for {b}" for *at, a, b in np.c_[(*operands, value, right)][~agree].tolist()]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("name", "operands", "value"),
    [
        ("gammaln", [-np.inf], np.inf),
        ("gamma", [-1], np.nan),
        ("gamma", [-0.0], -np.inf),
        ("psi", [0], -np.inf),
        ("polygamma", [2, -3], -np.inf),
        ("polygamma", [1, -1e15 - 0.5], np.pi**2),
        ("gammainc", [0, 1], np.nan),
        ("gamma_density", [1, 0], 1),
        ("gammal", [200, 0], 0),
        ("gammau", [200, np.inf], 0),
        ("iv", [1, -np.inf], -np.inf),
        ("iv", [-1.5, 0], -np.inf),
        ("iv", [np.inf, 1], np.nan),
        ("jv", [0.5, np.inf], 0),
        ("jv", [0.5, -1], np.nan),
    ],
)
def test_the_interpreter_at_poles_and_infinities(name, operands, value):
    inputs = [T.dscalar() for _ in operands]
    np.testing.assert_allclose(symcl.function(inputs, elementwise(name, *inputs), device="numpy")(*operands), value)


def test_importing_symcl_does_not_import_scipy():
    subprocess.run([sys.executable, "-c", "import sys, symcl.tensor; assert 'scipy' not in sys.modules"], check=True)

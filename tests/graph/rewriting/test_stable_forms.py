"""Each expression that Theano stabilises, and its gradient, against mpmath from tiny arguments to huge ones."""

from functools import cache
from types import SimpleNamespace

import mpmath
import numpy as np
import pytest

import symcl
import symcl.tensor as T

SIZES = [2.0**-60, 2.0**-20, 0.25, 0.75, 2, 5, 7, 9.5, 12, 20, 30, 50, 100, 800]
POINTS, STEP = np.r_[SIZES, np.negative(SIZES)], 2.0**-110

# In each, `m` is a module of functions. A suffix says where the formula is defined, if not everywhere.
FORMULAS = """
m.log(1 + m.erf(x))
m.log(1 - m.erf(x))
m.log1p(m.erf(x))
m.log(m.erfc(x))
m.log(m.erfc(-x))
m.log(m.erfc(2 * x))
m.log(0.5 * m.erfc(-x / 2)) - 1
m.log((1 + m.erf(x)) / 2) - 1
m.log(1 - m.erfc(x)) if x > 0
m.log(m.erf(x)) if x > 0
1 + m.erf(x)
m.erf(x) - 1
-1 + m.erf(x)
1 + -1 * m.erf(x)
-1 - m.erf(x)
1 - m.erfc(x)
m.erfc(-x) - 1
m.exp(-(x**2)) / m.erfc(x) if x < 3
3 * m.exp(-x * x) / m.erfc(-x) if x > -3
m.log(1 - m.exp(x)) if x < 0
m.log(1 - m.exp(-x)) if x > 0
m.log1p(-m.exp(x)) if x < 0
m.log(-m.expm1(x)) if x < 0
m.log(m.exp(x) - 1) if x > 0
m.exp(x) - 1 if x < 60
1 - m.exp(x) if x < 60
m.log(1 + x) if x > 0
m.log(1 - x) if x < 0
m.log(1 + x + x * x) if x > 0
m.log(x + 1 - x / 2) if x > 0
m.log(1 + m.exp(x))
m.log(m.exp(x) + m.exp(0 * x))
m.log(m.exp(x) + m.exp(-x))
m.log(m.sigmoid(x))
m.log(1 * m.sigmoid(x))
m.log(1 - m.sigmoid(x))
m.log(1 - 1 * m.sigmoid(x))
m.log(1 - 1 / (1 + m.exp(-x)))
m.log(m.sigmoid(x) * (1 - m.sigmoid(2 * x)))
m.log(m.exp(x) / 4)
m.log(m.exp(x) / (1 + m.exp(x)))
1 / (1 + m.exp(-x))
x / (1 + m.exp(-x))
-m.exp(x) / (1 + m.exp(x))
x * m.exp(x) / (m.exp(x) + 1)
m.exp(x) / (2 * (1 + m.exp(x)))
m.exp(x) / ((1 + m.exp(x)) * (1 + m.exp(-x)))
m.exp(-x) / (1 + m.exp(-x)) ** 2
m.exp(-x) * m.sigmoid(x)
m.sigmoid(-x) * 3 * -m.exp(x)
m.sigmoid(x) / m.exp(x)
m.arctanh(m.tanh(x))
m.arcsinh(m.sinh(x))
m.arccosh(m.cosh(x))
1 / m.exp(x) if x > -60
m.log(2 + x - 1) if x > 0
m.log(0.5 + m.exp(x) + 0.5)
""".strip().splitlines()
OURS = SimpleNamespace(**vars(T), sigmoid=T.nnet.sigmoid)
EXACT = SimpleNamespace(**vars(mpmath), arctanh=mpmath.atanh, arcsinh=mpmath.asinh, arccosh=mpmath.acosh)


def parts(formula):
    text, _, condition = formula.partition(" if ")
    return text, POINTS[eval(condition, {"x": POINTS})] if condition else POINTS


@cache
def exact(formula):
    """The points, the values and the slopes."""
    text, points = parts(formula)
    cancels = "erf(" in text or "- m.erfc" in text or ") - 1" in text
    points, rows = points[np.abs(points) <= 30] if cancels and "erf" in text else points, []
    for x in map(mpmath.mpf, points):
        lost = abs(x) if "erf" not in text else x * x / 2 if cancels else min(x * x / 2, 50)
        with mpmath.workdps(80 + int(lost)):
            here, ahead = (eval(text, {"m": EXACT, "x": x + step}) for step in (0, STEP))
            rows.append((float(here), float((ahead - here) / STEP)))
    return points, *np.array(rows).T


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("numpy", "float32"),
        ("numpy", "float64"),
        (None, "float32"),
        pytest.param(None, "float64", marks=pytest.mark.full),
    ],
)
def test_values_and_gradients(device, dtype):
    x, outputs, limits, wrong = T.vector(dtype=dtype), [], np.finfo(dtype), []
    with symcl.change_flags(floatX=dtype):
        for formula in FORMULAS:
            y = eval(parts(formula)[0], {"m": OURS, "x": x})
            outputs += [y, symcl.grad(y.sum(), x)]
    results = iter(symcl.function([x], outputs, device=device)(POINTS.astype(dtype)))
    for formula in FORMULAS:
        points, values, slopes = exact(formula)
        chosen = np.isin(POINTS, points)
        # The slope of a sigmoid is taken from its value, as in Theano, so it is accurate beside that value.
        for kind, right, floor in [("value", values, 0), ("slope", slopes, limits.eps * abs(values))]:
            got = next(results)[chosen]
            is_right = abs(got - right) <= 200 * limits.eps * abs(right) + 16 * floor + 1e3 * limits.tiny
            wrong += [f"{kind} of {formula} at {points[i]}: {got[i]} for {right[i]}" for i in np.flatnonzero(~is_right)]
    assert not wrong, "\n".join(wrong)

"""Rows of the scalar table for the rectifier: one for each convention about its gradient at zero."""

from collections.abc import Callable

import numpy as np

from symcl.graph.core import Variable
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.scalar.table import FUNCTIONS, ScalarFunction, _floating


def _none_at_zero(g: Variable, z: Variable, x: Variable) -> list[Variable]:
    # It reads the result, which the next layer keeps anyway, so the operand need not be stored.
    return [elementwise("switch", z <= 0, 0, g)]


def _half_at_zero(g: Variable, z: Variable, x: Variable) -> list[Variable]:
    halved = elementwise("switch", elementwise("eq", x, 0), g * np.asarray(0.5, g.dtype), g)
    return [elementwise("switch", x < 0, 0, halved)]


def _all_at_zero(g: Variable, z: Variable, x: Variable) -> list[Variable]:
    return [elementwise("switch", x < 0, 0, g)]


def _rectifier(name: str, derivative: Callable[..., list[Variable]]) -> ScalarFunction:
    c = "{0} < 0 ? ({T})0 : {0}"  # unlike fmax, this keeps NaN
    FUNCTIONS[name] = ScalarFunction(name, 1, _floating, lambda x: np.where(x < 0, 0, x), c, derivative, c)
    return FUNCTIONS[name]


RECTIFIERS: dict[float, ScalarFunction] = {
    0: _rectifier("relu_none_at_zero", _none_at_zero),
    0.5: _rectifier("relu", _half_at_zero),
    1: _rectifier("relu_all_at_zero", _all_at_zero),
}

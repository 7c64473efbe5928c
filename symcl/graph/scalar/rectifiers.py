"""Rows of the scalar table for ReLU: one for each convention about its gradient at zero."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from symcl.graph.scalar.function import OperandGradients, Ops, ScalarFunction
from symcl.graph.scalar.type_rules import floating

if TYPE_CHECKING:
    from symcl.graph.core import Variable


def _none_at_zero(ops: Ops, g: Variable, z: Variable, x: Variable) -> OperandGradients:
    # It reads the result, which the next layer keeps anyway, so the operand need not be materialised.
    return [ops.switch(z <= 0, 0, g)]


def _half_at_zero(ops: Ops, g: Variable, z: Variable, x: Variable) -> OperandGradients:
    halved = ops.switch(ops.eq(x, 0), ops.scale(g, 0.5), g)
    return [ops.switch(x < 0, 0, halved)]


def _all_at_zero(ops: Ops, g: Variable, z: Variable, x: Variable) -> OperandGradients:
    return [ops.switch(x < 0, 0, g)]


def _rectifier(name: str, derivative: Callable[..., OperandGradients]) -> ScalarFunction:
    c = "{0} < 0 ? ({T})0 : {0}"  # unlike fmax, this keeps NaN
    return ScalarFunction(name, 1, floating, lambda x: np.where(x < 0, 0, x), c, derivative, c)


RECTIFIERS: dict[float, ScalarFunction] = {  # by the slope at zero
    0: _rectifier("relu_none_at_zero", _none_at_zero),
    0.5: _rectifier("relu", _half_at_zero),
    1: _rectifier("relu_all_at_zero", _all_at_zero),
}
ROWS = tuple(RECTIFIERS.values())

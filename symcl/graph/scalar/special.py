"""Rows of the scalar table for the special functions: the gamma family, the error functions and Bessel functions.

Their OpenCL C is in `gamma.py`, `erf.py` and `bessel.py`, and their values for the interpreter in `special_values.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from symcl.graph.scalar import bessel, erf, gamma
from symcl.graph.scalar.c_source import CExpression, Helper
from symcl.graph.scalar.function import OperandGradients, Ops, ScalarFunction, Undefined
from symcl.graph.scalar.type_rules import floating

if TYPE_CHECKING:
    from symcl.graph.core import Variable

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at zero


def _row(
    name: str,
    arity: int,
    c: str,
    helper: Helper | None,
    derivative: Callable[..., OperandGradients],
    vectorises: bool = False,
) -> ScalarFunction:
    """A row whose NumPy meaning is the function of the same name in `special_values.py`."""

    def numpy(*operands: ArrayLike) -> ArrayLike:
        from symcl.graph.scalar import special_values  # it imports SciPy, which is slow

        return getattr(special_values, name)(*np.broadcast_arrays(*(np.asarray(x, "float64") for x in operands)))

    expression = CExpression(c, (helper,) if helper else ())
    return ScalarFunction(
        name, arity, floating, numpy, expression, derivative, expression if vectorises else None, costly=True
    )


def _not_implemented(what: str) -> Undefined:
    return Undefined(f"The gradient with respect to {what} is not implemented. Wrap it in disconnected_grad.")


def _gamma_density_gradients(ops: Ops, g: Variable, z: Variable, a: Variable, x: Variable) -> OperandGradients:
    slope = (a - 1 - x) / ops.switch(ops.eq(x, 0), 1, x)
    # At 0 the quotient is lost, and the slope is the density of the shape one less, less this one.
    lower = ops.switch(a > 1, ops.gamma_density(a - 1, x), 0)
    by_x = ops.switch(ops.eq(x, 0), lower - z, z * slope)
    return [g * z * (ops.log(x) - ops.psi(a)), g * by_x]


def _gamma_integrand(ops: Ops, a: Variable, x: Variable) -> Variable:
    return ops.exp(ops.xlogy0(a - 1, x) - x)


def _inverse_erf_gradient(ops: Ops, g: Variable, z: Variable) -> Variable:
    return ops.scale(g, math.sqrt(math.pi) / 2) * ops.exp(z * z)


def _bessel_gradients(name: str, sign: int) -> Callable[..., OperandGradients]:
    def gradients(ops: Ops, g: Variable, z: Variable, v: Variable, x: Variable) -> OperandGradients:
        function = getattr(ops, name)
        slope = function(v - 1, x) + sign * function(v + 1, x)
        return [_not_implemented(f"the order of {name}"), ops.scale(g, 0.5) * slope]

    return gradients


def _xlogy0_gradients(ops: Ops, g: Variable, z: Variable, x: Variable, y: Variable) -> OperandGradients:
    both_zero = ops.eq(x, 0) & ops.eq(y, 0)
    return [g * ops.log(y), g * x / ops.switch(both_zero, 1, y)]


# fmt: off
ROWS = (
    _row("gammaln", 1, "lgamma({0})", None, lambda ops, g, z, x: [g * ops.psi(x)]),
    _row("gamma", 1, "tgamma({0})", None, lambda ops, g, z, x: [g * z * ops.psi(x)]),
    _row("psi", 1, "psi_value_{T}({0})", gamma.PSI_VALUE, lambda ops, g, z, x: [g * ops.polygamma(1, x)]),
    _row("polygamma", 2, "polygamma_value_{T}((int){0}, {1})", gamma.POLYGAMMA_VALUE,
         lambda ops, g, z, n, x: [None, g * ops.polygamma(n + 1, x)]),
    _row("gamma_density", 2, "gamma_density_{T}({0}, {1})", gamma.GAMMA_DENSITY, _gamma_density_gradients),
    _row("gammainc", 2, "regularised_gamma_{T}({0}, {1}, 0)", gamma.REGULARISED_GAMMA,
         lambda ops, g, z, a, x: [_not_implemented("the first argument of gammainc"), g * ops.gamma_density(a, x)]),
    _row("gammaincc", 2, "regularised_gamma_{T}({0}, {1}, 1)", gamma.REGULARISED_GAMMA,
         lambda ops, g, z, a, x: [_not_implemented("the first argument of gammaincc"), -g * ops.gamma_density(a, x)]),
    _row("gammal", 2, "gamma_integral_{T}({0}, {1}, 0)", gamma.GAMMA_INTEGRAL,
         lambda ops, g, z, a, x: [_not_implemented("the first argument of gammal"), g * _gamma_integrand(ops, a, x)]),
    _row("gammau", 2, "gamma_integral_{T}({0}, {1}, 1)", gamma.GAMMA_INTEGRAL,
         lambda ops, g, z, a, x: [_not_implemented("the first argument of gammau"), -g * _gamma_integrand(ops, a, x)]),

    _row("erf", 1, "erf({0})", None, lambda ops, g, z, x: [ops.scale(g, _ERF_SLOPE) * ops.exp(-x * x)],
         vectorises=True),
    _row("erfc", 1, "erfc({0})", None, lambda ops, g, z, x: [ops.scale(g, -_ERF_SLOPE) * ops.exp(-x * x)],
         vectorises=True),
    _row("erfcx", 1, "scaled_erfc_{T}({0})", erf.SCALED_ERFC,
         lambda ops, g, z, x: [g * (2 * x * z) - ops.scale(g, _ERF_SLOPE)]),
    _row("inv_erfcx", 1, "1 / scaled_erfc_{T}({0})", erf.SCALED_ERFC,
         lambda ops, g, z, x: [g * (z * (ops.scale(z, _ERF_SLOPE) - 2 * x))]),
    _row("log_erfc", 1, "log_erfc_value_{T}({0})", erf.LOG_ERFC_VALUE,
         lambda ops, g, z, x: [ops.scale(g, -_ERF_SLOPE) * ops.inv_erfcx(x)]),
    _row("erfinv", 1, "inverse_erf_{T}({0}, 1 - fabs({0}))", erf.INVERSE_ERF,
         lambda ops, g, z, x: [_inverse_erf_gradient(ops, g, z)]),
    _row("erfcinv", 1, "inverse_erf_{T}(1 - {0}, {0} > 1 ? 2 - {0} : {0})", erf.INVERSE_ERF,
         lambda ops, g, z, x: [-_inverse_erf_gradient(ops, g, z)]),

    _row("iv", 2, "bessel_first_kind_{T}({0}, {1}, 1)", bessel.BESSEL_FIRST_KIND, _bessel_gradients("iv", 1)),
    _row("jv", 2, "bessel_first_kind_{T}({0}, {1}, 0)", bessel.BESSEL_FIRST_KIND, _bessel_gradients("jv", -1)),

    ScalarFunction("xlogy0", 2, floating, lambda x, y: np.where(x == 0, 0, x * np.log(y)),
                   "{0} == 0 ? ({T})0 : {0} * log({1})", _xlogy0_gradients, costly=True),
    ScalarFunction("xlogx", 1, floating, lambda x: np.where(x == 0, 0, x * np.log(x)),
                   "{0} == 0 ? ({T})0 : {0} * log({0})", lambda ops, g, z, x: [g * (1 + ops.log(x))], costly=True),
)
# fmt: on

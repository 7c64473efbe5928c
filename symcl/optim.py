"""Optimisers, with PyTorch's equations. Each returns the `updates` for `symcl.function`.

The first argument is a scalar cost, or one gradient for each parameter. Rates may be numbers or symbolic scalars,
such as a shared variable that a schedule changes. The keys of the result are the parameters and the optimiser's own
state, which is named after them; save all the keys to resume training exactly.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

import symcl.tensor as T
from symcl.gradient import grad
from symcl.graph.core import SharedVariable, Variable
from symcl.graph.dtypes import is_float, widened_dtype
from symcl.graph.ops.views import rebroadcast
from symcl.tensor.sharedvar import shared

__all__ = ["adam", "adamw", "sgd"]

Hyperparameter: TypeAlias = float | np.floating | Variable
Parameters: TypeAlias = SharedVariable | Iterable[SharedVariable]


class _TrainedParameter(NamedTuple):
    """A parameter, with its value and gradient in the dtype that its update is computed in."""

    variable: SharedVariable
    name: str
    value: Variable
    gradient: Variable


def sgd(
    cost: Variable | Sequence[Variable],
    params: Parameters,
    learning_rate: Hyperparameter,
    momentum: Hyperparameter = 0,
    nesterov: bool = False,
    weight_decay: Hyperparameter = 0,
) -> dict[SharedVariable, Variable]:
    """Gradient descent: `velocity = momentum * velocity + gradient`, then `param -= learning_rate * velocity`."""
    _check_ranges(math.inf, learning_rate=learning_rate, momentum=momentum, weight_decay=weight_decay)
    updates: dict[SharedVariable, Variable] = {}
    for param, name, value, gradient in _with_gradients(cost, params):
        if not _is_zero(weight_decay):
            gradient = gradient + _cast_like(weight_decay, value) * value
        if not _is_zero(momentum):
            velocity = _state(param, f"{name}.velocity")
            _update(updates, velocity, _cast_like(momentum, value) * velocity + gradient)
            gradient = gradient + _cast_like(momentum, value) * updates[velocity] if nesterov else updates[velocity]
        _update(updates, param, value - _cast_like(learning_rate, value) * gradient)
    return updates


def adam(
    cost: Variable | Sequence[Variable],
    params: Parameters,
    learning_rate: Hyperparameter = 1e-3,
    beta1: Hyperparameter = 0.9,
    beta2: Hyperparameter = 0.999,
    epsilon: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 0,
) -> dict[SharedVariable, Variable]:
    """Adam. `weight_decay` is an L2 penalty, which is added to the gradient."""
    return _adam(cost, params, learning_rate, beta1, beta2, epsilon, weight_decay, decoupled=False)


def adamw(
    cost: Variable | Sequence[Variable],
    params: Parameters,
    learning_rate: Hyperparameter = 1e-3,
    beta1: Hyperparameter = 0.9,
    beta2: Hyperparameter = 0.999,
    epsilon: Hyperparameter = 1e-8,
    weight_decay: Hyperparameter = 1e-2,
) -> dict[SharedVariable, Variable]:
    """Adam in which each step also shrinks the parameters by `learning_rate * weight_decay`."""
    return _adam(cost, params, learning_rate, beta1, beta2, epsilon, weight_decay, decoupled=True)


def _adam(
    cost: Variable | Sequence[Variable],
    params: Parameters,
    rate: Hyperparameter,
    beta1: Hyperparameter,
    beta2: Hyperparameter,
    epsilon: Hyperparameter,
    decay: Hyperparameter,
    decoupled: bool,
) -> dict[SharedVariable, Variable]:
    _check_ranges(math.inf, learning_rate=rate, epsilon=epsilon, weight_decay=decay)
    _check_ranges(1, beta1=beta1, beta2=beta2)
    entries = _with_gradients(cost, params)
    steps = shared(np.zeros((), "int64"), name=f"{entries[0].name}.steps", device=entries[0].variable.device)
    updates: dict[SharedVariable, Variable] = {steps: steps + 1}
    corrections: dict[str, list[Variable]] = {}
    for param, name, value, gradient in entries:
        if value.dtype not in corrections:
            # 1 - beta ** steps, in a form that does not cancel in float32
            count = _cast_like(updates[steps], value)
            corrections[value.dtype] = [-T.expm1(count * T.log1p(_cast_like(b - 1, value))) for b in (beta1, beta2)]
        if not _is_zero(decay):
            if decoupled:
                value = value - _cast_like(rate * decay, value) * value
            else:
                gradient = gradient + _cast_like(decay, value) * value
        mean, square = _state(param, f"{name}.mean"), _state(param, f"{name}.square")
        _update(updates, mean, _cast_like(beta1, value) * mean + _cast_like(1 - beta1, value) * gradient)
        _update(
            updates, square, _cast_like(beta2, value) * square + _cast_like(1 - beta2, value) * (gradient * gradient)
        )
        first, second = corrections[value.dtype]
        deviation = T.sqrt(updates[square] / second) + _cast_like(epsilon, value)
        _update(updates, param, value - _cast_like(rate, value) / first * updates[mean] / deviation)
    return updates


def _with_gradients(cost: Variable | Sequence[Variable], params: Parameters) -> list[_TrainedParameter]:
    params = [params] if isinstance(params, SharedVariable) else list(params)
    for param in params:
        if not isinstance(param, SharedVariable) or not is_float(param.dtype):
            raise TypeError(f"Parameters must be shared variables of floats, but got {param!r:.80}. Use symcl.shared.")
    if not params or len(set(params)) < len(params):
        raise ValueError(f"Expected one or more parameters, each listed once, but got {params}.")
    gradients = grad(cost, params) if isinstance(cost, Variable) else list(map(T.as_tensor_variable, cost))
    if [g.ndim for g in gradients] != [param.ndim for param in params]:
        raise ValueError(
            f"Expected one gradient for each parameter, of ranks {[param.ndim for param in params]}, "
            f"but got ranks {[g.ndim for g in gradients]}."
        )
    entries = []
    for position, (param, gradient) in enumerate(zip(params, gradients)):
        value = T.cast(param, widened_dtype(param.dtype))
        entries.append(
            _TrainedParameter(param, param.name or f"parameter{position}", value, _cast_like(gradient, value))
        )
    return entries


def _state(param: SharedVariable, name: str) -> SharedVariable:
    zeros = np.zeros(param.stored_shape, widened_dtype(param.dtype))
    return shared(zeros, name=name, broadcastable=param.broadcastable, device=param.device)


def _update(updates: dict[SharedVariable, Variable], variable: SharedVariable, value: Variable) -> None:
    updates[variable] = rebroadcast(_cast_like(value, variable), variable.broadcastable)


def _cast_like(value: Hyperparameter, model: Variable) -> Variable:
    return T.cast(value, model.dtype) if isinstance(value, Variable) else T.constant(value, dtype=model.dtype)


def _is_zero(value: Hyperparameter) -> bool:
    return not isinstance(value, Variable) and value == 0


def _check_ranges(limit: float, **settings: Hyperparameter) -> None:
    for name, value in settings.items():
        if not isinstance(value, Variable) and not 0 <= value < limit:
            raise ValueError(f"{name} must lie in [0, {limit}), but got {value!r}.")

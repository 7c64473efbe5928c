"""Optimisers, with PyTorch's equations. Each returns the `updates` for `symcl.function`.

The first argument is a scalar cost, or one gradient for each parameter. Rates may be numbers or symbolic scalars,
such as a shared variable that a schedule changes. The keys of the result are the parameters and the optimiser's own
state, which is named after them; save all the keys to resume training exactly.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from symcl import tensor
from symcl.gradient import grad
from symcl.graph.core import SharedVariable, Variable
from symcl.graph.dtypes import is_float, upcast
from symcl.graph.ops.views import rebroadcast
from symcl.tensor.sharedvar import shared

__all__ = ["adam", "adamw", "sgd"]


def sgd(
    cost: Variable | Sequence[Variable],
    params: Iterable[SharedVariable],
    learning_rate: Any,
    momentum: Any = 0,
    nesterov: bool = False,
    weight_decay: Any = 0,
) -> dict[SharedVariable, Variable]:
    """Gradient descent: `velocity = momentum * velocity + gradient`, then `param -= learning_rate * velocity`."""
    _check_ranges(math.inf, learning_rate=learning_rate, momentum=momentum, weight_decay=weight_decay)
    updates: dict[SharedVariable, Variable] = {}
    for param, name, value, step in _gradients(cost, params):
        if not _is_zero(weight_decay):
            step = step + _like(weight_decay, value) * value
        if not _is_zero(momentum):
            velocity = _state(param, f"{name}.velocity")
            _update(updates, velocity, _like(momentum, value) * velocity + step)
            step = step + _like(momentum, value) * updates[velocity] if nesterov else updates[velocity]
        _update(updates, param, value - _like(learning_rate, value) * step)
    return updates


def adam(
    cost: Variable | Sequence[Variable],
    params: Iterable[SharedVariable],
    learning_rate: Any = 1e-3,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    epsilon: Any = 1e-8,
    weight_decay: Any = 0,
) -> dict[SharedVariable, Variable]:
    """Adam. `weight_decay` is an L2 penalty, which is added to the gradient."""
    return _adam(cost, params, learning_rate, beta1, beta2, epsilon, weight_decay, decoupled=False)


def adamw(
    cost: Variable | Sequence[Variable],
    params: Iterable[SharedVariable],
    learning_rate: Any = 1e-3,
    beta1: Any = 0.9,
    beta2: Any = 0.999,
    epsilon: Any = 1e-8,
    weight_decay: Any = 1e-2,
) -> dict[SharedVariable, Variable]:
    """Adam in which each step also shrinks the parameters by `learning_rate * weight_decay`."""
    return _adam(cost, params, learning_rate, beta1, beta2, epsilon, weight_decay, decoupled=True)


def _adam(
    cost: Any, params: Any, rate: Any, beta1: Any, beta2: Any, epsilon: Any, decay: Any, decoupled: bool
) -> dict[SharedVariable, Variable]:
    _check_ranges(math.inf, learning_rate=rate, epsilon=epsilon, weight_decay=decay)
    _check_ranges(1, beta1=beta1, beta2=beta2)
    entries = _gradients(cost, params)
    steps = shared(np.zeros((), "int64"), name=f"{entries[0][1]}.steps", device=entries[0][0].device)
    updates: dict[SharedVariable, Variable] = {steps: steps + 1}
    corrections: dict[str, list[Variable]] = {}
    for param, name, value, gradient in entries:
        if value.dtype not in corrections:
            # 1 - beta ** steps, in a form that does not cancel in float32
            count = _like(updates[steps], value)
            corrections[value.dtype] = [
                -tensor.expm1(count * tensor.log1p(_like(b - 1, value))) for b in (beta1, beta2)
            ]
        if not _is_zero(decay):
            if decoupled:
                value = value - _like(rate * decay, value) * value
            else:
                gradient = gradient + _like(decay, value) * value
        mean, square = _state(param, f"{name}.mean"), _state(param, f"{name}.square")
        _update(updates, mean, _like(beta1, value) * mean + _like(1 - beta1, value) * gradient)
        _update(updates, square, _like(beta2, value) * square + _like(1 - beta2, value) * (gradient * gradient))
        first, second = corrections[value.dtype]
        deviation = tensor.sqrt(updates[square] / second) + _like(epsilon, value)
        _update(updates, param, value - _like(rate, value) / first * updates[mean] / deviation)
    return updates


def _gradients(cost: Any, params: Iterable[SharedVariable]) -> list[tuple[SharedVariable, str, Variable, Variable]]:
    """Each parameter, its name, and its value and gradient in at least single precision."""
    params = [params] if isinstance(params, SharedVariable) else list(params)
    for param in params:
        if not isinstance(param, SharedVariable) or not is_float(param.dtype):
            raise TypeError(f"Parameters must be shared variables of floats, but got {param!r:.80}. Use symcl.shared.")
    if not params or len(set(params)) < len(params):
        raise ValueError(f"Expected one or more parameters, each listed once, but got {params}.")
    gradients = grad(cost, params) if isinstance(cost, Variable) else list(map(tensor.as_tensor_variable, cost))
    if [g.ndim for g in gradients] != [param.ndim for param in params]:
        raise ValueError(
            f"Expected one gradient for each parameter, of ranks {[param.ndim for param in params]}, "
            f"but got ranks {[g.ndim for g in gradients]}."
        )
    entries = []
    for position, (param, gradient) in enumerate(zip(params, gradients)):
        value = tensor.cast(param, upcast(param.dtype, "float32"))
        entries.append((param, param.name or f"parameter{position}", value, _like(gradient, value)))
    return entries


def _state(param: SharedVariable, name: str) -> SharedVariable:
    zeros = np.zeros(param.storage.shape, upcast(param.dtype, "float32"))
    return shared(zeros, name=name, broadcastable=param.broadcastable, device=param.device)


def _update(updates: dict[SharedVariable, Variable], variable: SharedVariable, value: Variable) -> None:
    updates[variable] = rebroadcast(_like(value, variable), variable.broadcastable)


def _like(value: Any, model: Variable) -> Variable:
    return tensor.cast(value, model.dtype) if isinstance(value, Variable) else tensor.constant(value, dtype=model.dtype)


def _is_zero(value: Any) -> bool:
    return not isinstance(value, Variable) and value == 0


def _check_ranges(limit: float, **settings: Any) -> None:
    for name, value in settings.items():
        if not isinstance(value, Variable) and not 0 <= value < limit:
            raise ValueError(f"{name} must lie in [0, {limit}), but got {value!r}.")

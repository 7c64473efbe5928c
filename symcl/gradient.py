"""Symbolic derivatives, and ways to steer and check them."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from symcl.errors import DisconnectedInputError, GradientError, NullTypeGradError, SymclWarning
from symcl.gradient_check import verify_grad
from symcl.graph.analysis.sources import derived_from, mentioned
from symcl.graph.autodiff.reverse import backpropagate, gradient_type, zero_gradient
from symcl.graph.constants import constant
from symcl.graph.core import Constant, Op, Variable
from symcl.graph.ops.modifiers import DisconnectedType, GradientRule, NullType, is_null
from symcl.graph.source_info import located
from symcl.graph.traversal import replace
from symcl.graph.types import TensorType
from symcl.tensor import arange, as_tensor_variable, lscalar

__all__ = [
    "DisconnectedInputError",
    "DisconnectedType",
    "GradientError",
    "Lop",
    "NullType",
    "NullTypeGradError",
    "Rop",
    "consider_constant",
    "disconnected_grad",
    "disconnected_type",
    "grad",
    "grad_clip",
    "grad_not_implemented",
    "grad_scale",
    "grad_undefined",
    "hessian",
    "jacobian",
    "subgraph_grad",
    "undefined_grad",
    "verify_grad",
    "zero_grad",
]

disconnected_type = DisconnectedType()


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _like(template: Any, results: list[Any]) -> Any:
    """The results as a list, a tuple or a single one, whichever the template is."""
    return tuple(results) if isinstance(template, tuple) else results if isinstance(template, list) else results[0]


def _variables(values: Iterable[Any], what: str) -> list[Variable]:
    variables = list(values)
    for value in variables:
        if not isinstance(value, Variable):
            raise TypeError(f"{what} must be a symbolic variable or a list of them, but got {value!r:.80}.")
    return variables


def _constants(consider_constant: Any) -> list[Variable]:
    if consider_constant is None:
        return []
    several = isinstance(consider_constant, Iterable) and not isinstance(consider_constant, Variable)
    return _variables(consider_constant if several else [consider_constant], "consider_constant")


def _choice(name: str, value: str, *allowed: str) -> str:
    if not isinstance(value, str) or value.lower() not in map(str.lower, allowed):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, but got {value!r}.")
    return value.lower()


def _paired(variables: Sequence[Variable], values: Sequence[Any], what: str) -> list[tuple[Variable, Variable]]:
    """Each variable with the gradient or direction that the user gave for it."""
    if len(values) != len(variables):
        raise ValueError(f"Expected {len(variables)} {what}, one for each variable, but got {len(values)}.")
    pairs = []
    for variable, value in zip(variables, values):
        value = value if isinstance(value, Variable) else as_tensor_variable(value)
        if isinstance(value.type, TensorType) and value.ndim != variable.ndim:
            raise ValueError(f"{variable} has {variable.ndim} axes, but its entry in {what} has {value.ndim}.")
        pairs.append((variable, value))
    return pairs


def _disconnected(variable: Variable, complaint: str, policy: str, substitute: str) -> Variable | None:
    """Report a variable that has no derivative, and give what stands in for one."""
    if policy == "raise":
        raise DisconnectedInputError(located(complaint, variable.origin))
    if policy == "warn":
        warnings.warn(complaint, SymclWarning, stacklevel=4)
    zeros = derived_from(zero_gradient(variable), variable)
    return {"zero": zeros, "none": None, "disconnected": disconnected_type()}[substitute]


def _gradients(
    seeds: list[tuple[Variable, Variable]],
    wrt: Any,
    consider_constant: Any,
    disconnected_inputs: str,
    known: Sequence[Variable] = (),
    return_disconnected: str = "zero",
    null_gradients: str = "raise",
) -> list[Any]:
    policy = _choice("disconnected_inputs", disconnected_inputs, "raise", "warn", "ignore")
    substitute = _choice("return_disconnected", return_disconnected, "zero", "None", "Disconnected")
    null_gradients = _choice("null_gradients", null_gradients, "raise", "return")
    variables = _variables(_listed(wrt), "wrt")
    results = backpropagate(seeds, variables, _constants(consider_constant), known)
    outputs, given = tuple(output for output, _ in seeds), {gradient for _, gradient in seeds}
    for position, (variable, result) in enumerate(zip(variables, results)):
        if result is not None and (result not in given or isinstance(result, Constant)):
            derived_from(result, *outputs)
        if result is None:
            complaint = (
                f"The cost does not depend on the values of {variable}, so it has no gradient with respect to it. "
                "To get zeros, pass disconnected_inputs='ignore'."
            )
            results[position] = _disconnected(variable, complaint, policy, substitute)
        elif null_gradients == "raise":
            _refuse_null(result, variable)
    return results


def _refuse_null(gradient: Any, variable: Variable) -> None:
    if is_null(gradient):
        raise NullTypeGradError(f"The derivative for {variable} cannot be taken. {gradient.type.why_null}")


def grad(
    cost: Variable | None,
    wrt: Any,
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
    add_names: bool = True,
    known_grads: Mapping[Variable, Any] | None = None,
    return_disconnected: str = "zero",
    null_gradients: str = "raise",
) -> Any:
    """The gradient of a scalar cost with respect to a variable, or to each of a list or tuple of them.

    A gradient has its variable's shape and float dtype, and can be differentiated again.

    - `consider_constant`: variables through which nothing passes back.
    - `known_grads`: gradients to use for these variables in place of computed ones. With them, `cost` may be None.
    - `disconnected_inputs`: "raise", "warn" or "ignore", for a variable whose values the cost does not depend on.
    - `return_disconnected`: what such a variable gets: "zero", "None" or "Disconnected".
    - `null_gradients`: "raise", or "return" a variable of `NullType`, where a gradient is undefined.
    - `add_names`: name each gradient "(dcost/dx)" if both have names.
    """
    if cost is None and known_grads is None:
        raise ValueError("grad needs a cost, known_grads or both.")
    known = _variables(known_grads or {}, "Each key of known_grads")
    seeds = _paired(known, list((known_grads or {}).values()), "known_grads")
    if cost is not None:
        if not isinstance(cost, Variable) or not isinstance(cost.type, TensorType):
            raise TypeError(f"The cost must be a symbolic scalar, but got {cost!r:.80}.")
        if cost.ndim:
            complaint = f"The cost must be a scalar, but it is a {cost.type}. Use its sum() or mean(), or jacobian."
            raise TypeError(located(complaint, cost.origin))
        if cost not in set(known):
            seeds.append((cost, constant(1, gradient_type(cost).dtype)))
    results = _gradients(seeds, wrt, consider_constant, disconnected_inputs, known, return_disconnected, null_gradients)
    if add_names and cost is not None and cost.name:
        given = {gradient for _, gradient in seeds}
        for variable, result in zip(_listed(wrt), results):
            if variable.name and result is not None and result.name is None and result not in given:
                result.name = f"(d{cost.name}/d{variable.name})"
    return _like(wrt, results)


def Lop(
    f: Any,
    wrt: Any,
    eval_points: Any,
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """The product of `eval_points`, shaped like `f`, and the Jacobian of `f`: one result for each of `wrt`."""
    seeds = _paired(_variables(_listed(f), "f"), _listed(eval_points), "eval_points")
    return _like(wrt, _gradients(seeds, wrt, consider_constant, disconnected_inputs))


def Rop(
    f: Any, wrt: Any, eval_points: Any, disconnected_outputs: str = "raise", return_disconnected: str = "zero"
) -> Any:
    """The product of the Jacobian of `f` and `eval_points`, shaped like `wrt`: one result for each of `f`."""
    policy = _choice("disconnected_outputs", disconnected_outputs, "raise", "warn", "ignore")
    substitute = _choice("return_disconnected", return_disconnected, "zero", "None", "Disconnected")
    outputs, variables = _variables(_listed(f), "f"), _variables(_listed(wrt), "wrt")
    directions = [direction for _, direction in _paired(variables, _listed(eval_points), "eval_points")]
    # Lop is linear in its vector, so its gradient with respect to that vector, taken anywhere, is its transpose.
    probes = [GradientRule("zero")(zero_gradient(output)) for output in outputs]
    backward = backpropagate(zip(outputs, probes), variables)
    for gradient, variable in zip(backward, variables):
        _refuse_null(gradient, variable)
    results = backpropagate([(g, v) for g, v in zip(backward, directions) if g is not None], probes, probes)
    for position, (output, result) in enumerate(zip(outputs, results)):
        _refuse_null(result, output)
        if result is not None:
            continue
        if not mentioned([output]).isdisjoint(variables):
            results[position] = zero_gradient(output)  # it comes from wrt, but through a shape or a step function
        else:
            complaint = f"{output} does not depend on wrt. For zeros, pass disconnected_outputs='ignore'."
            results[position] = _disconnected(output, complaint, policy, substitute)
    for output, result in zip(outputs, results):
        if result is not None and result not in directions:
            derived_from(result, output, *directions)
    return _like(f, results)


def jacobian(
    expression: Variable,
    wrt: Any,
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """The gradient of each element of `expression`: an array with its axes first, then those of `wrt`."""
    from symcl import scan  # the top level imports this module first

    if not isinstance(expression, Variable):
        raise TypeError(f"jacobian needs a symbolic variable, but got {expression!r:.80}.")
    if expression.ndim == 0:
        return grad(expression, wrt, consider_constant, disconnected_inputs)
    elements, position = expression.flatten(), lscalar()
    position.tag.test_value = 0
    rows = grad(elements[position], _listed(wrt), consider_constant, disconnected_inputs)
    if not rows:
        return _like(wrt, [])
    stacked, _ = scan(lambda i: replace(rows, {position: i}), sequences=arange(elements.shape[0]), return_list=True)
    if expression.ndim > 1:
        stacked = [matrix.reshape([*expression.shape, *list(matrix.shape)[1:]]) for matrix in stacked]
    return _like(wrt, list(stacked))


def hessian(
    cost: Variable,
    wrt: Any,
    consider_constant: Iterable[Variable] | None = None,
    disconnected_inputs: str = "raise",
) -> Any:
    """The second derivatives of a scalar cost with respect to a variable, or to each of several on its own."""
    constants = _constants(consider_constant)
    gradients = grad(cost, _listed(wrt), constants, disconnected_inputs)
    return _like(wrt, [jacobian(g, x, constants, "ignore") for g, x in zip(gradients, _listed(wrt))])


def subgraph_grad(
    wrt: Sequence[Variable],
    end: Sequence[Variable],
    start: Mapping[Variable, Variable] | None = None,
    cost: Variable | None = None,
    details: bool = False,
) -> tuple[Any, ...]:
    """One stretch of a backward pass, from `cost` and the gradients in `start` as far as `end`.

    It returns the gradients of `wrt` and those of `end`, which can start the next stretch. With `details`, two more
    lists follow: the parts of all these gradients that come from `start` and from `cost`, or None for one not given.
    """
    if cost is None and start is None:
        raise ValueError("subgraph_grad needs a cost, start or both.")
    variables = [*wrt, *end]
    from_start = None if start is None else grad(None, variables, end, "ignore", known_grads=start)
    from_cost = None if cost is None else grad(cost, variables, end, "ignore")
    totals = [a + b for a, b in zip(from_start, from_cost)] if from_start and from_cost else from_start or from_cost
    totals = totals or []
    results = totals[: len(wrt)], totals[len(wrt) :]
    return (*results, from_start, from_cost) if details else results


def zero_grad(x: Any) -> Variable:
    """`x`, with a gradient of zero."""
    return GradientRule("zero")(as_tensor_variable(x))


def consider_constant(x: Any) -> Variable:
    """The older name of `zero_grad`."""
    return zero_grad(x)


def disconnected_grad(x: Any) -> Variable:
    """`x`, treated by `grad` as if it depended on nothing."""
    return GradientRule("disconnected")(as_tensor_variable(x))


def undefined_grad(x: Any) -> Variable:
    """`x`, through which asking for a gradient raises `NullTypeGradError`."""
    return GradientRule("undefined", ("It passes through undefined_grad.",))(as_tensor_variable(x))


def _number(value: Any, what: str) -> float:
    value = value.data[()] if isinstance(value, Constant) else value[()] if hasattr(value, "flat") else value
    if not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, but got {value!r:.80}.")
    return float(value)


def grad_clip(x: Any, lower_bound: float, upper_bound: float) -> Variable:
    """`x`, with each element of its gradient clipped to the bounds."""
    bounds = _number(lower_bound, "lower_bound"), _number(upper_bound, "upper_bound")
    if not bounds[0] <= bounds[1]:
        raise ValueError(f"grad_clip needs lower_bound <= upper_bound, but got {lower_bound} and {upper_bound}.")
    return GradientRule("clip", bounds)(as_tensor_variable(x))


def grad_scale(x: Any, multiplier: float) -> Variable:
    """`x`, with its gradient multiplied by a number."""
    return GradientRule("scale", (_number(multiplier, "multiplier"),))(as_tensor_variable(x))


def grad_undefined(op: Op, x_pos: int, x: Variable, comment: str = "") -> Variable:
    """What an operation's `grad` returns for an input that has no derivative."""
    return NullType(f"The gradient of {op} is undefined for input {x_pos} ({x}). {comment}".strip())()


def grad_not_implemented(op: Op, x_pos: int, x: Variable, comment: str = "") -> Variable:
    """What an operation's `grad` returns for an input whose derivative nobody has written."""
    return NullType(f"The gradient of {op} is not implemented for input {x_pos} ({x}). {comment}".strip())()

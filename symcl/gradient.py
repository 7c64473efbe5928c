"""Symbolic derivatives, the operations that alter a gradient, and a numerical check."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import symcl.tensor as T
from symcl.compile import Mode, function
from symcl.errors import DisconnectedInputError, GradientError, NullTypeGradError, SymclWarning
from symcl.gradient_check import assert_agreement, central_differences, checked_points, default_step_and_tolerance
from symcl.graph.analysis.provenance import derived_from, referenced_variables
from symcl.graph.autodiff.reverse import backpropagate
from symcl.graph.autodiff.zeros import gradient_type, zero_gradient
from symcl.graph.constants import constant
from symcl.graph.core import Array, Constant, Op, Variable
from symcl.graph.interpreter.test_values import without_test_values
from symcl.graph.ops.modifiers import DisconnectedType, GradientModifier, NullType
from symcl.graph.source_info import located
from symcl.graph.traversal import replace
from symcl.graph.types import TensorType
from symcl.graph.typing import TensorLike
from symcl.tensor.loops import scan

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

_V = TypeVar("_V", bound=Variable)  # list and Mapping are invariant, and most hold shared variables
Variables: TypeAlias = Variable | Sequence[Variable]
Constants: TypeAlias = Variable | Iterable[Variable] | None
Directions: TypeAlias = TensorLike | Sequence[TensorLike]
Policy: TypeAlias = Literal["raise", "warn", "ignore"]
Substitute: TypeAlias = Literal["zero", "None", "Disconnected"]

_POOL_SIZE = 4093  # of verify_grad's weights: a prime, so that the rows of a larger output get different ones

disconnected_type = DisconnectedType()


class _DerivativeOptions(TypedDict, total=False):
    """The keywords of a derivative, for the overloads that tell the form of its result from that of `wrt`."""

    consider_constant: Constants
    disconnected_inputs: Policy


class _GradOptions(_DerivativeOptions, total=False):
    """The keyword arguments of `grad`."""

    add_names: bool
    known_grads: Mapping[Any, TensorLike] | None
    return_disconnected: Literal["zero", "Disconnected"]
    null_gradients: Literal["raise", "return"]


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _packed_like(template: object, results: Sequence[Variable | None]) -> Any:
    """The results as a list, a tuple or a single one, whichever the template is."""
    return tuple(results) if isinstance(template, tuple) else results if isinstance(template, list) else results[0]


def _variables(values: Iterable[object], what: str) -> list[Variable]:
    variables = []
    for value in values:
        if not isinstance(value, Variable):
            raise TypeError(f"{what} must be a symbolic variable or a list of them, but got {value!r:.80}.")
        variables.append(value)
    return variables


def _constants(consider_constant: Constants) -> list[Variable]:
    if consider_constant is None:
        return []
    if isinstance(consider_constant, Variable) or not isinstance(consider_constant, Iterable):
        consider_constant = [consider_constant]
    return _variables(consider_constant, "consider_constant")


def _choice(name: str, value: str, *allowed: str) -> str:
    if not isinstance(value, str) or value.lower() not in map(str.lower, allowed):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, but got {value!r}.")
    return value.lower()


def _paired(variables: Sequence[Variable], values: Sequence[TensorLike], what: str) -> list[tuple[Variable, Variable]]:
    """Each variable with the gradient or direction that the user gave for it."""
    if len(values) != len(variables):
        raise ValueError(f"Expected {len(variables)} {what}, one for each variable, but got {len(values)}.")
    pairs = []
    for variable, given in zip(variables, values):
        value = given if isinstance(given, Variable) else T.as_tensor_variable(given)
        if isinstance(value.type, TensorType) and value.ndim != variable.ndim:
            raise ValueError(f"{variable} has {variable.ndim} axes, but its entry in {what} has {value.ndim}.")
        pairs.append((variable, value))
    return pairs


def _disconnected(variable: Variable, message: str, policy: str, substitute: str) -> Variable | None:
    """Report a variable that has no derivative, and give what stands in for one."""
    if policy == "raise":
        raise DisconnectedInputError(located(message, variable.origin))
    if policy == "warn":
        warnings.warn(message, SymclWarning, stacklevel=4)
    zeros = derived_from(zero_gradient(variable), variable)
    return {"zero": zeros, "none": None, "disconnected": disconnected_type()}[substitute]


def _gradients(
    seeds: list[tuple[Variable, Variable]],
    wrt: Variables,
    consider_constant: Constants,
    disconnected_inputs: str,
    known: Sequence[Variable] = (),
    return_disconnected: str = "zero",
    null_gradients: str = "raise",
) -> list[Variable | None]:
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
            message = (
                f"The cost does not depend on the values of {variable}, so it has no gradient with respect to it. "
                "To get zeros, pass disconnected_inputs='ignore'."
            )
            results[position] = _disconnected(variable, message, policy, substitute)
        elif null_gradients == "raise":
            _refuse_null(result, variable)
    return results


def _refuse_null(gradient: Variable | None, variable: Variable) -> None:
    if gradient is not None and isinstance(gradient.type, NullType):
        raise NullTypeGradError(f"The derivative for {variable} cannot be taken. {gradient.type.why_null}")


@overload
def grad(cost: Variable | None, wrt: Variable, **options: Unpack[_GradOptions]) -> Variable: ...
@overload
def grad(cost: Variable | None, wrt: list[_V], **options: Unpack[_GradOptions]) -> list[Variable]: ...
@overload
def grad(cost: Variable | None, wrt: tuple[Variable, ...], **options: Unpack[_GradOptions]) -> tuple[Variable, ...]: ...
@overload
def grad(
    cost: Variable | None,
    wrt: Variables,
    consider_constant: Constants = ...,
    disconnected_inputs: Policy = ...,
    add_names: bool = ...,
    known_grads: Mapping[_V, TensorLike] | None = ...,
    return_disconnected: Substitute = ...,
    null_gradients: Literal["raise", "return"] = ...,
) -> Any: ...
def grad(
    cost: Variable | None,
    wrt: Variables,
    consider_constant: Constants = None,
    disconnected_inputs: Policy = "raise",
    add_names: bool = True,
    known_grads: Mapping[_V, TensorLike] | None = None,
    return_disconnected: Substitute = "zero",
    null_gradients: Literal["raise", "return"] = "raise",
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
    seeds = _paired(known, list(known_grads.values()) if known_grads else [], "known_grads")
    if cost is not None:
        if not isinstance(cost, Variable) or not isinstance(cost.type, TensorType):
            raise TypeError(f"The cost must be a symbolic scalar, but got {cost!r:.80}.")
        if cost.ndim:
            message = f"The cost must be a scalar, but it is a {cost.type}. Use its sum() or mean(), or jacobian."
            raise TypeError(located(message, cost.origin))
        if cost not in set(known):
            seeds.append((cost, constant(1, gradient_type(cost).dtype)))
    results = _gradients(seeds, wrt, consider_constant, disconnected_inputs, known, return_disconnected, null_gradients)
    if add_names and cost is not None and cost.name:
        given = {gradient for _, gradient in seeds}
        for variable, result in zip(_listed(wrt), results):
            if variable.name and result is not None and result.name is None and result not in given:
                result.name = f"(d{cost.name}/d{variable.name})"
    return _packed_like(wrt, results)


@overload
def Lop(f: Variables, wrt: Variable, eval_points: Directions, **options: Unpack[_DerivativeOptions]) -> Variable: ...
@overload
def Lop(
    f: Variables, wrt: list[_V], eval_points: Directions, **options: Unpack[_DerivativeOptions]
) -> list[Variable]: ...
@overload
def Lop(
    f: Variables, wrt: tuple[Variable, ...], eval_points: Directions, **options: Unpack[_DerivativeOptions]
) -> tuple[Variable, ...]: ...
@overload
def Lop(
    f: Variables,
    wrt: Variables,
    eval_points: Directions,
    consider_constant: Constants = ...,
    disconnected_inputs: Policy = ...,
) -> Any: ...
def Lop(
    f: Variables,
    wrt: Variables,
    eval_points: Directions,
    consider_constant: Constants = None,
    disconnected_inputs: Policy = "raise",
) -> Any:
    """The vector-Jacobian product of `eval_points`, shaped like `f`, with `f`: one result for each of `wrt`."""
    seeds = _paired(_variables(_listed(f), "f"), _listed(eval_points), "eval_points")
    return _packed_like(wrt, _gradients(seeds, wrt, consider_constant, disconnected_inputs))


@overload
def Rop(f: Variable, wrt: Variables, eval_points: Directions, disconnected_outputs: Policy = ...) -> Variable: ...
@overload
def Rop(f: list[_V], wrt: Variables, eval_points: Directions, disconnected_outputs: Policy = ...) -> list[Variable]: ...
@overload
def Rop(
    f: tuple[Variable, ...], wrt: Variables, eval_points: Directions, disconnected_outputs: Policy = ...
) -> tuple[Variable, ...]: ...
@overload
def Rop(
    f: Variables,
    wrt: Variables,
    eval_points: Directions,
    disconnected_outputs: Policy = ...,
    return_disconnected: Substitute = ...,
) -> Any: ...
def Rop(
    f: Variables,
    wrt: Variables,
    eval_points: Directions,
    disconnected_outputs: Policy = "raise",
    return_disconnected: Substitute = "zero",
) -> Any:
    """The Jacobian-vector product of `f` with `eval_points`, shaped like `wrt`: one result for each of `f`."""
    policy = _choice("disconnected_outputs", disconnected_outputs, "raise", "warn", "ignore")
    substitute = _choice("return_disconnected", return_disconnected, "zero", "None", "Disconnected")
    outputs, variables = _variables(_listed(f), "f"), _variables(_listed(wrt), "wrt")
    directions = [direction for _, direction in _paired(variables, _listed(eval_points), "eval_points")]
    # Lop is linear in its vector, so its gradient with respect to that vector, taken anywhere, is its transpose.
    probes = [GradientModifier("zero")(zero_gradient(output)) for output in outputs]
    backward = backpropagate(zip(outputs, probes), variables)
    for gradient, variable in zip(backward, variables):
        _refuse_null(gradient, variable)
    results = backpropagate([(g, v) for g, v in zip(backward, directions) if g is not None], probes, probes)
    for position, (output, result) in enumerate(zip(outputs, results)):
        _refuse_null(result, output)
        if result is not None:
            continue
        if not referenced_variables([output]).isdisjoint(variables):
            results[position] = zero_gradient(output)  # it comes from wrt, but through a shape or a step function
        else:
            message = f"{output} does not depend on wrt. For zeros, pass disconnected_outputs='ignore'."
            results[position] = _disconnected(output, message, policy, substitute)
    for output, result in zip(outputs, results):
        if result is not None and result not in directions:
            derived_from(result, output, *directions)
    return _packed_like(f, results)


@overload
def jacobian(expression: Variable, wrt: Variable, **options: Unpack[_DerivativeOptions]) -> Variable: ...
@overload
def jacobian(expression: Variable, wrt: list[_V], **options: Unpack[_DerivativeOptions]) -> list[Variable]: ...
@overload
def jacobian(
    expression: Variable, wrt: tuple[Variable, ...], **options: Unpack[_DerivativeOptions]
) -> tuple[Variable, ...]: ...
@overload
def jacobian(
    expression: Variable, wrt: Variables, consider_constant: Constants = ..., disconnected_inputs: Policy = ...
) -> Any: ...
def jacobian(
    expression: Variable,
    wrt: Variables,
    consider_constant: Constants = None,
    disconnected_inputs: Policy = "raise",
) -> Any:
    """The gradient of each element of `expression`: an array with its axes first, then those of `wrt`."""
    if not isinstance(expression, Variable):
        raise TypeError(f"jacobian needs a symbolic variable, but got {expression!r:.80}.")
    if expression.ndim == 0:
        return grad(expression, wrt, consider_constant, disconnected_inputs)
    elements, position = expression.flatten(), T.lscalar()
    position.tag.test_value = 0
    rows = grad(elements[position], _listed(wrt), consider_constant, disconnected_inputs)
    if not rows:
        return _packed_like(wrt, [])
    stacked, _ = scan(lambda i: replace(rows, {position: i}), sequences=T.arange(elements.shape[0]), return_list=True)
    if expression.ndim > 1:
        stacked = [matrix.reshape([*expression.shape, *list(matrix.shape)[1:]]) for matrix in stacked]
    return _packed_like(wrt, list(stacked))


@overload
def hessian(cost: Variable, wrt: Variable, **options: Unpack[_DerivativeOptions]) -> Variable: ...
@overload
def hessian(cost: Variable, wrt: list[_V], **options: Unpack[_DerivativeOptions]) -> list[Variable]: ...
@overload
def hessian(
    cost: Variable, wrt: tuple[Variable, ...], **options: Unpack[_DerivativeOptions]
) -> tuple[Variable, ...]: ...
@overload
def hessian(
    cost: Variable, wrt: Variables, consider_constant: Constants = ..., disconnected_inputs: Policy = ...
) -> Any: ...
def hessian(
    cost: Variable,
    wrt: Variables,
    consider_constant: Constants = None,
    disconnected_inputs: Policy = "raise",
) -> Any:
    """The second derivatives of a scalar cost with respect to a variable, or to each of several on its own."""
    constants = _constants(consider_constant)
    gradients = grad(cost, _listed(wrt), constants, disconnected_inputs)
    return _packed_like(wrt, [jacobian(g, x, constants, "ignore") for g, x in zip(gradients, _listed(wrt))])


@overload
def subgraph_grad(
    wrt: Sequence[Variable],
    end: Sequence[Variable],
    start: Mapping[_V, Variable] | None = ...,
    cost: Variable | None = ...,
    details: Literal[False] = ...,
) -> tuple[list[Variable], list[Variable]]: ...
@overload
def subgraph_grad(
    wrt: Sequence[Variable],
    end: Sequence[Variable],
    start: Mapping[_V, Variable] | None = ...,
    cost: Variable | None = ...,
    details: bool = ...,
) -> tuple[list[Variable] | None, ...]: ...
def subgraph_grad(
    wrt: Sequence[Variable],
    end: Sequence[Variable],
    start: Mapping[_V, Variable] | None = None,
    cost: Variable | None = None,
    details: bool = False,
) -> tuple[list[Variable] | None, ...]:
    """One segment of a backward pass, from `cost` and the gradients in `start` as far as `end`.

    It returns the gradients of `wrt` and those of `end`, which can start the next segment. With `details`, two more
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


def zero_grad(x: TensorLike) -> Variable:
    """`x`, with a gradient of zero."""
    return GradientModifier("zero")(T.as_tensor_variable(x))


def consider_constant(x: TensorLike) -> Variable:
    """Theano's older name of `zero_grad`."""
    return zero_grad(x)


def disconnected_grad(x: TensorLike) -> Variable:
    """`x`, treated by `grad` as if it depended on nothing."""
    return GradientModifier("disconnected")(T.as_tensor_variable(x))


def undefined_grad(x: TensorLike) -> Variable:
    """`x`, through which asking for a gradient raises `NullTypeGradError`."""
    return GradientModifier("undefined", ("It passes through undefined_grad.",))(T.as_tensor_variable(x))


def _number(value: object, what: str) -> float:
    value = value.data[()] if isinstance(value, Constant) else value[()] if isinstance(value, np.ndarray) else value
    if not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, but got {value!r:.80}.")
    return float(value)


def grad_clip(x: TensorLike, lower_bound: float, upper_bound: float) -> Variable:
    """`x`, with each element of its gradient clipped to the bounds."""
    bounds = _number(lower_bound, "lower_bound"), _number(upper_bound, "upper_bound")
    if not bounds[0] <= bounds[1]:
        raise ValueError(f"grad_clip needs lower_bound <= upper_bound, but got {lower_bound} and {upper_bound}.")
    return GradientModifier("clip", bounds)(T.as_tensor_variable(x))


def grad_scale(x: TensorLike, multiplier: float) -> Variable:
    """`x`, with its gradient multiplied by a number."""
    return GradientModifier("scale", (_number(multiplier, "multiplier"),))(T.as_tensor_variable(x))


def grad_undefined(op: Op, x_pos: int, x: Variable, comment: str = "") -> Variable:
    """What an operation's `grad` returns for an input that has no derivative."""
    return NullType(f"The gradient of {op} is undefined for input {x_pos} ({x}). {comment}".strip())()


def grad_not_implemented(op: Op, x_pos: int, x: Variable, comment: str = "") -> Variable:
    """What an operation's `grad` returns for an input whose derivative nobody has written."""
    return NullType(f"The gradient of {op} is not implemented for input {x_pos} ({x}). {comment}".strip())()


@without_test_values()
def verify_grad(
    fun: Callable[..., Variable | Sequence[Variable]],
    pt: Sequence[ArrayLike],
    n_tests: int = 2,
    rng: np.random.Generator | np.random.RandomState | None = None,
    eps: float | None = None,
    out_type: DTypeLike | None = None,
    abs_tol: float | None = None,
    rel_tol: float | None = None,
    mode: Mode | str | None = None,
    cast_to_output_type: bool = False,
    no_debug_ref: bool = True,
) -> None:
    """Raise `GradientError` unless the gradient of `fun` at the float arrays `pt` agrees with central differences.

    `fun` takes one variable for each array and returns a variable or a list of them. Each of the `n_tests` weighs the
    outputs with new random numbers from `rng` (a NumPy generator of either kind; by default a seeded one).

    An element fails if it is not finite, or if its error exceeds both `abs_tol` and `rel_tol`. These and the step `eps`
    default to suit the least precise dtype among the inputs, the outputs and `out_type`. One function is compiled, in
    `mode`. `cast_to_output_type` and `no_debug_ref` are accepted for Theano's sake and change nothing.
    """
    points = checked_points(pt)
    if n_tests < 1 or not (eps is None or eps > 0):
        raise ValueError(f"verify_grad needs a positive n_tests and eps, but got {n_tests} and {eps}.")
    inputs = [TensorType(p.dtype, [n == 1 for n in p.shape])(f"input {i}") for i, p in enumerate(points)]
    made = fun(*inputs)
    outputs = _listed(made)
    if not outputs or not all(isinstance(output, Variable) for output in outputs):
        raise TypeError(f"verify_grad needs a function that returns symbolic variables, but got {made!r:.80}.")
    dtypes = {x.dtype for x in inputs + outputs} | ({np.dtype(out_type).name} if out_type else set())
    step, tolerance = default_step_and_tolerance(dtypes)
    tolerances = (tolerance if abs_tol is None else abs_tol, tolerance if rel_tol is None else rel_tol)

    run = _outputs_and_gradients(inputs, outputs, mode)
    rng = np.random.default_rng(0) if rng is None else rng
    pools = [rng.uniform(0.5, 1.5, (len(outputs), _POOL_SIZE)).astype("float32") for _ in range(n_tests)]
    symbolic = [run(*points, pool)[len(outputs) :] for pool in pools]
    for position in range(len(points)):
        numeric = central_differences(
            lambda *at: run(*at, pools[0])[: len(outputs)], points, position, eps or step, pools
        )
        for gradients, estimate in zip(symbolic, numeric):
            assert_agreement(position, gradients[position], estimate, *tolerances)


def _outputs_and_gradients(
    inputs: list[Variable], outputs: list[Variable], mode: Mode | str | None
) -> Callable[..., list[Array]]:
    """A function of the inputs and a pool of weights that gives the outputs, then the gradients of their weighted sum.

    Weights are dealt out from the pool in turn, because the outputs' shapes are not known before the first call.
    """
    pool = T.fmatrix("weights")
    weights = [pool[i][T.arange(y.size) % _POOL_SIZE].reshape(y.shape, y.ndim) for i, y in enumerate(outputs)]
    gradients = Lop(outputs, inputs, weights, disconnected_inputs="ignore")
    return function([*inputs, pool], outputs + gradients, mode=mode, on_unused_input="ignore", no_default_updates=True)

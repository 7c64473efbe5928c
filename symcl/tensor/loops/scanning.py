"""The tracer behind `scan`, which calls a step function once and closes what it built into a `Loop`."""

from collections.abc import Collection, Sequence
from contextvars import ContextVar
from numbers import Integral
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from symcl.configuration import config
from symcl.errors import MissingInputError
from symcl.graph.core import Apply, Constant, Op, SharedVariable, Variable
from symcl.graph.interpreter.test_values import get_test_value, without_test_values
from symcl.graph.ops.control import Loop, Subgraph, check_nesting, row_type
from symcl.graph.ops.views import rebroadcast
from symcl.graph.traversal import ancestors, leaves, replace
from symcl.tensor.conversion import as_tensor_variable
from symcl.tensor.loops.arguments import (
    OneOutputStep,
    OrderedUpdates,
    RecurrentOutput,
    ScanInputs,
    SeveralOutputsStep,
    StepFunction,
    StepResults,
    as_list,
    read_outputs_info,
    read_results,
    read_sequences,
    read_steps,
)
from symcl.tensor.typing import IntLike, TensorLike

_tracing_depth = ContextVar("tracing_depth", default=0)


@overload
def scan(
    fn: OneOutputStep,
    sequences: ScanInputs = None,
    outputs_info: ScanInputs = None,
    non_sequences: TensorLike | None = None,
    n_steps: IntLike | None = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: object = None,
    name: str | None = None,
    profile: object = False,
    allow_gc: bool | None = None,
    strict: bool = False,
    return_list: Literal[False] = False,
) -> tuple[Variable, OrderedUpdates]: ...
@overload
def scan(
    fn: SeveralOutputsStep,
    sequences: ScanInputs = None,
    outputs_info: ScanInputs = None,
    non_sequences: TensorLike | None = None,
    n_steps: IntLike | None = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: object = None,
    name: str | None = None,
    profile: object = False,
    allow_gc: bool | None = None,
    strict: bool = False,
    return_list: bool = False,
) -> tuple[list[Variable], OrderedUpdates]: ...
@overload
def scan(
    fn: StepFunction,
    sequences: ScanInputs = None,
    outputs_info: ScanInputs = None,
    non_sequences: TensorLike | None = None,
    n_steps: IntLike | None = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: object = None,
    name: str | None = None,
    profile: object = False,
    allow_gc: bool | None = None,
    strict: bool = False,
    *,
    return_list: Literal[True],
) -> tuple[list[Variable], OrderedUpdates]: ...
@overload
def scan(
    fn: StepFunction,
    sequences: ScanInputs = None,
    outputs_info: ScanInputs = None,
    non_sequences: TensorLike | None = None,
    n_steps: IntLike | None = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: object = None,
    name: str | None = None,
    profile: object = False,
    allow_gc: bool | None = None,
    strict: bool = False,
    return_list: bool = False,
) -> tuple[Any, OrderedUpdates]: ...
def scan(
    fn: StepFunction,
    sequences: ScanInputs = None,
    outputs_info: ScanInputs = None,
    non_sequences: TensorLike | None = None,
    n_steps: IntLike | None = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: object = None,
    name: str | None = None,
    profile: object = False,
    allow_gc: bool | None = None,
    strict: bool = False,
    return_list: bool = False,
) -> tuple[Any, OrderedUpdates]:
    """A loop that applies `fn` at each step. Returns its outputs, with one row for each step, and its updates.

    `fn` is called once, with symbolic arguments: a row of each sequence, the earlier values of each output that has an
    initial value, then the non-sequences. It returns its outputs, optionally a dict of updates to shared variables,
    and optionally `until(condition)`.

    Args:
        sequences: Arrays to step through along axis 0. `dict(input=x, taps=[-1, 0])` passes `x[t - 1]` and `x[t]`.
        outputs_info: For each output, its initial value, or None if it is not fed back.
            `dict(initial=x, taps=[-2, -1])` passes the last two values, which start as `x[0]` and `x[1]`.
        non_sequences: Values that are the same at each step.
        n_steps: The number of steps, or with `until` the most. By default, the length of the shortest sequence.
        truncate_gradient: If not -1, gradients pass through only this many of the last steps.
        go_backwards: Read each sequence from its end. The outputs stay in the order of the steps.
        strict: Refuse shared variables that `fn` reads without their being among the non-sequences.
        return_list: Give a list even for one output or none.

    `mode`, `name`, `profile` and `allow_gc` are accepted and have no effect: the loop is compiled with its function.
    """
    loop = trace_loop(fn, sequences, outputs_info, non_sequences, n_steps, truncate_gradient, go_backwards, strict)
    return loop.histories if return_list else unwrapped(loop.histories), loop.updates


def unwrapped(outputs: list[Variable]) -> Variable | list[Variable] | None:
    """None for no outputs, and a lone output without its list."""
    return outputs if len(outputs) > 1 else outputs[0] if outputs else None


class TracedLoop(NamedTuple):
    """A loop's results: each output's rows, its last value if it is fed back, and the shared variables' last values."""

    histories: list[Variable]
    finals: list[Variable | None]
    updates: OrderedUpdates
    may_stop_early: bool


class _Carry(NamedTuple):
    """A loop-carried value: before the loop, at the start of a step, and at its end."""

    initial: Variable
    current: Variable
    following: Variable


def trace_loop(
    fn: StepFunction,
    sequences: ScanInputs,
    outputs_info: ScanInputs,
    non_sequences: TensorLike | None,
    n_steps: IntLike | None = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    strict: bool = False,
) -> TracedLoop:
    """Build the loop that the arguments of `scan` describe."""
    if not isinstance(truncate_gradient, Integral) or truncate_gradient < -1:
        raise ValueError(f"truncate_gradient must be -1 or a number of steps, but got {truncate_gradient!r}.")
    arrays, fed_back = read_sequences(sequences, go_backwards), read_outputs_info(outputs_info)
    steps, passed = read_steps(n_steps, arrays), [as_tensor_variable(x) for x in as_list(non_sequences)]
    rows = [_placeholder(x, is_row=True) for x in arrays]
    pasts = [[_placeholder(x) for x in entry.past] if entry else [] for entry in fed_back]
    tapped = [past[-1 - tap] for entry, past in zip(fed_back, pasts, strict=True) if entry for tap in entry.taps]

    first_serial = Apply(Op(), [], []).serial
    step = read_results(_traced(fn, *rows, *tapped, *passed))
    if fed_back and len(fed_back) != len(step.outputs):
        raise ValueError(
            f"The step function returned {len(step.outputs)} outputs, but outputs_info has {len(fed_back)} entries. "
            "Give None for each output that is not fed back."
        )

    with without_test_values():
        states: list[_Carry] = []
        newest: dict[int, int] = {}  # the position of an output -> that of the state with its last value
        for position, (entry, past) in enumerate(zip(fed_back, pasts, strict=True)):
            if entry:
                newest[position] = len(states)
                following = _fed_back_value(step.outputs[position], entry, position)
                states += map(_Carry, entry.past, past, [following, *past])
        barriers = [x for x in passed if x.owner]
        updated = _shared_states(step, barriers)
        states += updated
        if strict:
            _refuse_unlisted(_results(step, states), passed, step.updates)
        body, fixed = _close_body(rows, states, _results(step, states), barriers, first_serial)

    op = Loop(
        body, len(rows), len(states), len(step.outputs), step.condition is not None, truncate=int(truncate_gradient)
    )
    finals, histories = op.split_outputs(op(steps, *arrays, *(s.initial for s in states), *fixed, return_list=True))
    updates = OrderedUpdates(zip(step.updates, finals[len(states) - len(updated) :], strict=True))
    placeholders = {*rows, *(x for past in pasts for x in past)}
    for shared, final in updates.items():
        # A default update that reads a step's arguments means nothing outside the loop.
        default = getattr(shared, "default_update", None)
        if isinstance(default, Variable) and not placeholders.isdisjoint(leaves([default])):
            shared.default_update = final
    last_values = [finals[newest[i]] if i in newest else None for i in range(len(histories))]
    return TracedLoop(histories, last_values, updates, op.until)


def _traced(fn: StepFunction, *arguments: Variable) -> object:
    """What the step function returns. Scans within it are counted on the way in, before Python's stack runs out."""
    token = _tracing_depth.set(_tracing_depth.get() + 1)
    try:
        check_nesting(_tracing_depth.get())
        return fn(*arguments)
    finally:
        _tracing_depth.reset(token)


def _placeholder(x: Variable, is_row: bool = False) -> Variable:
    """What the step function gets in place of `x`, or of one of its rows."""
    placeholder = row_type(x)(x.name and f"{x.name}[t]") if is_row else x.type(x.name)
    if config.compute_test_value != "off" and (isinstance(x, Constant | SharedVariable) or "test_value" in vars(x.tag)):
        value = get_test_value(x)
        if is_row:
            value = value[0] if len(value) else np.zeros(value.shape[1:], value.dtype)
        placeholder.tag.test_value = value
    return placeholder


def _fed_back_value(output: Variable, entry: RecurrentOutput, position: int) -> Variable:
    initial = entry.past[0]
    if output.dtype != initial.dtype:
        raise ValueError(
            f"Output {position} of scan starts as {initial.dtype}, but the step function returns {output.dtype}. "
            f"Cast one to match the other, as in T.cast(initial, {output.dtype!r})."
        )
    if output.ndim != initial.ndim:
        rows = "" if entry.taps == [-1] else f" With the taps {entry.taps}, the initial value holds one row per step."
        raise ValueError(
            f"Output {position} of scan starts with {initial.ndim} axes, but the step function returns "
            f"{output.ndim}. Give the initial value the shape of one step's result.{rows}"
        )
    return rebroadcast(output, initial.broadcastable)


def _results(step: StepResults, states: Sequence[_Carry]) -> list[Variable]:
    """The body's outputs."""
    return [state.following for state in states] + step.outputs + as_list(step.condition)


def _shared_states(step: StepResults, barriers: Collection[Variable]) -> list[_Carry]:
    """A state for each shared variable that a step updates. Default updates are added to the step's own."""
    states: list[_Carry] = []
    unsearched = _results(step, [])
    while True:
        for x in leaves(unsearched, barriers):
            if isinstance(x, SharedVariable) and (default := getattr(x, "default_update", None)) is not None:
                step.updates.setdefault(x, default)
        added = [_shared_state(*update) for update in list(step.updates.items())[len(states) :]]
        if not added:
            return states
        states += added
        unsearched = [state.following for state in added]


def _shared_state(shared: SharedVariable, update: TensorLike) -> _Carry:
    value = as_tensor_variable(update)
    if (value.dtype, value.ndim) != (shared.dtype, shared.ndim):
        raise TypeError(
            f"The update of {shared} must be a {shared.type}, but the step function gives a {value.type}. "
            "Cast or reshape it to match."
        )
    return _Carry(shared, shared, rebroadcast(value, shared.broadcastable))


def _refuse_unlisted(results: list[Variable], passed: list[Variable], updates: OrderedUpdates) -> None:
    for x in leaves(results, passed):
        if isinstance(x, SharedVariable) and x not in updates and x not in set(passed):
            raise MissingInputError(
                f"The step function reads the shared variable {x}, and strict=True. Add it to non_sequences."
            )


def _close_body(
    rows: list[Variable], states: list[_Carry], results: list[Variable], barriers: list[Variable], first_serial: int
) -> tuple[Subgraph, list[Variable]]:
    """The body, and the outer variables that it reads.

    What was built before the step function ran stays outside, where `grad` and `givens` can find it, unless it
    depends on a shared variable that the steps update.
    """
    changing = rows + [state.current for state in states]
    varying, outer, blocked = set(changing), set(), set(barriers)
    for x in ancestors(results, blocked):
        if x.owner and x not in blocked and not varying.isdisjoint(x.owner.inputs):
            varying.add(x)
        elif x not in varying and (x.owner is None or x.owner.serial < first_serial):
            outer.add(x)
    fixed = [x for x in leaves(results, outer) if x in outer and not isinstance(x, Constant)]
    inner = {x: x.type(x.name) for x in changing + fixed}
    return Subgraph(tuple(inner.values()), tuple(replace(results, inner))), fixed

"""Backpropagation through time: a copy of the loop that records its states, then a loop that runs in reverse.

The second loop recomputes each step from the recorded state. Rewrites later merge the copy with the original and
replace that work by reads. Both are plain loops, so the result can be differentiated again.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

from symcl.graph.analysis.connectivity import active_variables, loop_connection_pattern
from symcl.graph.autodiff.zeros import zero_gradient
from symcl.graph.constants import as_size
from symcl.graph.core import Apply, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.control import row_type
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.loop_builder import CarriedState, LoopBuilder
from symcl.graph.ops.modifiers import is_null
from symcl.graph.ops.slicing import take_slices, write_slices
from symcl.graph.ops.views import Extent

# `backpropagate(seeds, wrt)`, which differentiates the body and so comes back here for a nested loop.
Backpropagate: TypeAlias = Callable[[list[tuple[Variable, Variable]], list[Variable]], list[Variable | None]]


def _active_states(
    loop: LoopBuilder, grad_outputs: Sequence[Variable | None], wanted: list[Variable]
) -> list[Variable]:
    """The states that lie between a wanted input and an output with a gradient."""
    active = set(wanted)
    while True:
        reached = active_variables(loop.outputs, active)
        added = {x for x, state in loop.states.items() if state.next_value in reached} - active
        if not added:
            break
        active |= added
    pattern = dict(zip(loop.inputs, loop_connection_pattern(loop.op)[1:], strict=True))
    return [
        x
        for x in loop.states
        if x in active
        and is_float(x.dtype)
        and any(flag and gradient is not None for flag, gradient in zip(pattern[x], grad_outputs, strict=True))
    ]


def loop_gradients(
    node: Apply, grad_outputs: Sequence[Variable | None], needs_input_grad: Sequence[bool], backpropagate: Backpropagate
) -> list[Variable | None]:
    """The gradient of each wanted input of a `Loop` node. None stands for zero."""
    loop = LoopBuilder.of(node)
    op = loop.op
    wanted = [x for x, flag in zip(loop.inputs, needs_input_grad[1:], strict=True) if flag]
    active_states = _active_states(loop, grad_outputs, wanted)
    grad_finals, grad_histories = op.split_outputs(grad_outputs)

    recorder = dataclasses.replace(loop, collected=list(loop.states) or loop.collected)
    recorded = recorder.build()[1]
    steps = Extent(0)(next(iter(recorded.values()))) if op.until else loop.steps
    reverse_op = dataclasses.replace(op, until=False, backwards=not op.backwards, truncate=-1, is_gradient=True)
    sequences = loop.sequences | {x: recorded[x] for x in loop.states}
    reverse = LoopBuilder(reverse_op, steps, sequences, {}, dict(loop.fixed), [])

    grad_states = {x: x.type() for x in active_states}
    seeds = [(loop.states[x].next_value, grad_states[x]) for x in active_states]
    for x, gradient in zip(loop.collected, grad_histories, strict=True):
        if gradient is not None:
            seeds.append((x, row_type(gradient)()))
            reverse.sequences[seeds[-1][1]] = gradient
    wrt = active_states + [x for x in wanted if x not in loop.states]
    step_gradients = dict(zip(wrt, backpropagate(seeds, wrt), strict=True))
    if nulls := [step_gradients[x] for x in active_states if is_null(step_gradients[x])]:
        return [nulls[0]] * len(node.inputs)
    results = {x: gradient for x, gradient in step_gradients.items() if is_null(gradient)}

    for x, last in zip(loop.states, grad_finals, strict=True):
        if x in grad_states:
            first, passed = zero_gradient(loop.states[x].initial) if last is None else last, step_gradients[x]
            reverse.states[grad_states[x]] = CarriedState(first, zero_gradient(x) if passed is None else passed)
    totals: dict[Variable, Variable] = {}
    per_row: dict[Variable, Variable] = {}
    for x, term in step_gradients.items():
        if term is not None and x not in results and x in loop.fixed:
            totals[x] = term.type()
            reverse.states[totals[x]] = CarriedState(zero_gradient(loop.fixed[x]), elementwise("add", totals[x], term))
        elif term is not None and x not in results and x in loop.sequences:
            per_row[x] = term
            reverse.collected.append(term)

    start = None
    if op.truncate >= 0:
        assert not op.backwards, "scan reverses its sequences, not its loop"
        start = elementwise("maximum", steps - as_size(op.truncate), 0)
        reverse.sequences = {x: take_slices(rows, [slice(start, steps)]) for x, rows in reverse.sequences.items()}
        reverse.steps = steps - start

    finals, histories = reverse.build()
    results |= {x: finals[total] for x, total in totals.items()}
    for x, carried in grad_states.items():
        results[x] = finals[carried] if start is None else elementwise("switch", start, 0, finals[carried])
    for x, term in per_row.items():
        sequence, rows = loop.sequences[x], histories[term]
        if start is not None or reverse.rows(sequence) is not sequence:
            rows = write_slices(zero_gradient(sequence), [slice(start, steps)], rows)
        results[x] = rows
    return [None, *(results.get(x) for x in loop.inputs)]

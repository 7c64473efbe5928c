"""The gradient of a loop: a copy that records its states, then a loop that visits the steps in reverse.

The second loop computes each step again from the recorded state. Rewrites later merge the copy with the original and
replace that work by reads. Both are plain loops, so the result can be differentiated again.
"""

import dataclasses
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from symcl.graph.analysis.needs import value_inputs
from symcl.graph.autodiff.reverse import backpropagate, dependents, zero_gradient
from symcl.graph.constants import as_size
from symcl.graph.core import Apply, Primitive, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.control import Loop, row_type
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.loop_parts import LoopParts, State
from symcl.graph.ops.modifiers import is_null
from symcl.graph.ops.slicing import take_slices, write_slices
from symcl.graph.ops.views import Extent

_patterns: WeakKeyDictionary[Loop, list[list[bool]]] = WeakKeyDictionary()


def connection_pattern(op: Loop) -> list[list[bool]]:
    """For each input of the loop, whether each output's values depend on it."""
    if op not in _patterns:
        sources = _sources(op)
        own = [1 << op.sequences + position for position in range(op.states)]
        # With no steps, a final state is the initial one.
        reached = [bit | source for bit, source in zip(own + [0] * op.collected, sources, strict=False)]
        while True:
            grown = list(reached)
            for bit, through_state in zip(own, reached, strict=False):
                grown = [bits | through_state if bits & bit else bits for bits in grown]
            if grown == reached:
                break
            reached = grown
        rows = [[bool(bits >> position & 1) for bits in reached] for position in range(len(op.body.inputs))]
        _patterns[op] = [[False] * len(reached), *rows]
    return _patterns[op]


def _sources(op: Loop) -> list[int]:
    """For each output of one step, the set of inputs that it depends on, with one bit for each."""
    sources = {x: 1 << position for position, x in enumerate(op.body.inputs)}
    for node in op.body.nodes:
        if hasattr(node.op, "connection_pattern"):
            pattern = node.op.connection_pattern(node)
        else:
            sizes = node.op.shape_operands(node) if isinstance(node.op, Primitive) else []
            pattern = [[True] * len(node.outputs)] * (len(value_inputs(node)) - len(sizes))
        for x, flags in zip(node.inputs, pattern, strict=False):
            for output, flag in zip(node.outputs, flags, strict=True):
                sources[output] = sources.get(output, 0) | (sources.get(x, 0) if flag else 0)
    return [sources.get(x, 0) for x in op.body.outputs]


def _carriers(loop: LoopParts, given: Sequence[Variable | None], wanted: list[Variable]) -> list[Variable]:
    """The states that lie between a wanted input and an output with a gradient."""
    active = set(wanted)
    while True:
        reached = dependents(loop.outputs, active)
        added = {x for x, state in loop.states.items() if state.following in reached} - active
        if not added:
            break
        active |= added
    pattern = dict(zip(loop.inputs, connection_pattern(loop.settings)[1:], strict=True))
    return [
        x
        for x in loop.states
        if x in active
        and is_float(x.dtype)
        and any(flag and gradient is not None for flag, gradient in zip(pattern[x], given, strict=True))
    ]


def loop_gradients(node: Apply, given: Sequence[Variable | None], wanted: Sequence[bool]) -> list[Variable | None]:
    """The gradient of each wanted input of a `Loop` node. None stands for zero."""
    loop = LoopParts.of(node)
    op = loop.settings
    asked = [x for x, flag in zip(loop.inputs, wanted[1:], strict=True) if flag]
    carriers = _carriers(loop, given, asked)
    of_finals, of_histories = op.split_outputs(given)

    recorder = dataclasses.replace(loop, collected=list(loop.states) or loop.collected)
    recorded = recorder.build()[1]
    steps = Extent(0)(next(iter(recorded.values()))) if op.until else loop.steps
    settings = dataclasses.replace(op, until=False, backwards=not op.backwards, truncate=-1, is_gradient=True)
    sequences = loop.sequences | {x: recorded[x] for x in loop.states}
    reverse = LoopParts(settings, steps, sequences, {}, dict(loop.fixed), [])

    incoming = {x: x.type() for x in carriers}
    seeds = [(loop.states[x].following, incoming[x]) for x in carriers]
    for x, gradient in zip(loop.collected, of_histories, strict=True):
        if gradient is not None:
            seeds.append((x, row_type(gradient)()))
            reverse.sequences[seeds[-1][1]] = gradient
    wrt = carriers + [x for x in asked if x not in loop.states]
    per_step = dict(zip(wrt, backpropagate(seeds, wrt), strict=True))
    if nulls := [per_step[x] for x in carriers if is_null(per_step[x])]:
        return [nulls[0]] * len(node.inputs)
    results = {x: gradient for x, gradient in per_step.items() if is_null(gradient)}

    for x, last in zip(loop.states, of_finals, strict=True):
        if x in incoming:
            first, passed = zero_gradient(loop.states[x].initial) if last is None else last, per_step[x]
            reverse.states[incoming[x]] = State(first, zero_gradient(x) if passed is None else passed)
    totals: dict[Variable, Variable] = {}
    per_row: dict[Variable, Variable] = {}
    for x, term in per_step.items():
        if term is not None and x not in results and x in loop.fixed:
            totals[x] = term.type()
            reverse.states[totals[x]] = State(zero_gradient(loop.fixed[x]), elementwise("add", totals[x], term))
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
    for x, carried in incoming.items():
        results[x] = finals[carried] if start is None else elementwise("switch", start, 0, finals[carried])
    for x, term in per_row.items():
        sequence, rows = loop.sequences[x], histories[term]
        if start is not None or reverse.rows(sequence) is not sequence:
            rows = write_slices(zero_gradient(sequence), [slice(start, steps)], rows)
        results[x] = rows
    return [None, *(results.get(x) for x in loop.inputs)]

"""Saved activations: a gradient loop reads the matmuls that the forward loop computed, and does not recompute them."""

from symcl.graph.analysis.value_numbering import ValueNumbering
from symcl.graph.core import Apply, Variable
from symcl.graph.ops.indexing import Gather
from symcl.graph.ops.loop_builder import LoopBuilder
from symcl.graph.rewriting.patterns import function_name
from symcl.opt.rewrites.loops.body_analysis import BodyAnalysis
from symcl.opt.rewrites.loops.drivers import Readers, is_pure_loop, rewrite_loops
from symcl.opt.rewrites.loops.merging import input_labels


def reuse_forward_values(outputs: list[Variable]) -> list[Variable]:
    """Each gradient loop reads from a copy of its forward loop that collects more. Merging then joins the copies."""
    return rewrite_loops(outputs, _read_from_forward_loop)


def _read_from_forward_loop(loop: LoopBuilder, readers: Readers) -> list[Variable] | None:
    if not loop.op.is_gradient:
        return None
    new = loop.copy()
    for source in dict.fromkeys(rows.owner for rows in loop.sequences.values()):
        if source is not None and is_pure_loop(source):
            new.sequences |= _recorded_values(new, source)
    return new.results() if len(new.sequences) > len(loop.sequences) else None


def _recorded_values(loop: LoopBuilder, source: Apply) -> dict[Variable, Variable]:
    """The variables of `loop` that are better read from `source`, and their histories."""
    forward, body = LoopBuilder.of(source), BodyAnalysis(loop)
    numbering = ValueNumbering()
    forward_numbers = numbering.of(forward.outputs, input_labels(forward) | {x: x for x in forward.states})
    recorded = dict(zip(forward.op.split_outputs(source.outputs)[1], forward.collected, strict=True))
    # A row of one of the source's histories is the variable that it collected.
    known = {x: forward_numbers[recorded[rows]] for x, rows in loop.sequences.items() if rows in recorded}
    numbers = numbering.of(loop.outputs, input_labels(loop) | {x: x for x in loop.states}, known)
    computed = BodyAnalysis(forward)
    storable = computed.needed & computed.varying - computed.ragged
    by_number = {number: x for x, number in forward_numbers.items() if x in storable}
    equivalents = {x: by_number[number] for x, number in numbers.items() if number in by_number and body.producer(x)}

    worthwhile = {x for x in equivalents if equivalents[x] in forward.collected}
    states = {*forward.states, *(state.next_value for state in forward.states.values())}
    for x in equivalents:
        if _is_row_of(equivalents[x], states):  # that may spare the history of the whole state
            worthwhile.add(x)
        elif x.owner and x.owner.op.is_costly:
            # A sum of matmuls and biases is one array to store instead of several.
            while len(body.readers[x]) == 1 and _is_sum(body.readers[x][0], x, equivalents):
                x = body.readers[x][0].outputs[0]
            worthwhile.add(x)
    chosen = body.frontier(worthwhile, loop.outputs)
    if not chosen:
        return {}
    forward.collected = [equivalents[x] for x in chosen]
    histories = forward.build()[1]
    return {x: histories[equivalents[x]] for x in chosen}


def _is_row_of(x: Variable, arrays: set[Variable]) -> bool:
    if (node := x.owner) is None or not isinstance(node.op, Gather):
        return False
    return node.inputs[0] in arrays and node.inputs[1].ndim == 0


def _is_sum(reader: Apply, x: Variable, equivalents: dict[Variable, Variable]) -> bool:
    return (
        function_name(reader) in ("add", "sub")
        and reader.outputs[0] in equivalents
        and reader.outputs[0].type == x.type
    )

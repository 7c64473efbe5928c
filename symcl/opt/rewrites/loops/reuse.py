"""Lets a gradient loop read the products that the forward loop computed, instead of computing them again."""

from symcl.graph.analysis.numbering import Numbering
from symcl.graph.core import Apply, Variable
from symcl.graph.ops.contractions import Contraction, Convolution
from symcl.graph.ops.loop_parts import LoopParts
from symcl.graph.rewriting.patterns import function_name
from symcl.opt.rewrites.loops.merging import input_labels
from symcl.opt.rewrites.loops.steps import StepFacts
from symcl.opt.rewrites.loops.sweeping import Readers, is_plain_loop, sweep


def reuse_forward_values(outputs: list[Variable]) -> list[Variable]:
    """Each gradient loop reads from a copy of its forward loop that collects more. Merging then joins the copies."""
    return sweep(outputs, _read_from_forward_loop)


def _read_from_forward_loop(loop: LoopParts, readers: Readers) -> list[Variable] | None:
    if not loop.settings.is_gradient:
        return None
    new = loop.copy()
    for source in dict.fromkeys(rows.owner for rows in loop.sequences.values()):
        if source is not None and is_plain_loop(source):
            new.sequences |= _recorded_values(new, source)
    return new.results() if len(new.sequences) > len(loop.sequences) else None


def _recorded_values(loop: LoopParts, source: Apply) -> dict[Variable, Variable]:
    """The variables of `loop` that are better read from `source`, and their histories."""
    forward, shape_env = LoopParts.of(source), StepFacts(loop)
    numbering = Numbering()
    theirs = numbering.of(forward.outputs, input_labels(forward) | {x: x for x in forward.states})
    recorded = dict(zip(forward.settings.split_outputs(source.outputs)[1], forward.collected, strict=True))
    # A row of one of the source's histories is the variable that it collected.
    known = {x: theirs[recorded[rows]] for x, rows in loop.sequences.items() if rows in recorded}
    ours = numbering.of(loop.outputs, input_labels(loop) | {x: x for x in loop.states}, known)
    computed = StepFacts(forward)
    storable = computed.needed & computed.varying - computed.ragged
    steady = {number: x for x, number in theirs.items() if x in storable}
    twins = {x: steady[number] for x, number in ours.items() if number in steady and shape_env.producer(x)}

    worthwhile = {x for x in twins if twins[x] in forward.collected}
    for x in twins:
        if x.owner and isinstance(x.owner.op, Contraction | Convolution):
            # A sum of products and biases is one array to store instead of several.
            while len(shape_env.readers[x]) == 1 and _is_sum(shape_env.readers[x][0], x, twins):
                x = shape_env.readers[x][0].outputs[0]
            worthwhile.add(x)
    chosen = shape_env.last_of(worthwhile, loop.outputs)
    if not chosen:
        return {}
    forward.collected = [twins[x] for x in chosen]
    histories = forward.build()[1]
    return {x: histories[twins[x]] for x in chosen}


def _is_sum(reader: Apply, x: Variable, twins: dict[Variable, Variable]) -> bool:
    return function_name(reader) in ("add", "sub") and reader.outputs[0] in twins and reader.outputs[0].type == x.type

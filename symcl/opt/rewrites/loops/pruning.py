"""Dead code elimination for loops, and other rewrites that make a loop carry and store less."""

from symcl.graph.constants import as_size, constant, constant_size
from symcl.graph.core import Apply, Variable
from symcl.graph.ops.control import stacked_type
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.indexing import Gather, Scatter
from symcl.graph.ops.loop_builder import CarriedState, LoopBuilder
from symcl.graph.ops.slicing import take_slices
from symcl.graph.ops.views import Concatenate, Extent, broadcast, extents, filled_like, pad_left, rebroadcast
from symcl.graph.rewriting.engine import conform
from symcl.graph.rewriting.patterns import function_name, is_zero
from symcl.graph.traversal import leaves
from symcl.opt.rewrites.loops.body_analysis import BodyAnalysis
from symcl.opt.rewrites.loops.drivers import Readers


def drop_unused(loop: LoopBuilder, readers: Readers) -> list[Variable | None] | None:
    """Remove the histories that nothing reads, then the states and inputs that nothing needs."""
    body, new = BodyAnalysis(loop), loop.copy()
    final_readers, history_readers = loop.op.split_outputs(readers)
    new.collected = [x for x, reading in zip(loop.collected, history_readers, strict=True) if reading]
    live = {x for x, reading in zip(loop.states, final_readers, strict=True) if reading}
    roots = new.collected + ([] if loop.condition is None else [loop.condition])
    while added := body.needed_for(roots + [loop.states[x].next_value for x in live]) & loop.states.keys() - live:
        live |= added
    for x, state in loop.states.items():
        if x not in live or state.next_value is x:
            new.freeze(x)
    # A row that is read only for its shape would keep a whole history alive.
    shape_only = [x for x in loop.sequences if x not in body.needed]
    for x in shape_only:
        del new.sequences[x]
        new.fixed[x] = body.hoist(x)
    unread = {*loop.sequences, *loop.fixed} - set(leaves(loop.outputs))
    keeps_outputs = len(new.states) + len(set(new.collected)) == len(loop.states) + len(loop.collected)
    if keeps_outputs and not unread and not shape_only:
        return None
    finals, histories = new.build()
    return [*(finals.get(x, state.initial) for x, state in loop.states.items()), *map(histories.get, loop.collected)]


def _reads_last_row(reader: Apply | None) -> bool:
    return reader is not None and reader.op == Gather((0,)) and _is_minus_one(reader.inputs[1])


def _is_minus_one(index: Variable) -> bool:
    return index.ndim == 0 and constant_size(index) == -1


def keep_last_rows(loop: LoopBuilder, readers: Readers) -> list[Variable] | None:
    """Store no history of which only the shape and the last row are read.

    A view that repeats the last value takes its place, so that reading from a loop of no steps is still an error.
    """
    body, new = BodyAnalysis(loop), loop.copy()
    carriers = {state.next_value: x for x, state in loop.states.items()}
    reading: dict[Variable, list[Apply | None]] = {}
    for x, nodes in zip(loop.collected, loop.op.split_outputs(readers)[1], strict=True):
        reading.setdefault(x, []).extend(nodes)
    dropped = []
    for x, nodes in reading.items():
        # With `until`, the number of rows is known only from the history itself.
        values = [n for n in nodes if n is None or not isinstance(n.op, Extent) or (loop.op.until and not n.op.axis)]
        if not nodes or not all(map(_reads_last_row, values)) or (values and loop.op.backwards):
            continue
        if x in carriers or body.has_known_shape(x):
            dropped.append(x)
            if values and x not in carriers:
                carriers[x] = x.type()
                new.states[carriers[x]] = CarriedState(filled_like(body.hoist(x), 0), x)
    if not dropped:
        return None
    new.collected = [x for x in loop.collected if x not in dropped]
    finals, histories = new.build()
    for x in dropped:
        like = loop.states[carriers[x]].initial if carriers.get(x) in loop.states else body.hoist(x)
        last = finals[carriers[x]] if any(map(_reads_last_row, reading[x])) else constant(0, x.dtype)
        histories[x] = rebroadcast(broadcast(last, [loop.steps, *extents(like)]), stacked_type(x).broadcastable)
    return [finals[x] for x in loop.states] + [histories[x] for x in loop.collected]


def _is_last_row_alone(sequence: Variable) -> bool:
    if (node := sequence.owner) is None or node.op != Scatter((0,), add=True):
        return False
    return is_zero(node.inputs[0]) and _is_minus_one(node.inputs[2])


def start_from_last_row(loop: LoopBuilder, readers: Readers) -> list[Variable] | None:
    """Put the gradient of `history[-1]` in a gradient loop's first state, not in a sequence of zeros."""
    sparse = [row for row, sequence in loop.sequences.items() if _is_last_row_alone(sequence)]
    if not (sparse and loop.op.is_gradient and loop.op.backwards):
        return None
    body, sums, initial = BodyAnalysis(loop), {}, {}
    for row in sparse:
        if len(body.readers[row]) != 1 or function_name(add := body.readers[row][0]) != "add":
            continue
        (state,) = (x for x in add.inputs if x is not row)
        is_private = body.readers[state] == [add] and not {state, row} & set(loop.outputs)
        if state in loop.states and state.type == row.type and is_private:
            sequence = loop.sequences[row]
            is_reached = elementwise("eq", loop.steps, Extent(0)(sequence))
            last = elementwise("switch", is_reached, Gather((0,))(sequence, as_size(-1)), constant(0, row.dtype))
            sums[add.outputs[0]] = state
            initial[state] = conform(elementwise("add", loop.states[state].initial, last), state.type)
    new = loop.substituted(sums)
    new.states |= {x: new.states[x]._replace(initial=first) for x, first in initial.items()}
    return new.results() if sums else None


def shift_histories(loop: LoopBuilder, readers: Readers) -> list[Variable] | None:
    """Collect a state after each step instead of before it, so that the kernel that computes it also stores it."""
    # A state that only takes over another's value is copied either way.
    shifted = {x: loop.states[x] for x in loop.collected if x in loop.states and loop.states[x].next_value.owner}
    if not shifted:
        return None
    new = loop.copy()
    new.collected = [shifted[x].next_value if x in shifted else x for x in loop.collected]
    finals, histories = new.build()
    for x, (initial, next_value) in shifted.items():
        pieces, kept = [pad_left(initial, initial.ndim + 1), histories[next_value]], slice(-1)
        if loop.op.backwards:
            pieces, kept = pieces[::-1], slice(1, None)
        histories[x] = take_slices(Concatenate(0)(*pieces), [kept])
    return [*finals.values(), *(histories[x] for x in loop.collected)]

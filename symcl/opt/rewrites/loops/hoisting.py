"""Hoisting: work that needs no state moves to before the loop."""

from symcl.graph.core import Apply, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.indexing import Gather
from symcl.graph.ops.loop_builder import LoopBuilder
from symcl.graph.ops.slicing import SetSlice, Slice
from symcl.graph.ops.views import (
    Broadcast,
    Concatenate,
    DimShuffle,
    Extent,
    Iota,
    MakeVector,
    Rebroadcast,
    Reshape,
)
from symcl.opt.rewrites.loops.batching import Batcher
from symcl.opt.rewrites.loops.body_analysis import BodyAnalysis
from symcl.opt.rewrites.loops.drivers import Readers

# These cost nothing inside a kernel, but would have to be stored if they were hoisted.
VIEWS = (Broadcast, DimShuffle, Extent, Iota, MakeVector, Rebroadcast, Reshape, Slice)
_FUSIBLE = (*VIEWS, Assert, Concatenate, Elemwise, Gather, SetSlice)


def _is_work(node: Apply) -> bool:
    """Whether an invariant node takes a kernel's time. Arithmetic on sizes is the host's."""
    output = node.outputs[0]
    if isinstance(node.op, Elemwise) and all(output.broadcastable) and not is_float(output.dtype):
        return False
    return not isinstance(node.op, VIEWS)


def hoist_invariants(loop: LoopBuilder, readers: Readers) -> list[Variable] | None:
    """Loop-invariant code motion."""
    body, new = BodyAnalysis(loop), loop.copy()
    chosen = {x for node in body.nodes if _is_work(node) for x in node.outputs if body.is_hoistable(x)}
    new.fixed |= {x: body.hoist(x) for x in body.frontier(chosen, loop.outputs)}
    return new.results() if len(new.fixed) > len(loop.fixed) else None


def hoist_sequence_work(loop: LoopBuilder, readers: Readers) -> list[Variable] | None:
    """Do for all rows at once the work on sequences that would take a launch at each step.

    Elementwise work that feeds a state stays, because it fuses into the step for less than storing it would cost.
    """
    if loop.condition is not None:
        return None  # the loop may stop long before the last row
    body, new = BodyAnalysis(loop), loop.copy()
    batcher = Batcher(body)
    whole = {x: batcher.rows(x) for x in loop.collected if batcher.is_available(x)}
    new.collected = [x for x in loop.collected if x not in whole]
    launches = {x for node in body.nodes if not isinstance(node.op, _FUSIBLE) for x in node.outputs}
    hoisted = BodyAnalysis(new).frontier(launches & batcher.batchable, new.outputs)
    if not whole and not hoisted:
        return None
    new.sequences |= {x: batcher.rows(x) for x in hoisted}
    finals, histories = new.build()
    return [*finals.values(), *map((histories | whole).__getitem__, loop.collected)]

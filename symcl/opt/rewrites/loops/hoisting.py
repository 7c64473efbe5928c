"""Moves work that needs no state to before the loop."""

from symcl.graph.core import Apply, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.indexing import Gather
from symcl.graph.ops.loop_parts import LoopParts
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
from symcl.opt.rewrites.loops.steps import StepFacts
from symcl.opt.rewrites.loops.sweeping import Readers

# These cost nothing inside a kernel, but would have to be stored if they were hoisted.
VIEWS = (Broadcast, DimShuffle, Extent, Iota, MakeVector, Rebroadcast, Reshape, Slice)
_FUSIBLE = (*VIEWS, Assert, Concatenate, Elemwise, Gather, SetSlice)


def _is_work(node: Apply) -> bool:
    """Whether an invariant node takes a kernel's time. Arithmetic on sizes is the host's."""
    output = node.outputs[0]
    if isinstance(node.op, Elemwise) and all(output.broadcastable) and not is_float(output.dtype):
        return False
    return not isinstance(node.op, VIEWS)


def hoist_invariants(loop: LoopParts, readers: Readers) -> list[Variable] | None:
    """Compute once what is the same at each step."""
    shape_env, new = StepFacts(loop), loop.copy()
    chosen = {x for node in shape_env.nodes if _is_work(node) for x in node.outputs if shape_env.is_movable(x)}
    new.fixed |= {x: shape_env.outside(x) for x in shape_env.last_of(chosen, loop.outputs)}
    return new.results() if len(new.fixed) > len(loop.fixed) else None


def hoist_sequence_work(loop: LoopParts, readers: Readers) -> list[Variable] | None:
    """Do for all rows at once the work on sequences that would take a launch at each step.

    Elementwise work that feeds a state stays, because it fuses into the step for less than storing it would cost.
    """
    if loop.condition is not None:
        return None  # the loop may stop long before the last row
    shape_env, new = StepFacts(loop), loop.copy()
    batcher = Batcher(shape_env)
    whole = {x: batcher.rows(x) for x in loop.collected if batcher.is_available(x)}
    new.collected = [x for x in loop.collected if x not in whole]
    launches = {x for node in shape_env.nodes if not isinstance(node.op, _FUSIBLE) for x in node.outputs}
    hoisted = StepFacts(new).last_of(launches & batcher.batchable, new.outputs)
    if not whole and not hoisted:
        return None
    new.sequences |= {x: batcher.rows(x) for x in hoisted}
    finals, histories = new.build()
    return [*finals.values(), *map((histories | whole).__getitem__, loop.collected)]

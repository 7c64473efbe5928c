"""Splits a loop in two where that lets a product be done for all steps at once.

The second layer of a recurrent network multiplies the first layer's output by its weights at each step, and a gradient
loop adds a product to each weight's gradient. In a loop of their own, these read sequences, and can be hoisted.
"""

from symcl.graph.core import Apply, Variable
from symcl.graph.ops.contractions import Contraction, Convolution
from symcl.graph.ops.control import stacked_type
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.loop_parts import LoopParts
from symcl.graph.traversal import postorder
from symcl.opt.rewrites.loops.batching import Batcher
from symcl.opt.rewrites.loops.hoisting import VIEWS
from symcl.opt.rewrites.loops.steps import StepFacts
from symcl.opt.rewrites.loops.sums import Total, is_total
from symcl.opt.rewrites.loops.sweeping import Readers


def split_loop(loop: LoopParts, readers: Readers) -> list[Variable] | None:
    """Move one product or total, and all that depends on it, to a second loop."""
    if loop.condition is not None or not (loop.sequences or loop.collected):
        return None  # a loop that stores nothing for each step may be too long for that
    shape_env = StepFacts(loop)
    totals = [x for x in loop.states if loop.settings.is_gradient and is_total(shape_env, x)]
    for target in [node.outputs[0] for node in shape_env.nodes if _is_weighted(shape_env, node)] + totals:
        first, second, cut = _separate(shape_env, target, totals)
        if not cut or not shape_env.ragged.isdisjoint(cut):
            continue
        second.sequences |= {x: stacked_type(x)() for x in cut}  # enough to judge the result by
        if _gains(second, target):
            first.collected += cut
            finals, histories = first.build()
            second.sequences = loop.sequences | {x: histories[x] for x in cut}
            later_finals, later_histories = second.build()
            finals, histories = finals | later_finals, histories | later_histories
            return [finals[x] for x in loop.states] + [histories[x] for x in loop.collected]
    return None


def _is_weighted(shape_env: StepFacts, node: Apply) -> bool:
    """Whether the node multiplies something that depends on a state by an invariant."""
    if not isinstance(node.op, Contraction | Convolution) or node.outputs[0] not in shape_env.needed:
        return False
    return node.outputs[0] in shape_env.stateful and any(map(shape_env.is_movable, node.inputs[:2]))


def _separate(
    shape_env: StepFacts, target: Variable, totals: list[Variable]
) -> tuple[LoopParts, LoopParts, list[Variable]]:
    """The loop without what depends on the target, the loop of only that, and what the first must hand the second."""
    loop = shape_env.loop
    carriers: dict[Variable, list[Variable]] = {}
    for x, state in loop.states.items():
        carriers.setdefault(state.following, []).append(x)
    later = set(
        postorder([target], lambda x: [y for n in shape_env.readers[x] for y in n.outputs] + carriers.get(x, []))
    )
    first, second = loop.copy(), loop.copy()
    for x in loop.states:
        (first if x in later else second).freeze(x)
    first.collected = [x for x in loop.collected if x not in later]
    second.collected = [x for x in loop.collected if x in later]

    # The second loop takes views again, and repeats the terms of other totals, which are as large as their weights.
    carried = [state.following for x, state in first.states.items() if x not in totals]
    computed = shape_env.needed_for(carried + first.collected) | first.states.keys()
    handed = {x for x in computed & shape_env.stateful if not (x.owner and isinstance(x.owner.op, VIEWS))}
    cut = shape_env.last_of(handed, second.outputs)
    second.fixed = {x: value for x, value in second.fixed.items() if x not in cut}
    return first, second, cut


def _gains(second: LoopParts, target: Variable) -> bool:
    """Whether the target can leave the second loop, and took a launch of its own at each step."""
    shape_env = StepFacts(second)
    batcher = Batcher(shape_env)
    if target not in second.states:
        return target in batcher.batchable
    work = [node.op for node in shape_env.nodes if node.outputs[0] in shape_env.needed & shape_env.varying]
    return Total(batcher, target).is_possible() and not all(isinstance(op, (*VIEWS, Elemwise)) for op in work)

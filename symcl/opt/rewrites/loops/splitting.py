"""Loop fission, where it lets a matmul be done for all steps at once.

The second layer of a recurrent network multiplies the first layer's output by its weights at each step, and a gradient
loop adds a matmul to each weight's gradient. In a loop of their own, these read sequences, and can be hoisted.
"""

from symcl.graph.core import Apply, Variable
from symcl.graph.ops.control import stacked_type
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.loop_builder import LoopBuilder
from symcl.graph.traversal import postorder
from symcl.opt.rewrites.loops.accumulators import AccumulatorState, is_accumulator
from symcl.opt.rewrites.loops.batching import Batcher
from symcl.opt.rewrites.loops.body_analysis import BodyAnalysis
from symcl.opt.rewrites.loops.drivers import Readers
from symcl.opt.rewrites.loops.hoisting import VIEWS


def split_loop(loop: LoopBuilder, readers: Readers) -> list[Variable] | None:
    """Move one matmul or accumulator, and all that depends on it, to a second loop."""
    if loop.condition is not None or not (loop.sequences or loop.collected):
        return None  # a loop that stores nothing for each step may be too long for that
    body = BodyAnalysis(loop)
    accumulators = [x for x in loop.states if loop.op.is_gradient and is_accumulator(body, x)]
    for target in [node.outputs[0] for node in body.nodes if _is_weight_matmul(body, node)] + accumulators:
        first, second, cut = _separate(body, target, accumulators)
        if not cut or not body.ragged.isdisjoint(cut):
            continue
        second.sequences |= {x: stacked_type(x)() for x in cut}  # enough to judge the result by
        if _is_profitable(second, target):
            first.collected += cut
            finals, histories = first.build()
            second.sequences = loop.sequences | {x: histories[x] for x in cut}
            later_finals, later_histories = second.build()
            finals, histories = finals | later_finals, histories | later_histories
            return [finals[x] for x in loop.states] + [histories[x] for x in loop.collected]
    return None


def _is_weight_matmul(body: BodyAnalysis, node: Apply) -> bool:
    """Whether the node multiplies something that depends on a state by an invariant."""
    if not node.op.is_costly or node.outputs[0] not in body.needed:
        return False
    return node.outputs[0] in body.stateful and any(map(body.is_hoistable, node.inputs[:2]))


def _separate(
    body: BodyAnalysis, target: Variable, accumulators: list[Variable]
) -> tuple[LoopBuilder, LoopBuilder, list[Variable]]:
    """The loop without what depends on the target, the loop of only that, and what the first must hand the second."""
    loop = body.loop
    carriers: dict[Variable, list[Variable]] = {}
    for x, state in loop.states.items():
        carriers.setdefault(state.next_value, []).append(x)
    later = set(postorder([target], lambda x: [y for n in body.readers[x] for y in n.outputs] + carriers.get(x, [])))
    first, second = loop.copy(), loop.copy()
    for x in loop.states:
        (first if x in later else second).freeze(x)
    first.collected = [x for x in loop.collected if x not in later]
    second.collected = [x for x in loop.collected if x in later]

    # The second loop recomputes views, and the terms of other accumulators, which are as large as their weights.
    carried = [state.next_value for x, state in first.states.items() if x not in accumulators]
    computed = body.needed_for(carried + first.collected) | first.states.keys()
    passed = {x for x in computed & body.stateful if not (x.owner and isinstance(x.owner.op, VIEWS))}
    cut = body.frontier(passed, second.outputs)
    second.fixed = {x: value for x, value in second.fixed.items() if x not in cut}
    return first, second, cut


def _is_profitable(second: LoopBuilder, target: Variable) -> bool:
    """Whether the target can leave the second loop, and took a launch of its own at each step."""
    body = BodyAnalysis(second)
    batcher = Batcher(body)
    if target not in second.states:
        return target in batcher.batchable
    work = [node.op for node in body.nodes if node.outputs[0] in body.needed & body.varying]
    return AccumulatorState(batcher, target).is_possible() and not all(
        isinstance(op, (*VIEWS, Elemwise)) for op in work
    )

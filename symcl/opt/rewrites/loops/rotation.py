"""Loop rotation: a matmul moves from the end of a gradient loop's step to the start of the next one.

Elementwise work fuses into a matmul's epilogue, but not across the end of a step, so this saves a launch.
"""

from symcl.graph.core import Apply, Variable
from symcl.graph.ops.contractions import Contraction
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.loop_builder import CarriedState, LoopBuilder
from symcl.graph.ops.views import filled_like
from symcl.graph.rewriting.patterns import function_name, is_zero
from symcl.opt.rewrites.loops.body_analysis import BodyAnalysis
from symcl.opt.rewrites.loops.drivers import Readers


def rotate_matmuls(loop: LoopBuilder, readers: Readers) -> list[Variable] | None:
    """A state that becomes `x @ weights + rest` is carried as `x` and `rest`. Before the first step, `x` is zero."""
    if not loop.op.is_gradient:
        return None
    body, new = BodyAnalysis(loop), loop.copy()
    replacements: dict[Variable, Variable] = {}
    rotated: dict[Variable, tuple[Apply, Variable, Variable | None]] = {}
    for state, (initial, next_value) in loop.states.items():
        matmul, rest = _last_matmul(body, next_value)
        if matmul is None or (rest is None and not is_zero(initial)):
            continue
        x, weights = matmul.inputs
        del new.states[state]
        operand, addend = x.type(), None
        new.states[operand] = CarriedState(filled_like(body.hoist(x), 0), x)
        if rest is not None:
            new.states[addend := rest.type()] = CarriedState(initial, rest)
        replacements[state] = _matmul_plus(matmul, operand, weights, addend)
        rotated[state] = matmul, operand, addend
    if not rotated:
        return None
    new = new.substituted(replacements)
    finals, histories = new.build()
    for state, (matmul, operand, addend) in rotated.items():
        last = None if addend is None else finals[addend]
        finals[state] = _matmul_plus(matmul, finals[operand], body.hoist(matmul.inputs[1]), last)
    return [finals[x] for x in loop.states] + [histories[x] for x in new.collected]


def _matmul_plus(matmul: Apply, x: Variable, weights: Variable, rest: Variable | None) -> Variable:
    result: Variable = matmul.op(x, weights)
    return result if rest is None else elementwise("add", result, rest)


def _last_matmul(body: BodyAnalysis, next_value: Variable) -> tuple[Apply | None, Variable | None]:
    """The matmul by fixed weights that only this next state needs, and what is added to it."""
    node, outputs = body.producer(next_value), body.loop.outputs
    if node is None or body.readers[next_value] or outputs.count(next_value) > 1:
        return None, None
    candidates: list[tuple[Variable, Variable | None]] = [(next_value, None)]
    if function_name(node) == "add" and all(x.type == next_value.type for x in node.inputs):
        pairs = (node.inputs, node.inputs[::-1])
        candidates = [(x, rest) for x, rest in pairs if len(body.readers[x]) == 1 and x not in outputs]
    for x, rest in candidates:
        if (matmul := body.producer(x)) and isinstance(matmul.op, Contraction):
            operand, weights = matmul.inputs
            if operand in body.stateful and body.has_known_shape(operand) and body.is_hoistable(weights):
                return matmul, rest
    return None, None

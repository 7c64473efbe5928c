"""Moves a product from the end of a gradient loop's step to the start of the next one.

Elementwise work fuses into the product before it, but not across the end of a step, so this saves a launch.
"""

from symcl.graph.autodiff.ifelse import is_zero
from symcl.graph.core import Apply, Variable
from symcl.graph.ops.contractions import Contraction
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.loop_parts import LoopParts, State
from symcl.graph.ops.views import filled_like
from symcl.graph.rewriting.patterns import function_name
from symcl.opt.rewrites.loops.steps import StepFacts
from symcl.opt.rewrites.loops.sweeping import Readers


def rotate_products(loop: LoopParts, readers: Readers) -> list[Variable] | None:
    """A state that becomes `x @ weights + rest` is carried as `x` and `rest`. Before the first step, `x` is zero."""
    if not loop.settings.is_gradient:
        return None
    shape_env, new = StepFacts(loop), loop.copy()
    replacements: dict[Variable, Variable] = {}
    rotated: dict[Variable, tuple[Apply, Variable, Variable | None]] = {}
    for state, (initial, following) in loop.states.items():
        product, rest = _last_product(shape_env, following)
        if product is None or (rest is None and not is_zero(initial)):
            continue
        x, weights = product.inputs
        del new.states[state]
        operand, addend = x.type(), None
        new.states[operand] = State(filled_like(shape_env.outside(x), 0), x)
        if rest is not None:
            new.states[addend := rest.type()] = State(initial, rest)
        replacements[state] = _finished(product, operand, weights, addend)
        rotated[state] = product, operand, addend
    if not rotated:
        return None
    new = new.substituted(replacements)
    finals, histories = new.build()
    for state, (product, operand, addend) in rotated.items():
        last = None if addend is None else finals[addend]
        finals[state] = _finished(product, finals[operand], shape_env.outside(product.inputs[1]), last)
    return [finals[x] for x in loop.states] + [histories[x] for x in new.collected]


def _finished(product: Apply, x: Variable, weights: Variable, rest: Variable | None) -> Variable:
    result: Variable = product.op(x, weights)
    return result if rest is None else elementwise("add", result, rest)


def _last_product(shape_env: StepFacts, following: Variable) -> tuple[Apply | None, Variable | None]:
    """The product by fixed weights that only this next state needs, and what is added to it."""
    node, outputs = shape_env.producer(following), shape_env.loop.outputs
    if node is None or shape_env.readers[following] or outputs.count(following) > 1:
        return None, None
    choices: list[tuple[Variable, Variable | None]] = [(following, None)]
    if function_name(node) == "add" and all(x.type == following.type for x in node.inputs):
        pairs = (node.inputs, node.inputs[::-1])
        choices = [(x, rest) for x, rest in pairs if len(shape_env.readers[x]) == 1 and x not in outputs]
    for x, rest in choices:
        if (product := shape_env.producer(x)) and isinstance(product.op, Contraction):
            operand, weights = product.inputs
            if operand in shape_env.stateful and shape_env.has_known_shape(operand) and shape_env.is_movable(weights):
                return product, rest
    return None, None

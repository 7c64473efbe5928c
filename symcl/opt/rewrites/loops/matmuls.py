"""Makes one product of several in a step, such as those of a recurrent cell with a weight matrix for each gate."""

from collections.abc import Hashable
from functools import partial, reduce

from symcl.graph.constants import as_size
from symcl.graph.core import Apply, Variable
from symcl.graph.ops.contractions import Contraction
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.loop_parts import LoopParts
from symcl.graph.ops.slicing import take_slices
from symcl.graph.ops.views import Concatenate, extents
from symcl.graph.rewriting.patterns import function_name
from symcl.graph.traversal import postorder
from symcl.opt.rewrites.loops.steps import StepFacts
from symcl.opt.rewrites.loops.sweeping import Readers


def join_products(loop: LoopParts, readers: Readers) -> list[Variable] | None:
    """Join one set of products by fixed matrices. The matrices are put side by side once, before the loop."""
    shape_env, new = StepFacts(loop), loop.copy()
    replacements = _with_shared_operand(shape_env, new)
    # Joining inner axes could hide a mismatch between them, which a gradient cannot have.
    if not replacements and loop.settings.is_gradient:
        replacements = _summed(shape_env, new)
    return new.substituted(replacements).results() if replacements else None


def _is_weighted(shape_env: StepFacts, node: Apply | None) -> bool:
    """Whether the node multiplies a varying array by a fixed matrix, over one of its axes."""
    if node is None or not isinstance(node.op, Contraction) or node.outputs[0] not in shape_env.needed:
        return False
    (x, weights), op = node.inputs, node.op
    is_plain = sorted((label in op.left, label in op.result) for label in op.right) == [(False, True), (True, False)]
    return is_plain and x in shape_env.varying and shape_env.is_movable(weights) and not any(weights.broadcastable)


def _joined_weights(shape_env: StepFacts, loop: LoopParts, nodes: list[Apply], axis: int) -> Variable:
    outer = Concatenate(axis)(*(shape_env.outside(node.inputs[1]) for node in nodes))
    inner = outer.type()
    loop.fixed[inner] = outer
    return inner


def _with_shared_operand(shape_env: StepFacts, loop: LoopParts) -> dict[Variable, Variable]:
    """`x @ a` and `x @ b` become slices of `x @ [a b]`."""
    groups: dict[Hashable, list[Apply]] = {}
    for node in shape_env.nodes:
        if _is_weighted(shape_env, node):
            groups.setdefault((node.op, node.inputs[0]), []).append(node)
    nodes = next((group for group in groups.values() if len(group) > 1), None)
    if nodes is None:
        return {}
    op = nodes[0].op
    assert isinstance(op, Contraction)
    axis, label = next((axis, label) for axis, label in enumerate(op.right) if label in op.result)
    product = op(nodes[0].inputs[0], _joined_weights(shape_env, loop, nodes, axis))
    pieces, start = {}, as_size(0)
    for node in nodes:
        stop = start + extents(node.inputs[1])[axis]
        pieces[node.outputs[0]] = take_slices(product, [slice(None)] * op.result.index(label) + [slice(start, stop)])
        start = stop
    return pieces


def _summed(shape_env: StepFacts, loop: LoopParts) -> dict[Variable, Variable]:
    """`x @ a + y @ b` becomes `[x y] @ [a; b]`, wherever the two stand in a longer sum."""
    outputs = set(loop.outputs)

    def is_private(x: Variable) -> bool:
        return len(shape_env.readers[x]) == 1 and x not in outputs

    for root in reversed(shape_env.nodes):
        total = root.outputs[0]
        if function_name(root) != "add" or total not in shape_env.needed:
            continue

        def addends(x: Variable, total: Variable = total) -> list[Variable]:
            node = shape_env.producer(x)
            if node is None or function_name(node) != "add" or not (x is total or is_private(x)):
                return []
            return node.inputs if all(y.type == total.type for y in node.inputs) else []

        terms = [y for x in postorder([total], addends) for y in addends(x) if not addends(y)]
        groups: dict[Hashable, list[Apply]] = {}
        for x in terms:
            if (node := shape_env.producer(x)) and is_private(x) and _is_weighted(shape_env, node):
                groups.setdefault((node.op, node.inputs[0].type), []).append(node)
        for nodes in groups.values():
            op = nodes[0].op
            if len(nodes) > 1 and isinstance(op, Contraction):
                axis, label = next((axis, label) for axis, label in enumerate(op.right) if label in op.left)
                operand = Concatenate(op.left.index(label))(*(node.inputs[0] for node in nodes))
                product = op(operand, _joined_weights(shape_env, loop, nodes, axis))
                rest = [x for x in terms if x.owner not in nodes]
                return {total: reduce(partial(elementwise, "add"), rest, product)}
    return {}

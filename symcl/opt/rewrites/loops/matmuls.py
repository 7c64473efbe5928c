"""Matmul merging: several matmuls in a step become one, such as those of a recurrent cell's gates."""

from collections.abc import Hashable
from functools import partial, reduce

from symcl.graph.constants import as_size
from symcl.graph.core import Apply, Variable
from symcl.graph.ops.contractions import Contraction
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.loop_builder import LoopBuilder
from symcl.graph.ops.slicing import take_slices
from symcl.graph.ops.views import Concatenate, extents
from symcl.graph.rewriting.patterns import function_name
from symcl.graph.traversal import postorder
from symcl.opt.rewrites.loops.body_analysis import BodyAnalysis
from symcl.opt.rewrites.loops.drivers import Readers


def merge_matmuls(loop: LoopBuilder, readers: Readers) -> list[Variable] | None:
    """Merge one set of matmuls by invariant matrices. The matrices are concatenated once, before the loop."""
    body, new = BodyAnalysis(loop), loop.copy()
    replacements = _with_shared_operand(body, new)
    # Concatenating along K could hide a mismatch between them, which a gradient cannot have.
    if not replacements and loop.op.is_gradient:
        replacements = _summed(body, new)
    return new.substituted(replacements).results() if replacements else None


def _is_weight_matmul(body: BodyAnalysis, node: Apply | None) -> bool:
    """Whether the node multiplies a varying array by a fixed matrix, over one of its axes."""
    if node is None or not isinstance(node.op, Contraction) or node.outputs[0] not in body.needed:
        return False
    (x, weights), op = node.inputs, node.op
    is_plain = sorted((label in op.left, label in op.result) for label in op.right) == [(False, True), (True, False)]
    return is_plain and x in body.varying and body.is_hoistable(weights) and not any(weights.broadcastable)


def _concatenated_weights(body: BodyAnalysis, loop: LoopBuilder, nodes: list[Apply], axis: int) -> Variable:
    outer = Concatenate(axis)(*(body.hoist(node.inputs[1]) for node in nodes))
    inner = outer.type()
    loop.fixed[inner] = outer
    return inner


def _with_shared_operand(body: BodyAnalysis, loop: LoopBuilder) -> dict[Variable, Variable]:
    """`x @ a` and `x @ b` become slices of `x @ [a b]`."""
    groups: dict[Hashable, list[Apply]] = {}
    for node in body.nodes:
        if _is_weight_matmul(body, node):
            groups.setdefault((node.op, node.inputs[0]), []).append(node)
    nodes = next((group for group in groups.values() if len(group) > 1), None)
    if nodes is None:
        return {}
    op = nodes[0].op
    assert isinstance(op, Contraction)
    axis, label = next((axis, label) for axis, label in enumerate(op.right) if label in op.result)
    matmul = op(nodes[0].inputs[0], _concatenated_weights(body, loop, nodes, axis))
    pieces, start = {}, as_size(0)
    for node in nodes:
        stop = start + extents(node.inputs[1])[axis]
        pieces[node.outputs[0]] = take_slices(matmul, [slice(None)] * op.result.index(label) + [slice(start, stop)])
        start = stop
    return pieces


def _summed(body: BodyAnalysis, loop: LoopBuilder) -> dict[Variable, Variable]:
    """`x @ a + y @ b` becomes `[x y] @ [a; b]`, wherever the two stand in a longer sum."""
    outputs = set(loop.outputs)

    def has_one_use(x: Variable) -> bool:
        return len(body.readers[x]) == 1 and x not in outputs

    for root in reversed(body.nodes):
        total = root.outputs[0]
        if function_name(root) != "add" or total not in body.needed:
            continue

        def addends(x: Variable, total: Variable = total) -> list[Variable]:
            node = body.producer(x)
            if node is None or function_name(node) != "add" or not (x is total or has_one_use(x)):
                return []
            return node.inputs if all(y.type == total.type for y in node.inputs) else []

        terms = [y for x in postorder([total], addends) for y in addends(x) if not addends(y)]
        groups: dict[Hashable, list[Apply]] = {}
        for x in terms:
            if (node := body.producer(x)) and has_one_use(x) and _is_weight_matmul(body, node):
                groups.setdefault((node.op, node.inputs[0].type), []).append(node)
        for nodes in groups.values():
            op = nodes[0].op
            if len(nodes) > 1 and isinstance(op, Contraction):
                axis, label = next((axis, label) for axis, label in enumerate(op.right) if label in op.left)
                operand = Concatenate(op.left.index(label))(*(node.inputs[0] for node in nodes))
                matmul = op(operand, _concatenated_weights(body, loop, nodes, axis))
                rest = [x for x in terms if x.owner not in nodes]
                return {total: reduce(partial(elementwise, "add"), rest, matmul)}
    return {}

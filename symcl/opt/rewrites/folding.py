"""Constant folding."""

import math

from symcl.graph.core import Apply, Array, Constant, Primitive, Variable
from symcl.graph.interpreter.evaluation import evaluate_node
from symcl.graph.ops.views import Broadcast, Iota
from symcl.graph.rewriting.engine import Rewriter, rule_for
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.source_info import CALL_ERRORS
from symcl.graph.types import TensorType

_SMALL = 256  # elements; a larger result is stored only if an input was at least as large


@rule_for(Primitive)
def fold_constants(node: Apply, graph: Rewriter) -> list[Variable] | None:
    """Replace a node whose inputs are all constants by its values, unless that takes much more memory."""
    constants: dict[Variable, Array] = {}
    for variable in node.inputs:
        if not isinstance(variable, Constant):
            return None
        constants[variable] = variable.data
    op = node.op
    assert isinstance(op, Primitive)
    if op.has_effects or isinstance(op, Iota) or (isinstance(op, Broadcast) and not all(node.outputs[0].broadcastable)):
        return None  # kernels make these from their indices, with no memory to read
    values = [constants[variable] for variable in node.inputs]
    limit = max([_SMALL, *(value.size for value in values)])
    shape_env = ShapeEnv(lambda variable: constants[variable].shape, lambda variable: int(constants[variable]))
    try:
        if any(math.prod(map(shape_env.value, shape)) > limit for shape in op.output_shapes(node, shape_env)):
            return None
        results = evaluate_node(node, values)
    except CALL_ERRORS:
        return None  # the error belongs to the call that reaches this node, and a lazy branch may never be reached
    return [TensorType.constant_class(output.type, result) for output, result in zip(node.outputs, results)]

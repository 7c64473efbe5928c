"""Sparse updates: a few values are added to an array without first being scattered into zeros.

The gradients of indexing have that form.
"""

import dataclasses
import math

from symcl.graph.core import Apply, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.indexing import Scatter
from symcl.graph.ops.slicing import SetSlice
from symcl.graph.ops.views import dimshuffle
from symcl.graph.rewriting.engine import Rewriter, rule_for
from symcl.graph.rewriting.patterns import broadcast_with, function_name, uniform_value


def _written_into_zeros(x: Variable, graph: Rewriter) -> Apply | None:
    """The node that writes values into zeros to give `x`, if nothing else needs `x`."""
    node = x.owner
    if node is None or not (isinstance(node.op, SetSlice) or (isinstance(node.op, Scatter) and node.op.add)):
        return None
    return node if uniform_value(node.inputs[0]) == 0 and graph.readers(x) == 1 else None


@rule_for("add", "sub")
def fold_add_into_update(node: Apply, graph: Rewriter) -> Variable | None:
    """x + write(zeros, values) becomes an adding write into `x`."""
    dtype, subtracts = node.outputs[0].dtype, function_name(node) == "sub"
    for x, sparse in [node.inputs] if subtracts else [node.inputs, node.inputs[::-1]]:
        write = _written_into_zeros(sparse, graph)
        if write is not None and x.type == sparse.type and is_float(dtype):
            assert isinstance(write.op, Scatter | SetSlice)
            zeros, values, *positions = write.inputs
            values = elementwise("neg", values) if subtracts else values
            return dataclasses.replace(write.op, add=True)(broadcast_with(x, zeros), values, *positions)
    return None


@rule_for("mul")
def scale_before_scattering(node: Apply, graph: Rewriter) -> Variable | None:
    """rate * scatter(zeros, values) scales only the values. An infinite rate would have made NaN of the zeros."""
    for rate, sparse in (node.inputs, node.inputs[::-1]):
        if sparse.owner is None or not isinstance(sparse.owner.op, Scatter) or not all(rate.broadcastable):
            continue
        write, value = _written_into_zeros(sparse, graph), uniform_value(rate)
        if write is not None and value is not None and math.isfinite(value) and sparse.type == node.outputs[0].type:
            zeros, values, *positions = write.inputs
            return write.op(zeros, elementwise("mul", values, dimshuffle(rate, [])), *positions)
    return None

"""Sparse updates: a few values are added to an array without first being scattered into zeros.

The gradients of indexing have that form.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

from symcl.graph.core import Apply, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.indexing import Scatter
from symcl.graph.ops.slicing import SetSlice
from symcl.graph.ops.views import DimShuffle, dimshuffle
from symcl.graph.rewriting.engine import Rewriter, rule_for
from symcl.graph.rewriting.patterns import broadcast_with, function_name, uniform_value


def _writes_into_zeros(x: Variable, graph: Rewriter, most: float = math.inf) -> list[Apply]:
    """The nodes, in order, that add values to zeros to give `x`, unless they are too many or a result is shared."""
    writes: list[Apply] = []
    while len(writes) < most and (node := x.owner) and isinstance(node.op, SetSlice | Scatter):
        if graph.readers(x) != 1:
            break
        writes.append(node)
        x = node.inputs[0]
        if uniform_value(x) == 0 and (node.op.add or isinstance(node.op, SetSlice)):
            return writes[::-1]
        if not node.op.add:
            break
    return []


def _added(x: Variable, writes: list[Apply], change: Callable[[Variable], Variable]) -> Variable:
    """`x` with the changed values of each write added to it."""
    x = broadcast_with(x, writes[0].inputs[0])
    for write in writes:
        assert isinstance(write.op, Scatter | SetSlice)
        x = dataclasses.replace(write.op, add=True)(x, change(write.inputs[1]), *write.inputs[2:])
    return x


def _terms(node: Apply) -> list[tuple[Variable, Variable]]:
    """The ways to see a sum or a difference of floats as an array with a term of its own type."""
    left, right = node.inputs
    if left.type != right.type or not is_float(node.outputs[0].dtype):
        return []
    return [(left, right)] if function_name(node) == "sub" else [(left, right), (right, left)]


def _signed(node: Apply, values: Variable) -> Variable:
    return elementwise("neg", values) if function_name(node) == "sub" else values


def _factors(node: Apply | None) -> list[tuple[Variable, Variable]]:
    """The ways to see a product as one number times an array of the product's type."""
    if node is None or function_name(node) != "mul":
        return []
    pairs = (node.inputs, node.inputs[::-1])
    return [(rate, x) for rate, x in pairs if all(rate.broadcastable) and x.type == node.outputs[0].type]


@rule_for("add", "sub")
def fold_add_into_update(node: Apply, graph: Rewriter) -> Variable | None:
    """x + write(zeros, values) becomes an adding write into `x`, and so does a chain of such writes."""
    for most in (1, math.inf):  # a single write goes first, or a long sum would be rebuilt at each of its terms
        for x, sparse in _terms(node):
            if writes := _writes_into_zeros(sparse, graph, most):
                return _added(x, writes, partial(_signed, node))
    return None


@rule_for("add", "sub")
def fold_scaled_add(node: Apply, graph: Rewriter) -> Variable | None:
    """x + rate * write(zeros, values) becomes an adding write into `x` of the scaled values.

    A rate that is not finite would have made NaN of the zeros. So `rate * 0` is added too, unless the rate is known.
    """
    for x, term in _terms(node):
        for rate, sparse in _factors(term.owner) if graph.readers(term) == 1 else ():
            if writes := _writes_into_zeros(sparse, graph):
                number = cast(dimshuffle(rate, []), x.dtype)
                result = _added(x, writes, partial(elementwise, "mul", _signed(node, number)))
                if (value := uniform_value(rate)) is not None and math.isfinite(value):
                    return result
                return elementwise("add", result, elementwise("mul", number, 0))
    return None


def adds_zero_or_nan(node: Apply) -> bool:
    """Whether the node is `x + rate * 0` for one float `rate`, which leaves `x` as it is or makes it all NaN."""
    if function_name(node) != "add":
        return False
    x, term = node.inputs
    if x.dtype != term.dtype or not is_float(x.dtype) or not all(term.broadcastable):
        return False
    while term.owner and isinstance(term.owner.op, DimShuffle):
        term = term.owner.inputs[0]
    return term.owner is not None and function_name(term.owner) == "mul" and uniform_value(term.owner.inputs[1]) == 0


@rule_for("mul")
def scale_before_scattering(node: Apply, graph: Rewriter) -> Variable | None:
    """rate * scatter(zeros, values) scales only the values. An infinite rate would have made NaN of the zeros."""
    for rate, sparse in _factors(node):
        if sparse.owner is None or not isinstance(sparse.owner.op, Scatter):
            continue
        value = uniform_value(rate)
        if value is not None and math.isfinite(value) and _writes_into_zeros(sparse, graph, 1):
            zeros, values, *positions = sparse.owner.inputs
            return sparse.owner.op(zeros, elementwise("mul", values, dimshuffle(rate, [])), *positions)
    return None

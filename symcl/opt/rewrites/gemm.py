"""Matmul rewrites: a sum of products becomes a matmul, and transposes are folded into matmuls."""

from symcl.graph.constants import as_size
from symcl.graph.core import Apply, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.contractions import Contraction
from symcl.graph.ops.elementwise import cast
from symcl.graph.ops.reductions import Reduce
from symcl.graph.ops.views import Broadcast, DimShuffle, broadcast, dimshuffle, extents
from symcl.graph.rewriting.engine import Rewriter, rule_for
from symcl.graph.rewriting.patterns import function_name


def _varying_axes(x: Variable) -> list[int]:
    """The axes along which `x` is not merely broadcast."""
    if x.owner is not None and isinstance(x.owner.op, Broadcast):
        pattern = [a or b for a, b in zip(x.broadcastable, x.owner.inputs[0].broadcastable)]
    else:
        pattern = list(x.broadcastable)
    return [axis for axis, flag in enumerate(pattern) if not flag]


def _unbroadcast(x: Variable, axes: list[int]) -> tuple[Variable, dict[int, Variable]]:
    """`x` with only these axes, and the extents to which a Broadcast had repeated the others."""
    repeated = {}
    if x.owner is not None and isinstance(x.owner.op, Broadcast):
        value, *shape = x.owner.inputs
        repeated = {a: n for a, n in enumerate(shape) if a not in axes and not x.broadcastable[a]}
        x = broadcast(value, [n if a in axes else as_size(1) for a, n in enumerate(shape)])
    return dimshuffle(x, axes), repeated


@rule_for(Reduce)
def recognise_matmul(node: Apply, graph: Rewriter) -> Variable | None:
    """sum(a * b) is a matmul if both have every summed axis, and each has an axis that the other lacks."""
    op, mul, dtype = node.op, node.inputs[0].owner, node.outputs[0].dtype
    assert isinstance(op, Reduce)
    if op.kind != "sum" or mul is None or function_name(mul) != "mul":
        return None
    if not is_float(dtype) or node.inputs[0].dtype != dtype:
        return None
    left, right = map(_varying_axes, mul.inputs)
    summed = {axis for axis in op.axes if not node.inputs[0].broadcastable[axis]}
    if not (summed and summed <= set(left) & set(right) and set(left) - set(right) and set(right) - set(left)):
        return None
    kept = [axis for axis in range(node.inputs[0].ndim) if axis not in op.axes]
    labels = [axis for axis in kept if axis in left or axis in right]
    (a, a_repeated), (b, b_repeated) = _unbroadcast(mul.inputs[0], left), _unbroadcast(mul.inputs[1], right)
    result = Contraction(tuple(left), tuple(right), tuple(labels))(cast(a, dtype), cast(b, dtype))
    result = dimshuffle(result, [labels.index(axis) if axis in labels else "x" for axis in kept])
    for repeated in (a_repeated, b_repeated):
        if repeated:
            result = broadcast(result, [repeated.get(axis, own) for axis, own in zip(kept, extents(result))])
    return result


def _permutation(node: Apply | None) -> list[int] | None:
    """The order of axes, if the node only permutes them."""
    if node is None or not isinstance(node.op, DimShuffle):
        return None
    return node.op.kept if len(node.op.kept) == len(node.op.new_order) == node.inputs[0].ndim else None


@rule_for(Contraction)
def absorb_operand_transposes(node: Apply, graph: Rewriter) -> Variable | None:
    """A transposed operand only reorders its labels."""
    assert isinstance(node.op, Contraction)
    operands, labels = list(node.inputs), [node.op.left, node.op.right]
    for side, x in enumerate(node.inputs):
        if x.owner is not None and (order := _permutation(x.owner)) is not None:
            operands[side] = x.owner.inputs[0]
            labels[side] = tuple(labels[side][order.index(axis)] for axis in range(x.ndim))
    return None if operands == node.inputs else Contraction(labels[0], labels[1], node.op.result)(*operands)


@rule_for(DimShuffle)
def absorb_result_transpose(node: Apply, graph: Rewriter) -> Variable | None:
    """A matmul whose only use is a transpose gives its result transposed."""
    matmul = node.inputs[0].owner
    if matmul is None or not isinstance(matmul.op, Contraction) or (order := _permutation(node)) is None:
        return None
    if graph.readers(node.inputs[0]) != 1:
        return None
    op = matmul.op
    return Contraction(op.left, op.right, tuple(op.result[axis] for axis in order))(*matmul.inputs)

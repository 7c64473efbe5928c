"""Checks for integer division by zero, which fails the call unless a `switch` discards the result.

The division itself gives 0. Where a `switch` may still discard it, its result carries poison, in LLVM's sense: a mask
of the elements that came from a zero divisor. The mask is asserted clear at the first value that is always used.
"""

from collections.abc import Sequence
from functools import partial, reduce

from symcl.graph.analysis.dependencies import value_inputs
from symcl.graph.core import Apply, Constant, Primitive, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.assertions import asserted
from symcl.graph.ops.control import Control, IfElse, Subgraph
from symcl.graph.ops.elementwise import Elemwise, elementwise
from symcl.graph.ops.indexing import Gather, Scatter
from symcl.graph.ops.reductions import ArgReduce, Moments, Reduce
from symcl.graph.ops.slicing import Slice
from symcl.graph.ops.views import (
    Broadcast,
    DimShuffle,
    Rebroadcast,
    Reshape,
    broadcast,
    extents,
    filled_like,
    pad_right,
)
from symcl.graph.rewriting.patterns import function_name, uniform_value
from symcl.graph.source_info import made_by
from symcl.graph.traversal import toposort

_MESSAGE = "An integer was divided by zero, in // or %. To discard such elements, write T.switch(b, a // b, 0)."
_VIEWS = (Broadcast, DimShuffle, Gather, Rebroadcast, Reshape, Slice)


def _is_never_zero(x: Variable) -> bool:
    """Whether it is a constant without zeros, or `maximum(y, 1)` or the like."""
    while x.owner and isinstance(x.owner.op, DimShuffle):
        x = x.owner.inputs[0]
    if x.owner and function_name(x.owner) == "maximum":
        return any((uniform_value(bound) or 0) > 0 for bound in x.owner.inputs)
    return isinstance(x, Constant) and bool(x.data.all())


def _may_divide_by_zero(node: Apply) -> bool:
    is_division = function_name(node) in ("int_div", "mod") and not is_float(node.outputs[0].dtype)
    return is_division and not _is_never_zero(node.inputs[1])


def _strict_inputs(node: Apply) -> list[Variable]:
    """The inputs that are used wherever the node's outputs are."""
    if function_name(node) == "switch":
        return []
    return node.inputs[:2] if isinstance(node.op, Scatter) and node.op.add else value_inputs(node)


def _unconditionally_used(nodes: list[Apply], outputs: Sequence[Variable]) -> set[Variable]:
    """The variables that reach an output, a shape or the host by some path on which nothing can discard them."""
    used = set(outputs)
    for node in reversed(nodes):
        if isinstance(node.op, Primitive):
            used.update(node.op.shape_operands(node))
        else:
            used.update(node.inputs[:1] if isinstance(node.op, IfElse) else node.inputs)
        if not used.isdisjoint(node.outputs):
            used.update(_strict_inputs(node))
    return used


def _any(poison: Variable, axes: Sequence[int]) -> Variable:
    return Reduce(tuple(axes), "sum", "bool", "bool")(poison) if axes else poison


def _propagate(node: Apply, position: int, poison: Variable) -> Variable:
    """The poison that one input gives the outputs. It broadcasts against them."""
    op, x = node.op, node.inputs[position]
    if function_name(node) == "switch" and position:
        return elementwise("and", elementwise("neq" if position == 1 else "eq", node.inputs[0], 0), poison)
    # Where a gradient is masked to zero, it is still chosen by conditions and added at indices, to no effect.
    if function_name(node) == "switch":
        return elementwise("and", elementwise("neq", *node.inputs[1:]), poison)
    if isinstance(op, Elemwise):
        return poison
    whole = broadcast(poison, extents(x))
    if isinstance(op, Scatter) and op.add and position > 1:
        values = node.inputs[1]
        return _any(
            elementwise("and", elementwise("neq", values, 0), pad_right(whole, values.ndim)), range(values.ndim)
        )
    if isinstance(op, IfElse):
        clear = filled_like(node.inputs[3 - position], 0, "bool")
        return op(node.inputs[0], *((whole, clear) if position == 1 else (clear, whole)))
    if isinstance(op, _VIEWS) and position == 0:
        return op(whole, *node.inputs[1:])
    if isinstance(op, Gather):
        return pad_right(whole, node.outputs[0].ndim)
    return _any(whole, op.axes if isinstance(op, ArgReduce | Moments | Reduce) else range(x.ndim))


def _with_checked_subgraphs(node: Apply, inputs: list[Variable]) -> Apply:
    if isinstance(node.op, Control):
        graphs = [Subgraph(graph.inputs, tuple(check_divisions(graph.outputs))) for graph in node.op.subgraphs]
        if any(new.outputs != old.outputs for new, old in zip(graphs, node.op.subgraphs, strict=True)):
            return Apply(node.op.with_subgraphs(graphs), inputs, [output.type() for output in node.outputs])
    return node if inputs == node.inputs else node.with_inputs(inputs)


def check_divisions(outputs: Sequence[Variable]) -> list[Variable]:
    """The outputs, with assertions for the integer divisions in their graph and its inner graphs."""
    nodes = toposort(outputs)
    if not any(isinstance(node.op, Control) or _may_divide_by_zero(node) for node in nodes):
        return list(outputs)
    used = _unconditionally_used(nodes, outputs)
    current: dict[Variable, Variable] = {}
    poisons: dict[Variable, Variable] = {}
    for old in nodes:
        with made_by(old.origin):
            node = _with_checked_subgraphs(old, [current.get(x, x) for x in old.inputs])
            read = enumerate(value_inputs(old))
            masks = [_propagate(node, position, poisons[x]) for position, x in read if x in poisons]
            if _may_divide_by_zero(old):
                masks.append(elementwise("eq", node.inputs[1], 0))
            for before, after in zip(old.outputs, node.outputs, strict=True):
                if masks and before in used:
                    is_clear = elementwise("invert", reduce(partial(elementwise, "or"), masks))
                    after = asserted(after, is_clear, ZeroDivisionError, _MESSAGE)
                elif masks:
                    poisons[before] = reduce(partial(elementwise, "or"), masks)
                current[before] = after
    return [current.get(x, x) for x in outputs]

"""Makes an integer division by zero fail the call, unless a `switch` discards its result.

The division itself gives 0. Where a `switch` may still discard it, its result carries poison, in LLVM's sense: a mask
of the elements that came from a zero divisor. The mask is asserted clear at the first value that is surely used.
"""

from collections.abc import Sequence
from functools import partial, reduce

from symcl.graph.core import Apply, Constant, Primitive, Variable
from symcl.graph.needs import value_inputs
from symcl.graph.ops.assertions import asserted
from symcl.graph.ops.control import Control, Subgraph
from symcl.graph.ops.elementwise import Elemwise, elementwise
from symcl.graph.ops.indexing import Gather
from symcl.graph.ops.reductions import ArgReduce, Moments, Reduce
from symcl.graph.ops.slicing import Slice
from symcl.graph.ops.views import Broadcast, DimShuffle, Rebroadcast, Reshape, broadcast, extents, pad_right
from symcl.graph.origin import made_by
from symcl.graph.patterns import function_name
from symcl.graph.traversal import toposort
from symcl.graph.types import is_float

_MESSAGE = "An integer was divided by zero, in // or %. To discard such elements, write T.switch(b, a // b, 0)."
_VIEWS = (Broadcast, DimShuffle, Gather, Rebroadcast, Reshape, Slice)


def _may_divide_by_zero(node: Apply) -> bool:
    if function_name(node) not in ("int_div", "mod") or is_float(node.outputs[0].dtype):
        return False
    divisor = node.inputs[1]
    while divisor.owner and isinstance(divisor.owner.op, DimShuffle):
        divisor = divisor.owner.inputs[0]
    return not (isinstance(divisor, Constant) and divisor.data.all())


def _surely_used(nodes: list[Apply], outputs: Sequence[Variable]) -> set[Variable]:
    """The variables that reach an output, a shape or the host by some path through no branch of a `switch`."""
    used = set(outputs)
    for node in reversed(nodes):
        if not isinstance(node.op, Primitive):
            used.update(node.inputs)
            continue
        used.update(node.op.shape_operands(node))
        if not used.isdisjoint(node.outputs):
            used.update(node.inputs[:1] if function_name(node) == "switch" else value_inputs(node))
    return used


def _any(poison: Variable, axes: Sequence[int]) -> Variable:
    return Reduce(tuple(axes), "sum", "bool", "bool")(poison) if axes else poison


def _passed_on(node: Apply, position: int, poison: Variable) -> Variable:
    """The poison that one input gives the outputs. It broadcasts against them."""
    op, x = node.op, node.inputs[position]
    if function_name(node) == "switch" and position:
        return elementwise("and", elementwise("neq" if position == 1 else "eq", node.inputs[0], 0), poison)
    if isinstance(op, Elemwise):
        return poison
    whole = broadcast(poison, extents(x))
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
    used = _surely_used(nodes, outputs)
    current: dict[Variable, Variable] = {}
    poisons: dict[Variable, Variable] = {}
    for old in nodes:
        with made_by(old.origin):
            node = _with_checked_subgraphs(old, [current.get(x, x) for x in old.inputs])
            read = enumerate(value_inputs(old))
            masks = [_passed_on(node, position, poisons[x]) for position, x in read if x in poisons]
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

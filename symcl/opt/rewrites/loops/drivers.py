"""The drivers that apply a loop rewrite to every loop in a graph, once or to a fixed point."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

from symcl.graph.core import Apply, Variable
from symcl.graph.ops.control import Loop
from symcl.graph.ops.loop_builder import LoopBuilder
from symcl.graph.source_info import made_by
from symcl.graph.traversal import toposort

# For each output of a loop, the nodes that read it. None stands for being an output of the graph.
Readers: TypeAlias = list[list[Apply | None]]
# Gives a replacement for each output, where None will do for an unread one, or None to leave the loop as it is.
LoopRewrite: TypeAlias = Callable[[LoopBuilder, Readers], Sequence[Variable | None] | None]


def is_pure_loop(node: Apply) -> bool:
    """Whether the node is a loop that rewrites may change. One with effects runs as it was written."""
    return isinstance(node.op, Loop) and not node.op.has_effects


def _rebuild(
    outputs: list[Variable], nodes: list[Apply], visit: Callable[[Apply, Apply], Sequence[Variable | None] | None]
) -> list[Variable]:
    """The outputs after `visit(old node, that node on its new inputs)` has been tried on each loop, in order."""
    current: dict[Variable, Variable] = {}
    for old in nodes:
        inputs = [current.get(x, x) for x in old.inputs]
        node = old if inputs == old.inputs else old.with_inputs(inputs)
        with made_by(node.origin):
            results = visit(old, node) if is_pure_loop(node) else None
        for output, result in zip(old.outputs, node.outputs if results is None else results, strict=True):
            if result is not None:
                assert result.type == output.type
                current[output] = result
    return [current.get(x, x) for x in outputs]


def rewrite_loops(outputs: list[Variable], rewrite: LoopRewrite) -> list[Variable]:
    """The outputs with the rewrite tried once on each loop."""
    nodes = toposort(outputs)
    readers: defaultdict[Variable, list[Apply | None]] = defaultdict(list, {x: [None] for x in outputs})
    for node in nodes:
        for x in node.inputs:
            readers[x].append(node)
    return _rebuild(outputs, nodes, lambda old, node: rewrite(LoopBuilder.of(node), [readers[x] for x in old.outputs]))


def to_fixed_point(outputs: list[Variable], transform: Callable[[list[Variable]], list[Variable]]) -> list[Variable]:
    """Apply `transform` until it changes nothing."""
    while (changed := transform(outputs)) != outputs:
        outputs = changed
    return outputs


def rewrite_loops_to_fixed_point(outputs: list[Variable], rewrite: LoopRewrite) -> list[Variable]:
    """The outputs with the rewrite applied until it matches no loop."""
    return to_fixed_point(outputs, lambda current: rewrite_loops(current, rewrite))

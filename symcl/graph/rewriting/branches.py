"""Branch outlining: what only one branch of an `ifelse` needs moves into an inner graph of a `Conditional`."""

from collections.abc import Sequence

from symcl.graph.analysis.dependencies import value_inputs
from symcl.graph.core import Apply, Constant, Variable
from symcl.graph.ops.control import Conditional, Control, IfElse, Subgraph, check_nesting
from symcl.graph.source_info import blame, made_by
from symcl.graph.traversal import leaves, postorder, replace, toposort


def close_branches(outputs: Sequence[Variable]) -> list[Variable]:
    """The outputs with each `IfElse`, also in inner graphs, turned into part of a `Conditional`.

    A node that several conditionals may need, but none for certain, is repeated in each of them.
    """
    return _close(outputs, 0)


def _close(outputs: Sequence[Variable], depth: int) -> list[Variable]:
    nodes = toposort(outputs)
    if not any(isinstance(node.op, IfElse | Control) for node in nodes):
        return list(outputs)
    unconditional = {x for node in _unconditional_nodes(nodes, outputs) for x in node.outputs}
    captures: dict[Apply, list[Variable]] = {}  # for each IfElse, what its branches read from outside

    def outer_inputs(node: Apply) -> list[Variable]:
        if not isinstance(node.op, IfElse):
            return node.inputs
        if node not in captures:
            captures[node] = [x for x in leaves(node.inputs[1:], unconditional) if not isinstance(x, Constant)]
        return [node.inputs[0], *captures[node]]

    # Conditionals at the same depth in a chain of conditionals are independent, so they can run as one.
    outside = postorder(_owners(outputs), lambda node: _owners(outer_inputs(node)))
    level: dict[Apply, int] = {}
    groups: dict[tuple[Variable, int], list[Apply]] = {}
    for node in outside:
        before = max((level[owner] for owner in _owners(outer_inputs(node))), default=0)
        level[node] = before + isinstance(node.op, IfElse)
        if isinstance(node.op, IfElse):
            groups.setdefault((node.inputs[0], level[node]), []).append(node)

    current: dict[Variable, Variable] = {}
    for node in sorted(outside, key=level.__getitem__):
        with made_by(node.origin), blame(node.origin):
            if not isinstance(node.op, IfElse):
                new = _close_inside(node, [current.get(x, x) for x in node.inputs], depth)
                current.update(zip(node.outputs, new, strict=True))
            elif group := groups.pop((node.inputs[0], level[node]), None):
                read = list(dict.fromkeys(x for member in group for x in captures[member]))
                branches = [_branch([member.inputs[side] for member in group], read, depth) for side in (1, 2)]
                new = Conditional(*branches)(*(current.get(x, x) for x in [node.inputs[0], *read]), return_list=True)
                current.update(zip((member.outputs[0] for member in group), new, strict=True))
    return [current.get(x, x) for x in outputs]


def _owners(variables: Sequence[Variable]) -> list[Apply]:
    return [x.owner for x in variables if x.owner]


def _unconditional_nodes(nodes: list[Apply], outputs: Sequence[Variable]) -> list[Apply]:
    """The nodes whose values are needed whichever branches are taken."""
    needs: dict[Apply, int] = {}  # a bit set of nodes

    def needed_by(variables: Sequence[Variable]) -> int:
        bits = 0
        for owner in _owners(variables):
            bits |= needs[owner]
        return bits

    for position, node in enumerate(nodes):
        if isinstance(node.op, IfElse):
            condition, if_true, if_false = (needed_by([x]) for x in node.inputs)
            needs[node] = 1 << position | condition | (if_true & if_false)
        else:
            needs[node] = 1 << position | needed_by(value_inputs(node))
    bits = needed_by(outputs)
    return [node for position, node in enumerate(nodes) if bits >> position & 1]


def _branch(outputs: list[Variable], read: list[Variable], depth: int) -> Subgraph:
    check_nesting(depth + 1)
    inner = {x: x.type(x.name) for x in read}
    return Subgraph(tuple(inner.values()), tuple(_close(replace(outputs, inner), depth + 1)))


def _close_inside(node: Apply, inputs: list[Variable], depth: int) -> list[Variable]:
    """The outputs of a node other than an `IfElse`, on new inputs and with its inner graphs closed."""
    if isinstance(node.op, Control):
        closed = [Subgraph(graph.inputs, tuple(_close(graph.outputs, depth + 1))) for graph in node.op.subgraphs]
        if any(new.outputs != old.outputs for new, old in zip(closed, node.op.subgraphs, strict=True)):
            return node.op.with_subgraphs(closed).make_node(*inputs).outputs
    return node.outputs if inputs == node.inputs else node.with_inputs(inputs).outputs

"""Partitioning of a graph into stages, which need no help from the host while they run.

A cut falls where the host must step in: at a loop, a lazy choice or a user's operation, and where a shape depends
on data that has to be read back.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from symcl.graph.core import Apply, Constant, Primitive, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.views import Extent
from symcl.graph.traversal import postorder, toposort
from symcl.opt.host_values import is_small_constant, runs_on_host


@dataclass
class Stage:
    """A stage: primitives that run on the device without a break, in topological order."""

    nodes: list[Apply]
    inputs: list[Variable]
    outputs: list[Variable]
    needed_on_host: set[Variable]  # the inputs whose values decide shapes


def shape_operands(node: Apply) -> list[Variable]:
    """The inputs whose values decide the shapes of the node's outputs."""
    return node.op.shape_operands(node) if isinstance(node.op, Primitive) else []


def _earliest(nodes: list[Apply], inputs: set[Variable]) -> dict[Apply, int]:
    """The first stage that each primitive can run in, or that each other node can run after."""
    numbers: dict[Apply, int] = {}
    ready: dict[Variable, int] = {}
    on_host: dict[Variable, float] = {}
    last_effect = 0

    def host_ready(x: Variable) -> float:
        return on_host.get(x, 0 if is_small_constant(x) or x.ndim == 0 else math.inf)

    for node in nodes:
        waits = [ready.get(x, 0) for x in node.inputs] + [int(host_ready(x)) for x in shape_operands(node)]
        if node.op.has_effects:  # these keep their order, which is also the interpreter's
            waits.append(last_effect := max([*waits, last_effect]))
        number = numbers[node] = max(waits, default=0)
        for output in node.outputs:
            if output in inputs:
                continue
            ready[output] = number + (not isinstance(node.op, Primitive))
            on_host[output] = number + 1 if output.ndim == 0 else math.inf
            if isinstance(node.op, Extent):
                on_host[output] = number
            elif runs_on_host(node):
                on_host[output] = min(on_host[output], max(number, *map(host_ready, node.inputs), 0))
    return numbers


def _host_closure(operands: list[Variable], nodes: set[Apply]) -> list[Variable]:
    """The variables that the host goes through to work out the operands."""

    def sources(x: Variable) -> list[Variable]:
        return x.owner.inputs if x.owner in nodes and x.owner and runs_on_host(x.owner) else []

    return postorder(operands, sources)


def _postpone(nodes: list[Apply], numbers: dict[Apply, int], outputs: Sequence[Variable]) -> None:
    """Move work next to its first reader, where it can fuse. Shape arithmetic stays, being timed already."""
    operands = [x for node in nodes for x in shape_operands(node)]
    fixed = {x.owner for x in _host_closure(operands, set(nodes))}
    last = max((number + (not isinstance(node.op, Primitive)) for node, number in numbers.items()), default=0)
    deadline = dict.fromkeys(outputs, last)
    for node in reversed(nodes):
        if isinstance(node.op, Primitive) and not isinstance(node.op, Extent) and node not in fixed:
            numbers[node] = min(deadline.get(output, last) for output in node.outputs)
        for x in node.inputs:
            deadline[x] = min(deadline.get(x, last), numbers[node])


def _integer_arithmetic(nodes: list[Apply], inputs: set[Variable]) -> set[Apply]:
    """The nodes that make integer scalars from extents, constants and integer inputs alone."""
    found: set[Apply] = set()

    def is_at_hand(x: Variable) -> bool:
        return x in inputs or not x.owner or x.owner in found or isinstance(x.owner.op, Extent)

    for node in nodes:
        on_integers = all(x.ndim == 0 and not is_float(x.dtype) for x in (*node.inputs, *node.outputs))
        if on_integers and runs_on_host(node) and all(map(is_at_hand, node.inputs)):
            found.add(node)
    return found


def _stage(members: list[Apply], arithmetic: set[Apply], given: set[Variable], wanted: set[Variable]) -> Stage:
    """Each stage repeats the shape arithmetic that it needs, so it knows that `(i + 1) * n - i * n` is `n`."""
    operands = [x for node in members for x in shape_operands(node)]
    own, results = set(members), [x for node in members for x in node.outputs if x in wanted and x not in given]
    closure = _host_closure(operands, own | arithmetic)
    nodes = [x.owner for x in closure if x.owner and x.owner in arithmetic and x.owner not in own] + members
    made = {x for node in nodes for x in node.outputs if x not in given}
    read = dict.fromkeys(x for node in nodes for x in node.inputs)
    taken = [x for x in read if x not in made and not isinstance(x, Constant)]
    return Stage(nodes, taken, results, set(taken).intersection(closure))


def split_into_stages(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> list[Stage | Apply]:
    """The parts that compute the outputs: stages, and between them the nodes that are not primitives."""
    given = set(inputs)
    nodes = toposort(outputs, given)
    numbers = _earliest(nodes, given)
    _postpone(nodes, numbers, outputs)
    slots: dict[tuple[int, bool], list[Apply]] = {}
    for node in nodes:
        slots.setdefault((numbers[node], not isinstance(node.op, Primitive)), []).append(node)
    parts: list[Stage | Apply] = []
    wanted, arithmetic = set(outputs), _integer_arithmetic(nodes, given)
    for (_, are_between), members in sorted(slots.items(), reverse=True):
        if are_between:
            parts += reversed(members)
            wanted.update(x for node in members for x in node.inputs)
        else:
            parts.append(stage := _stage(members, arithmetic, given, wanted))
            wanted.update(stage.inputs)
    return parts[::-1]

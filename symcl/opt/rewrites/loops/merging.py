"""Loop fusion: loops of the same length run as one, and common subexpressions in its body are computed once."""

from collections.abc import Hashable

from symcl.graph.analysis.value_numbering import ValueNumbering
from symcl.graph.core import Apply, Constant, Variable
from symcl.graph.ops.control import Loop
from symcl.graph.ops.loop_builder import CarriedState, LoopBuilder
from symcl.graph.rewriting.engine import Rewriter
from symcl.graph.source_info import made_by
from symcl.graph.traversal import toposort
from symcl.opt.rewrites.loops.drivers import Readers, is_pure_loop, rewrite_loops, to_fixed_point


def input_labels(loop: LoopBuilder) -> dict[Variable, Hashable]:
    """Labels for the rows and the fixed inputs, which are equal if they come from the same outer variable."""
    return {**loop.fixed, **{x: ("row", rows) for x, rows in loop.sequences.items()}}


def merge_loops(outputs: list[Variable]) -> list[Variable]:
    """Join independent loops and remove their duplicates. That can make later loops alike, so it is repeated."""

    def once(current: list[Variable]) -> list[Variable]:
        changed = rewrite_loops(_join_independent(current), merge_duplicates)
        return current if changed == current else Rewriter(changed, [], merge=True).run()

    return to_fixed_point(outputs, once)


def _join_independent(outputs: list[Variable]) -> list[Variable]:
    # Loops with as many other loops before them cannot depend on each other.
    nodes, numbering = toposort(outputs), ValueNumbering()
    level: dict[Apply, int] = {}
    groups: dict[Hashable, list[Apply]] = {}
    for node in nodes:
        level[node] = max((level[x.owner] for x in node.inputs if x.owner), default=0) + isinstance(node.op, Loop)
        if is_pure_loop(node):
            groups.setdefault((level[node], _length(node, numbering)), []).append(node)
    group_of = {node: group for group in groups.values() if len(group) > 1 for node in group}
    if not group_of:
        return outputs

    current: dict[Variable, Variable] = {}
    for node in sorted(nodes, key=level.__getitem__):
        if node.outputs[0] in current:
            continue
        group = group_of.get(node, [node])
        copies = [each.with_inputs([current.get(x, x) for x in each.inputs]) for each in group]
        with made_by(node.origin):
            results = _join(copies) if len(group) > 1 else copies[0].outputs
        current.update(zip((x for each in group for x in each.outputs), results, strict=True))
    return [current.get(x, x) for x in outputs]


def _length(node: Apply, numbering: ValueNumbering) -> Hashable:
    """Something that is equal for loops that run the same steps in the same order."""
    op = node.op
    assert isinstance(op, Loop)
    if not op.until:
        return node.inputs[0], op.backwards, op.is_gradient
    loop = LoopBuilder.of(node)
    loop.collected = []
    labels = input_labels(loop)
    labels.update({x: ("state", i, state.initial) for i, (x, state) in enumerate(loop.states.items())})
    numbers = numbering.of(loop.outputs, labels)
    return loop.steps, tuple(numbers[x] for x in loop.outputs)


def _join(nodes: list[Apply]) -> list[Variable]:
    """The outputs of all the loops, from one loop."""
    members = []
    for node in nodes:
        # Two loops can share a body, so each gets inputs of its own.
        assert isinstance(node.op, Loop)
        inner = {x: x.type(x.name) for x in node.op.body.inputs}
        loop = LoopBuilder.of(node).substituted(inner)
        loop.sequences = {inner[x]: rows for x, rows in loop.sequences.items()}
        loop.states = {inner[x]: state for x, state in loop.states.items()}
        loop.fixed = {inner[x]: value for x, value in loop.fixed.items()}
        members.append(loop)
    joined = members[0].copy()
    for loop in members[1:]:
        joined.sequences |= loop.sequences
        joined.states |= loop.states
        joined.fixed |= loop.fixed
        joined.collected += loop.collected
    finals, histories = joined.build()
    return [y for loop in members for y in [finals[x] for x in loop.states] + [histories[x] for x in loop.collected]]


def merge_duplicates(loop: LoopBuilder, readers: Readers) -> list[Variable] | None:
    """Keep one of each set of equal inputs, states and nodes.

    States that start alike are assumed to stay alike, and are told apart until a step confirms what is left.
    """
    numbering = ValueNumbering()
    labels = input_labels(loop)
    classes: dict[Variable, Hashable] = {x: ("state", state.initial) for x, state in loop.states.items()}
    while True:
        numbers = numbering.of(loop.outputs, labels | classes)
        refined: dict[Variable, Hashable] = {x: (numbers[x], numbers[s.next_value]) for x, s in loop.states.items()}
        if len(set(refined.values())) == len({numbers[x] for x in loop.states}):
            break
        classes = refined
    computed = [x for x in numbers if not isinstance(x, Constant)]
    if len({numbers[x] for x in computed}) == len(computed):
        return None

    first: dict[int, Variable] = {}
    for x in numbers:  # each comes after those that it is computed from
        if numbers[x] not in first:
            if x.owner is None:
                first[numbers[x]] = x
                continue
            copy = x.owner.with_inputs([first[numbers[y]] for y in x.owner.inputs])
            first.update(zip((numbers[y] for y in x.owner.outputs), copy.outputs, strict=True))
    kept = {x: first[number] for x, number in numbers.items()}
    new = loop.copy()
    new.states = {
        x: CarriedState(state.initial, kept[state.next_value]) for x, state in loop.states.items() if kept[x] is x
    }
    new.collected = [kept[x] for x in loop.collected]
    new.condition = None if loop.condition is None else kept[loop.condition]
    finals, histories = new.build()
    return [finals[kept[x]] for x in loop.states] + [histories[x] for x in new.collected]

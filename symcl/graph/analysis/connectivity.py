"""Connectivity: the outputs of a node whose values depend on each input's values, and not merely on its shape.

Gradients flow only along these connections. An operation may state its own in Theano's `connection_pattern(node)`.
"""

from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

from symcl.graph.analysis.dependencies import value_inputs
from symcl.graph.core import Apply, Primitive, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.control import Loop
from symcl.graph.source_info import located
from symcl.graph.traversal import toposort

_loop_patterns: WeakKeyDictionary[Loop, list[list[bool]]] = WeakKeyDictionary()


def connected_outputs(node: Apply) -> list[Sequence[Variable]]:
    """For each leading input, the outputs that it is connected to. The remaining inputs are connected to none."""
    op = node.op
    if isinstance(op, Loop):
        pattern = loop_connection_pattern(op)
    elif hasattr(op, "connection_pattern"):
        pattern = op.connection_pattern(node)
        if [len(row) for row in pattern] != [len(node.outputs)] * len(node.inputs):
            expected = f"{len(node.inputs)} lists (one for each input) of {len(node.outputs)} booleans"
            raise ValueError(located(f"{op}.connection_pattern must return {expected}, not {pattern}.", node.origin))
    elif isinstance(op, Primitive) and op.first_shape_operand is not None:
        return [node.outputs] * op.first_shape_operand
    else:
        return [node.outputs] * len(value_inputs(node))
    return [[output for output, flag in zip(node.outputs, row) if flag] for row in pattern]


def active_variables(outputs: Sequence[Variable], wrt: Iterable[Variable]) -> set[Variable]:
    """`wrt`, and those float variables on the way to the outputs that would pass a gradient back to it."""
    active = set(wrt)
    for node in toposort(outputs):
        if not active.isdisjoint(node.inputs):
            for x, connected in zip(node.inputs, connected_outputs(node)):
                if x in active:
                    active.update(output for output in connected if is_float(output.dtype))
    return active


def loop_connection_pattern(op: Loop) -> list[list[bool]]:
    """For each input of a loop, whether each output is connected to it through any number of steps."""
    if op not in _loop_patterns:
        state_bits = [1 << op.sequences + position for position in range(op.states)]
        # With no steps, a final state is the initial one.
        reached = [own | bits for own, bits in zip(state_bits + [0] * op.collected, _step_dependencies(op))]
        while True:
            grown = list(reached)
            for state_bit, through_state in zip(state_bits, reached):
                grown = [bits | through_state if bits & state_bit else bits for bits in grown]
            if grown == reached:
                break
            reached = grown
        rows = [[bool(bits >> position & 1) for bits in reached] for position in range(len(op.body.inputs))]
        _loop_patterns[op] = [[False] * len(reached), *rows]
    return _loop_patterns[op]


def _step_dependencies(op: Loop) -> list[int]:
    """For each output of the body, the bit set of the body's inputs that it is connected to."""
    bits = {x: 1 << position for position, x in enumerate(op.body.inputs)}
    for node in op.body.nodes:
        for x, connected in zip(node.inputs, connected_outputs(node)):
            for output in connected:
                bits[output] = bits.get(output, 0) | bits.get(x, 0)
    return [bits.get(x, 0) for x in op.body.outputs]

"""The graph verifier: the invariants that every graph pass must keep. Each check takes time linear in the graph."""

from collections.abc import Iterator, Sequence

from symcl.graph.core import Apply, Constant, Primitive, Variable
from symcl.graph.dtypes import DTYPES, is_float
from symcl.graph.ops.control import Conditional, Control, IfElse, Loop, Subgraph, row_type, stacked_type
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.views import Broadcast, Reshape
from symcl.graph.source_info import located
from symcl.graph.traversal import postorder, toposort
from symcl.graph.types import TensorType


class VerificationError(AssertionError):
    """A broken invariant of the compiler's IR, which means that a pass has a bug."""


def verify_graph(outputs: Sequence[Variable]) -> None:
    """Check the links, order, types and constants of a graph and of all its inner graphs."""
    _verify_nodes(outputs)
    for graph in _inner_graphs(outputs):
        _verify_nodes(graph.outputs)
        _verify_closed(graph)


def verify_rewrite(before: Sequence[Variable], after: Sequence[Variable]) -> None:
    """Check that a rewritten graph can stand for the original: it has the same output types and no new inputs."""
    if len(before) != len(after):
        raise VerificationError(f"A rewrite changed the number of outputs from {len(before)} to {len(after)}.")
    for position, (old, new) in enumerate(zip(before, after, strict=True)):
        if old.type != new.type:
            raise VerificationError(f"A rewrite changed the type of output {position} from {old.type} to {new.type}.")
    known = set(_free_inputs(before))
    if added := [x for x in _free_inputs(after) if x not in known]:
        raise VerificationError(f"A rewrite made the graph depend on new inputs: {added}.")


def verify_branches_closed(outputs: Sequence[Variable]) -> None:
    """Check what holds from `close_branches` on: no `IfElse` is left, at any depth."""
    for nodes in (toposort(outputs), *(graph.nodes for graph in _inner_graphs(outputs))):
        for node in nodes:
            if isinstance(node.op, IfElse):
                raise _error(node, "it should have become part of a Conditional")


def _error(node: Apply, problem: str) -> VerificationError:
    return VerificationError(located(f"Invalid node {node!r:.200}: {problem}.", node.origin))


def _inner_graphs(outputs: Sequence[Variable]) -> list[Subgraph]:
    """The inner graphs at every depth, each once."""

    def held_by(nodes: list[Apply]) -> Iterator[Subgraph]:
        return (graph for node in nodes if isinstance(node.op, Control) for graph in node.op.subgraphs)

    return postorder(held_by(toposort(outputs)), lambda graph: held_by(graph.nodes))


def _variables(outputs: Sequence[Variable], nodes: list[Apply]) -> list[Variable]:
    return list(dict.fromkeys([*outputs, *(x for node in nodes for x in node.inputs)]))


def _free_inputs(outputs: Sequence[Variable]) -> list[Variable]:
    return [x for x in _variables(outputs, toposort(outputs)) if x.owner is None and not isinstance(x, Constant)]


def _verify_nodes(outputs: Sequence[Variable]) -> None:
    """Check one graph, without going into its inner graphs."""
    nodes = toposort(outputs)
    for variable in _variables(outputs, nodes):
        _verify_variable(variable)
    defined: set[Apply] = set()
    for node in nodes:
        # A depth-first postorder puts a node before one of its producers only if they are on a cycle.
        if any(x.owner is not None and x.owner not in defined for x in node.inputs):
            raise _error(node, "it is on a cycle")
        defined.add(node)
        for index, output in enumerate(node.outputs):
            if output.owner is not node or output.index != index:
                raise _error(node, f"output {index} does not link back to it by `owner` and `index`")
        if isinstance(node.op, Primitive):
            _verify_primitive(node, node.op)
        elif isinstance(node.op, Loop):
            _verify_loop(node, node.op)
        elif isinstance(node.op, Conditional):
            _verify_conditional(node, node.op)
        elif isinstance(node.op, IfElse):
            _verify_condition(node, node.inputs[0])
            _verify_types(node, "the branches", node.inputs[1:], [x.type for x in node.outputs] * 2)


def _verify_variable(x: Variable) -> None:
    if not isinstance(x.type, TensorType):
        raise VerificationError(f"Invalid variable {x!r}: its type is {x.type}, which has no values.")
    if x.owner is not None and not (x.index < len(x.owner.outputs) and x.owner.outputs[x.index] is x):
        raise _error(x.owner, f"a variable names it as `owner`, but is not its output {x.index}")
    if isinstance(x, Constant):
        data = x.data
        if x.owner is not None:
            raise _error(x.owner, "one of its outputs is a constant")
        if (
            data.dtype != DTYPES[x.dtype].numpy
            or data.ndim != x.ndim
            or any(flag and extent != 1 for flag, extent in zip(x.broadcastable, data.shape, strict=True))
        ):
            raise VerificationError(
                f"Invalid constant {x!r}: its type is {x.type}, but it holds {data.dtype} of shape {data.shape}."
            )


def _verify_types(node: Apply, what: str, variables: Sequence[Variable], expected: list[TensorType]) -> None:
    if (found := [x.type for x in variables]) != expected:
        raise _error(node, f"{what} have types {found}, but must have {expected}")


def _verify_primitive(node: Apply, op: Primitive) -> None:
    try:
        expected = op.output_types(*node.inputs)
    except (AssertionError, IndexError, TypeError, ValueError) as error:
        raise _error(node, f"its type rule refuses its inputs ({error!r})") from error
    if not all(map(_is_integer_scalar, op.shape_operands(node))):
        raise _error(node, "its shape operands must be integer scalars")
    if len(expected) == len(node.outputs) == 1 and _may_differ_from_rule(node, expected[0]):
        return
    _verify_types(node, "its outputs", node.outputs, expected)


def _may_differ_from_rule(node: Apply, expected: TensorType) -> bool:
    """Whether the output's type differs from the rule's only in what the rule takes from outside the input types."""
    found = node.outputs[0].type
    if isinstance(node.op, Elemwise) and found.dtype != expected.dtype:
        # A float function of integers keeps the floatX of the moment when it was made.
        from_integers = not any(is_float(x.dtype) for x in node.inputs)
        both_float = is_float(found.dtype) and is_float(expected.dtype)
        return from_integers and both_float and found.broadcastable == expected.broadcastable
    if isinstance(node.op, Broadcast | Reshape) and (found.dtype, found.ndim) == (expected.dtype, expected.ndim):
        # The rule marks the extents that are the constant 1. An axis keeps its flag when its extent is folded to a
        # constant, or passed into an inner graph.
        axes = zip(found.broadcastable, expected.broadcastable, node.inputs[1:], strict=True)
        return not any(flag and not is_one and isinstance(extent, Constant) for flag, is_one, extent in axes)
    return False


def _is_integer_scalar(x: Variable) -> bool:
    return x.ndim == 0 and DTYPES[x.dtype].kind in "iu"


def _verify_condition(node: Apply, condition: Variable) -> None:
    if condition.ndim:
        raise _error(node, f"its condition must be a scalar, but has type {condition.type}")


def _verify_loop(node: Apply, op: Loop) -> None:
    body = op.body
    if len(node.inputs) <= op.sequences + op.states or len(body.outputs) != op.states + op.collected + op.until:
        raise _error(node, "its counts of sequences, states and collected values do not fit its inputs and its body")
    if not _is_integer_scalar(node.inputs[0]):
        raise _error(node, "its number of steps must be an integer scalar")
    if op.until and op.backwards:
        raise _error(node, "it cannot both run backwards and have a stopping condition")
    if op.until:
        _verify_condition(node, body.outputs[-1])
    sequences, initial, fixed = op.split_inputs(node.inputs[1:])
    next_value, collected = op.split_outputs(body.outputs)
    if not all(x.ndim for x in sequences):
        raise _error(node, "one of its sequences is a scalar")
    states = [x.type for x in initial]
    _verify_types(
        node, "the body's inputs", body.inputs, [*map(row_type, sequences), *states, *(x.type for x in fixed)]
    )
    _verify_types(node, "the next states", next_value, states)
    _verify_types(node, "its outputs", node.outputs, [*states, *map(stacked_type, collected)])


def _verify_conditional(node: Apply, op: Conditional) -> None:
    _verify_condition(node, node.inputs[0])
    for graph in op.subgraphs:
        _verify_types(node, "a branch's inputs", graph.inputs, [x.type for x in node.inputs[1:]])
        _verify_types(node, "a branch's outputs", graph.outputs, [x.type for x in node.outputs])


def _verify_closed(graph: Subgraph) -> None:
    inputs = set(graph.inputs)
    if len(inputs) < len(graph.inputs) or any(x.owner is not None or isinstance(x, Constant) for x in inputs):
        raise VerificationError(f"The inputs of an inner graph must be distinct free variables: got {graph.inputs}.")
    if captured := [x for x in _free_inputs(graph.outputs) if x not in inputs]:
        raise VerificationError(f"An inner graph is not closed: it reads {captured}, which are not among its inputs.")

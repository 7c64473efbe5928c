"""The NumPy evaluator: the reference semantics of a graph, also used for constant folding."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Protocol, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from symcl.graph.analysis.dependencies import value_inputs
from symcl.graph.core import Apply, Array, Constant, Primitive, Variable
from symcl.graph.dtypes import DTYPES
from symcl.graph.ops.control import Conditional, Loop, Subgraph, changed_shape, check_steps
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.source_info import CALL_ERRORS, blame, located
from symcl.graph.traversal import toposort

NodeEvaluator: TypeAlias = Callable[[Apply, list[Array]], list[Array]]


class _Shaped(Protocol):
    """An array on the host or on a device."""

    @property
    def shape(self) -> tuple[int, ...]: ...


ArrayT = TypeVar("ArrayT", bound=_Shaped)


def evaluate_node(node: Apply, values: list[Array], inner: NodeEvaluator | None = None) -> list[Array]:
    """The values of a node's outputs. The inputs are not written to, but the results may be views of them.

    `inner` runs the nodes of a loop's body or of a branch.
    """
    op, inner = node.op, inner or evaluate_node
    if isinstance(op, Loop):
        with blame(node.origin):
            return _run_loop(op, values, inner)
    if isinstance(op, Conditional):
        return _run_subgraph(op.if_true if values[0] else op.if_false, values[1:], inner)
    if not isinstance(op, Primitive):
        return _perform(node, values)
    with blame(node.origin), np.errstate(all="ignore"):
        results = op.compute(node, values, _output_shapes(op, node, values))
        return [np.asarray(r).astype(out.dtype, copy=False) for r, out in zip(results, node.outputs, strict=True)]


def _output_shapes(op: Primitive, node: Apply, values: list[Array]) -> list[tuple[int, ...]]:
    known = dict(zip(node.inputs, values, strict=True))
    shape_env = ShapeEnv(lambda variable: known[variable].shape, lambda variable: int(known[variable]))
    return [tuple(map(shape_env.value, shape)) for shape in op.output_shapes(node, shape_env)]


def _placeholder(shape: tuple[int, ...], dtype: str) -> Array:
    """An array that takes no memory, for a value of which only the shape matters."""
    return np.broadcast_to(np.zeros((), DTYPES[dtype].numpy), shape)


def _perform(node: Apply, values: list[Array]) -> list[Array]:
    """Run a user's operation on copies, which it may overwrite, and check what it gives back."""
    storage: list[list[Array | None]] = [[None] for _ in node.outputs]
    node.op.perform(node, [np.array(value) for value in values], storage)
    results = []
    for (result,), output in zip(storage, node.outputs, strict=True):
        value = np.array(result)
        fits = value.ndim == output.ndim and np.can_cast(value.dtype, output.dtype, "same_kind")
        if not fits or any(flag and n != 1 for flag, n in zip(output.broadcastable, value.shape, strict=True)):
            found = "nothing" if result is None else f"{value.dtype} of shape {value.shape}"
            message = f"{node.op}.perform must store a {output.type} as output {output.index}, but stored {found}."
            raise TypeError(located(message, node.origin))
        results.append(value.astype(output.dtype, copy=False))
    return results


class GraphEvaluator:
    """A graph prepared for evaluation. Nodes that are needed only for their shapes get placeholders for values."""

    def __init__(self, outputs: Sequence[Variable], inputs: Collection[Variable], shapes_only: bool = False) -> None:
        self.outputs, self.nodes = outputs, toposort(outputs, inputs)
        self.last_reader: dict[Variable, Apply | None] = {x: node for node in self.nodes for x in node.inputs}
        self.last_reader.update(dict.fromkeys(outputs))
        self.skipped: set[Apply] = set()
        needed = set() if shapes_only else set(outputs)
        for node in reversed(self.nodes):
            if isinstance(node.op, Primitive) and needed.isdisjoint(node.outputs):
                self.skipped.add(node)
                needed.update(node.op.shape_operands(node))
            else:
                needed.update(value_inputs(node))

    def run(self, known: dict[Variable, Array], run_node: NodeEvaluator = evaluate_node) -> list[Array]:
        """The outputs' values. `known` holds those of the inputs, and is consumed."""

        def value(variable: Variable) -> Array:
            return variable.data if isinstance(variable, Constant) and variable not in known else known[variable]

        for node in self.nodes:
            values = [value(variable) for variable in node.inputs]
            if isinstance(node.op, Primitive) and node in self.skipped:
                with blame(node.origin):
                    shapes = _output_shapes(node.op, node, values)
                results = [_placeholder(shape, x.dtype) for shape, x in zip(shapes, node.outputs, strict=True)]
            else:
                results = run_node(node, values)
            for output, result in zip(node.outputs, results, strict=True):
                known.setdefault(output, result)
            for variable in node.inputs:
                if self.last_reader[variable] is node:
                    known.pop(variable, None)
        return [value(variable) for variable in self.outputs]


def evaluate(
    outputs: Sequence[Variable], values: dict[Variable, Array], run_node: NodeEvaluator = evaluate_node
) -> list[Array]:
    """The outputs' values, given those of the inputs and shared variables. `run_node` runs each outer node."""
    return GraphEvaluator(outputs, values).run(dict(values), run_node)


_evaluators: WeakKeyDictionary[Subgraph, GraphEvaluator] = WeakKeyDictionary()


def _run_subgraph(graph: Subgraph, values: Sequence[Array], run_node: NodeEvaluator) -> list[Array]:
    if graph not in _evaluators:
        _evaluators[graph] = GraphEvaluator(graph.outputs, graph.inputs)
    return _evaluators[graph].run(dict(zip(graph.inputs, values, strict=True)), run_node)


def _run_loop(op: Loop, values: list[Array], run_node: NodeEvaluator) -> list[Array]:
    steps, (sequences, states, fixed) = int(values[0]), op.split_inputs(values[1:])
    check_steps(steps, [len(sequence) for sequence in sequences])
    if not steps:
        return states + empty_histories(op, values)
    rows = reversed(range(steps)) if op.backwards else range(steps)

    def run_body(row: int, states: list[Array]) -> list[Array]:
        return _run_subgraph(op.body, [sequence[row, ...] for sequence in sequences] + states + fixed, run_node)

    return run_host_loop(op, rows, states, run_body, bool, np.stack)


def run_host_loop(
    op: Loop,
    rows: Iterable[int],
    states: list[ArrayT],
    run_body: Callable[[int, list[ArrayT]], list[ArrayT]],
    is_true: Callable[[ArrayT], bool],
    stack: Callable[[list[ArrayT]], ArrayT],
) -> list[ArrayT]:
    """The outputs of a host-driven loop, on host or device arrays. `run_body` gets a row and the states."""
    history: list[list[ArrayT]] = []
    for row in rows:
        results = run_body(row, states)
        for before, after in zip(states + (history[0] if history else []), results, strict=False):
            if before.shape != after.shape:
                raise changed_shape(before.shape, after.shape)
        states, collected = op.split_outputs(results)
        if collected:
            history.append(collected)
        if op.until and is_true(results[-1]):
            break
    return states + [stack(list(each[::-1] if op.backwards else each)) for each in zip(*history, strict=True)]


def empty_histories(op: Loop, values: list[Array]) -> list[Array]:
    """What a loop of no steps collects: no rows, of the shapes that a step would give if its sequences held zeros."""
    sequences, states, fixed = op.split_inputs(values[1:])
    inputs = [_placeholder(x.shape[1:], x.dtype.name) for x in sequences] + states + fixed
    known, histories = dict(zip(op.body.inputs, inputs, strict=True)), []
    for output in op.split_outputs(op.body.outputs)[1]:
        shape = tuple(map(int, output.broadcastable))
        evaluator = GraphEvaluator([output], known, shapes_only=True)
        # A step that never runs can neither print nor fail. Its shape is then not known.
        if not any(node.op.has_effects for node in evaluator.nodes):
            with suppress(*CALL_ERRORS):
                shape = evaluator.run(dict(known))[0].shape
        histories.append(np.empty((0, *shape), output.dtype))
    return histories

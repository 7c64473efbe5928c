"""Control flow: loops and lazy conditionals, and the inner graphs that they hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeVar

from symcl.errors import ShapeError
from symcl.graph.core import Apply, Array, Op, Variable
from symcl.graph.ops.views import filled_like
from symcl.graph.traversal import toposort
from symcl.graph.types import TensorType

Item = TypeVar("Item")

# Inner graphs are the one thing that is walked by recursion, so their depth must stay within Python's stack.
MAX_NESTING = 50


def check_nesting(depth: int) -> None:
    """Refuse inner graphs that are nested too deeply."""
    if depth > MAX_NESTING:
        raise ValueError(
            f"scan and ifelse can be nested at most {MAX_NESTING} deep. "
            "Use T.switch for cheap choices, or arrange a long chain of ifelse as a balanced tree."
        )


def check_steps(steps: int, rows: Sequence[int]) -> None:
    """Refuse a number of steps that sequences with these numbers of rows cannot supply."""
    if steps < 0:
        raise ShapeError(f"n_steps cannot be negative, but is {steps}. To run in reverse, pass go_backwards=True.")
    if rows and steps > min(rows):
        raise ShapeError(
            f"n_steps is {steps}, but the shortest sequence has only {min(rows)} rows to give. "
            "Lower n_steps, or leave it out to stop at the end of that sequence."
        )


def changed_shape(before: Sequence[int], after: Sequence[int]) -> ShapeError:
    """The error for a state or a collected value whose shape differs between steps."""
    return ShapeError(
        f"Each output of scan must keep its shape from step to step, but one went from {tuple(before)} to "
        f"{tuple(after)}. Give its initial value the shape that the step returns, or pad it to a fixed size."
    )


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A closed graph: its outputs depend on its inputs and on constants alone."""

    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]

    @cached_property
    def nodes(self) -> list[Apply]:
        """The nodes in an order that can be run."""
        return toposort(self.outputs, self.inputs)

    @cached_property
    def depth(self) -> int:
        """How deeply graphs are nested here, counting this one."""
        inner = (graph for node in self.nodes if isinstance(node.op, Control) for graph in node.op.subgraphs)
        return 1 + max((graph.depth for graph in inner), default=0)

    @cached_property
    def has_effects(self) -> bool:
        """Whether any node here has effects."""
        return any(node.op.has_effects for node in self.nodes)


class Control(Op):
    """An operation that holds inner graphs."""

    @property
    def subgraphs(self) -> tuple[Subgraph, ...]:
        """The inner graphs."""
        raise NotImplementedError

    def with_subgraphs(self, subgraphs: Sequence[Subgraph]) -> Self:
        """This operation with other inner graphs of the same types."""
        raise NotImplementedError

    @property
    def has_effects(self) -> bool:  # type: ignore[override]
        """Whether an inner graph has effects."""
        return any(graph.has_effects for graph in self.subgraphs)


@dataclass(frozen=True, eq=False)
class Loop(Control):
    """A scan: `body` runs for a number of steps, and states are carried from each step to the next.

    Inputs: the number of steps (an integer scalar), `sequences` arrays with at least that many rows, the initial
    values of `states` states, then arrays that stay fixed.
    Body inputs: one row of each sequence, the states, the fixed arrays.
    Body outputs: the next states (same types and shapes), `collected` values, and if `until` is set, a scalar that
    ends the loop after this step when it is not zero.
    Outputs: the final states, then each collected value stacked along a new first axis with one row for each step run.

    With `backwards`, step `i` of `n` reads and writes row `n - 1 - i`; this never comes with `until`.

    Two fields do not affect running. Gradients pass through only the last `truncate` steps, unless it is negative.
    `is_gradient` tells rewrites that the loop reads a history of states, so more rows of that size are affordable.
    """

    body: Subgraph
    sequences: int
    states: int
    collected: int
    until: bool = False
    backwards: bool = False
    truncate: int = -1
    is_gradient: bool = False

    @property
    def subgraphs(self) -> tuple[Subgraph, ...]:
        return (self.body,)

    def with_subgraphs(self, subgraphs: Sequence[Subgraph]) -> Self:
        return replace(self, body=subgraphs[0])

    def split_inputs(self, items: Sequence[Item]) -> tuple[list[Item], list[Item], list[Item]]:
        """One item for each body input, as those of the sequences, the states and the fixed arrays."""
        middle = self.sequences + self.states
        return list(items[: self.sequences]), list(items[self.sequences : middle]), list(items[middle:])

    def split_outputs(self, items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
        """One item for each output, as those of the states and the collected values."""
        return list(items[: self.states]), list(items[self.states : self.states + self.collected])

    def make_node(self, *inputs: Variable) -> Apply:
        check_nesting(self.body.depth)
        sequences, initial, fixed = self.split_inputs(inputs[1:])
        next_states, collected = self.split_outputs(self.body.outputs)
        expected = [row_type(x) for x in sequences] + [x.type for x in initial + fixed]
        assert expected == [x.type for x in self.body.inputs], "the body's inputs must have the loop's types"
        assert [x.type for x in next_states] == [x.type for x in initial], "states must keep their types"
        assert not (self.until and self.backwards)
        return Apply(self, inputs, [x.type() for x in initial] + [stacked_type(x)() for x in collected])


def row_type(x: Variable) -> TensorType:
    """The type of `x[i]`."""
    return x.type.clone(broadcastable=x.broadcastable[1:])


def stacked_type(x: Variable) -> TensorType:
    """The type of an array whose rows are like `x`."""
    return x.type.clone(broadcastable=(False, *x.broadcastable))


@dataclass(frozen=True, eq=False)
class Conditional(Control):
    """A branch that runs only one of two inner graphs. Inputs: a scalar, then the inputs that both graphs take."""

    if_true: Subgraph
    if_false: Subgraph

    @property
    def subgraphs(self) -> tuple[Subgraph, ...]:
        return self.if_true, self.if_false

    def with_subgraphs(self, subgraphs: Sequence[Subgraph]) -> Self:
        return type(self)(*subgraphs)

    def make_node(self, *inputs: Variable) -> Apply:
        for graph in self.subgraphs:
            check_nesting(graph.depth)
            assert [x.type for x in graph.inputs] == [x.type for x in inputs[1:]]
            assert [x.type for x in graph.outputs] == [x.type for x in self.if_true.outputs]
        return Apply(self, inputs, [x.type() for x in self.if_true.outputs])


@dataclass(frozen=True, eq=False)
class IfElse(Op):
    """A lazy conditional as the user's graph holds it.

    Inputs: a scalar, the value if it is not zero, and the value if it is.
    The branches are ordinary inputs, so that any variable in them can be replaced or differentiated by.
    `close_branches` makes a `Conditional` of this before anything runs.
    """

    __props__ = ()

    def make_node(self, *inputs: Variable) -> Apply:
        condition, if_true, if_false = inputs
        assert condition.ndim == 0 and if_true.type == if_false.type
        return Apply(self, inputs, [if_true.type()])

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        output_storage[0][0] = inputs[1] if inputs[0] else inputs[2]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """For each input, whether the output's value depends on it."""
        return [[False], [True], [True]]

    def needed_gradients(
        self, node: Apply, grad_outputs: Sequence[Variable | None], needs_input_grad: Sequence[bool]
    ) -> list[Variable | None]:
        """The gradient goes to the branch that was chosen, and zero to the other."""
        (condition, if_true, if_false), (grad_output,) = node.inputs, grad_outputs
        assert grad_output is not None
        return [
            None,
            self(condition, grad_output, filled_like(if_true, 0, grad_output.dtype)),
            self(condition, filled_like(if_false, 0, grad_output.dtype), grad_output),
        ]

"""The loop builder, with which a loop's inputs and outputs are added and removed without counting positions."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from symcl.graph.core import Apply, Variable
from symcl.graph.ops.control import Loop, Subgraph
from symcl.graph.ops.slicing import take_slices
from symcl.graph.ops.views import Extent
from symcl.graph.traversal import leaves, replace


class CarriedState(NamedTuple):
    """A loop-carried state: its value before the loop, and the body's variable for its value after a step."""

    initial: Variable
    next_value: Variable


@dataclass
class LoopBuilder:
    """A mutable form of a `Loop` node, from which `build` makes a new one.

    The keys of `sequences`, `states` and `fixed` are the body's inputs, and may be any variables in the body.
    `op` supplies the direction and the other fields of a `Loop` that do not count anything.
    """

    op: Loop
    steps: Variable
    sequences: dict[Variable, Variable]
    states: dict[Variable, CarriedState]
    fixed: dict[Variable, Variable]
    collected: list[Variable]
    condition: Variable | None = None

    @classmethod
    def of(cls, node: Apply) -> LoopBuilder:
        """A builder that starts from a `Loop` node."""
        op = node.op
        assert isinstance(op, Loop)
        sequences, initial, fixed = op.split_inputs(list(zip(op.body.inputs, node.inputs[1:], strict=True)))
        next_value, collected = op.split_outputs(op.body.outputs)
        states = {x: CarriedState(first, after) for (x, first), after in zip(initial, next_value, strict=True)}
        condition = op.body.outputs[-1] if op.until else None
        return cls(op, node.inputs[0], dict(sequences), states, dict(fixed), collected, condition)

    @property
    def inputs(self) -> list[Variable]:
        """The body's inputs."""
        return [*self.sequences, *self.states, *self.fixed]

    @property
    def outputs(self) -> list[Variable]:
        """The body's outputs."""
        condition = [] if self.condition is None else [self.condition]
        return [state.next_value for state in self.states.values()] + self.collected + condition

    def copy(self) -> LoopBuilder:
        """A builder that can be changed without affecting this one."""
        return self.substituted({})

    def substituted(self, replacements: Mapping[Variable, Variable]) -> LoopBuilder:
        """A copy whose outputs are computed with variables swapped for others. The inputs stay listed."""
        outputs = iter(replace(self.outputs, replacements) if replacements else self.outputs)
        return LoopBuilder(
            self.op,
            self.steps,
            dict(self.sequences),
            {x: CarriedState(state.initial, next(outputs)) for x, state in self.states.items()},
            dict(self.fixed),
            [next(outputs) for _ in self.collected],
            next(outputs, None),
        )

    def freeze(self, state: Variable) -> None:
        """Stop carrying a state. What still reads it, such as for its shape, gets the initial value."""
        self.fixed[state] = self.states.pop(state).initial

    def rows(self, sequence: Variable) -> Variable:
        """The rows of an outer array that the steps read."""
        counter = self.steps.owner
        if counter and counter.op == Extent(0) and counter.inputs[0] is sequence:
            return sequence
        return take_slices(sequence, [slice(self.steps)])

    def build(self) -> tuple[dict[Variable, Variable], dict[Variable, Variable]]:
        """A new loop: the final value of each state, and the history of each collected variable.

        Inputs that nothing reads are left out, and a variable that is listed twice is collected once.
        """
        loop = dataclasses.replace(self, collected=list(dict.fromkeys(self.collected)))
        if not loop.states and not loop.collected:
            return {}, {}
        read = set(leaves(loop.outputs, loop.inputs))
        loop.sequences = {x: outer for x, outer in self.sequences.items() if x in read}
        loop.fixed = {x: outer for x, outer in self.fixed.items() if x in read}
        inner = {x: x.type(x.name) for x in loop.inputs}
        op = dataclasses.replace(
            self.op,
            body=Subgraph(tuple(inner.values()), tuple(replace(loop.outputs, inner))),
            sequences=len(loop.sequences),
            states=len(loop.states),
            collected=len(loop.collected),
            until=loop.condition is not None,
        )
        initial = [state.initial for state in loop.states.values()]
        node = op.make_node(self.steps, *loop.sequences.values(), *initial, *loop.fixed.values())
        finals, histories = op.split_outputs(node.outputs)
        return dict(zip(loop.states, finals, strict=True)), dict(zip(loop.collected, histories, strict=True))

    def results(self) -> list[Variable]:
        """The outputs of a new loop: one for each state, then one for each entry of `collected`."""
        finals, histories = self.build()
        return [*finals.values(), *(histories[x] for x in self.collected)]

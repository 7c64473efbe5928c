"""Operations that hold inner graphs: loops and lazy choices."""

from dataclasses import dataclass

from symcl.graph.core import Op, Variable


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A closed graph: its outputs depend on its inputs and on constants alone."""

    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]


@dataclass(frozen=True, eq=False)
class Loop(Op):
    """Runs `body` for a number of steps, carrying states from each step to the next.

    Inputs: the number of steps (an integer scalar), `sequences` arrays with at least that many rows, the initial
    values of `states` states, then arrays that stay fixed.
    Body inputs: one row of each sequence, the states, the fixed arrays.
    Body outputs: the next states (same types and shapes), `collected` values, and if `until` is set, a scalar that
    ends the loop after this step when it is not zero.
    Outputs: the final states, then each collected value stacked along a new first axis with one row for each step run.

    With `backwards`, step `i` of `n` reads and writes row `n - 1 - i`; this never comes with `until`.
    """

    body: Subgraph
    sequences: int
    states: int
    collected: int
    until: bool = False
    backwards: bool = False


@dataclass(frozen=True, eq=False)
class Conditional(Op):
    """Runs only one of two graphs. Inputs: a scalar, then the inputs that both graphs take."""

    if_true: Subgraph
    if_false: Subgraph

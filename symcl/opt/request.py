"""Plan requests: the shapes and host values of one call, and for a loop's body, its rows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from symcl.graph.core import Array, Variable
from symcl.graph.shapes.integers import Integer, Shape, Symbol, unknown

ROW = unknown("loop_row", 0, 2**62)  # the row of its sequences and histories that a loop's body is working on


@dataclass
class Request:
    """A request for a plan: what is known of a stage's inputs at a call."""

    shapes: list[Shape]
    symbols: dict[Symbol, int]  # the value of each dynamic size at this call
    integers: Mapping[Variable, Integer]  # integer scalars that the host holds
    host_values: Mapping[Variable, Array]  # other inputs that decide shapes
    by_value: Collection[Variable]
    arguments: Collection[Variable]  # the inputs that the function's caller gave
    # For some outputs, by position, the input whose buffer the plan may overwrite with it.
    donated: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Rows:
    """The inputs and outputs of a loop's body that are rows of larger arrays, by position."""

    inputs: range
    outputs: range
    states: range  # the inputs that each step replaces

"""Gradient modifiers, such as stop-gradient and clipping, and the markers for gradients that do not exist."""

from dataclasses import dataclass

from symcl.graph.constants import constant
from symcl.graph.core import Apply, Array, Primitive, Variable
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Shape
from symcl.graph.source_info import located
from symcl.graph.types import TensorType


class _MarkerType:
    """The type of a variable that stands in for a gradient and has no value."""

    def __call__(self, name: str | None = None) -> Variable:
        """A new variable of this type."""
        return Variable(self, name=name)  # type: ignore[arg-type]

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return type(self).__name__


class DisconnectedType(_MarkerType):
    """`DisconnectedType()()` is the gradient of a variable whose values do not affect the cost."""


class NullType(_MarkerType):
    """The type of a gradient that is undefined or not implemented, for the reason in `why_null`."""

    def __init__(self, why_null: str = "This gradient is not defined.") -> None:
        self.why_null = why_null


def is_null(gradient: Variable | None) -> bool:
    """Whether the gradient is undefined or not implemented."""
    return gradient is not None and isinstance(gradient.type, NullType)


def is_disconnected(gradient: Variable | None) -> bool:
    """Whether the gradient is the marker for no connection."""
    return gradient is not None and isinstance(gradient.type, DisconnectedType)


@dataclass(frozen=True)
class GradientModifier(Primitive):
    """The identity, with a gradient that `kind` modifies.

    The kinds are "zero", "disconnected", "undefined" (with a reason), "scale" (with a factor) and "clip" (with bounds).
    """

    kind: str
    parameters: tuple[float | str, ...] = ()

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[0].type]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        return [shape_env.shape(node.inputs[0])]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return values

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Whether the input counts as affecting the output."""
        return [[self.kind != "disconnected"]]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable | None]:
        (grad_output,) = grad_outputs
        if self.kind == "undefined":
            return [NullType(located(str(self.parameters[0]), node.origin))()]
        numbers = [constant(number, grad_output.dtype) for number in self.parameters]
        if self.kind == "scale":
            return [elementwise("mul", grad_output, *numbers)]
        if self.kind == "clip":
            return [elementwise("minimum", elementwise("maximum", grad_output, numbers[0]), numbers[1])]
        return [None]

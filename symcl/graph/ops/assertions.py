"""Run-time assertions on values."""

from dataclasses import dataclass

from symcl.graph.core import Apply, Array, Primitive, Variable
from symcl.graph.ops.elementwise import cast
from symcl.graph.ops.reductions import Reduce
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Shape
from symcl.graph.source_info import CALL_ERRORS
from symcl.graph.types import TensorType

_ERRORS = {error.__name__: error for error in CALL_ERRORS}


@dataclass(frozen=True)
class Assert(Primitive):
    """The identity on its first input, which fails the call if that has elements and the second input is false.

    The condition is a bool scalar. Unlike a `ShapeCheck`'s, it stays on the device, so it does not cut the graph.
    """

    error: str  # the name of the exception's class
    message: str

    def failure(self) -> Exception:
        """What a call raises."""
        return _ERRORS[self.error](self.message)

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        x, holds = inputs
        assert self.error in _ERRORS and holds.type == TensorType("bool", ())
        return [x.type]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        return [shape_env.shape(node.inputs[0])]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        if values[0].size and not values[1]:
            raise self.failure()
        return values[:1]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        return [grad_outputs[0]]

    def __str__(self) -> str:
        return f"Assert{{{self.error}}}"


def all_true(holds: Variable) -> Variable:
    """Whether no element is zero, as a bool scalar."""
    holds = cast(holds, "bool")
    return Reduce(tuple(range(holds.ndim)), "prod", "bool", "bool")(holds) if holds.ndim else holds


def asserted(x: Variable, holds: Variable, error: type[Exception], message: str) -> Variable:
    """`x`, but a call that needs its values raises the error unless every element of `holds` is true."""
    return Assert(error.__name__, message)(x, all_true(holds))

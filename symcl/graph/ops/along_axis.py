"""The base class of the operations that work along one axis: softmax, prefix scans and sorting."""

from dataclasses import dataclass

from symcl.graph.core import Apply, Primitive, Variable
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Shape
from symcl.graph.types import TensorType


@dataclass(frozen=True)
class AlongAxis(Primitive):
    """An operation along one axis whose result has the shape of its first input."""

    axis: int

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[0].type]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        return [shape_env.shape(node.inputs[0])]

"""Sorting and binary search."""

from dataclasses import dataclass

import numpy as np

from symcl.graph.core import Apply, Array, Primitive, Variable
from symcl.graph.ops.along_axis import AlongAxis
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Shape
from symcl.graph.types import TensorType


@dataclass(frozen=True)
class ArgSort(AlongAxis):
    """NumPy's `argsort`. The sort is stable and puts NaN last."""

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[0].type.clone(dtype="int64")]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return [np.argsort(values[0], self.axis, kind="stable")]


@dataclass(frozen=True)
class SearchSorted(Primitive):
    """NumPy's `searchsorted`. Inputs: a sorted vector, then values of the same dtype."""

    side: str = "left"

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[1].type.clone(dtype="int64")]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        return [shape_env.shape(node.inputs[1])]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return [np.searchsorted(values[0], values[1], "left" if self.side == "left" else "right")]

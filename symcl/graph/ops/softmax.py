"""Softmax, which keeps its name until it is lowered so that the stabilising rules can see it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from symcl.graph.core import Apply, Array, Variable
from symcl.graph.dtypes import upcast
from symcl.graph.ops.along_axis import AlongAxis
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.reductions import plain_sum
from symcl.graph.types import pairwise_sum


@dataclass(frozen=True)
class Softmax(AlongAxis):
    """The softmax of floats, or its logarithm."""

    logarithm: bool = False

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        x = values[0].astype(upcast(values[0].dtype.name, "float32"))
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        total = pairwise_sum(np.exp(shifted), (self.axis,))
        return [shifted - np.log(total) if self.logarithm else np.exp(shifted) / total]

    def gradients(self, node: Apply, *given: Variable) -> list[Variable]:
        (gradient,), (result,) = given, node.outputs
        if self.logarithm:
            return [gradient - elementwise("exp", result) * plain_sum(gradient, [self.axis], keepdims=True)]
        return [result * (gradient - plain_sum(gradient * result, [self.axis], keepdims=True))]

"""Softmax, which stays one operation until lowering so that the stabilising rewrites can match it."""

from dataclasses import dataclass

import numpy as np

from symcl.graph.core import Apply, Array, Variable
from symcl.graph.dtypes import widened_dtype
from symcl.graph.ops.along_axis import AlongAxis
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.reductions import plain_sum
from symcl.graph.types import pairwise_sum


@dataclass(frozen=True)
class Softmax(AlongAxis):
    """The softmax of floats, or its logarithm."""

    logarithm: bool = False

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        x = values[0].astype(widened_dtype(node.inputs[0].dtype))
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        total = pairwise_sum(np.exp(shifted), (self.axis,))
        return [shifted - np.log(total) if self.logarithm else np.exp(shifted) / total]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        (grad_output,), (result,) = grad_outputs, node.outputs
        if self.logarithm:
            return [grad_output - elementwise("exp", result) * plain_sum(grad_output, [self.axis], keepdims=True)]
        return [result * (grad_output - plain_sum(grad_output * result, [self.axis], keepdims=True))]

"""Prefix scans: cumulative sums, cumulative products and linear recurrences."""

from dataclasses import dataclass

import numpy as np

from symcl.graph.constants import as_size
from symcl.graph.core import Apply, Array, Variable
from symcl.graph.ops.along_axis import AlongAxis
from symcl.graph.ops.elementwise import cast
from symcl.graph.ops.slicing import shift
from symcl.graph.ops.views import broadcast, extents
from symcl.graph.types import for_summing


def _flip(x: Variable, axis: int) -> Variable:
    return x[(slice(None),) * axis + (slice(None, None, -1),)]


@dataclass(frozen=True)
class Cumulative(AlongAxis):
    """An inclusive prefix scan: the cumulative "sum" or "prod"."""

    kind: str

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        x = for_summing(values[0])
        return [(np.add if self.kind == "sum" else np.multiply).accumulate(x, self.axis, x.dtype)]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        x, backwards = node.inputs[0], _flip(grad_outputs[0], self.axis)
        if self.kind == "sum":
            return [_flip(self(backwards), self.axis)]
        carried = Recurrence(self.axis)(shift(_flip(x, self.axis), self.axis, 0), backwards)
        return [_flip(carried, self.axis) * shift(node.outputs[0], self.axis, 1)]


@dataclass(frozen=True)
class Recurrence(AlongAxis):
    """A first-order linear recurrence: `y[0] = b[0]` and `y[i] = a[i] * y[i - 1] + b[i]`.

    The inputs `a` and `b` have one shape and dtype. It is its own gradient, and gives those of `prod` and `cumprod`
    without dividing.
    """

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        scale, result = (np.moveaxis(for_summing(x), self.axis, 0).copy() for x in values)
        for i in range(1, len(result)):
            result[i] += scale[i] * result[i - 1]
        return [np.moveaxis(result, 0, self.axis)]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        scale = shift(_flip(node.inputs[0], self.axis), self.axis, 0)
        carried = _flip(self(scale, _flip(grad_outputs[0], self.axis)), self.axis)
        return [carried * shift(node.outputs[0], self.axis, 0), carried]


def product_of_others(x: Variable, axis: int) -> Variable:
    """For each element, the product of the rest along the axis. Nothing is divided, so zeros are safe at any order."""
    return _exclusive_cumprod(x, axis) * _flip(_exclusive_cumprod(_flip(x, axis), axis), axis)


def _exclusive_cumprod(x: Variable, axis: int) -> Variable:
    first_only = shift(broadcast(cast(as_size(0), x.dtype), extents(x)), axis, 1)
    return Recurrence(axis)(shift(x, axis, 0), first_only)

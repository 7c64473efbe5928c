"""Running totals, products and recurrences."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from symcl.graph.constants import as_size
from symcl.graph.core import Apply, Array, Variable
from symcl.graph.ops.along_axis import AlongAxis
from symcl.graph.ops.elementwise import cast
from symcl.graph.ops.slicing import shift
from symcl.graph.ops.views import broadcast, extents
from symcl.graph.types import for_summing


def _mirrored(x: Variable, axis: int) -> Variable:
    return x[(slice(None),) * axis + (slice(None, None, -1),)]


@dataclass(frozen=True)
class Cumulative(AlongAxis):
    """The running "sum" or "prod"."""

    kind: str

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        x = for_summing(values[0])
        return [(np.add if self.kind == "sum" else np.multiply).accumulate(x, self.axis, x.dtype)]

    def gradients(self, node: Apply, *given: Variable) -> list[Variable]:
        x, backwards = node.inputs[0], _mirrored(given[0], self.axis)
        if self.kind == "sum":
            return [_mirrored(self(backwards), self.axis)]
        carried = Recurrence(self.axis)(shift(_mirrored(x, self.axis), self.axis, 0), backwards)
        return [_mirrored(carried, self.axis) * shift(node.outputs[0], self.axis, 1)]


@dataclass(frozen=True)
class Recurrence(AlongAxis):
    """`y[0] = b[0]` and `y[i] = a[i] * y[i - 1] + b[i]`, for inputs `a` and `b` of one shape and dtype.

    It is its own gradient, and gives those of products without dividing.
    """

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        scale, result = (np.moveaxis(for_summing(x), self.axis, 0).copy() for x in values)
        for i in range(1, len(result)):
            result[i] += scale[i] * result[i - 1]
        return [np.moveaxis(result, 0, self.axis)]

    def gradients(self, node: Apply, *given: Variable) -> list[Variable]:
        scale = shift(_mirrored(node.inputs[0], self.axis), self.axis, 0)
        carried = _mirrored(self(scale, _mirrored(given[0], self.axis)), self.axis)
        return [carried * shift(node.outputs[0], self.axis, 0), carried]


def product_of_others(x: Variable, axis: int) -> Variable:
    """For each element, the product of the rest along the axis. Nothing is divided, so zeros are safe at any order."""
    return _products_before(x, axis) * _mirrored(_products_before(_mirrored(x, axis), axis), axis)


def _products_before(x: Variable, axis: int) -> Variable:
    first_only = shift(broadcast(cast(as_size(0), x.dtype), extents(x)), axis, 1)
    return Recurrence(axis)(shift(x, axis, 0), first_only)

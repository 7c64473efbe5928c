"""The maximum whose gradient goes to one element, as PyTorch's pooling has it."""

from dataclasses import dataclass

from symcl.graph.core import Apply, Variable
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.reductions import ArgReduce, Reduce
from symcl.graph.ops.views import Iota, element_count, extents, reshape, restore_axes


@dataclass(frozen=True)
class FirstMaximum(Reduce):
    """A "max" `Reduce` over the last axes in everything but its gradient, which only the first of equal maxima gets.

    The backward pass keeps that element's position as a `position_dtype`, and needs neither operand nor result.
    """

    position_dtype: str = "int64"

    def gradients(self, node: Apply, *given: Variable) -> list[Variable]:
        x = node.inputs[0]
        window = extents(x)[self.axes[0] :]
        positions = cast(reshape(Iota()(element_count(window)), window), self.position_dtype)
        first = restore_axes(ArgReduce(self.axes, "max", self.position_dtype)(x), self.axes)
        return [elementwise("switch", elementwise("eq", positions, first), restore_axes(given[0], self.axes), 0)]

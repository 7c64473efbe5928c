"""Reductions: operations whose results lack some axes of their operand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from symcl.errors import ShapeError
from symcl.graph.constants import as_size
from symcl.graph.core import Apply, Array, Primitive, Variable
from symcl.graph.dtypes import widened_dtype
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.prefix_scans import product_of_others
from symcl.graph.ops.views import Iota, broadcast, element_count, extents, reshape, restore_axes
from symcl.graph.ops.windows import Windows
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Shape
from symcl.graph.types import TensorType, pairwise_sum


@dataclass(frozen=True)
class _ReductionOp(Primitive):
    """An operation whose results lack `axes`, which are sorted and not negative."""

    axes: tuple[int, ...]

    def _reduced_type(self, x: Variable, dtype: str) -> TensorType:
        return TensorType(dtype, [flag for axis, flag in enumerate(x.broadcastable) if axis not in self.axes])

    def _refuse_empty(self, node: Apply, shape_env: ShapeEnv, what: str) -> None:
        x = node.inputs[0]
        if not all(shape_env.at_least(shape_env.shape(x)[axis], 1) for axis in self.axes):
            raise ShapeError(
                f"The {what} over axes {self.axes} of shape {shape_env.shown(x)} has no elements to choose from."
            )

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        shape = tuple(extent for axis, extent in enumerate(shape_env.shape(node.inputs[0])) if axis not in self.axes)
        return [shape] * len(node.outputs)


@dataclass(frozen=True)
class Reduce(_ReductionOp):
    """A "sum", "prod", "max" or "min", accumulated in `accumulator` and given as `dtype`.

    A float32 sum with a float64 accumulator asks for accuracy, which a device may reach with pairs of floats.
    """

    kind: str
    dtype: str
    accumulator: str

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [self._reduced_type(inputs[0], self.dtype)]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        if self.kind in ("max", "min"):
            self._refuse_empty(node, shape_env, self.kind)
        return super().output_shapes(node, shape_env)

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        x = values[0].astype(self.accumulator)
        if self.kind == "sum":
            return [pairwise_sum(x, self.axes).reshape(shapes[0])]
        function = {"prod": np.multiply, "max": np.maximum, "min": np.minimum}[self.kind]
        return [function.reduce(x, self.axes, x.dtype)]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        x, grad_output = node.inputs[0], restore_axes(grad_outputs[0], self.axes)
        if self.kind == "sum":
            return [broadcast(grad_output, extents(x))]
        if self.kind == "prod":
            return [grad_output * self._product_of_others(x)]
        return [elementwise("switch", elementwise("eq", x, restore_axes(node.outputs[0], self.axes)), grad_output, 0)]

    def _product_of_others(self, x: Variable) -> Variable:
        result = None
        for axis in self.axes:
            others = product_of_others(x, axis)
            result = others if result is None else result * others
            x = restore_axes(Reduce((axis,), "prod", x.dtype, self.accumulator)(x), [axis])
        return broadcast(cast(as_size(1), x.dtype), extents(x)) if result is None else result


@dataclass(frozen=True)
class MaxWithIdentity(Reduce):
    """A "max" `Reduce` of floats with the identity -inf for no elements, as the shift of a log-sum-exp needs."""

    def _refuse_empty(self, node: Apply, shape_env: ShapeEnv, what: str) -> None:
        pass

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return [values[0].max(self.axes, initial=-np.inf)]


@dataclass(frozen=True)
class FirstMaximum(Reduce):
    """A "max" `Reduce` over the last axes in everything but its gradient, which only the first of equal maxima gets.

    The backward pass keeps that element's position as a `position_dtype`, and needs neither operand nor result.
    """

    position_dtype: str = "int64"

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        x = node.inputs[0]
        window = extents(x)[self.axes[0] :]
        positions = cast(reshape(Iota()(element_count(window)), window), self.position_dtype)
        first = ArgReduce(self.axes, "max", self.position_dtype)(x)
        if x.owner and isinstance(x.owner.op, Windows) and (inside := x.owner.op.first_inside(x.owner)) is not None:
            first = elementwise("maximum", first, cast(inside, self.position_dtype))  # padding must not win a tie
        is_first = elementwise("eq", positions, restore_axes(first, self.axes))
        return [elementwise("switch", is_first, restore_axes(grad_outputs[0], self.axes), 0)]


def plain_sum(x: Variable, axes: Sequence[int], keepdims: bool = False) -> Variable:
    """A sum in the array's own precision (at least float32), as gradients and norms use."""
    if not axes:
        return x
    result = Reduce(tuple(axes), "sum", x.dtype, widened_dtype(x.dtype))(x)
    return restore_axes(result, axes) if keepdims else result


def sum_to_pattern(gradient: Variable, pattern: Sequence[bool]) -> Variable:
    """Sum a gradient over the axes along which its variable was broadcast."""
    if not isinstance(gradient.type, TensorType):
        return gradient  # the marker for a gradient that does not exist
    axes = [axis for axis, flag in enumerate(pattern) if flag and not gradient.broadcastable[axis]]
    return plain_sum(gradient, axes, keepdims=True)


@dataclass(frozen=True)
class ArgReduce(_ReductionOp):
    """The row-major position over `axes` of the first "max" or "min". NaN beats every number."""

    kind: str
    dtype: str = "int64"

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [self._reduced_type(inputs[0], self.dtype)]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        self._refuse_empty(node, shape_env, f"arg{self.kind}")
        return super().output_shapes(node, shape_env)

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        count = math.prod(values[0].shape[axis] for axis in self.axes)
        rows = np.moveaxis(values[0], self.axes, range(-len(self.axes), 0)).reshape(*shapes[0], count)
        return [rows.argmax(-1) if self.kind == "max" else rows.argmin(-1)]


@dataclass(frozen=True)
class Moments(_ReductionOp):
    """The mean and the biased variance of floats, from one pass over them. Both are NaN unless all are finite."""

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [self._reduced_type(inputs[0], inputs[0].dtype)] * 2

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        x = values[0].astype("float64")
        count = math.prod(x.shape[axis] for axis in self.axes)
        mean = pairwise_sum(x, self.axes) / count
        variance = pairwise_sum(np.square(x - mean), self.axes).reshape(shapes[0]) / count
        return [np.where(np.isnan(variance), np.nan, mean.reshape(shapes[0])), variance]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        x = node.inputs[0]
        count = cast(element_count(extents(x)[axis] for axis in self.axes), widened_dtype(x.dtype))
        grad_mean, grad_variance = (
            restore_axes(g, self.axes) for g in (grad_outputs[0] / count, grad_outputs[1] * 2 / count)
        )
        return [(x - restore_axes(node.outputs[0], self.axes)) * grad_variance + grad_mean]

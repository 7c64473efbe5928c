"""Operations along axes: reductions, running totals, softmax and sorting."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symcl.errors import ShapeError
from symcl.graph.constants import as_size
from symcl.graph.core import Apply, Array, Primitive, Variable
from symcl.graph.facts import Facts
from symcl.graph.integers import Shape
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.slicing import shift
from symcl.graph.ops.views import broadcast, element_count, extents, restore_axes
from symcl.graph.types import TensorType, upcast


@dataclass(frozen=True)
class _AlongAxes(Primitive):
    """An operation whose results lack `axes`, which are sorted and not negative."""

    axes: tuple[int, ...]

    def _reduced_type(self, x: Variable, dtype: str) -> TensorType:
        return TensorType(dtype, [flag for axis, flag in enumerate(x.broadcastable) if axis not in self.axes])

    def _refuse_empty(self, node: Apply, facts: Facts, what: str) -> None:
        x = node.inputs[0]
        if not all(facts.at_least(facts.shape(x)[axis], 1) for axis in self.axes):
            raise ShapeError(
                f"The {what} over axes {self.axes} of shape {facts.shown(x)} has no elements to choose from."
            )

    def output_shapes(self, node: Apply, facts: Facts) -> list[Shape]:
        shape = tuple(extent for axis, extent in enumerate(facts.shape(node.inputs[0])) if axis not in self.axes)
        return [shape] * len(node.outputs)


@dataclass(frozen=True)
class Reduce(_AlongAxes):
    """A "sum", "prod", "max" or "min", accumulated in `accumulator` and given as `dtype`.

    A float32 sum with a float64 accumulator asks for accuracy, which a device may reach with pairs of floats.
    """

    kind: str
    dtype: str
    accumulator: str

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [self._reduced_type(inputs[0], self.dtype)]

    def output_shapes(self, node: Apply, facts: Facts) -> list[Shape]:
        if self.kind in ("max", "min"):
            self._refuse_empty(node, facts, self.kind)
        return super().output_shapes(node, facts)

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        function = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[self.kind]
        return [function.reduce(values[0].astype(self.accumulator), self.axes, self.accumulator)]

    def gradients(self, node: Apply, *given: Variable) -> list[Variable]:
        x, gradient = node.inputs[0], restore_axes(given[0], self.axes)
        if self.kind == "sum":
            return [broadcast(gradient, extents(x))]
        if self.kind == "prod":
            return [gradient * self._product_of_others(x)]
        return [elementwise("switch", elementwise("eq", x, restore_axes(node.outputs[0], self.axes)), gradient, 0)]

    def _product_of_others(self, x: Variable) -> Variable:
        """Products from both ends need no division, so zeros are safe in derivatives of every order."""
        result = None
        for axis in self.axes:
            mirror = (slice(None),) * axis + (slice(None, None, -1),)
            others = _products_before(x, axis) * _products_before(x[mirror], axis)[mirror]
            result = others if result is None else result * others
            x = restore_axes(Reduce((axis,), "prod", x.dtype, self.accumulator)(x), [axis])
        return broadcast(cast(as_size(1), x.dtype), extents(x)) if result is None else result


def _products_before(x: Variable, axis: int) -> Variable:
    return Recurrence(axis)(shift(x, axis, 0), _first_only(x, axis))


def _first_only(x: Variable, axis: int) -> Variable:
    return shift(broadcast(cast(as_size(0), x.dtype), extents(x)), axis, 1)


def plain_sum(x: Variable, axes: Sequence[int], keepdims: bool = False) -> Variable:
    """A sum in the array's own precision (at least float32), as gradients and norms use."""
    if not axes:
        return x
    result = Reduce(tuple(axes), "sum", x.dtype, "float32" if x.dtype == "float16" else x.dtype)(x)
    return restore_axes(result, axes) if keepdims else result


def sum_to_pattern(gradient: Variable, pattern: Sequence[bool]) -> Variable:
    """Sum a gradient over the axes along which its variable was broadcast."""
    if not isinstance(gradient.type, TensorType):
        return gradient  # the marker for a gradient that does not exist
    axes = [axis for axis, flag in enumerate(pattern) if flag and not gradient.broadcastable[axis]]
    return plain_sum(gradient, axes, keepdims=True)


@dataclass(frozen=True)
class ArgReduce(_AlongAxes):
    """The row-major position over `axes` of the first "max" or "min". NaN beats every number."""

    kind: str
    dtype: str = "int64"

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [self._reduced_type(inputs[0], self.dtype)]

    def output_shapes(self, node: Apply, facts: Facts) -> list[Shape]:
        self._refuse_empty(node, facts, f"arg{self.kind}")
        return super().output_shapes(node, facts)

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        count = int(np.prod([values[0].shape[axis] for axis in self.axes]))
        rows = np.moveaxis(values[0], self.axes, range(-len(self.axes), 0)).reshape(*shapes[0], count)
        return [rows.argmax(-1) if self.kind == "max" else rows.argmin(-1)]


@dataclass(frozen=True)
class Moments(_AlongAxes):
    """The mean and the biased variance of floats, from one pass over them."""

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [self._reduced_type(inputs[0], inputs[0].dtype)] * 2

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        x = values[0].astype("float64")
        count = np.prod([x.shape[axis] for axis in self.axes])
        mean = x.sum(self.axes, keepdims=True) / count
        return [mean.reshape(shapes[0]), np.square(x - mean).sum(self.axes) / count]

    def gradients(self, node: Apply, *given: Variable) -> list[Variable]:
        x = node.inputs[0]
        count = cast(element_count(extents(x)[axis] for axis in self.axes), upcast(x.dtype, "float32"))
        of_mean, of_variance = (restore_axes(g, self.axes) for g in (given[0] / count, given[1] * 2 / count))
        return [(x - restore_axes(node.outputs[0], self.axes)) * of_variance + of_mean]


@dataclass(frozen=True)
class _AlongAxis(Primitive):
    """An operation that keeps the shape."""

    axis: int

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[0].type]

    def output_shapes(self, node: Apply, facts: Facts) -> list[Shape]:
        return [facts.shape(node.inputs[0])]

    def _mirrored(self, x: Variable) -> Variable:
        return x[(slice(None),) * self.axis + (slice(None, None, -1),)]


@dataclass(frozen=True)
class Softmax(_AlongAxis):
    """The softmax of floats, or its logarithm."""

    logarithm: bool = False

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        x = values[0].astype(upcast(values[0].dtype.name, "float32"))
        shifted = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        total = np.exp(shifted).sum(self.axis, keepdims=True)
        return [shifted - np.log(total) if self.logarithm else np.exp(shifted) / total]

    def gradients(self, node: Apply, *given: Variable) -> list[Variable]:
        (gradient,), (result,) = given, node.outputs
        if self.logarithm:
            return [gradient - elementwise("exp", result) * plain_sum(gradient, [self.axis], keepdims=True)]
        return [result * (gradient - plain_sum(gradient * result, [self.axis], keepdims=True))]


@dataclass(frozen=True)
class Cumulative(_AlongAxis):
    """The running "sum" or "prod"."""

    kind: str

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        x = values[0].astype("float32") if values[0].dtype == "float16" else values[0]
        return [(np.add if self.kind == "sum" else np.multiply).accumulate(x, self.axis, x.dtype)]

    def gradients(self, node: Apply, *given: Variable) -> list[Variable]:
        x, backwards = node.inputs[0], self._mirrored(given[0])
        if self.kind == "sum":
            return [self._mirrored(self(backwards))]
        carried = Recurrence(self.axis)(shift(self._mirrored(x), self.axis, 0), backwards)
        return [self._mirrored(carried) * shift(node.outputs[0], self.axis, 1)]


@dataclass(frozen=True)
class Recurrence(_AlongAxis):
    """`y[0] = b[0]` and `y[i] = a[i] * y[i - 1] + b[i]`, for inputs `a` and `b` of one shape and dtype.

    It is its own gradient, and gives those of products without dividing.
    """

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        scale, result = np.moveaxis(values[0], self.axis, 0), np.moveaxis(values[1], self.axis, 0).copy()
        for i in range(1, len(result)):
            result[i] += scale[i] * result[i - 1]
        return [np.moveaxis(result, 0, self.axis)]

    def gradients(self, node: Apply, *given: Variable) -> list[Variable]:
        scale = shift(self._mirrored(node.inputs[0]), self.axis, 0)
        carried = self._mirrored(self(scale, self._mirrored(given[0])))
        return [carried * shift(node.outputs[0], self.axis, 0), carried]


@dataclass(frozen=True)
class ArgSort(_AlongAxis):
    """The positions that sort the axis. The sort is stable and puts NaN last."""

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[0].type.clone(dtype="int64")]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        return [np.argsort(values[0], self.axis, kind="stable")]


@dataclass(frozen=True)
class SearchSorted(Primitive):
    """For each value, how many entries of a sorted vector of the same dtype come before it. Inputs: vector, values."""

    side: str = "left"

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[1].type.clone(dtype="int64")]

    def output_shapes(self, node: Apply, facts: Facts) -> list[Shape]:
        return [facts.shape(node.inputs[1])]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        return [np.searchsorted(values[0], values[1], "left" if self.side == "left" else "right")]

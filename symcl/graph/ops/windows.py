"""Sliding windows, from which pooling is built."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from symcl.errors import ShapeError
from symcl.graph.constants import as_size, constant_size
from symcl.graph.core import Apply, Array, Primitive, Variable
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.views import Iota, extents, pad_right
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Integer, Shape
from symcl.graph.types import TensorType, for_summing


class WindowDimension(NamedTuple):
    """The windows along one axis: offset `t` of window `i` is position `i * stride + t - before`."""

    size: Integer
    stride: int
    before: Integer
    windows: Integer


@dataclass(frozen=True)
class _WindowOp(Primitive):
    """An operation on sliding windows over the last `rank` axes.

    Inputs: the array, then the four fields of a `WindowDimension` for each such axis.
    """

    rank: int
    first_shape_operand = 1

    def window_dimensions(self, node: Apply, shape_env: ShapeEnv) -> list[WindowDimension]:
        """The geometry of each axis."""
        values = [shape_env.integer(x) for x in node.inputs[1 : 1 + 4 * self.rank]]
        found = []
        for size, stride, before, windows in zip(*[iter(values)] * 4, strict=True):
            if not (shape_env.at_least(size, 1) and shape_env.at_least(stride, 1)):
                shown = f"size {shape_env.value(size)} and stride {shape_env.value(stride)}"
                raise ShapeError(f"A window needs a positive size and stride, but got {shown}.")
            found.append(WindowDimension(size, shape_env.fix(stride), before, shape_env.maximum(windows, 0)))
        return found

    def _positions(self, values: list[Array], shape: tuple[int, ...]) -> Iterator[tuple[Array, Array]]:
        """For each axis, the position of each offset of each window, and whether it is in bounds."""
        for axis, extent in enumerate(shape[-self.rank :]):
            size, stride, before, windows = map(int, values[1 + 4 * axis : 5 + 4 * axis])
            positions = np.arange(windows)[:, None] * stride + np.arange(size) - before
            others = [a for a in range(2 * self.rank) if a % self.rank != axis]
            positions = np.expand_dims(positions, others)
            yield positions, (positions >= 0) & (positions < extent)

    @property
    def _inside(self) -> tuple[EllipsisType | slice, ...]:
        """An index of the padded array that leaves out the padding."""
        return (..., *[slice(-1)] * self.rank)

    def _key(self, values: list[Array], shape: tuple[int, ...]) -> tuple[EllipsisType | Array, ...]:
        """An index into the array padded by one element on each axis, which stands for all that is out of bounds."""
        return (..., *(np.where(inside, positions, -1) for positions, inside in self._positions(values, shape)))


@dataclass(frozen=True)
class Windows(_WindowOp):
    """An im2col: the last axes become the windows' indices, then the offsets in a window. Padding is `fill`."""

    fill: float

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[0].type.clone(broadcastable=inputs[0].broadcastable[: -self.rank] + (False,) * 2 * self.rank)]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        dimensions = self.window_dimensions(node, shape_env)
        leading = shape_env.shape(node.inputs[0])[: -self.rank]
        return [(*leading, *(d.windows for d in dimensions), *(d.size for d in dimensions))]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        x = values[0]
        padded = np.full(x.shape[: -self.rank] + tuple(n + 1 for n in x.shape[-self.rank :]), self.fill, x.dtype)
        padded[self._inside] = x
        return [padded[self._key(values, x.shape)]]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        x, *geometry = node.inputs
        return [OverlapAdd(self.rank)(grad_outputs[0], *geometry, *extents(x)[-self.rank :])]

    def first_inside(self, node: Apply) -> Variable | None:
        """For each window, the row-major offset of its first element that is not padding. None if that is always 0."""
        geometry = list(zip(*[iter(node.inputs[1:])] * 4, strict=True))
        if all(constant_size(before) == 0 for _, _, before, _ in geometry):
            return None
        offset = as_size(0)
        for axis, (size, stride, before, windows) in enumerate(geometry):
            starts = pad_right(Iota()(windows) * stride - before, self.rank - axis)
            offset = offset * size - elementwise("minimum", starts, 0)
        return offset


@dataclass(frozen=True)
class OverlapAdd(_WindowOp):
    """A col2im: each element of each window is added at its position. The result's last extents end the inputs."""

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[0].type.clone(broadcastable=inputs[0].broadcastable[: -2 * self.rank] + (False,) * self.rank)]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        leading = shape_env.shape(node.inputs[0])[: -2 * self.rank]
        return [(*leading, *(shape_env.integer(x) for x in node.inputs[-self.rank :]))]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        shape, x = shapes[0], for_summing(values[0])
        padded = np.zeros(shape[: -self.rank] + tuple(n + 1 for n in shape[-self.rank :]), x.dtype)
        np.add.at(padded, self._key(values, shape), x)  # type: ignore[arg-type]  # NumPy's stubs lack the ellipsis
        return [padded[self._inside]]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        return [Windows(self.rank, 0)(grad_outputs[0], *node.inputs[1 : -self.rank])]

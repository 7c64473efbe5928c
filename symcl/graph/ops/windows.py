"""Sliding windows, from which pooling is built."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from symcl.errors import ShapeError
from symcl.graph.constants import as_size, constant_size
from symcl.graph.core import Apply, Array, Primitive, Variable
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.views import Iota, extents, pad_right
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Integer, Shape
from symcl.graph.types import TensorType, for_summing


class Sliding(NamedTuple):
    """Along one axis, place `t` of window `i` shows position `i * stride + t - before`."""

    size: Integer
    stride: int
    before: Integer
    windows: Integer


@dataclass(frozen=True)
class _Sliding(Primitive):
    """Works on the last `rank` axes. Inputs: the array, then the four parts of a `Sliding` for each such axis."""

    rank: int
    first_shape_operand = 1

    def slidings(self, node: Apply, shape_env: ShapeEnv) -> list[Sliding]:
        """The geometry of each axis."""
        values = [shape_env.integer(x) for x in node.inputs[1 : 1 + 4 * self.rank]]
        found = []
        for size, stride, before, windows in zip(*[iter(values)] * 4, strict=True):
            if not (shape_env.at_least(size, 1) and shape_env.at_least(stride, 1)):
                shown = f"size {shape_env.value(size)} and stride {shape_env.value(stride)}"
                raise ShapeError(f"A window needs a positive size and stride, but got {shown}.")
            found.append(Sliding(size, shape_env.fix(stride), before, shape_env.maximum(windows, 0)))
        return found

    def _places(self, values: list[Array], shape: tuple[int, ...]) -> Iterator[tuple[Array, Array]]:
        """For each axis, the position that each place of each window shows, and whether it lies inside."""
        for axis, extent in enumerate(shape[-self.rank :]):
            size, stride, before, windows = map(int, values[1 + 4 * axis : 5 + 4 * axis])
            positions = np.arange(windows)[:, None] * stride + np.arange(size) - before
            others = [a for a in range(2 * self.rank) if a % self.rank != axis]
            positions = np.expand_dims(positions, others)
            yield positions, (positions >= 0) & (positions < extent)

    @property
    def _inside(self) -> tuple[Any, ...]:
        """An index of the grown array without its extra places."""
        return (..., *[slice(-1)] * self.rank)

    def _key(self, values: list[Array], shape: tuple[int, ...]) -> tuple[Any, ...]:
        """An index into the array grown by one place along each axis, where everything outside is sent."""
        return (..., *(np.where(inside, positions, -1) for positions, inside in self._places(values, shape)))


@dataclass(frozen=True)
class Windows(_Sliding):
    """Replaces the last axes by the windows' positions, then the places in a window. `fill` shows outside."""

    fill: float

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[0].type.clone(broadcastable=inputs[0].broadcastable[: -self.rank] + (False,) * 2 * self.rank)]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        slidings = self.slidings(node, shape_env)
        leading = shape_env.shape(node.inputs[0])[: -self.rank]
        return [(*leading, *(s.windows for s in slidings), *(s.size for s in slidings))]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        x = values[0]
        grown = np.full(x.shape[: -self.rank] + tuple(n + 1 for n in x.shape[-self.rank :]), self.fill, x.dtype)
        grown[self._inside] = x
        return [grown[self._key(values, x.shape)]]

    def gradients(self, node: Apply, *given: Variable) -> list[Variable]:
        x, *geometry = node.inputs
        return [OverlapAdd(self.rank)(given[0], *geometry, *extents(x)[-self.rank :])]

    def first_inside(self, node: Apply) -> Variable | None:
        """For each window, the row-major place of its first element that is no padding. None if that is always 0."""
        geometry = list(zip(*[iter(node.inputs[1:])] * 4, strict=True))
        if all(constant_size(before) == 0 for _, _, before, _ in geometry):
            return None
        place = as_size(0)
        for axis, (size, stride, before, windows) in enumerate(geometry):
            starts = pad_right(Iota()(windows) * stride - before, self.rank - axis)
            place = place * size - elementwise("minimum", starts, 0)
        return place


@dataclass(frozen=True)
class OverlapAdd(_Sliding):
    """Adds each place of each window to the position that it shows. The result's last extents end the inputs."""

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[0].type.clone(broadcastable=inputs[0].broadcastable[: -2 * self.rank] + (False,) * self.rank)]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        leading = shape_env.shape(node.inputs[0])[: -2 * self.rank]
        return [(*leading, *(shape_env.integer(x) for x in node.inputs[-self.rank :]))]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Any]:
        shape, x = shapes[0], for_summing(values[0])
        grown = np.zeros(shape[: -self.rank] + tuple(n + 1 for n in shape[-self.rank :]), x.dtype)
        np.add.at(grown, self._key(values, shape), x)
        return [grown[self._inside]]

    def gradients(self, node: Apply, *given: Variable) -> list[Variable]:
        return [Windows(self.rank, 0)(given[0], *node.inputs[1 : -self.rank])]

"""Gather and scatter: reads and writes at positions that integer arrays give."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from symcl.graph.core import Apply, Array, Primitive, Variable
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.slicing import check_written_shape, sum_to_shape
from symcl.graph.ops.views import (
    Iota,
    broadcast,
    dimshuffle,
    element_count,
    extents,
    filled_like,
    pad_left,
    pad_right,
    rebroadcast,
    reshape,
)
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Integer, Shape
from symcl.graph.types import TensorType, for_summing


def out_of_range(axis: int, extent: int, position: int | None = None) -> str:
    """The message for an index that does not fit."""
    which = "An index" if position is None else f"The index {position}"
    allowed = f"must lie between {-extent} and {extent - 1}" if extent else "cannot select from an empty axis"
    return f"{which} is out of range for axis {axis} of extent {extent}: indices {allowed}."


@dataclass(frozen=True)
class _IndexOp(Primitive):
    """An operation with NumPy's advanced indexing.

    Integer arrays of one rank give positions along `axes`, and broadcast against each other. The region that they
    select has the indices' axes first, then the array's other axes in order.
    """

    axes: tuple[int, ...]

    def indices(self, node: Apply) -> list[Variable]:
        """The index inputs, which come last."""
        return node.inputs[-len(self.axes) :]

    def region(self, node: Apply, shape_env: ShapeEnv) -> Shape:
        """The shape of the selected elements."""
        indices = self.indices(node)
        shape: list[Integer] = []
        for lengths in zip(*map(shape_env.shape, indices), strict=True):
            common = lengths[0]
            for length in lengths[1:]:
                if shape_env.equal(common, length) or shape_env.equal(length, 1):
                    continue
                if not shape_env.equal(common, 1):
                    shapes = " and ".join(str(shape_env.shown(index)) for index in indices)
                    raise IndexError(f"Index arrays must broadcast against each other, but have shapes {shapes}.")
                common = length
            shape.append(common)
        return (*shape, *(n for axis, n in enumerate(shape_env.shape(node.inputs[0])) if axis not in self.axes))

    def _key(self, x: Array, indices: Sequence[Array]) -> tuple[Array, ...]:
        key = tuple(np.broadcast_arrays(*indices))
        for axis, index in zip(self.axes, key, strict=True):
            wrong = index[(index < -x.shape[axis]) | (index >= x.shape[axis])]
            if wrong.size:
                raise IndexError(out_of_range(axis, x.shape[axis], int(wrong[0])))
        return tuple(index.astype("int64") for index in key)

    def _indexed_first(self, x: Array) -> Array:
        return np.moveaxis(x, self.axes, range(len(self.axes)))


@dataclass(frozen=True)
class Gather(_IndexOp):
    """The elements of the region. Inputs: the array, then the indices."""

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        x, *indices = inputs
        pattern = [all(flags) for flags in zip(*(index.broadcastable for index in indices), strict=True)]
        return [TensorType(x.dtype, pattern + [f for axis, f in enumerate(x.broadcastable) if axis not in self.axes])]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        return [self.region(node, shape_env)]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return [self._indexed_first(values[0])[self._key(values[0], values[1:])]]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        x, *indices = node.inputs
        return [Scatter(self.axes, add=True)(filled_like(x, 0), grad_outputs[0], *indices)]


@dataclass(frozen=True)
class Scatter(_IndexOp):
    """A copy with the region replaced or added to. Where an index repeats, all adds count, or the last write wins.

    Inputs: the array, values of its dtype and the region's rank, then the indices.
    """

    add: bool

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        x, values, index = inputs[:3]
        assert (values.ndim, values.dtype) == (index.ndim + x.ndim - len(self.axes), x.dtype)
        return [x.type]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        check_written_shape(node.inputs[1], self.region(node, shape_env), shape_env)
        return [shape_env.shape(node.inputs[0])]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        result = (for_summing(values[0]) if self.add else values[0]).copy()
        target, key = self._indexed_first(result), self._key(result, values[2:])
        if self.add:
            np.add.at(target, key, for_summing(values[1]))
        else:
            target[key] = values[1]
        return [result]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        (x, written, *indices), grad_output = node.inputs, grad_outputs[0]
        grad_region = Gather(self.axes)(grad_output, *indices)
        if self.add:
            return [grad_output, sum_to_shape(grad_region, written)]
        survives = pad_right(self._survivors(x, grad_region, indices), grad_region.ndim)
        grad_x = self(grad_output, filled_like(grad_region, 0), *indices)
        return [grad_x, sum_to_shape(elementwise("switch", survives, grad_region, 0), written)]

    def _survivors(self, x: Variable, region: Variable, indices: list[Variable]) -> Variable:
        """Which writes no later one overwrites: those whose number is still there after all are done."""
        shape = extents(region)[: indices[0].ndim]
        count = element_count(shape)
        numbers = reshape(Iota()(count), shape)
        leading = tuple(range(len(self.axes)))
        writers = broadcast(count, [extents(x)[axis] for axis in self.axes])
        last = Gather(leading)(Scatter(leading, add=False)(writers, numbers, *indices), *indices)
        return elementwise("eq", last, numbers)


def gather(x: Variable, axes: Sequence[int], indices: Sequence[Variable]) -> Variable:
    """The region that index arrays of any ranks select."""
    ndim = max(index.ndim for index in indices)
    return Gather(tuple(axes))(x, *(pad_left(index, ndim) for index in indices))


def take_along_axis(x: Variable, index: Variable, axis: int) -> Variable:
    """NumPy's `take_along_axis`."""
    indices = [
        dimshuffle(rebroadcast(Iota()(n), [x.broadcastable[a]]), [0 if b == a else "x" for b in range(x.ndim)])
        for a, n in enumerate(extents(x))
    ]
    indices[axis] = index
    return gather(x, range(x.ndim), indices)

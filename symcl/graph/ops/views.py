"""Shape operations: extents, transposes, reshapes, broadcasts and concatenation."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from symcl.errors import ShapeError
from symcl.graph.constants import as_size, constant, constant_size
from symcl.graph.core import Apply, Array, Primitive, Variable
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Integer, Shape, exact_quotient, product, total
from symcl.graph.types import TensorType


@dataclass(frozen=True)
class Extent(Primitive):
    """The length of one axis. The input's values are never computed for it."""

    axis: int

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [TensorType("int64", ())]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        return [()]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return [np.array(values[0].shape[self.axis])]


def extents(x: Variable) -> list[Variable]:
    """The length of each axis, as int64 scalars."""
    return [as_size(1) if flag else Extent(axis)(x) for axis, flag in enumerate(x.broadcastable)]


def element_count(shape: Iterable[Variable]) -> Variable:
    """The product of extents."""
    first, *others = list(shape) or [as_size(1)]
    return math.prod(others, start=first)


@dataclass(frozen=True)
class MakeVector(Primitive):
    """A vector of scalars of one dtype, such as a shape."""

    dtype: str

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        assert all(x.type == TensorType(self.dtype, ()) for x in inputs)
        return [TensorType(self.dtype, [False])]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        return [(len(node.inputs),)]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return [np.array(values, self.dtype)]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        return [grad_outputs[0][i] for i in range(len(node.inputs))]


@dataclass(frozen=True)
class DimShuffle(Primitive):
    """A transpose that also inserts an axis at each "x", and drops the broadcastable axes that are not named."""

    new_order: tuple[int | str, ...]

    @property
    def kept(self) -> list[int]:
        """The input axes that remain, in their new order."""
        return [axis for axis in self.new_order if isinstance(axis, int)]

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        (x,) = inputs
        kept = self.kept
        if len(set(kept)) < len(kept) or any(axis not in ("x", *range(x.ndim)) for axis in self.new_order):
            raise ValueError(f"dimshuffle takes 'x' and distinct axes below {x.ndim}, but got {self.new_order}.")
        for axis, flag in enumerate(x.broadcastable):
            if not flag and axis not in kept:
                raise ValueError(f"dimshuffle{self.new_order} drops axis {axis}. Mark it with addbroadcast first.")
        return [x.type.clone(broadcastable=[isinstance(a, str) or x.broadcastable[a] for a in self.new_order])]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        shape = shape_env.shape(node.inputs[0])
        return [tuple(1 if isinstance(axis, str) else shape[axis] for axis in self.new_order)]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        dropped = [axis for axis in range(values[0].ndim) if axis not in self.kept]
        return [values[0].transpose(self.kept + dropped).reshape(shapes[0])]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        axes = range(node.inputs[0].ndim)
        return [dimshuffle(grad_outputs[0], [self.new_order.index(a) if a in self.new_order else "x" for a in axes])]


def dimshuffle(x: Variable, order: Sequence[int | str]) -> Variable:
    """`x` with its axes rearranged, or `x` itself if they stay."""
    return x if list(order) == list(range(x.ndim)) else DimShuffle(tuple(order))(x)


def pad_left(x: Variable, ndim: int) -> Variable:
    """`x` with broadcastable axes in front, up to `ndim`."""
    return x if ndim <= x.ndim else dimshuffle(x, [*"x" * (ndim - x.ndim), *range(x.ndim)])


def pad_right(x: Variable, ndim: int) -> Variable:
    """`x` with broadcastable axes behind, up to `ndim`."""
    return dimshuffle(x, [*range(x.ndim), *"x" * (ndim - x.ndim)])


def restore_axes(x: Variable, axes: Sequence[int]) -> Variable:
    """`x` with a broadcastable axis at each of the positions that a reduction removed."""
    kept = iter(range(x.ndim))
    return dimshuffle(x, ["x" if axis in axes else next(kept) for axis in range(x.ndim + len(axes))])


@dataclass(frozen=True)
class Rebroadcast(Primitive):
    """A change of broadcast pattern, which checks each axis that becomes broadcastable."""

    pattern: tuple[bool, ...]

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        if len(self.pattern) != inputs[0].ndim:
            raise ValueError(f"Expected a pattern with {inputs[0].ndim} entries, but got {self.pattern}.")
        return [inputs[0].type.clone(broadcastable=self.pattern)]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        x = node.inputs[0]
        for axis, extent in enumerate(shape_env.shape(x)):
            if self.pattern[axis] and not shape_env.equal(extent, 1):
                raise ShapeError(
                    f"Axis {axis} is marked broadcastable, so it must have extent 1: got {shape_env.shown(x)}."
                )
        return [tuple(1 if flag else extent for flag, extent in zip(self.pattern, shape_env.shape(x), strict=True))]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return values

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        return [rebroadcast(grad_outputs[0], node.inputs[0].broadcastable)]


def rebroadcast(x: Variable, pattern: Sequence[bool]) -> Variable:
    """`x` with the given broadcast pattern, or `x` itself if it has it."""
    return x if tuple(pattern) == x.broadcastable else Rebroadcast(tuple(map(bool, pattern)))(x)


@dataclass(frozen=True)
class Reshape(Primitive):
    """A row-major reshape. Inputs: the array, then the new extents, of which one may be -1."""

    first_shape_operand = 1

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[0].type.clone(broadcastable=[constant_size(extent) == 1 for extent in inputs[1:]])]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        x, shape = node.inputs[0], [shape_env.integer(extent) for extent in node.inputs[1:]]
        size = product(shape_env.shape(x))
        message = f"Cannot reshape an array of shape {shape_env.shown(x)} to {tuple(map(shape_env.value, shape))}."
        free = [axis for axis, extent in enumerate(shape) if not shape_env.at_least(extent, 0)]
        if free:
            others = product(extent for axis, extent in enumerate(shape) if axis != free[0])
            if len(free) > 1 or not shape_env.equal(shape[free[0]], -1) or not shape_env.at_least(others, 1):
                raise ShapeError(f"{message} At most one extent may be -1, and then the others must be positive.")
            quotient = exact_quotient(size, others)
            shape[free[0]] = size // others if quotient is None else quotient
        shape_env.match(product(shape), size, lambda: f"{message} The number of elements must stay the same.")
        return [tuple(shape)]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return [values[0].reshape(shapes[0])]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        return [reshape(grad_outputs[0], extents(node.inputs[0]))]


def reshape(x: Variable, shape: Sequence[int | Variable]) -> Variable:
    """`x` with new extents, each an int or an integer scalar."""
    return Reshape()(x, *map(as_size, shape))


@dataclass(frozen=True)
class Broadcast(Primitive):
    """NumPy's `broadcast_to` at equal rank. Inputs: the array, then an extent for each of its axes."""

    first_shape_operand = 1

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        if inputs[0].ndim != len(inputs) - 1:
            raise TypeError(f"Cannot fill {len(inputs) - 1} axes with a value that has {inputs[0].ndim}.")
        return [inputs[0].type.clone(broadcastable=[constant_size(extent) == 1 for extent in inputs[1:]])]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        x, shape = node.inputs[0], tuple(shape_env.integer(extent) for extent in node.inputs[1:])
        for axis, (old, new) in enumerate(zip(shape_env.shape(x), shape, strict=True)):
            if not shape_env.at_least(new, 0):
                raise ShapeError(f"Extents cannot be negative, but got the shape {tuple(map(shape_env.value, shape))}.")
            if not x.broadcastable[axis] and not shape_env.equal(old, new):
                raise ShapeError(
                    f"Cannot broadcast shape {shape_env.shown(x)} to {tuple(map(shape_env.value, shape))}: axis {axis} "
                    "differs. An axis of extent 1 broadcasts only if it is marked so, as by addbroadcast."
                )
        return [shape]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return [np.broadcast_to(values[0], shapes[0])]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        from symcl.graph.ops.reductions import sum_to_pattern  # each is the other's gradient

        return [sum_to_pattern(grad_outputs[0], node.inputs[0].broadcastable)]


def broadcast(x: Variable, shape: Sequence[int | Variable]) -> Variable:
    """`x` repeated to the given extents, with axes added in front as needed."""
    return Broadcast()(pad_left(x, len(shape)), *map(as_size, shape)) if len(shape) or x.ndim else x


def filled_like(x: Variable, value: float, dtype: str | None = None) -> Variable:
    """An array of one value with the shape and pattern of `x`."""
    return broadcast(constant(value, dtype or x.dtype), extents(x))


@dataclass(frozen=True)
class Iota(Primitive):
    """The int64 vector 0, 1, ... of the length that its input gives; empty if that is negative."""

    first_shape_operand = 0

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [TensorType("int64", [False])]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        return [(shape_env.maximum(shape_env.integer(node.inputs[0]), 0),)]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return [np.arange(shapes[0][0])]


@dataclass(frozen=True)
class Concatenate(Primitive):
    """The concatenation of arrays of one dtype along an axis."""

    axis: int

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        if len({(x.ndim, x.dtype) for x in inputs}) != 1:
            raise TypeError(f"Joined arrays must have the same rank, but got {[x.type for x in inputs]}.")
        pattern = [any(flags) for flags in zip(*(x.broadcastable for x in inputs), strict=True)]
        pattern[self.axis] = pattern[self.axis] and len(inputs) == 1
        return [inputs[0].type.clone(broadcastable=pattern)]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        def message() -> str:
            shapes = ", ".join(str(shape_env.shown(x)) for x in node.inputs)
            return f"Arrays joined along axis {self.axis} must agree on all other axes, but have shapes {shapes}."

        shape: list[Integer] = list(shape_env.shape(node.inputs[0]))
        for x in node.inputs[1:]:
            for axis, extent in enumerate(shape_env.shape(x)):
                if axis != self.axis:
                    shape[axis] = shape_env.match(shape[axis], extent, message)
        shape[self.axis] = total(shape_env.shape(x)[self.axis] for x in node.inputs)
        return [tuple(shape)]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return [np.concatenate(values, self.axis)]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        pieces, start = [], as_size(0)
        for x in node.inputs:
            stop = start + extents(x)[self.axis]
            pieces.append(grad_outputs[0][(slice(None),) * self.axis + (slice(start, stop),)])
            start = stop
        return pieces


@dataclass(frozen=True)
class ShapeCheck(Primitive):
    """The identity on its first input, with a check on the host that each further input, an integer, is not zero."""

    message: str
    index_error: bool = False  # raise IndexError, as NumPy does for a mask of the wrong shape
    first_shape_operand = 1

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[0].type]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        if any(shape_env.equal(shape_env.integer(condition), 0) for condition in node.inputs[1:]):
            error = IndexError if self.index_error else ShapeError
            raise error(f"{self.message} The array has shape {shape_env.shown(node.inputs[0])}.")
        return [shape_env.shape(node.inputs[0])]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return values[:1]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        return [grad_outputs[0]]

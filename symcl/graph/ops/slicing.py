"""Strided slices and slice updates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import NamedTuple, TypeVar

from symcl.errors import ShapeError
from symcl.graph.constants import as_size
from symcl.graph.core import Apply, Array, Primitive, Variable
from symcl.graph.ops.views import filled_like
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Integer, Shape, ceiling_divide
from symcl.graph.types import TensorType, pairwise_sum

Operand = TypeVar("Operand")
Bound = TypeVar("Bound")


class SliceRange(NamedTuple):
    """The positions that a slice takes along one axis."""

    start: Integer
    step: int
    length: Integer


@dataclass(frozen=True)
class _SliceOp(Primitive):
    """An operation on a strided slice.

    `given` says for each axis which of start, stop and step are inputs. Those follow the arrays, in order.
    """

    given: tuple[tuple[bool, bool, bool], ...]

    def _bounds(self, operands: Sequence[Operand], read: Callable[[Operand], Bound]) -> list[list[Bound | None]]:
        values = iter(operands)
        return [[read(next(values)) if flag else None for flag in flags] for flags in self.given]

    def _key(self, operands: Sequence[Array]) -> tuple[slice | EllipsisType, ...]:
        return (*(slice(*bounds) for bounds in self._bounds(operands, int)), ...)

    def _pattern(self, x: Variable) -> list[bool]:
        return [
            flag and not (start or stop) for flag, (start, stop, _) in zip(x.broadcastable, self.given, strict=True)
        ]

    def ranges(self, node: Apply, shape_env: ShapeEnv) -> list[SliceRange]:
        """Python's slice rules, applied to each axis."""
        bounds = self._bounds(self.shape_operands(node), shape_env.integer)
        return [
            _resolve(shape_env, n, *parts) for n, parts in zip(shape_env.shape(node.inputs[0]), bounds, strict=True)
        ]


def _resolve(
    shape_env: ShapeEnv, extent: Integer, start: Integer | None, stop: Integer | None, by: Integer | None
) -> SliceRange:
    step = 1 if by is None else shape_env.fix(by)
    if step == 0:
        raise ValueError("The step of a slice cannot be zero.")
    lowest, highest = (0, extent) if step > 0 else (-1, extent - 1)

    def clamp(position: Integer | None, default: Integer) -> Integer:
        if position is None:
            return default
        if shape_env.at_least(position, 0):
            return shape_env.minimum(position, highest)
        return shape_env.maximum(position + extent, lowest)

    first, last = clamp(start, lowest if step > 0 else highest), clamp(stop, highest if step > 0 else lowest)
    span = last - first if step > 0 else first - last
    return SliceRange(first, step, ceiling_divide(span, abs(step)) if shape_env.at_least(span, 1) else 0)


@dataclass(frozen=True)
class Slice(_SliceOp):
    """A strided slice of the same rank. Inputs: the array, then the bounds."""

    first_shape_operand = 1

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[0].type.clone(broadcastable=self._pattern(inputs[0]))]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        return [tuple(taken.length for taken in self.ranges(node, shape_env))]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        return [values[0][self._key(values[1:])]]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        x, *bounds = node.inputs
        return [SetSlice(self.given, add=False)(filled_like(x, 0), grad_outputs[0], *bounds)]


def check_written_shape(value: Variable, region: Shape, shape_env: ShapeEnv) -> None:
    """Values written into a region must have its shape, apart from their broadcastable axes."""
    for axis, (extent, length) in enumerate(zip(shape_env.shape(value), region, strict=True)):
        if not value.broadcastable[axis] and not shape_env.equal(extent, length) and not shape_env.equal(extent, 1):
            wanted = tuple(map(shape_env.value, region))
            raise ShapeError(f"Cannot write values of shape {shape_env.shown(value)} into a region of shape {wanted}.")


def sum_to_shape(gradient: Variable, x: Variable) -> Variable:
    """The gradient of written values, which broadcast along any axis of extent 1, marked or not."""
    from symcl.graph.ops.reductions import sum_to_pattern  # the gradient of `prod` needs slices

    return SumToShape()(sum_to_pattern(gradient, x.broadcastable), x)


@dataclass(frozen=True)
class SumToShape(Primitive):
    """The sum of the first input over the axes where the second, whose values are not read, has extent 1."""

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        return [inputs[1].type.clone(dtype=inputs[0].dtype)]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        return [shape_env.shape(node.inputs[1])]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        axes = tuple(axis for axis, extent in enumerate(shapes[0]) if extent != values[0].shape[axis])
        return [pairwise_sum(values[0], axes)]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        whole = ((False, False, False),) * grad_outputs[0].ndim
        return [SetSlice(whole, add=False)(filled_like(node.inputs[0], 0), grad_outputs[0])]


@dataclass(frozen=True)
class SetSlice(_SliceOp):
    """A copy with a slice replaced or added to. Inputs: the array, values of its rank and dtype, then the bounds."""

    add: bool
    first_shape_operand = 2

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        assert (inputs[0].ndim, inputs[0].dtype) == (inputs[1].ndim, inputs[1].dtype)
        return [inputs[0].type]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        check_written_shape(node.inputs[1], tuple(taken.length for taken in self.ranges(node, shape_env)), shape_env)
        return [shape_env.shape(node.inputs[0])]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        result, key = values[0].copy(), self._key(values[2:])
        result[key] = result[key] + values[1] if self.add else values[1]
        return [result]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        (_, written, *bounds), grad_output = node.inputs, grad_outputs[0]
        grad_region = Slice(self.given)(grad_output, *bounds)
        grad_x = grad_output if self.add else self(grad_output, filled_like(grad_region, 0), *bounds)
        return [grad_x, sum_to_shape(grad_region, written)]


def slice_operands(slices: Sequence[slice], ndim: int) -> tuple[tuple[tuple[bool, bool, bool], ...], list[Variable]]:
    """The `given` property and the bound inputs for Python slices of ints and integer scalars."""
    bounds = [(s.start, s.stop, s.step) for s in slices] + [(None, None, None)] * (ndim - len(slices))
    given = tuple((start is not None, stop is not None, step is not None) for start, stop, step in bounds)
    return given, [as_size(bound) for parts in bounds for bound in parts if bound is not None]


def take_slices(x: Variable, slices: Sequence[slice]) -> Variable:
    """`x[slices]`."""
    given, bounds = slice_operands(slices, x.ndim)
    return Slice(given)(x, *bounds) if bounds else x


def write_slices(x: Variable, slices: Sequence[slice], values: Variable, add: bool = False) -> Variable:
    """`x` with `x[slices]` replaced or added to."""
    given, bounds = slice_operands(slices, x.ndim)
    return SetSlice(given, add)(x, values, *bounds)


def shift(x: Variable, axis: int, fill: float) -> Variable:
    """`x` shifted by one toward the end of the axis, with `fill` at position 0."""
    before = [slice(None)] * axis
    return write_slices(filled_like(x, fill), [*before, slice(1, None)], take_slices(x, [*before, slice(None, -1)]))

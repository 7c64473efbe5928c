"""Contractions: matmuls in einsum form, and convolutions."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import TypeAlias

import numpy as np

from symcl.errors import ShapeError
from symcl.graph.core import Apply, Array, Primitive, Variable
from symcl.graph.ops.views import extents
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Integer, Shape
from symcl.graph.types import TensorType, for_summing

_SpatialIndex: TypeAlias = tuple[EllipsisType | int | slice, ...]
_ROLES = ("image", "filters", "output")


def _spatial(slices: Iterable[slice]) -> _SpatialIndex:
    return (..., *slices)


@dataclass(frozen=True)
class Contraction(Primitive):
    """An `einsum` of two arrays of one dtype, with integers for labels.

    No label repeats within a list, and each appears in at least two of the three lists.
    """

    left: tuple[int, ...]
    right: tuple[int, ...]
    result: tuple[int, ...]

    is_costly = True
    uses_matrix_instructions = True

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        a, b = inputs
        assert a.dtype == b.dtype and (a.ndim, b.ndim) == (len(self.left), len(self.right))
        single = {
            label for label, flag in zip(self.left + self.right, a.broadcastable + b.broadcastable, strict=True) if flag
        }
        return [TensorType(a.dtype, [label in single for label in self.result])]

    def label_extents(self, node: Apply, shape_env: ShapeEnv) -> dict[int, Integer]:
        """The extent of each label."""
        a, b = node.inputs
        found = dict(zip(self.left, shape_env.shape(a), strict=True))
        for axis, (label, extent) in enumerate(zip(self.right, shape_env.shape(b), strict=True)):
            if label in found and not shape_env.equal(found[label], extent):
                raise ShapeError(
                    f"Cannot multiply shapes {shape_env.shown(a)} and {shape_env.shown(b)}: "
                    f"axis {self.left.index(label)} of the first must match axis {axis} of the second."
                )
            if label not in found or isinstance(extent, int):
                found[label] = extent
        return found

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        found = self.label_extents(node, shape_env)
        return [tuple(found[label] for label in self.result)]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        # Whole copies, because einsum takes a broadcast factor out of the sum, which can turn a NaN into an infinity.
        a, b = (np.asarray(for_summing(x), order="C") for x in values)
        return [np.einsum(a, list(self.left), b, list(self.right), list(self.result), optimize=a.size * b.size > 4096)]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        a, b = node.inputs
        return [
            Contraction(self.result, self.right, self.left)(grad_outputs[0], b),
            Contraction(self.left, self.result, self.right)(a, grad_outputs[0]),
        ]


@dataclass(frozen=True)
class Convolution(Primitive):
    """One of the three arrays of an N-d cross-correlation, from the other two.

    The image is (batch, channels, ...), the filters are (features, channels per group, ...), and the output is
    (batch, features, ...). `result` is "output", "image" (the input gradient) or "filters" (the weight gradient).
    Inputs: the two other arrays in that order and of one dtype; the zero padding before and after each spatial
    axis, in pairs; and for a gradient, the spatial extents of the result.
    """

    result: str
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    first_shape_operand = 2

    is_costly = True
    uses_matrix_instructions = True

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        a, b = inputs[:2]
        if (a.ndim, b.ndim) != (len(self.stride) + 2,) * 2:
            raise TypeError(
                f"A {len(self.stride)}-d convolution needs arrays of rank {len(self.stride) + 2}, "
                f"but got ranks {a.ndim} and {b.ndim}."
            )
        assert a.dtype == b.dtype
        return [TensorType(a.dtype, [False] * a.ndim)]

    def padding(self, node: Apply, shape_env: ShapeEnv) -> list[tuple[Integer, Integer]]:
        """The padding before and after each spatial axis."""
        values = [shape_env.integer(x) for x in node.inputs[2 : 2 + 2 * len(self.stride)]]
        return list(zip(values[::2], values[1::2], strict=True))

    def all_shapes(self, node: Apply, shape_env: ShapeEnv) -> dict[str, Shape]:
        """The shapes of the image, the filters and the output."""
        a, b = shape_env.shape(node.inputs[0]), shape_env.shape(node.inputs[1])
        wanted = tuple(shape_env.integer(x) for x in node.inputs[2 + 2 * len(self.stride) :])
        image = (b[0], a[1] * self.groups, *wanted) if self.result == "image" else a
        filters = {"output": b, "image": a, "filters": (b[1], a[1] // self.groups, *wanted)}[self.result]

        def error(problem: str) -> ShapeError:
            shown = [tuple(map(shape_env.value, shape)) for shape in (image, filters)]
            return ShapeError(
                f"Cannot convolve images of shape {shown[0]} with filters of shape {shown[1]}: {problem}."
            )

        if not shape_env.equal(image[1], filters[1] * self.groups) or not shape_env.equal(filters[0] % self.groups, 0):
            raise error(
                "the images' channels (axis 1) must match axis 1 of the filters"
                + (f" times num_groups={self.groups}, which must also divide axis 0" if self.groups > 1 else "")
            )
        output = [image[0], filters[0]]
        for axis, (before, after) in enumerate(self.padding(node, shape_env)):
            span = image[2 + axis] + before + after - (filters[2 + axis] - 1) * self.dilation[axis] - 1
            if not (shape_env.at_least(filters[2 + axis], 1) and shape_env.at_least(image[2 + axis], 0)):
                raise error("filters cannot be empty, nor extents negative")
            if not shape_env.at_least(span + self.stride[axis], 0):
                raise error("the filters are larger than the padded images; pad more with border_mode")
            output.append(span // self.stride[axis] + 1)
        if self.result != "output" and not all(shape_env.equal(m, n) for m, n in zip(output, b, strict=True)):
            raise error(
                f"that gives {tuple(map(shape_env.value, output))}, "
                f"but the gradient is {shape_env.shown(node.inputs[1])}"
            )
        return {"image": image, "filters": filters, "output": tuple(output)}

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        return [self.all_shapes(node, shape_env)[self.result]]

    def _taps(self, window: tuple[int, ...], output: tuple[int, ...]) -> Iterator[tuple[_SpatialIndex, _SpatialIndex]]:
        """For each filter position: its index, and the slice of the padded image that it multiplies."""
        for tap in itertools.product(*map(range, window)):
            steps = zip(tap, self.dilation, self.stride, output, strict=True)
            yield (..., *tap), (..., *(slice(t * d, t * d + n * s, s) for t, d, s, n in steps))

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
        a, b = map(for_summing, values[:2])
        if not (a.size and b.size):  # the padding around nothing must not turn an infinity into NaN
            return [np.zeros(shapes[0], a.dtype)]
        arrays = [a, b]
        arrays.insert(_ROLES.index(self.result), np.zeros(shapes[0], a.dtype))
        image, filters, output = arrays
        pads = np.array(values[2 : 2 + 2 * len(self.stride)], "int64").reshape(-1, 2)
        grown, cropped = np.maximum(pads, 0), np.maximum(-pads, 0)
        whole = np.pad(image, [(0, 0), (0, 0), *grown])
        padded = whole[_spatial(slice(low, n - high) for (low, high), n in zip(cropped, whole.shape[2:], strict=True))]
        channels, features = filters.shape[1], filters.shape[0] // self.groups
        for group in range(self.groups):
            x = padded[:, group * channels : (group + 1) * channels]
            w, y = (
                filters[group * features : (group + 1) * features],
                output[:, group * features : (group + 1) * features],
            )
            for tap, window in self._taps(filters.shape[2:], output.shape[2:]):
                if self.result == "output":
                    y += np.moveaxis(np.tensordot(x[window], w[tap], (1, 1)), -1, 1)
                elif self.result == "image":
                    x[window] += np.moveaxis(np.tensordot(y, w[tap], (1, 0)), -1, 1)
                else:
                    summed = [0, *range(2, y.ndim)]
                    w[tap] = np.tensordot(y, x[window], (summed, summed))
        inside = _spatial(slice(low, low + n) for (low, _), n in zip(grown, image.shape[2:], strict=True))
        return [{"output": output, "filters": filters, "image": whole[inside]}[self.result]]

    def gradients(self, node: Apply, *grad_outputs: Variable) -> list[Variable]:
        arrays = node.inputs[:2]
        arrays.insert(_ROLES.index(self.result), grad_outputs[0])
        padding = node.inputs[2 : 2 + 2 * len(self.stride)]
        results = []
        for position, role in enumerate(_ROLES):
            if role != self.result:
                others = arrays[:position] + arrays[position + 1 :]
                wanted = [] if role == "output" else extents(arrays[position])[2:]
                results.append(replace(self, result=role)(*others, *padding, *wanted))
        return results

"""The three passes of a convolution, each as an implicit GEMM: a matmul whose operands are index maps.

No windows are ever copied out. With a 1x1 filter the maps reduce to a plain matmul's, and with one channel in each
group there is nothing to tile, so the pass becomes a reduction over the window.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from symcl.graph.core import Apply
from symcl.graph.ops.contractions import Convolution
from symcl.graph.shapes.integers import Integer, Shape, ceiling_divide, flatten, product
from symcl.opt.atoms import has_format
from symcl.opt.ir.tensors import Tensor
from symcl.opt.ir.values import Value, choose, literal, within
from symcl.opt.lowering import winograd
from symcl.opt.lowering.context import Lowering, define, lowers, read, reshaped
from symcl.opt.lowering.matmul import (
    Problem,
    contract,
    in_mma_format,
    matmul_operands,
    relayout,
    wants_k_innermost,
)

_REUSE_THAT_PAYS_FOR_A_COPY = 512  # of a gradient, so that matrix instructions can take it as it is
_MOST_SUMS = 9  # that one work-item keeps for each of its lanes


@dataclass(frozen=True)
class _Geometry:
    """One convolution's sizes. `channels` and `features` count those of one group."""

    op: Convolution
    image: Shape
    filters: Shape
    output: Shape
    before: tuple[Integer, ...]
    tiled: bool
    dtype: str

    @property
    def rank(self) -> int:
        return len(self.op.stride)

    @property
    def channels(self) -> Integer:
        return self.filters[1]

    @property
    def features(self) -> Integer:
        return self.filters[0] // self.op.groups

    def spatial(self, first: int = 2) -> tuple[int, ...]:
        """The numbers of the spatial axes, when they start at `first`."""
        return tuple(range(first, first + self.rank))

    def met(self, outputs: Sequence[Integer], taps: Sequence[Integer]) -> list[Integer]:
        """The image position that a filter tap meets at an output position."""
        parts = zip(outputs, self.op.stride, taps, self.op.dilation, self.before, strict=True)
        return [o * stride + tap * dilation - before for o, stride, tap, dilation, before in parts]


class _Padded:
    """An array that is zero outside. A CPU gets a real border, as a test for each load would be slow."""

    def __init__(
        self, lowering: Lowering, x: Tensor, low: Sequence[Integer], high: Sequence[Integer], channels_last: bool = True
    ) -> None:
        order = (0, *range(2, len(x.shape)), 1) if channels_last else tuple(range(len(x.shape)))
        self._shift: Sequence[Integer] | None = None
        shape_env = lowering.shape_env
        before = [shape_env.maximum(-first, 0) for first in low] if lowering.heuristics.pads_images else []
        after = [shape_env.maximum(last + 1 - n, 0) for last, n, _ in zip(high, x.shape[2:], before, strict=False)]
        self._x = x
        if not any(margin != 0 for margin in before + after):
            self._x = relayout(lowering, x, order)
            return
        key = (_Padded, x, order, *before, *after)
        if key not in lowering.shared:
            shape = (*x.shape[:2], *(n + b + a for n, b, a in zip(x.shape[2:], before, after, strict=True)))
            lowering.shared[key] = define(
                shape,
                lambda n, c, *i: self(n, c, [j - b for j, b in zip(i, before, strict=True)]),
                order=order,
                materialised=True,
            )
        self._x, self._shift = lowering.shared[key], before

    def __call__(self, sample: Integer, channel: Integer, position: Sequence[Integer]) -> Value:
        if self._shift is not None:
            return read(self._x, (sample, channel, *(i + b for i, b in zip(position, self._shift, strict=True))))
        inside = [c for i, extent in zip(position, self._x.shape[2:], strict=True) for c in within(i, extent)]
        return choose(inside, read(self._x, (sample, channel, *position)))


def _padded_image(lowering: Lowering, geometry: _Geometry, image: Tensor, channels_last: bool = True) -> _Padded:
    first = geometry.met([0] * geometry.rank, [0] * geometry.rank)
    last = geometry.met([n - 1 for n in geometry.output[2:]], [n - 1 for n in geometry.filters[2:]])
    return _Padded(lowering, image, first, last, channels_last)


def _arranged_filters(lowering: Lowering, geometry: _Geometry, filters: Tensor) -> Tensor:
    if not geometry.tiled:
        return relayout(lowering, filters, (1, *geometry.spatial(), 0))
    if geometry.op.result == "image" and wants_k_innermost(lowering, filters):
        return relayout(lowering, filters, (1, *geometry.spatial(), 0))
    # A CPU packs them into panels anyway.
    return filters if lowering.heuristics.packs_matmuls else relayout(lowering, filters, (0, *geometry.spatial(), 1))


def _output(lowering: Lowering, geometry: _Geometry, image: Tensor, filters: Tensor) -> Tensor:
    """Axes: sample, group, feature, position. K: tap, channel."""
    x, w = _padded_image(lowering, geometry, image), _arranged_filters(lowering, geometry, filters)
    problem = Problem(
        (geometry.output[0], geometry.op.groups, geometry.features, *geometry.output[2:]),
        (*geometry.filters[2:], geometry.channels),
        lambda i, k: x(i[0], i[1] * geometry.channels + k[-1], geometry.met(i[3:], k[:-1])),
        lambda i, k: read(w, (i[1] * geometry.features + i[2], k[-1], *k[:-1])),
        batch_axes=(1,),
        m_axes=(0, *geometry.spatial(3)),
        n_axes=(2,),
        order=(0, *geometry.spatial(3), 1, 2),
    )
    return reshaped(contract(lowering, problem, geometry.dtype, geometry.tiled, is_window=True), geometry.output)


def _tap_by_tap(lowering: Lowering, problem: Problem, dtype: str) -> Tensor:
    """A sum of its own for each tap along the last axes. These fuse, and then share one pass over both operands."""
    shape, first = problem.shape, len(problem.shape)
    while first > 3 and isinstance(count := product(shape[first - 1 :]), int) and count <= _MOST_SUMS:
        first -= 1
    order = tuple(axis for axis in problem.order if axis < first)
    rows = tuple(axis for axis in problem.m_axes if axis < first)

    def sum_for(taps: tuple[int, ...]) -> Tensor:
        def left(i: Sequence[Integer], k: Sequence[Integer]) -> Value:
            return problem.left((*i, *taps), k)

        return contract(
            lowering, replace(problem, shape=shape[:first], left=left, m_axes=rows, order=order), dtype, False
        )

    sums = {taps: sum_for(taps) for taps in itertools.product(*(range(cast(int, n)) for n in shape[first:]))}

    def body(*i: Integer) -> Value:
        values = [(taps, read(tensor, i[:first])) for taps, tensor in sums.items()]
        result = values[0][1]
        for taps, value in values[1:]:
            result = choose([flatten(i[first:], shape[first:]) - flatten(taps, shape[first:])], value, result)
        return result

    return define(shape, body)


def _filters(lowering: Lowering, geometry: _Geometry, image: Tensor, gradient: Tensor) -> Tensor:
    """Axes: group, feature, channel, tap. K: sample, position."""
    # In a channels-first copy, each of a CPU's rows streams along K, and a channel's taps share cache lines.
    is_planar = lowering.heuristics.packs_matmuls and geometry.tiled and product(geometry.filters[2:]) != 1
    x, order = _padded_image(lowering, geometry, image, not is_planar), (0, *geometry.spatial(), 1)
    is_reused = geometry.tiled and lowering.estimate(product(geometry.filters[1:])) >= _REUSE_THAT_PAYS_FOR_A_COPY
    if is_reused and wants_k_innermost(lowering, gradient) and geometry.channels % 4 == 0:
        order = (1, 0, *geometry.spatial())
    g = relayout(lowering, gradient, order)

    def windows(i: Sequence[Integer], k: Sequence[Integer]) -> Value:
        return x(k[0], i[0] * geometry.channels + i[2], geometry.met(k[1:], i[3:]))

    def grad_output(i: Sequence[Integer], k: Sequence[Integer]) -> Value:
        return read(g, (k[0], i[0] * geometry.features + i[1], *k[1:]))

    shape = (geometry.op.groups, geometry.features, *geometry.filters[1:])
    k_shape, taps = (geometry.output[0], *geometry.output[2:]), (*geometry.spatial(3), 2)
    taps = tuple(sorted(taps)) if is_planar else taps
    if not geometry.tiled:
        problem = Problem(shape, k_shape, windows, grad_output, (0,), taps, (1,), (*taps, 0, 1))
        return reshaped(_tap_by_tap(lowering, problem, geometry.dtype), geometry.filters)
    if lowering.heuristics.packs_matmuls or lowering.target.matrix_atom:
        # A CPU packs the right operand, which thus must not be the windows. Matrix instructions want many rows.
        problem = Problem(shape, k_shape, windows, grad_output, (0,), taps, (1,), (0, *taps, 1))
    else:
        problem = Problem(shape, k_shape, grad_output, windows, (0,), (1,), taps, (0, 1, *taps))
    return reshaped(contract(lowering, problem, geometry.dtype, geometry.tiled), geometry.filters)


@dataclass(frozen=True)
class _Phases:
    """A set of phases along one axis: the padded positions `block * stride + phase` that meet equally many taps."""

    stride: int
    spacing: int  # between the outputs that successive taps come from
    skip: int  # only every so many positions of the gradient exist
    first_phase: Integer
    phases: Integer
    taps: Integer
    first_block: Integer
    blocks: Integer


def _phase_sets(lowering: Lowering, geometry: _Geometry, axis: int) -> list[_Phases]:
    """A strided convolution's input gradient would be mostly products with zero. Phases leave those out."""
    stride, dilation, before = geometry.op.stride[axis], geometry.op.dilation[axis], geometry.before[axis]
    extent, size = geometry.image[2 + axis], geometry.filters[2 + axis]
    if stride == 1 or dilation > 1:
        return [_Phases(1, dilation, stride, 0, 1, size, before, extent)]
    taps, longer = divmod(lowering.shape_env.fix(size), stride)
    sets = []
    for first, count, count_taps in ((0, longer, taps + 1), (longer, stride - longer, taps)):
        start = ceiling_divide(before - (first + count - 1), stride)
        blocks = (extent - 1 + before - first) // stride + 1 - start
        if count and count_taps and lowering.shape_env.at_least(blocks, 1):
            sets.append(_Phases(stride, 1, 1, first, count, count_taps, start, blocks))
    return sets


def _image_phases(
    lowering: Lowering, geometry: _Geometry, w: Tensor, gradient: Tensor, sets: Sequence[_Phases]
) -> Tensor:
    """Axes: sample, group, channel, blocks, phases. K: tap, feature."""
    rank = geometry.rank
    low = [(s.first_block - (s.taps - 1) * s.spacing) // s.skip for s in sets]
    g = _Padded(lowering, gradient, low, [(s.first_block + s.blocks - 1) // s.skip for s in sets])

    def grad_output(i: Sequence[Integer], k: Sequence[Integer]) -> Value:
        spread = [s.first_block + block - tap * s.spacing for s, block, tap in zip(sets, i[3:], k, strict=False)]
        value = g(i[0], i[1] * geometry.features + k[-1], [j // s.skip for j, s in zip(spread, sets, strict=True)])
        return choose([-(j % s.skip) for j, s in zip(spread, sets, strict=True)], value)

    def weights(i: Sequence[Integer], k: Sequence[Integer]) -> Value:
        taps = [s.first_phase + phase + tap * s.stride for s, phase, tap in zip(sets, i[3 + rank :], k, strict=False)]
        return read(w, (i[1] * geometry.features + k[-1], i[2], *taps))

    blocks, phases = geometry.spatial(3), geometry.spatial(3 + rank)
    problem = Problem(
        (
            geometry.image[0],
            geometry.op.groups,
            geometry.channels,
            *(s.blocks for s in sets),
            *(s.phases for s in sets),
        ),
        (*(s.taps for s in sets), geometry.features),
        grad_output,
        weights,
        batch_axes=(1,),
        m_axes=(0, *blocks),
        n_axes=(*phases, 2),
        order=(0, *blocks, *phases, 1, 2),
    )
    return contract(lowering, problem, geometry.dtype, geometry.tiled, is_window=True)


def _image(lowering: Lowering, geometry: _Geometry, filters: Tensor, gradient: Tensor) -> Tensor:
    w = _arranged_filters(lowering, geometry, filters)
    combinations = itertools.product(*(_phase_sets(lowering, geometry, axis) for axis in range(geometry.rank)))
    parts = [(sets, _image_phases(lowering, geometry, w, gradient, sets)) for sets in combinations]

    def body(sample: Integer, channel: Integer, *position: Integer) -> Value:
        result: Value = literal(0, parts[0][1].dtype if parts else geometry.dtype)
        for sets, part in parts:
            padded = [i + before for i, before in zip(position, geometry.before, strict=True)]
            blocks = [i // s.stride - s.first_block for i, s in zip(padded, sets, strict=True)]
            phases = [i % s.stride - s.first_phase for i, s in zip(padded, sets, strict=True)]
            inside = [c for phase, s in zip(phases, sets, strict=True) for c in within(phase, s.phases)]
            place = (sample, channel // geometry.channels, channel % geometry.channels, *blocks, *phases)
            result = choose(inside, read(part, place), result)
        return result

    strided = any(stride > 1 for stride in geometry.op.stride)
    return define(geometry.image, body, order=(0, *geometry.spatial(), 1) if strided else None)


def _wants_fourth_channel(lowering: Lowering, geometry: _Geometry) -> bool:
    """Matrix instructions multiply faster than colour images can be gathered one number at a time."""
    is_colour = geometry.image[1] == geometry.channels == 3
    return is_colour and geometry.dtype == "float32" and has_format(lowering.target, "float32")


def _with_four_channels(lowering: Lowering, x: Tensor) -> Tensor:
    key = (_with_four_channels, x)
    if key not in lowering.shared:
        lowering.shared[key] = define(
            (x.shape[0], 4, *x.shape[2:]),
            lambda n, c, *i: choose([2 - c], read(x, (n, c, *i))),
            order=(0, *range(2, len(x.shape)), 1),
            materialised=True,
        )
    return lowering.shared[key]


@lowers(Convolution)
def _convolution(lowering: Lowering, op: Convolution, node: Apply, shape: Shape) -> Tensor:
    shapes, (a, b) = op.all_shapes(node, lowering.shape_env), matmul_operands(lowering, node)
    if 0 in a.shape + b.shape:
        return define(shape, lambda *i: literal(0, a.dtype))
    before = tuple(pair[0] for pair in op.padding(node, lowering.shape_env))
    is_depthwise = op.groups > 1 and shapes["filters"][1] == 1
    tiled = not is_depthwise and "convolution" not in lowering.setting.excluding
    geometry = _Geometry(op, shapes["image"], shapes["filters"], shapes["output"], before, tiled, a.dtype)
    is_plain = tiled and a.dtype == "float32" and {op.groups, *op.stride, *op.dilation} == {1}
    if is_plain and winograd.pays(lowering, geometry.filters, geometry.output):
        if op.result == "filters":
            return winograd.filter_gradient(lowering, a, b, before)
        if op.result == "image":
            return winograd.convolved(lowering, b, a, shape, [2 - margin for margin in before], back=True)
        return winograd.convolved(lowering, a, b, shape, before, back=False)
    if tiled:
        a, b = in_mma_format(lowering, a), in_mma_format(lowering, b)
    if tiled and op.result != "image" and _wants_fourth_channel(lowering, geometry):
        a = _with_four_channels(lowering, a)
        if op.result == "output":
            b = _with_four_channels(lowering, b)
            geometry = replace(geometry, image=a.shape, filters=b.shape)
    return {"output": _output, "filters": _filters, "image": _image}[op.result](lowering, geometry, a, b)

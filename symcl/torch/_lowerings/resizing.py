"""Lowerings of interpolation and adaptive average pooling, with their gradients.

Each treats one axis at a time, as a sparse matrix that the host works out. A dense one would cost the product of the
two extents, and its zeros would turn an infinity anywhere on the axis into NaN.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import symcl.tensor as T
from symcl.graph.dtypes import widened_dtype
from symcl.tensor import TensorVariable
from symcl.torch._aten.layouts import Layout
from symcl.torch._lowerings.registry import LoweringContext, index_last, lowering, typed, wide
from symcl.torch._lowerings.views import expanded, reshaped, shape_of, shaped

_MOST_UNROLLED = 4  # taps that are written out as a sum, which fuses with its neighbours as a reduction cannot


class _Taps(NamedTuple):
    """The entries of a sparse matrix: element `targets[n]` of the result gains `weights[n] * x[sources[n]]`."""

    targets: np.ndarray
    sources: np.ndarray
    weights: np.ndarray

    @staticmethod
    def of_rows(sources: np.ndarray, weights: ArrayLike, is_used: ArrayLike = True) -> "_Taps":
        """From tables with a row for each element of the result."""
        *tables, mask = np.broadcast_arrays(np.arange(len(sources))[:, None], sources, weights, is_used)
        return _Taps(*(table[mask] for table in tables))

    @property
    def transposed(self) -> "_Taps":
        """The matrix that takes the result's gradient to the input's."""
        return _Taps(self.sources, self.targets, self.weights)

    def rows(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Tables of sources, of weights and of which entries are used, with a row for each element of the result."""
        order = np.argsort(self.targets, kind="stable")
        targets = self.targets[order]
        columns = np.arange(len(order)) - np.searchsorted(targets, targets)
        sources, weights, is_used = (
            np.zeros((count, columns.max() + 1), dtype) for dtype in ("int64", self.weights.dtype, "bool")
        )
        sources[targets, columns], weights[targets, columns] = self.sources[order], self.weights[order]
        is_used[targets, columns] = True
        return sources, weights, is_used


def _applied(x: TensorVariable, axis: int, taps: _Taps, count: int) -> TensorVariable:
    """`x` with one axis multiplied by the matrix, which has `count` rows."""
    before, after = shape_of(x)[:axis], shape_of(x)[axis + 1 :]

    def terms(sources: np.ndarray, weights: np.ndarray, is_used: np.ndarray) -> TensorVariable:
        spread = (..., *[None] * len(after))
        values = shaped(T.take(x, typed(sources, "int64"), axis=axis), (*before, *sources.shape, *after))
        values = values if (weights[is_used] == 1).all() else values * typed(weights[spread], x.dtype)
        return values if is_used.all() else T.switch(typed(is_used[spread], "bool"), values, 0)

    tables = taps.rows(count)
    is_in_order = np.array_equal(tables[0].ravel(), np.arange(shape_of(x)[axis])) and tables[2].all()
    if is_in_order and (taps.weights == 1).all():
        blocks = reshaped(x, (*before, *tables[0].shape, *after))  # even ones need no look-up
        total = T.sum(blocks, axis + 1, x.dtype, acc_dtype=x.dtype)
    elif tables[0].shape[1] > _MOST_UNROLLED:
        total = T.sum(terms(*tables), axis + 1, x.dtype, acc_dtype=x.dtype)
    else:
        total = T.add(*(terms(*column) for column in zip(*(table.T for table in tables))))
    return shaped(total, (*before, count, *after))


def _shrinking_first(old: Sequence[int], new: Sequence[int]) -> list[int]:
    """The axes in an order in which no array on the way is larger than both the input and the result."""
    return sorted(range(len(old) - 1, -1, -1), key=lambda axis: new[axis] > old[axis])


# Adaptive average pooling


def _window_taps(old: int, new: int) -> _Taps:
    starts, stops = np.arange(new)[:, None] * old // new, -(-np.arange(1, new + 1)[:, None] * old // new)
    sources = starts + np.arange((stops - starts).max())
    return _Taps.of_rows(sources, 1 / (stops - starts), sources < stops)


@lowering("_adaptive_avg_pool2d", static_axes=2)
@lowering("_adaptive_avg_pool3d", static_axes=3)
def _adaptive_pool(ctx: LoweringContext, x: TensorVariable, size: Sequence[int]) -> TensorVariable:
    x = wide(x)
    for axis in _shrinking_first(shape_of(x), ctx.shape):
        old, new = shape_of(x)[axis], ctx.shape[axis]
        before, after = shape_of(x)[:axis], shape_of(x)[axis + 1 :]
        if old % new:
            x = _applied(x, axis, _window_taps(old, new), new)
        elif old != new:
            x = shaped(T.mean(reshaped(x, (*before, new, old // new, *after)), axis + 1), (*before, new, *after))
    return x


@lowering("_adaptive_avg_pool2d_backward", static_axes=2)
@lowering("_adaptive_avg_pool3d_backward", static_axes=3)
def _adaptive_pool_backward(
    ctx: LoweringContext, grad_output: TensorVariable, x: TensorVariable
) -> TensorVariable | None:
    if 0 in shape_of(grad_output):
        return None
    grad_output = wide(grad_output)
    for axis in _shrinking_first(shape_of(grad_output), ctx.shape):
        old, new = ctx.shape[axis], shape_of(grad_output)[axis]
        before, after = shape_of(grad_output)[:axis], shape_of(grad_output)[axis + 1 :]
        if old % new:
            grad_output = _applied(grad_output, axis, _window_taps(old, new).transposed, old)
        elif old != new:
            shares = reshaped(grad_output, (*before, new, 1, *after)) / ctx.operand(old // new)
            grad_output = reshaped(expanded(shares, (*before, new, old // new, *after)), (*before, old, *after))
    return grad_output


# Interpolation. Positions are rounded as in PyTorch's CPU kernels, because one that is off by a bit is another pixel.


class _ResizedAxis(NamedTuple):
    """One axis of an interpolation, whose positions are worked out in the type `real`."""

    old: int
    new: int
    aligns_corners: bool
    factor: float | None
    real: type[np.floating]

    @property
    def step(self) -> np.floating:
        """How far apart in the input two neighbours of the result lie."""
        if self.aligns_corners:
            return self.real(self.old - 1) / (self.new - 1) if self.new > 1 else self.real(0)
        return self.real(1 / self.factor) if self.factor and self.factor > 0 else self.real(self.old) / self.new

    def multiples(self, start: float, shift: float = 0) -> np.ndarray:
        """`(n + start) * step + shift` for each element of the result, rounded once, as a column."""
        return ((np.arange(self.new)[:, None] + start) * float(self.step) + shift).astype(self.real)

    @property
    def centres(self) -> np.ndarray:
        """Where in the input each element of the result lies."""
        return self.multiples(0) if self.aligns_corners else self.multiples(0.5, -0.5)

    def split(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The element at or before each position, and the fraction beyond it."""
        first = np.minimum(np.floor(positions), self.old - 1)
        return first.astype("int64"), np.clip(positions - first, 0, 1)


def _nearest(axis: _ResizedAxis) -> _Taps:
    return _Taps.of_rows(axis.split(axis.multiples(0).astype("float32"))[0], 1)


def _nearest_by_sizes(axis: _ResizedAxis) -> _Taps:
    """An extent that stays or doubles does so evenly, whatever factor was rounded down to give it."""
    factor = None if axis.new in (axis.old, 2 * axis.old) else axis.factor
    return _nearest(axis._replace(real=np.float32, factor=factor))


def _nearest_exact(axis: _ResizedAxis) -> _Taps:
    return _Taps.of_rows(axis.split(axis._replace(real=np.float32).multiples(0.5))[0], 1)


def _linear(axis: _ResizedAxis) -> _Taps:
    if axis.new == axis.old:
        return _Taps.of_rows(np.arange(axis.new)[:, None], np.array([1.0, 0.0]))
    first, fraction = axis.split(np.maximum(axis.centres, 0))
    return _Taps.of_rows(np.minimum(first + np.arange(2), axis.old - 1), np.hstack([1 - fraction, fraction]))


def _keys_cubic(distances: np.ndarray, slope: float) -> np.ndarray:
    """Keys' cubic convolution kernel, which has that slope at a distance of 1."""
    x = abs(distances)
    near, far = ((slope + 2) * x - (slope + 3)) * x * x + 1, slope * (x - 1) * (x - 2) ** 2
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _cubic(axis: _ResizedAxis) -> _Taps:
    first, fraction = axis.split(axis.centres)
    offsets = np.arange(-1, 3)
    return _Taps.of_rows(np.clip(first + offsets, 0, axis.old - 1), _keys_cubic(offsets - fraction, -0.75))


def _in_fixed_point(x: TensorVariable, axis: int, taps: _Taps, count: int) -> TensorVariable:
    """Bytes are mixed with weights of 16 bits, and rounded to bytes again after each axis."""
    pairs, places = np.unique(np.stack(taps[:2]), axis=1, return_inverse=True)
    weights = np.bincount(places.reshape(-1), taps.weights)
    bits = next((n for n in range(22) if int(0.5 + weights.max() * 2 ** (n + 1)) >= 2**15), 22)
    whole = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
    total = _applied(typed(x, "int32"), axis, _Taps(pairs[0], pairs[1], whole), count)
    return shaped(T.clip((total + (1 << bits - 1)) >> bits, 0, 255), shape_of(total))


def _axes(
    dtype: str, old: Sequence[int], new: Sequence[int], settings: Sequence[float | None]
) -> dict[int, _ResizedAxis]:
    """The spatial axes by their numbers, last first. `settings` ends in their factors."""
    rank, real = len(old) - 2, np.float32 if widened_dtype(dtype) == "float32" else np.float64
    corners = len(settings) > rank and bool(settings[0])
    return {a: _ResizedAxis(old[a], new[a], corners, settings[a - len(old)], real) for a in range(len(old) - 1, 1, -1)}


def _takes_sizes_first(x: Layout, size: Sequence[int]) -> bool:
    """Whether the CPU picks its kernel for small or channels-last results, which finds the nearest pixel otherwise."""
    if len(x.shape) == 3:
        return False
    last = [axis for axis in (0, *range(2, len(x.shape)), 1) if x.shape[axis] != 1]
    is_channels_last = x.order == last and x._replace(offset=0).is_dense
    return (is_channels_last and x.shape[1] > 3) or (len(x.shape) == 4 and sum(size) <= 128)


def _copy_nearest(
    taps_of: Callable[[_ResizedAxis], _Taps],
    ctx: LoweringContext,
    x: TensorVariable,
    size: Sequence[int],
    *settings: float | None,
) -> TensorVariable:
    """All axes at once, which is a view if each element is repeated equally often."""
    if taps_of is _nearest and _takes_sizes_first(ctx.operand_layouts[0], size):
        taps_of = _nearest_by_sizes
    axes = [axis for _, axis in sorted(_axes(ctx.dtype, shape_of(x), ctx.shape, settings).items())]
    sources = [taps_of(axis).sources for axis in axes]
    if all(np.array_equal(s, np.arange(axis.old).repeat(axis.new // axis.old)) for s, axis in zip(sources, axes)):
        spread = reshaped(x, [*ctx.shape[:2], *(n for axis in axes for n in (axis.old, 1))])
        repeats = [n for axis in axes for n in (axis.old, axis.new // axis.old)]
        return reshaped(expanded(spread, [*ctx.shape[:2], *repeats]), ctx.shape)
    return index_last(x, (typed(index, "int64") for index in np.ix_(*sources)))


def _mixed_at_once(
    x: TensorVariable, tables: Sequence[Sequence[np.ndarray]], chosen: list[TensorVariable]
) -> TensorVariable:
    """The sum over each combination of the remaining axes' taps. With two taps, that beats storing a pass for each."""
    if not tables:
        return index_last(x, chosen)
    sources, weights = (table.T[(..., *[None] * (len(tables) - 1))] for table in tables[0])
    parts = (_mixed_at_once(x, tables[1:], [*chosen, typed(index, "int64")]) for index in sources)
    return T.add(*(part * typed(weight, x.dtype) for part, weight in zip(parts, weights)))


def _interpolate(
    taps_of: Callable[[_ResizedAxis], _Taps],
    ctx: LoweringContext,
    x: TensorVariable,
    size: Sequence[int],
    *settings: float | None,
) -> TensorVariable:
    x, axes = wide(x), _axes(ctx.dtype, shape_of(x), ctx.shape, settings)
    if ctx.dtype == "uint8":
        for number, axis in axes.items():
            x = x if axis.new == axis.old else _in_fixed_point(x, number, taps_of(axis), axis.new)
        return x
    if taps_of is _linear:
        return _mixed_at_once(x, [taps_of(axis).rows(axis.new)[:2] for _, axis in sorted(axes.items())], [])
    for number in filter(axes.__contains__, _shrinking_first(shape_of(x), ctx.shape)):
        x = _applied(x, number, taps_of(axes[number]), axes[number].new)
    return x


def _interpolate_backward(
    taps_of: Callable[[_ResizedAxis], _Taps],
    ctx: LoweringContext,
    grad_output: TensorVariable,
    output_size: Sequence[int],
    input_size: Sequence[int],
    *settings: float | None,
) -> TensorVariable:
    if taps_of is _cubic and ctx.shape == shape_of(grad_output):
        return grad_output
    grad_output, axes = wide(grad_output), _axes(ctx.dtype, ctx.shape, shape_of(grad_output), settings)
    for number in filter(axes.__contains__, _shrinking_first(shape_of(grad_output), ctx.shape)):
        grad_output = _applied(grad_output, number, taps_of(axes[number]).transposed, axes[number].old)
    return grad_output


for _names, _forward, _backward in (
    ("upsample_nearest1d upsample_nearest2d upsample_nearest3d", _nearest, _nearest_by_sizes),
    ("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", _nearest_exact, _nearest_exact),
    ("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", _linear, _linear),
    ("upsample_bicubic2d", _cubic, _cubic),
):
    for _name in _names.split():
        _rank = int(_name[-2])
        lowering(_name, static_axes=_rank)(partial(_copy_nearest if "nearest" in _name else _interpolate, _forward))
        lowering(f"{_name}_backward", sizes="input_size", static_axes=_rank)(partial(_interpolate_backward, _backward))

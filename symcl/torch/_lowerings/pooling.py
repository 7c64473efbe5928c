"""Lowerings of pooling over windows of one size, with its gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import symcl.tensor as T
from symcl.graph.dtypes import DTYPES, is_float
from symcl.tensor import TensorVariable
from symcl.tensor.signal import pool
from symcl.torch._lowerings.pointwise import truncated_quotient
from symcl.torch._lowerings.registry import LoweringContext, index_last, lowering, per_axis, positions, typed, vjp, wide
from symcl.torch._lowerings.symbols import operand_of
from symcl.torch._lowerings.views import reshaped, shape_of


class _PoolingWindows:
    """The windows over the last `rank` axes that take the shape `source` to `result`."""

    def __init__(
        self,
        rank: int,
        source: Sequence[int],
        result: Sequence[int],
        size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: int | Sequence[int],
    ) -> None:
        self.rank, self.extents, self.counts = rank, source[-rank:], result[-rank:]
        self.size, self.stride = per_axis(size, rank), per_axis(stride or size, rank)
        self.padding, self.dilation = per_axis(padding, rank), per_axis(dilation, rank)
        spans = [
            (c - 1) * s + (k - 1) * d + 1 for c, s, k, d in zip(self.counts, self.stride, self.size, self.dilation)
        ]
        self.after = [max(span - n - p, p) for span, n, p in zip(spans, self.extents, self.padding)]

    def padded(self, x: TensorVariable, value: float) -> TensorVariable:
        """With the padding written out, and more at the end for `ceil_mode`."""
        widths = [(0, 0)] * (x.ndim - self.rank) + list(zip(self.padding, self.after))
        return T.pad(x, widths, constant_values=value) if any(self.after) else x

    def pooled(self, x: TensorVariable, mode: str) -> TensorVariable:
        """The "max" or "sum" of undilated windows."""
        function: Callable[..., TensorVariable] = partial(
            pool.pool_2d if self.rank == 2 else pool.pool_3d, mode=mode, ties="first"
        )
        if tuple(self.after) == self.padding:
            return function(x, self.size, True, self.stride, self.padding)
        widths = [(0, 0)] * (x.ndim - self.rank) + [(0, after - p) for after, p in zip(self.after, self.padding)]
        longer = T.pad(x, widths, constant_values=_lowest(x) if mode == "max" else 0)
        result = function(longer, self.size, True, self.stride, self.padding)
        return index_last(result, map(slice, self.counts))

    def taps(self, x: TensorVariable, value: float) -> TensorVariable:
        """Each window's elements, on a new last axis."""
        x, rank = self.padded(x, value), self.rank
        index = []
        for axis, (count, stride, size, step) in enumerate(zip(self.counts, self.stride, self.size, self.dilation)):
            index.append(positions(count, axis, 2 * rank) * stride + positions(size, rank + axis, 2 * rank) * step)
        return T.flatten(index_last(x, index), x.ndim + 1)


def _lowest(x: TensorVariable) -> float:
    return -math.inf if is_float(x.dtype) else DTYPES[x.dtype].min


def _max_pool(
    rank: int,
    ctx: LoweringContext,
    x: TensorVariable,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> tuple[TensorVariable, TensorVariable]:
    windows = _PoolingWindows(rank, shape_of(x), ctx.shape, size, stride, padding, dilation)
    taps = windows.taps(x, _lowest(x))
    tap, index = T.argmax(taps, -1), typed(0, "int64")
    for axis, extent in enumerate(windows.extents):
        start = positions(windows.counts[axis], axis, rank) * windows.stride[axis] - windows.padding[axis]
        within = tap // math.prod(windows.size[axis + 1 :]) % windows.size[axis]
        # If all elements are the lowest, the first tap wins, and may be padding.
        step = windows.dilation[axis]
        index = index * extent + T.clip(start + within * step, start % step, extent - 1)
    return windows.pooled(x, "max") if max(windows.dilation) == 1 else T.max(taps, -1), index


def _max_pool_backward(
    rank: int,
    ctx: LoweringContext,
    grad_output: TensorVariable,
    x: TensorVariable,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
    indices: TensorVariable,
) -> TensorVariable:
    windows = _PoolingWindows(rank, shape_of(x), shape_of(grad_output), size, stride, padding, dilation)
    grad_output = wide(grad_output)  # overlapping windows add up
    if max(windows.dilation) == 1:  # finding the maxima again is quicker than a scatter
        return vjp(lambda point: windows.pooled(point, "max"), wide(x), grad_output)
    planes, count = math.prod(ctx.shape[:-rank]), math.prod(windows.counts)
    empty = T.zeros((operand_of(planes), math.prod(windows.extents)), grad_output.dtype)
    part = empty[positions(planes, 0, 2), reshaped(indices, [planes, count])]
    return reshaped(T.inc_subtensor(part, reshaped(grad_output, [planes, count])), ctx.shape)


class _Averaging(NamedTuple):
    """The arguments of an average pooling after its tensors."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    ceil_mode: bool
    counts_padding: bool
    divisor: int | None


def _average(rank: int, shape: Sequence[int], settings: _Averaging, x: TensorVariable) -> TensorVariable:
    size, stride, padding, _, counts_padding, fixed = settings
    windows = _PoolingWindows(rank, shape_of(x), shape, size, stride, padding, 1)
    divisor = np.asarray(1.0 if fixed is None else fixed)
    if fixed is None:
        for count, step, width, pad, n in zip(
            windows.counts, windows.stride, windows.size, windows.padding, windows.extents
        ):
            starts, margin = np.arange(count) * step - pad, pad if counts_padding else 0
            places = np.minimum(starts + width, n + margin) - np.maximum(starts, -margin)
            divisor = np.multiply.outer(divisor, places[:1] if len(set(places)) == 1 else places)
    total = windows.pooled(x, "sum")
    counts = typed(divisor, total.dtype)
    return total / counts if is_float(total.dtype) else truncated_quotient(total, counts)


def _average_pool(rank: int, ctx: LoweringContext, x: TensorVariable, *settings: Any) -> TensorVariable:
    return _average(rank, ctx.shape, _Averaging(*settings), wide(x))


def _average_pool_backward(
    rank: int, ctx: LoweringContext, grad_output: TensorVariable, x: TensorVariable, *settings: Any
) -> TensorVariable:
    return vjp(partial(_average, rank, shape_of(grad_output), _Averaging(*settings)), wide(x), wide(grad_output))


for _rank in (2, 3):
    lowering(f"max_pool{_rank}d_with_indices", static_axes=_rank)(partial(_max_pool, _rank))
    lowering(f"max_pool{_rank}d_with_indices_backward", static_axes=_rank)(partial(_max_pool_backward, _rank))
    lowering(f"avg_pool{_rank}d", static_axes=_rank)(partial(_average_pool, _rank))
    lowering(f"avg_pool{_rank}d_backward", static_axes=_rank)(partial(_average_pool_backward, _rank))

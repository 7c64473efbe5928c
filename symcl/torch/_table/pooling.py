"""Pooling over windows of one size, with its gradients."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import symcl.tensor as T
from symcl.tensor.signal import pool
from symcl.torch._layouts import Symbolic, reshaped, shape_of
from symcl.torch._table.pointwise import truncated_quotient
from symcl.torch._table.rules import Call, is_float, per_axis, positions, pulled_back, rule, typed, wide


class _Windows:
    """The windows over the last `rank` axes that take the shape `source` to `result`."""

    def __init__(self, rank: int, source: Sequence[int], result: Sequence[int], *settings: Any) -> None:
        size, stride, padding, dilation = settings
        self.rank, self.extents, self.counts = rank, source[-rank:], result[-rank:]
        self.size, self.stride = per_axis(size, rank), per_axis(stride or size, rank)
        self.padding, self.dilation = per_axis(padding, rank), per_axis(dilation, rank)
        spans = [
            (c - 1) * s + (k - 1) * d + 1 for c, s, k, d in zip(self.counts, self.stride, self.size, self.dilation)
        ]
        self.after = [max(span - n - p, p) for span, n, p in zip(spans, self.extents, self.padding)]

    def padded(self, x: Symbolic, value: Any) -> Symbolic:
        """With the padding written out, and more at the end for `ceil_mode`."""
        widths = [(0, 0)] * (x.ndim - self.rank) + list(zip(self.padding, self.after))
        return T.pad(x, widths, constant_values=value) if any(self.after) else x

    def pooled(self, x: Symbolic, mode: str) -> Symbolic:
        """The "max" or "sum" of undilated windows."""
        function: Any = partial(pool.pool_2d if self.rank == 2 else pool.pool_3d, mode=mode, ties="first")
        if tuple(self.after) == self.padding:
            return function(x, self.size, True, self.stride, self.padding)
        widths = [(0, 0)] * (x.ndim - self.rank) + [(0, after - p) for after, p in zip(self.after, self.padding)]
        longer = T.pad(x, widths, constant_values=_lowest(x) if mode == "max" else 0)
        result = function(longer, self.size, True, self.stride, self.padding)
        return result[(..., *map(slice, self.counts))]

    def taps(self, x: Symbolic, value: Any) -> Symbolic:
        """Each window's elements, on a new last axis."""
        x, rank = self.padded(x, value), self.rank
        index = []
        for axis, (count, stride, size, step) in enumerate(zip(self.counts, self.stride, self.size, self.dilation)):
            index.append(positions(count, axis, 2 * rank) * stride + positions(size, rank + axis, 2 * rank) * step)
        return T.flatten(x[(..., *index)], x.ndim + 1)


def _lowest(x: Symbolic) -> Any:
    return -math.inf if is_float(x.dtype) else int(np.iinfo(x.dtype).min)


def _max_pool(rank: int, call: Call, x: Symbolic, *settings: Any) -> tuple[Symbolic, Symbolic]:
    windows = _Windows(rank, shape_of(x), call.shape, *settings[:4])
    taps = windows.taps(x, _lowest(x))
    tap, index = T.argmax(taps, -1), typed(0, "int64")
    for axis, extent in enumerate(windows.extents):
        start = positions(windows.counts[axis], axis, rank) * windows.stride[axis] - windows.padding[axis]
        within = tap // math.prod(windows.size[axis + 1 :]) % windows.size[axis]
        # If all elements are the lowest, the first tap wins, and may be padding.
        step = windows.dilation[axis]
        index = index * extent + T.clip(start + within * step, start % step, extent - 1)
    return windows.pooled(x, "max") if max(windows.dilation) == 1 else T.max(taps, -1), index


def _max_pool_backward(rank: int, call: Call, gradient: Symbolic, x: Symbolic, *settings: Any) -> Symbolic:
    windows = _Windows(rank, shape_of(x), shape_of(gradient), *settings[:4])
    gradient = wide(gradient)  # overlapping windows add up
    if max(windows.dilation) == 1:  # finding the maxima again is quicker than a scatter
        return pulled_back(lambda point: windows.pooled(point, "max"), wide(x), gradient)
    planes, count = math.prod(call.shape[:-rank]), math.prod(windows.counts)
    empty = T.zeros((planes, math.prod(windows.extents)), gradient.dtype)
    part = empty[positions(planes, 0, 2), reshaped(settings[5], [planes, count])]
    return reshaped(T.inc_subtensor(part, reshaped(gradient, [planes, count])), call.shape)


def _average(rank: int, shape: Sequence[int], settings: Sequence[Any], x: Symbolic) -> Symbolic:
    size, stride, padding, _, counts_padding, divisor = settings
    windows = _Windows(rank, shape_of(x), shape, size, stride, padding, 1)
    if divisor is None:
        divisor = np.ones(())
        for count, step, width, pad, n in zip(
            windows.counts, windows.stride, windows.size, windows.padding, windows.extents
        ):
            starts, margin = np.arange(count) * step - pad, pad if counts_padding else 0
            places = np.minimum(starts + width, n + margin) - np.maximum(starts, -margin)
            divisor = np.multiply.outer(divisor, places[:1] if len(set(places)) == 1 else places)
    total = windows.pooled(x, "sum")
    divisor = typed(divisor, total.dtype)
    return total / divisor if is_float(total.dtype) else truncated_quotient(total, divisor)


def _average_pool(rank: int, call: Call, x: Symbolic, *settings: Any) -> Symbolic:
    return _average(rank, call.shape, settings, wide(x))


def _average_pool_backward(rank: int, call: Call, gradient: Symbolic, x: Symbolic, *settings: Any) -> Symbolic:
    return pulled_back(partial(_average, rank, shape_of(gradient), settings), wide(x), wide(gradient))


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    rule(f"max_pool{_rank}d_with_indices_backward")(partial(_max_pool_backward, _rank))
    rule(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    rule(f"avg_pool{_rank}d_backward")(partial(_average_pool_backward, _rank))

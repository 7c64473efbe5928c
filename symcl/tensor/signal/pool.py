"""Pooling over the last two or three axes."""

import math

import numpy as np

from symcl.graph.constants import as_size
from symcl.graph.core import Variable
from symcl.graph.dtypes import DTYPES, SIGNED_DTYPES, is_float, widened_dtype
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.reductions import FirstMaximum, Reduce, plain_sum
from symcl.graph.ops.views import Iota, extents, pad_right, restore_axes
from symcl.graph.ops.windows import OverlapAdd, Windows
from symcl.tensor.conversion import as_tensor_variable
from symcl.tensor.nnet._arguments import Size, as_floats, sizes
from symcl.tensor.typing import ShapeLike, TensorLike

__all__ = ["max_pool_2d_same_size", "pool_2d", "pool_3d"]

_MODES = ("max", "sum", "average_inc_pad", "average_exc_pad")


def pool_2d(
    input: TensorLike,
    ws: ShapeLike | None = None,
    ignore_border: bool | None = None,
    stride: ShapeLike | None = None,
    pad: ShapeLike = (0, 0),
    mode: str = "max",
    ds: ShapeLike | None = None,
    st: ShapeLike | None = None,
    padding: ShapeLike | None = None,
    ties: str = "all",
) -> Variable:
    """Reduce each window of size `ws` over the last two axes.

    `stride` defaults to `ws`. Windows that run over the edge are kept unless `ignore_border` is set, which `pad`
    requires. `mode` is "max", "sum", "average_inc_pad" or "average_exc_pad". Of equal maxima, "all" get the gradient
    (as in Theano), or with `ties="first"` only the first (as in PyTorch, and with less memory).
    `ds`, `st` and `padding` are the old names of `ws`, `stride` and `pad`.
    """
    return _pool(input, 2, *_current_names(2, ws, stride, pad, ds, st, padding), bool(ignore_border), mode, ties)


def pool_3d(
    input: TensorLike,
    ws: ShapeLike | None = None,
    ignore_border: bool | None = None,
    stride: ShapeLike | None = None,
    pad: ShapeLike = (0, 0, 0),
    mode: str = "max",
    ds: ShapeLike | None = None,
    st: ShapeLike | None = None,
    padding: ShapeLike | None = None,
    ties: str = "all",
) -> Variable:
    """`pool_2d` over the last three axes."""
    return _pool(input, 3, *_current_names(3, ws, stride, pad, ds, st, padding), bool(ignore_border), mode, ties)


def max_pool_2d_same_size(input: TensorLike, patch_size: ShapeLike) -> Variable:
    """The input with zeros everywhere but at the maxima of its whole patches."""
    x, window = as_tensor_variable(input), sizes(patch_size, 2, "patch_size")
    peaks = restore_axes(pool_2d(x, window, ignore_border=True), [x.ndim, x.ndim + 1])
    geometry = [as_size(part) for n, w in zip(extents(x)[-2:], window) for part in (w, w, 0, n // w)]
    patches = Windows(2, 0)(x, *geometry)
    kept = elementwise("switch", elementwise("eq", patches, peaks), patches, np.zeros((), x.dtype))
    return OverlapAdd(2)(kept, *geometry, *extents(x)[-2:])


def _current_names(
    rank: int,
    ws: ShapeLike | None,
    stride: ShapeLike | None,
    pad: ShapeLike,
    ds: ShapeLike | None,
    st: ShapeLike | None,
    padding: ShapeLike | None,
) -> tuple[list[Size], list[Size], list[Size]]:
    """The window, stride and padding, whichever names they came under."""
    pads = sizes(pad, rank, "pad", 0)
    given = {
        "ws and ds": (ws, ds),
        "stride and st": (stride, st),
        "pad and padding": (pad if any(pads) else None, padding),
    }
    for names, (new, old) in given.items():
        if new is not None and old is not None:
            raise ValueError(f"{names} are the new and old names of one argument. Give only one of them.")
    ws = ds if ws is None else ws
    if ws is None:
        raise ValueError(f"Pooling needs a window size, such as ws={(2,) * rank}.")
    window, stride = sizes(ws, rank, "ws"), st if stride is None else stride
    strides = window if stride is None else sizes(stride, rank, "stride")
    return window, strides, pads if padding is None else sizes(padding, rank, "padding", 0)


def _window_count(extent: Variable, size: Size, stride: Size, pad: Size, ignore_border: bool) -> Variable:
    if ignore_border:
        return (extent + (2 * pad - size)) // stride + 1
    # Enough windows to reach the end, but none that starts beyond it.
    reaching = elementwise("maximum", (extent + (stride - 1 - size)) // stride, 0) + 1
    return elementwise("minimum", reaching, (extent + (stride - 1)) // stride)


def _pool(
    input: TensorLike,
    rank: int,
    window: list[Size],
    strides: list[Size],
    pads: list[Size],
    ignore_border: bool,
    mode: str,
    ties: str,
) -> Variable:
    x = as_tensor_variable(input)
    if x.ndim < rank:
        raise TypeError(f"pool_{rank}d needs at least {rank} axes, but the input has {x.ndim}.")
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, but got {mode!r}.")
    if ties not in ("all", "first"):
        raise ValueError(f"ties must be 'all' or 'first', but got {ties!r}.")
    if any(pads) and not ignore_border:
        raise NotImplementedError("Pooling with padding needs ignore_border=True.")
    if any(isinstance(p, int) and isinstance(w, int) and p >= w for p, w in zip(pads, window)):
        raise ValueError(
            f"pad={tuple(pads)} must be smaller than ws={tuple(window)}, or a window could be all padding."
        )
    lengths, axes = extents(x)[-rank:], tuple(range(x.ndim, x.ndim + rank))
    per_axis = [
        (w, s, p, _window_count(n, w, s, p, ignore_border)) for n, w, s, p in zip(lengths, window, strides, pads)
    ]
    geometry = [as_size(part) for axis in per_axis for part in axis]
    area = math.prod(window)
    if mode == "max":
        lowest = -math.inf if is_float(x.dtype) else DTYPES[x.dtype].min
        windows = Windows(rank, lowest)(x, *geometry)
        if ties == "all":
            return Reduce(axes, "max", x.dtype, x.dtype)(windows)
        position = next(d for d in SIGNED_DTYPES if area <= DTYPES[d].max) if isinstance(area, int) else "int64"
        return FirstMaximum(axes, "max", x.dtype, x.dtype, position_dtype=position)(windows)
    if mode == "sum":
        return plain_sum(Windows(rank, 0)(cast(x, "int64") if x.dtype == "bool" else x, *geometry), axes)
    (x,) = as_floats(x)
    wide = widened_dtype(x.dtype)
    if not ignore_border or (mode == "average_exc_pad" and any(pads)):
        area = math.prod(pad_right(_unpadded_count(lengths[a], *per_axis[a]), rank - a) for a in range(rank))
    total = Reduce(axes, "sum", wide, wide)(Windows(rank, 0)(cast(x, wide), *geometry))
    return cast(total / cast(as_size(area), wide), x.dtype)


def _unpadded_count(extent: Variable, size: Size, stride: Size, pad: Size, count: Variable) -> Variable:
    """For each window along one axis, how many of its elements are not padding."""
    starts = Iota()(count) * stride - pad
    return elementwise("minimum", starts + size, extent) - elementwise("maximum", starts, 0)

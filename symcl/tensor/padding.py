"""Padding of arrays."""

from typing import Any

import numpy as np

from symcl.graph.core import Variable
from symcl.graph.ops.slicing import write_slices
from symcl.graph.ops.views import Iota, broadcast, extents
from symcl.tensor import maths
from symcl.tensor.conversion import as_integer, as_tensor_variable, checked
from symcl.tensor.indexing import take
from symcl.tensor.shapes import join
from symcl.tensor.static_values import known_value
from symcl.tensor.typing import TensorLike

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray | Variable) and value.ndim > 0)


def _pairs(value: Any, ndim: int, what: str) -> list[list[TensorLike]]:
    """One (before, after) for each axis, from a scalar, one pair, or a pair for each axis."""
    rows = list(value) if _is_sequence(value) else [value]
    rows = [list(row) for row in rows] if all(map(_is_sequence, rows)) else [rows]
    if len(rows) not in (1, ndim) or any(len(row) not in (1, 2) or any(map(_is_sequence, row)) for row in rows):
        raise ValueError(f"{what} must be a number, a pair, or a pair for each of {ndim} axes, but got {value}.")
    return [[row[0], row[-1]] for row in (rows * ndim)[:ndim]]


def _sources(positions: Variable, extent: Variable, mode: str) -> Variable:
    """For positions that may lie outside an axis, the ones inside that they show."""
    if mode == "edge":
        return maths.clip(positions, 0, extent - 1)
    if mode == "wrap":
        return positions % maths.maximum(extent, 1)
    if mode == "symmetric":
        folded = positions % maths.maximum(2 * extent, 1)
        return maths.minimum(folded, 2 * extent - 1 - folded)
    folded = positions % maths.maximum(2 * extent - 2, 1)
    return maths.minimum(folded, 2 * extent - 2 - folded)


def pad(array: TensorLike, pad_width: TensorLike, mode: str = "constant", constant_values: TensorLike = 0) -> Variable:
    """NumPy's `pad`, in the modes "constant", "edge", "reflect", "symmetric" and "wrap"."""
    if mode not in _MODES:
        raise ValueError(f"The mode of pad must be one of {', '.join(_MODES)}, but got {mode!r}.")
    x = as_tensor_variable(array)
    widths = [[as_integer(n, "A width") for n in pair] for pair in _pairs(pad_width, x.ndim, "pad_width")]
    x = checked(x, "The widths of pad cannot be negative.", *(n >= 0 for pair in widths for n in pair))
    grown = {axis: pair for axis, pair in enumerate(widths) if any(known_value(n) != 0 for n in pair)}
    lengths = extents(x)
    totals = [n + grown[axis][0] + grown[axis][1] if axis in grown else n for axis, n in enumerate(lengths)]
    if mode == "constant" and not _is_sequence(constant_values):
        inside = [slice(grown[a][0], grown[a][0] + n) if a in grown else slice(None) for a, n in enumerate(lengths)]
        return write_slices(broadcast(_fill(constant_values, x), totals), inside, x) if grown else x
    for axis, (before, after) in grown.items():
        if mode == "constant":
            fills, shape = _pairs(constant_values, x.ndim, "constant_values")[axis], extents(x)
            edges = [broadcast(_fill(v, x), [*shape[:axis], n, *shape[axis + 1 :]]) for v, n in zip(fills, grown[axis])]
            x = join(axis, edges[0], x, edges[1])
        else:
            x = take(x, _sources(Iota()(lengths[axis] + before + after) - before, lengths[axis], mode), axis)
    return x


def _fill(value: TensorLike, x: Variable) -> Variable:
    return maths.cast(np.float64(value) if isinstance(value, float) else value, x.dtype)

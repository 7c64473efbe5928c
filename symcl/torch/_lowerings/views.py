"""PyTorch's strided views of a storage, lowered to symcl's reshapes, slices and transposes.

Each variable here carries its shape, and exactly its axes of extent 1 are broadcastable. Sizes may be symbolic.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import symcl.tensor as T
from symcl.graph.constants import as_size
from symcl.tensor import TensorVariable
from symcl.torch._aten.dtypes import SYMCL_DTYPES
from symcl.torch._aten.layouts import Layout
from symcl.torch._lowerings.symbols import between, example_of, is_symbolic, operand_of, operands_of, same


def shaped(x: TensorVariable, shape: Sequence[int]) -> TensorVariable:
    """A variable that has this shape, marked so."""
    pattern = tuple(n == 1 for n in shape)
    x = x if tuple(x.broadcastable) == pattern else T.patternbroadcast(x, pattern)
    x.tag.extents = tuple(shape)
    return x


def shape_of(x: TensorVariable) -> tuple[int, ...]:
    """The shape that `shaped` recorded."""
    return x.tag.extents


def reshaped(x: TensorVariable, shape: Sequence[int]) -> TensorVariable:
    """The same elements in another shape."""
    if hasattr(x.tag, "extents") and same(shape_of(x), shape):
        return x
    return shaped(T.reshape(x, operands_of(shape), ndim=len(shape)), shape)


def permuted(x: TensorVariable, order: Sequence[int]) -> TensorVariable:
    """The axes in another order."""
    if list(order) == list(range(x.ndim)):
        return x
    return shaped(x.dimshuffle(*order), [shape_of(x)[axis] for axis in order])


def expanded(x: TensorVariable, shape: Sequence[int]) -> TensorVariable:
    """A variable that has this shape or broadcasts to it, with this shape."""
    if x.ndim < len(shape) or any(flag and n != 1 for flag, n in zip(x.broadcastable, shape)):
        x = T.alloc(x, *operands_of(shape))
    return shaped(x, shape)


def zeros(layout: Layout) -> TensorVariable:
    """Zeros of the layout's shape and dtype."""
    return expanded(T.constant(np.zeros((), SYMCL_DTYPES[layout.dtype])), layout.shape)


def _in_memory_order(x: TensorVariable, layout: Layout) -> TensorVariable:
    moving = layout.order
    if moving == sorted(moving):
        return x
    return permuted(x, moving + [axis for axis in range(x.ndim) if axis not in moving])


def _from_memory_order(x: TensorVariable, layout: Layout) -> TensorVariable:
    moving = layout.order
    if moving != sorted(moving):
        x = permuted(reshaped(x, [layout.shape[axis] for axis in moving]), np.argsort(moving).tolist())
    return expanded(reshaped(x, [n if axis in moving else 1 for axis, n in enumerate(layout.shape)]), layout.shape)


class _Cut(NamedTuple):
    """A split of the last axis, of `length` elements, into `rows` rows of `stride` that begin at `start`."""

    length: int
    start: int
    rows: int
    stride: int


def _cuts(view: Layout, length: int) -> tuple[list[_Cut], int] | None:
    """The cuts that reach a view, and its place in the last rows. None if its axes overlap or interleave."""
    cuts, offset, order = [], view.offset, view.order
    for position, axis in enumerate(order):
        stride = view.strides[axis]
        inner = 1 + sum((view.shape[a] - 1) * view.strides[a] for a in order[position + 1 :])
        if inner > stride:
            return None
        within = offset if same(offset, 0) or (stride > 1 and offset < stride) else offset % stride
        within = within if within + inner <= stride else 0
        cuts.append(_Cut(length, offset - within, view.shape[axis], stride))
        length, offset = stride, within
    return cuts, offset


def _rows(x: TensorVariable, cut: _Cut) -> TensorVariable:
    leading, stop = shape_of(x)[:-1], cut.start + cut.rows * cut.stride
    overhangs = stop > cut.length
    if not (same(cut.start, 0) and (overhangs or same(stop, cut.length))):
        x = x[..., between(cut.start, stop)]
    if overhangs:
        x = T.pad(x, [(0, 0)] * len(leading) + [(0, operand_of(stop - cut.length))])
    return reshaped(x, (*leading, cut.rows, cut.stride))


def _positions(view: Layout) -> TensorVariable:
    total: TensorVariable = as_size(operand_of(view.offset))
    for axis in view.order:
        extent, stride = operands_of([view.shape[axis], view.strides[axis]])
        total = total[..., None] + T.arange(extent, dtype="int64") * stride
    return total


def _is_whole(view: Layout, whole: Layout) -> bool:
    return same(view.shape, whole.shape) and same(view.strides, whole.strides) and same(view.offset, whole.offset)


def _covers(view: Layout, whole: Layout) -> bool:
    """The way for a part is right for the whole too, so only a yes needs a guard."""
    return example_of(view.size) == example_of(whole.size) and view.covers(whole)


def _at(x: TensorVariable, position: int) -> TensorVariable:
    """One place of the last axis. A symbolic one is taken as a slice, which needs no check on the device."""
    return x[..., between(position, position + 1)] if is_symbolic(position) else x[..., position]


def read(stored: TensorVariable | None, whole: Layout, view: Layout) -> TensorVariable:
    """A view's value, given the value of the dense layout `whole` of its storage. None stands for nothing written."""
    if stored is None or not view.size:
        return zeros(view)
    if _is_whole(view, whole):
        return stored
    x = _in_memory_order(stored, whole)
    if not _covers(view._replace(shape=_unexpanded(view)), whole):
        x, found = reshaped(x, [whole.size]), _cuts(view, whole.size)
        if found is None:
            return _from_memory_order(x[_positions(view)], view)
        for cut in found[0]:
            x = _rows(x, cut)
        x = _at(x, found[1])
        if x.ndim > len(view.order):
            x = reshaped(x, [view.shape[axis] for axis in view.order])
    return _from_memory_order(x, view)


def _unexpanded(view: Layout) -> tuple[int, ...]:
    return tuple(n if stride else 1 for n, stride in zip(view.shape, view.strides))


def write(stored: TensorVariable | None, whole: Layout, view: Layout, value: TensorVariable) -> TensorVariable | None:
    """The storage's value after a view is set. Of an expanded view's repeats, the first is written."""
    if _is_whole(view, whole):
        return value
    if not view.size:
        return stored
    if not same(distinct := _unexpanded(view), view.shape):
        value = shaped(value[tuple(between(None, n) for n in distinct)], distinct)
    value = _in_memory_order(value, view)
    if _covers(view, whole):
        return _from_memory_order(value, whole)
    value = reshaped(value, [view.shape[axis] for axis in view.order])
    flat = reshaped(_in_memory_order(zeros(whole) if stored is None else stored, whole), [whole.size])
    found = _cuts(view, whole.size)
    if found is None:
        return _from_memory_order(T.set_subtensor(flat[_positions(view)], value), whole)
    levels = [flat]
    for cut in found[0]:
        levels.append(_rows(levels[-1], cut))
    last = levels.pop()
    if shape_of(last)[-1] > 1:
        part = _at(last, found[1])
        value = T.set_subtensor(part, value if part.ndim == value.ndim else T.shape_padright(value))
    for outer, cut in zip(reversed(levels), reversed(found[0])):
        size = cut.rows * cut.stride
        value = reshaped(value, (*shape_of(outer)[:-1], size))
        if overhangs := cut.start + size > cut.length:
            value = value[..., between(None, cut.length - cut.start)]
        if not (same(cut.start, 0) and (overhangs or same(size, cut.length))):
            value = T.set_subtensor(outer[..., between(cut.start, cut.start + size)], value)
    return _from_memory_order(value, whole)


def placeholder(dtype: str, shape: Sequence[int]) -> TensorVariable:
    """An input of this dtype and shape."""
    return shaped(T.TensorType(dtype, [n == 1 for n in shape])(), shape)

"""Operators that make, copy, join and index tensors. Views need no rows: they are layouts of a storage."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

import symcl.tensor as T
from symcl.torch._layouts import Symbolic, expanded, reshaped, shape_of, shaped
from symcl.torch._table.rules import Call, is_float, positions, rule, typed

rule("clone")(lambda call, x, memory_format: x)
rule("copy")(lambda call, x, source, non_blocking: typed(source, call.dtype))
rule("fill.Scalar fill.Tensor", passes_numbers=True, fills=True)(lambda call, x, value: typed(value, call.dtype))
rule("zero_", fills=True)(lambda call, x: typed(0, call.dtype))
rule("flip")(lambda call, x, dims: T.flip(x, [dim % x.ndim for dim in dims]) if x.ndim and dims else x)


@rule("arange.start_step")
def _arange(call: Call, start: Any, end: Any, step: Any, *_: Any) -> Symbolic:
    steps = T.arange(call.shape[0], dtype="int64")
    if not is_float(call.dtype):
        return steps * int(step) + int(start)
    dtype = "float64" if call.dtype == "float64" else "float32"
    return typed(steps, dtype) * typed(step, dtype) + typed(start, dtype)


@rule("linspace")
def _linspace(call: Call, start: Any, end: Any, steps: int, *_: Any) -> Symbolic:
    """Each half counts from its own end, so that both ends are exact."""
    if steps == 1:
        return typed(start, call.dtype)
    if not is_float(call.dtype):  # the ends are truncated first, and the rest needs float64, which a device may lack
        start, end, places = int(start), int(end), np.arange(steps)
        step = (end - start) / (steps - 1)
        return typed(np.where(places < steps // 2, start + step * places, end - step * places[::-1]), call.dtype)
    up, step = positions(steps, 0, 1), call.operand((end - start) / (steps - 1))
    rising = call.operand(start) + step * call.operand(up)
    return T.switch(up < steps // 2, rising, call.operand(end) - step * call.operand(steps - 1 - up))


@rule("cat")
def _concatenate(call: Call, tensors: Sequence[Symbolic], dim: int) -> Symbolic:
    parts = [typed(x, call.dtype) for x in tensors if math.prod(shape_of(x))]
    return T.concatenate(parts, dim) if len(parts) > 1 else parts[0]


@rule("repeat")
def _repeat(call: Call, x: Symbolic, repeats: Sequence[int]) -> Symbolic:
    shape = (1,) * (len(repeats) - x.ndim) + shape_of(x)
    spread = reshaped(x, [n for extent in shape for n in (1, extent)])
    return reshaped(expanded(spread, [n for pair in zip(repeats, shape) for n in pair]), call.shape)


@rule("constant_pad_nd")
def _pad(call: Call, x: Symbolic, pad: Sequence[int], value: Any) -> Symbolic:
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2]))
    if any(n > 0 for n in pad):
        widths = [(max(low, 0), max(high, 0)) for low, high in pairs]
        x = T.pad(x, widths, constant_values=typed(value, call.dtype).data)
    if any(n < 0 for n in pad):
        x = x[tuple(slice(max(-low, 0), max(-low, 0) + n) for (low, _), n in zip(pairs, call.shape))]
    return x


def _key(indices: Sequence[Symbolic | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@rule("index.Tensor", takes_host_indices=True)
def _index(call: Call, x: Symbolic, indices: Sequence[Symbolic | None]) -> Symbolic:
    return x[_key(indices)]


@rule("index_put", takes_host_indices=True)
def _index_put(call: Call, x: Symbolic, indices: Sequence[Symbolic | None], values: Symbolic, add: bool) -> Symbolic:
    part, values = x[_key(indices)], typed(values, call.dtype)
    if values.ndim > part.ndim:
        values = reshaped(values, shape_of(values)[values.ndim - part.ndim :])
    return T.inc_subtensor(part, values) if add else T.set_subtensor(part, values)


def _not_negative(call: Call, index: Symbolic, name: str) -> Symbolic:
    """symcl would count a negative index from the end. It checks the upper bound itself."""
    call.require(index >= 0, f"An index given to {name} is negative.")
    return index


def _at_least_1d(x: Symbolic) -> Symbolic:
    return x if x.ndim else reshaped(x, [1])


@rule("embedding")
def _embedding(call: Call, weight: Symbolic, index: Symbolic, *_: Any) -> Symbolic:
    return weight[_not_negative(call, index, "embedding")]


@rule("index_select")
def _index_select(call: Call, x: Symbolic, dim: int, index: Symbolic) -> Symbolic:
    index = _not_negative(call, _at_least_1d(index), "index_select")
    return reshaped(T.take(_at_least_1d(x), index, axis=dim), call.shape)


def _slices(x: Symbolic, dim: int, index: Symbolic) -> Symbolic:
    x = _at_least_1d(x)
    return x[(slice(None),) * (dim % x.ndim) + (_at_least_1d(index),)]


@rule("index_add")
def _index_add(call: Call, x: Symbolic, dim: int, index: Symbolic, source: Symbolic, alpha: Any) -> Symbolic:
    part = _slices(call.operand(x), dim, _not_negative(call, index, "index_add"))
    source = call.operand(source) if alpha == 1 else call.operand(source) * call.operand(alpha)
    return reshaped(T.inc_subtensor(part, source), call.shape)


@rule("index_copy")
def _index_copy(call: Call, x: Symbolic, dim: int, index: Symbolic, source: Symbolic) -> Symbolic:
    return reshaped(T.set_subtensor(_slices(x, dim, _not_negative(call, index, "index_copy")), source), call.shape)


@rule("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(call: Call, x: Symbolic, dim: int, index: Symbolic, value: Any) -> Symbolic:
    return reshaped(T.set_subtensor(_slices(x, dim, index), typed(value, call.dtype)), call.shape)


def _along(call: Call, dim: int, index: Symbolic, name: str) -> tuple[Symbolic, ...]:
    """The key that takes `index` on one axis, and each element's own position on the others."""
    index = _not_negative(call, _at_least_1d(index), name)
    rank = index.ndim
    return tuple(index if axis == dim % rank else positions(n, axis, rank) for axis, n in enumerate(shape_of(index)))


@rule("gather")
def _gather(call: Call, x: Symbolic, dim: int, index: Symbolic, sparse_grad: bool) -> Symbolic:
    return reshaped(_at_least_1d(x)[_along(call, dim, index, "gather")], call.shape)


def _scattered(add: bool, call: Call, x: Symbolic, dim: int, index: Symbolic, source: Any) -> Symbolic:
    if not math.prod(shape_of(index)):
        return x
    source, shape = typed(source, call.dtype), shape_of(_at_least_1d(index))
    if source.ndim and shape_of(source) != shape:
        source = shaped(source[tuple(map(slice, shape))], shape)
    part = _at_least_1d(x)[_along(call, dim, index, "scatter")]
    return reshaped(T.inc_subtensor(part, source) if add else T.set_subtensor(part, source), call.shape)


rule("scatter.src scatter.value")(partial(_scattered, False))
rule("scatter_add")(partial(_scattered, True))


@rule("nonzero_static")
def _nonzero(call: Call, x: Symbolic, size: int, fill: int) -> Symbolic:
    shape, count = shape_of(x), math.prod(shape_of(x))
    if not count:
        return typed(fill, "int64")
    totals = T.cumsum(typed(typed(reshaped(x, [count]), "bool"), "int64"))
    flat = T.extra_ops.searchsorted(totals, T.arange(1, size + 1, dtype="int64"))
    columns = [T.switch(flat < count, flat // math.prod(shape[a + 1 :]) % n, fill) for a, n in enumerate(shape)]
    return T.stack(columns, axis=1)

"""Lowerings of the operators that make, copy, join and index tensors. Views need none: they are only layouts."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

import symcl.tensor as T
from symcl.graph.dtypes import is_float, widened_dtype
from symcl.tensor import TensorVariable
from symcl.torch._aten.arguments import Scalar
from symcl.torch._lowerings.registry import LoweringContext, Operand, converted, lowering, positions, typed
from symcl.torch._lowerings.symbols import between, is_symbolic, operand_of, operands_of, same
from symcl.torch._lowerings.views import expanded, reshaped, shape_of, shaped

lowering("clone")(lambda ctx, x, memory_format: x)
lowering("copy")(lambda ctx, x, source, non_blocking: typed(source, ctx.dtype))
lowering("fill.Scalar fill.Tensor", passes_numbers=True, fills=True)(lambda ctx, x, value: typed(value, ctx.dtype))
lowering("zero_", fills=True)(lambda ctx, x: typed(0, ctx.dtype))
lowering("flip")(lambda ctx, x, dims: T.flip(x, [dim % x.ndim for dim in dims]) if x.ndim and dims else x)


def _truncated(number: Scalar) -> Operand:
    return typed(number, "int64") if is_symbolic(number) else int(number)


@lowering("arange.start_step")
def _arange(ctx: LoweringContext, start: Scalar, end: Scalar, step: Scalar, *_: object) -> TensorVariable:
    steps = T.arange(operand_of(ctx.shape[0]), dtype="int64")
    if not is_float(ctx.dtype):
        return steps * _truncated(step) + _truncated(start)
    dtype = widened_dtype(ctx.dtype)
    return typed(steps, dtype) * typed(step, dtype) + typed(start, dtype)


@lowering("linspace", sizes="steps")
def _linspace(ctx: LoweringContext, start: Scalar, end: Scalar, steps: int, *_: object) -> TensorVariable:
    """Each half counts from its own end, so that both ends are exact."""
    if steps == 1:
        return typed(start, ctx.dtype)
    if not is_float(ctx.dtype):  # the ends are truncated first, and the rest needs float64, which a device may lack
        start, end, steps = int(start), int(end), int(steps)
        places, step = np.arange(steps), (end - start) / (steps - 1)
        return typed(np.where(places < steps // 2, start + step * places, end - step * places[::-1]), ctx.dtype)
    up, stride = positions(steps, 0, 1), ctx.operand((end - start) / (steps - 1))
    rising = ctx.operand(start) + stride * ctx.operand(up)
    falling = ctx.operand(end) - stride * ctx.operand(operand_of(steps - 1) - up)
    return T.switch(up < operand_of(steps // 2), rising, falling)


@lowering("cat")
def _concatenate(ctx: LoweringContext, tensors: Sequence[TensorVariable], dim: int) -> TensorVariable:
    parts = [typed(x, ctx.dtype) for x in tensors if math.prod(shape_of(x))]
    return T.concatenate(parts, dim) if len(parts) > 1 else parts[0]


@lowering("repeat", sizes="repeats")
def _repeat(ctx: LoweringContext, x: TensorVariable, repeats: Sequence[int]) -> TensorVariable:
    shape = (1,) * (len(repeats) - x.ndim) + shape_of(x)
    spread = reshaped(x, [n for extent in shape for n in (1, extent)])
    return reshaped(expanded(spread, [n for pair in zip(repeats, shape) for n in pair]), ctx.shape)


@lowering("constant_pad_nd", sizes="pad")
def _pad(ctx: LoweringContext, x: TensorVariable, pad: Sequence[int], value: Scalar) -> TensorVariable:
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2]))
    widths = [(max(low, 0), max(high, 0)) for low, high in pairs]
    if not all(same(pair, (0, 0)) for pair in widths):
        fill = typed(value, ctx.dtype) if is_symbolic(value) else converted(value, ctx.dtype)
        x = T.pad(x, list(map(operands_of, widths)), constant_values=fill)
    if any(n < 0 for n in pad):
        x = x[tuple(between(max(-low, 0), max(-low, 0) + n) for (low, _), n in zip(pairs, ctx.shape))]
    return x


def _key(indices: Sequence[TensorVariable | None]) -> tuple[TensorVariable | slice, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@lowering("index.Tensor", takes_host_indices=True)
def _index(ctx: LoweringContext, x: TensorVariable, indices: Sequence[TensorVariable | None]) -> TensorVariable:
    return x[_key(indices)]


@lowering("index_put", takes_host_indices=True)
def _index_put(
    ctx: LoweringContext, x: TensorVariable, indices: Sequence[TensorVariable | None], values: TensorVariable, add: bool
) -> TensorVariable:
    part, values = x[_key(indices)], typed(values, ctx.dtype)
    if values.ndim > part.ndim:
        values = reshaped(values, shape_of(values)[values.ndim - part.ndim :])
    return T.inc_subtensor(part, values) if add else T.set_subtensor(part, values)


def _not_negative(ctx: LoweringContext, index: TensorVariable, name: str) -> TensorVariable:
    """symcl would count a negative index from the end. It checks the upper bound itself."""
    ctx.require(index >= 0, f"An index given to {name} is negative.")
    return index


def _at_least_1d(x: TensorVariable) -> TensorVariable:
    return x if x.ndim else reshaped(x, [1])


@lowering("embedding")
def _embedding(ctx: LoweringContext, weight: TensorVariable, index: TensorVariable, *_: object) -> TensorVariable:
    return weight[_not_negative(ctx, index, "embedding")]


@lowering("index_select")
def _index_select(ctx: LoweringContext, x: TensorVariable, dim: int, index: TensorVariable) -> TensorVariable:
    index = _not_negative(ctx, _at_least_1d(index), "index_select")
    return reshaped(T.take(_at_least_1d(x), index, axis=dim), ctx.shape)


def _slices(x: TensorVariable, dim: int, index: TensorVariable) -> TensorVariable:
    x = _at_least_1d(x)
    return x[(slice(None),) * (dim % x.ndim) + (_at_least_1d(index),)]


@lowering("index_add")
def _index_add(
    ctx: LoweringContext, x: TensorVariable, dim: int, index: TensorVariable, source: TensorVariable, alpha: Scalar
) -> TensorVariable:
    part = _slices(ctx.operand(x), dim, _not_negative(ctx, index, "index_add"))
    source = ctx.operand(source) if alpha == 1 else ctx.operand(source) * ctx.operand(alpha)
    return reshaped(T.inc_subtensor(part, source), ctx.shape)


@lowering("index_copy")
def _index_copy(
    ctx: LoweringContext, x: TensorVariable, dim: int, index: TensorVariable, source: TensorVariable
) -> TensorVariable:
    return reshaped(T.set_subtensor(_slices(x, dim, _not_negative(ctx, index, "index_copy")), source), ctx.shape)


@lowering("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(
    ctx: LoweringContext, x: TensorVariable, dim: int, index: TensorVariable, value: Operand
) -> TensorVariable:
    return reshaped(T.set_subtensor(_slices(x, dim, index), typed(value, ctx.dtype)), ctx.shape)


def _along(ctx: LoweringContext, dim: int, index: TensorVariable, name: str) -> tuple[TensorVariable, ...]:
    """The key that takes `index` on one axis, and each element's own position on the others."""
    index = _not_negative(ctx, _at_least_1d(index), name)
    rank = index.ndim
    return tuple(index if axis == dim % rank else positions(n, axis, rank) for axis, n in enumerate(shape_of(index)))


@lowering("gather")
def _gather(
    ctx: LoweringContext, x: TensorVariable, dim: int, index: TensorVariable, sparse_grad: bool
) -> TensorVariable:
    return reshaped(_at_least_1d(x)[_along(ctx, dim, index, "gather")], ctx.shape)


def _scattered(
    add: bool, ctx: LoweringContext, x: TensorVariable, dim: int, index: TensorVariable, source: Operand
) -> TensorVariable:
    if not math.prod(shape_of(index)):
        return x
    source, shape = typed(source, ctx.dtype), shape_of(_at_least_1d(index))
    if source.ndim and not same(shape_of(source), shape):
        source = shaped(source[tuple(between(None, n) for n in shape)], shape)
    part = _at_least_1d(x)[_along(ctx, dim, index, "scatter")]
    return reshaped(T.inc_subtensor(part, source) if add else T.set_subtensor(part, source), ctx.shape)


lowering("scatter.src scatter.value")(partial(_scattered, False))
lowering("scatter_add")(partial(_scattered, True))


@lowering("nonzero_static", sizes="size")
def _nonzero(ctx: LoweringContext, x: TensorVariable, size: int, fill: int) -> TensorVariable:
    shape, count = shape_of(x), math.prod(shape_of(x))
    if not count:
        return typed(fill, "int64")
    totals = T.cumsum(typed(typed(reshaped(x, [count]), "bool"), "int64"))
    flat = T.extra_ops.searchsorted(totals, T.arange(1, operand_of(size + 1), dtype="int64"))
    places = (flat // operand_of(math.prod(shape[a + 1 :])) % operand_of(n) for a, n in enumerate(shape))
    columns = [T.switch(flat < operand_of(count), place, fill) for place in places]
    return T.stack(columns, axis=1)

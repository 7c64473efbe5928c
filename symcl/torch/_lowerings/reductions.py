"""Lowerings of reductions, prefix scans, sorting and matmuls."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import symcl.tensor as T
from symcl.tensor import TensorVariable, nnet
from symcl.torch._aten.arguments import Scalar
from symcl.torch._lowerings.registry import LoweringContext, lowering, typed, wide
from symcl.torch._lowerings.symbols import between, operand_of, same
from symcl.torch._lowerings.views import reshaped, shape_of

_Dims: TypeAlias = int | Sequence[int] | None


def _axes(x: TensorVariable, dims: _Dims) -> list[int]:
    """No dims mean all of them. A scalar accepts 0 and -1."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.ndim for dim in dims) if dims and x.ndim else list(range(x.ndim))


def _reduce(
    function: Callable[..., TensorVariable], ctx: LoweringContext, x: TensorVariable, dims: _Dims = None, *_: object
) -> TensorVariable:
    x, axes = ctx.operand(x), _axes(x, dims)
    return reshaped(function(x, axis=axes) if axes else x, ctx.shape)


def _reduce_all(
    function: Callable[..., TensorVariable], ctx: LoweringContext, x: TensorVariable, *_: object
) -> TensorVariable:
    return _reduce(function, ctx, x)


for _function, _along, _whole in (
    (T.sum, "sum.dim_IntList", "sum"),
    (T.mean, "mean.dim", "mean"),
    (T.prod, "prod.dim_int", "prod"),
    (T.max, "amax", "max"),
    (T.min, "amin", "min"),
):
    lowering(_along)(partial(_reduce, _function))
    lowering(_whole)(partial(_reduce_all, _function))


def _truth(
    function: Callable[..., TensorVariable], ctx: LoweringContext, x: TensorVariable, dims: _Dims = None, *_: object
) -> TensorVariable:
    x, axes = typed(x, "bool"), [] if dims in ((), []) else _axes(x, dims)
    return reshaped(function(x, axis=axes) if axes else x, ctx.shape)


lowering("any any.dim any.dims")(partial(_truth, T.any))
lowering("all all.dim all.dims")(partial(_truth, T.all))


@lowering("var.correction")
def _variance(
    ctx: LoweringContext, x: TensorVariable, dims: _Dims, correction: float | None, keepdim: bool
) -> TensorVariable:
    count = math.prod(shape_of(x)[axis] for axis in _axes(x, dims))
    freedom = count - (1 if correction is None else correction)
    spread = _reduce(T.var, ctx, x, dims) if x.ndim else ctx.operand(x) - ctx.operand(x)
    return spread * ctx.operand(count / freedom if freedom > 0 else math.inf)


def _with_axis(x: TensorVariable, dim: int | None) -> tuple[TensorVariable, int]:
    if dim is None or not x.ndim:
        return reshaped(x, [math.prod(shape_of(x))]), 0
    return x, dim % x.ndim


def _position(
    function: Callable[..., TensorVariable], ctx: LoweringContext, x: TensorVariable, dim: int | None, *_: object
) -> TensorVariable:
    return reshaped(function(*_with_axis(x, dim)), ctx.shape)


lowering("argmax")(partial(_position, T.argmax))
lowering("argmin")(partial(_position, T.argmin))
lowering("max.dim")(lambda ctx, x, dim, _: (_reduce(T.max, ctx, x, dim), _position(T.argmax, ctx, x, dim)))
lowering("min.dim")(lambda ctx, x, dim, _: (_reduce(T.min, ctx, x, dim), _position(T.argmin, ctx, x, dim)))


def _along_axis(
    function: Callable[..., TensorVariable], ctx: LoweringContext, x: TensorVariable, dim: int, *_: object
) -> TensorVariable:
    result = function(*_with_axis(ctx.operand(x), dim))
    return result if x.ndim else reshaped(result, ())


lowering("cumsum")(partial(_along_axis, T.cumsum))
lowering("cumprod")(partial(_along_axis, T.cumprod))
lowering("_softmax")(partial(_along_axis, nnet.softmax))
lowering("_log_softmax")(partial(_along_axis, nnet.logsoftmax))


def _sorted(
    ctx: LoweringContext, x: TensorVariable, dim: int, descending: bool
) -> tuple[TensorVariable, TensorVariable]:
    """Equal elements keep their order, and NaN is the largest."""
    x, axis = _with_axis(x, dim)
    if descending:
        order = operand_of(shape_of(x)[axis] - 1) - T.flip(T.argsort(T.flip(x, axis), axis), axis)
    else:
        order = T.argsort(x, axis)
    if ctx.shape and not same(ctx.shape[axis], shape_of(x)[axis]):
        order = order[(slice(None),) * axis + (between(None, ctx.shape[axis]),)]
    return reshaped(T.take_along_axis(x, order, axis), ctx.shape), reshaped(order, ctx.shape)


lowering("sort.stable")(lambda ctx, x, stable, dim, descending: _sorted(ctx, x, dim, descending))
lowering("topk", sizes="k")(lambda ctx, x, k, dim, largest, in_order: _sorted(ctx, x, dim, largest))


@lowering("mm bmm")
def _matmul(ctx: LoweringContext, a: TensorVariable, b: TensorVariable) -> TensorVariable:
    return T.dot(a, b) if a.ndim == 2 else T.batched_dot(a, b)


@lowering("addmm baddbmm")
def _addmm(
    ctx: LoweringContext, x: TensorVariable, a: TensorVariable, b: TensorVariable, beta: Scalar, alpha: Scalar
) -> TensorVariable:
    result = _matmul(ctx, wide(a), wide(b))  # the compiler still multiplies narrow operands as they are
    result = result if alpha == 1 else result * ctx.operand(alpha)
    if beta == 0:  # which ignores NaN in x
        return result
    return result + (ctx.operand(x) if beta == 1 else ctx.operand(x) * ctx.operand(beta))

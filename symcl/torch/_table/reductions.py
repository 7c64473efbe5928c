"""Reductions, running totals, sorting and products."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import symcl.tensor as T
from symcl.tensor import nnet
from symcl.torch._layouts import Symbolic, reshaped, shape_of
from symcl.torch._table.rules import Call, rule, typed, wide


def _axes(x: Symbolic, dims: Any) -> list[int]:
    """No dims mean all of them. A scalar accepts 0 and -1."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted(dim % x.ndim for dim in dims) if dims and x.ndim else list(range(x.ndim))


def _reduce(function: Callable[..., Symbolic], call: Call, x: Symbolic, dims: Any = None, *_: Any) -> Symbolic:
    x, axes = call.operand(x), _axes(x, dims)
    return reshaped(function(x, axis=axes) if axes else x, call.shape)


def _reduce_all(function: Callable[..., Symbolic], call: Call, x: Symbolic, *_: Any) -> Symbolic:
    return _reduce(function, call, x)


for _function, _along, _whole in (
    (T.sum, "sum.dim_IntList", "sum"),
    (T.mean, "mean.dim", "mean"),
    (T.prod, "prod.dim_int", "prod"),
    (T.max, "amax", "max"),
    (T.min, "amin", "min"),
):
    rule(_along)(partial(_reduce, _function))
    rule(_whole)(partial(_reduce_all, _function))


def _truth(function: Callable[..., Symbolic], call: Call, x: Symbolic, dims: Any = None, *_: Any) -> Symbolic:
    x, axes = typed(x, "bool"), [] if dims in ((), []) else _axes(x, dims)
    return reshaped(function(x, axis=axes) if axes else x, call.shape)


rule("any any.dim any.dims")(partial(_truth, T.any))
rule("all all.dim all.dims")(partial(_truth, T.all))


@rule("var.correction")
def _variance(call: Call, x: Symbolic, dims: Any, correction: float | None, keepdim: bool) -> Symbolic:
    count = math.prod(shape_of(x)[axis] for axis in _axes(x, dims))
    freedom = count - (1 if correction is None else correction)
    spread = _reduce(T.var, call, x, dims) if x.ndim else call.operand(x) - call.operand(x)
    return spread * call.operand(count / freedom if freedom > 0 else math.inf)


def _with_axis(x: Symbolic, dim: int | None) -> tuple[Symbolic, int]:
    if dim is None or not x.ndim:
        return reshaped(x, [math.prod(shape_of(x))]), 0
    return x, dim % x.ndim


def _position(function: Callable[..., Symbolic], call: Call, x: Symbolic, dim: int | None, *_: Any) -> Symbolic:
    return reshaped(function(*_with_axis(x, dim)), call.shape)


rule("argmax")(partial(_position, T.argmax))
rule("argmin")(partial(_position, T.argmin))
rule("max.dim")(lambda call, x, dim, _: (_reduce(T.max, call, x, dim), _position(T.argmax, call, x, dim)))
rule("min.dim")(lambda call, x, dim, _: (_reduce(T.min, call, x, dim), _position(T.argmin, call, x, dim)))


def _along_axis(function: Callable[..., Symbolic], call: Call, x: Symbolic, dim: int, *_: Any) -> Symbolic:
    result = function(*_with_axis(call.operand(x), dim))
    return result if x.ndim else reshaped(result, ())


rule("cumsum")(partial(_along_axis, T.cumsum))
rule("cumprod")(partial(_along_axis, T.cumprod))
rule("_softmax")(partial(_along_axis, nnet.softmax))
rule("_log_softmax")(partial(_along_axis, nnet.logsoftmax))


def _sorted(call: Call, x: Symbolic, dim: int, descending: bool) -> tuple[Symbolic, Symbolic]:
    """Equal elements keep their order, and NaN is the largest."""
    x, axis = _with_axis(x, dim)
    if descending:
        order = (shape_of(x)[axis] - 1) - T.flip(T.argsort(T.flip(x, axis), axis), axis)
    else:
        order = T.argsort(x, axis)
    if call.shape and call.shape[axis] < shape_of(x)[axis]:
        order = order[(slice(None),) * axis + (slice(call.shape[axis]),)]
    return reshaped(T.take_along_axis(x, order, axis), call.shape), reshaped(order, call.shape)


rule("sort.stable")(lambda call, x, stable, dim, descending: _sorted(call, x, dim, descending))
rule("topk")(lambda call, x, k, dim, largest, in_order: _sorted(call, x, dim, largest))


@rule("mm bmm")
def _product(call: Call, a: Symbolic, b: Symbolic) -> Symbolic:
    return T.dot(a, b) if a.ndim == 2 else T.batched_dot(a, b)


@rule("addmm baddbmm")
def _product_plus(call: Call, x: Symbolic, a: Symbolic, b: Symbolic, beta: Any, alpha: Any) -> Symbolic:
    product = _product(call, wide(a), wide(b))  # the back end still multiplies float16 operands as they are
    product = product if alpha == 1 else product * call.operand(alpha)
    if beta == 0:  # which ignores NaN in x
        return product
    return product + (call.operand(x) if beta == 1 else call.operand(x) * call.operand(beta))

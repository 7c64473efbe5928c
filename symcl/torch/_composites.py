"""Operators written in terms of others, where PyTorch has no such definition or its own does not suit."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from symcl.torch import _memory, _validation
from symcl.torch._arguments import tensors_in
from symcl.torch._layouts import Layout
from symcl.torch._private import Operator, composite_kernel, decompositions, hidden_from_dynamo, schema
from symcl.torch._table.rules import overloads, same_dtypes

aten = torch.ops.aten
COMPOSITES: dict[Operator, Callable[..., Any]] = {}
_library = torch.library.Library("aten", "IMPL")


def composite(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def add(function: Callable[..., Any]) -> Callable[..., Any]:
        COMPOSITES.update(dict.fromkeys(overloads(names), function))
        return function

    return add


def above_autograd(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Replace an operator that PyTorch defines in terms of others, whose gradients autograd then finds."""

    def add(function: Callable[..., Any]) -> Callable[..., Any]:
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            _library.impl(name, hidden_from_dynamo(function), key)
        return function

    return add


def required(x: Tensor, condition: Tensor, message: str) -> Tensor:
    """`x`, whose use raises RuntimeError unless the condition holds everywhere. This does not wait for the device."""
    return aten._functional_assert_async.msg(condition, message, x)


def wide(x: Tensor) -> Tensor:
    """A tensor in the dtype that PyTorch computes with."""
    return x.float() if x.dtype == torch.float16 else x


@cache
def _pytorchs_definition(operator: Operator) -> Callable[..., Any]:
    return dict(decompositions())[operator]


@composite("native_batch_norm _native_batch_norm_legit")
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *settings: Any) -> Any:
    running = [wide(x.new_zeros(x.shape[1])) if value is None else value for value in (mean, variance)]
    results = aten._native_batch_norm_legit_functional(x, weight, bias, *running, training, *settings)
    if training and mean is not None:
        mean.copy_(results[3])
        variance.copy_(results[4])
    return results[:3] if training else (results[0], x.new_empty(0), x.new_empty(0))


@composite("_native_batch_norm_legit.no_stats")
def _batch_norm_alone(x: Tensor, weight: Any, bias: Any, *settings: Any) -> Any:
    return _batch_norm(x, weight, bias, None, None, *settings)


@composite("_native_batch_norm_legit_no_training")
def _batch_norm_fixed(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *settings: Any) -> Any:
    return _batch_norm(x, weight, bias, mean, variance, False, *settings)


@composite("native_group_norm")
def _group_norm(x: Tensor, weight: Any, bias: Any, batch: int, channels: int, area: int, *settings: Any) -> Any:
    groups, epsilon = settings
    size = channels // groups * area
    y, mean, inverse = aten.native_layer_norm(wide(x).reshape(batch, groups, size), [size], None, None, epsilon)
    y = y.reshape(batch, channels, area)
    y = y if weight is None else y * weight[:, None]
    y = y if bias is None else y + bias[:, None]
    return y.reshape(x.shape).to(x.dtype), mean.squeeze(2), inverse.squeeze(2)


@composite("native_group_norm_backward")
def _group_norm_backward(gradient: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Any, *rest: Any) -> Any:
    """PyTorch's definition would give the dtype of the statistics."""
    results = _pytorchs_definition(aten.native_group_norm_backward.default)(gradient, x, mean, inverse, weight, *rest)
    models = x, *[x if weight is None else weight] * 2
    return tuple(result if result is None else result.to(model.dtype) for result, model in zip(results, models))


@composite("_weight_norm_interface")
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Any:
    values, others = wide(direction), [axis for axis in range(direction.ndim) if axis != dim]
    norms = torch.linalg.vector_norm(values, 2, others, True) if others else values.abs()
    return (values * (length / norms)).to(direction.dtype), norms


@composite("native_dropout_backward")
def _dropout_backward(gradient: Tensor, mask: Tensor, scale: float) -> Tensor:
    return gradient * mask * scale


@composite("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, *rest: Any) -> Tensor:
    losses = _pytorchs_definition(aten.binary_cross_entropy.default)(x, target, *rest)
    for name, values in (("input", x), ("target", target)):
        message = f"In binary_cross_entropy, all elements of {name} should be between 0 and 1."
        losses = required(losses, (values >= 0) & (values <= 1), message)
    return losses


@composite("huber_loss")
def _huber_loss(x: Tensor, *rest: Any) -> Tensor:
    return _pytorchs_definition(aten.huber_loss.default)(x, *rest).to(x.dtype)


@composite("smooth_l1_loss_backward")
def _smooth_l1_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    differences = x - target
    slopes = torch.where(differences <= -beta, -1, torch.where(differences >= beta, 1, differences / beta))
    return slopes * (gradient / x.numel() if reduction == 1 else gradient)


@composite("soft_margin_loss_backward")
def _soft_margin_backward(gradient: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return -target * (-target * x).sigmoid() * (gradient / x.numel() if reduction == 1 else gradient)


def _unpool(operator: Operator, rank: int, x: Tensor, indices: Tensor, size: Any, *rest: Any) -> Tensor:
    is_inside = (indices >= 0) & (indices < math.prod(size))
    message = f"An index given to max_unpool{rank}d is outside the output, whose size is {list(size)}."
    return required(_pytorchs_definition(operator)(x, indices * is_inside, size, *rest), is_inside, message)


composite("max_unpool2d")(partial(_unpool, aten.max_unpool2d.default, 2))
composite("max_unpool3d")(partial(_unpool, aten.max_unpool3d.default, 3))
composite("_trilinear")(composite_kernel(aten._trilinear.default))
composite("addr")(lambda *args, **factors: _pytorchs_definition(aten.addr.default)(*args, **factors))
composite("view_copy")(lambda x, size: x.reshape(size))


@composite("new_empty_strided")
def _new_empty_strided(x: Tensor, size: Any, strides: Any, *, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return torch.empty_strided(size, strides, dtype=dtype or x.dtype, device=device or x.device)


@composite("_weight_norm_interface_backward")
def _weight_norm_backward(gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int) -> Any:
    unit, others = wide(direction) / norms, [axis for axis in range(direction.ndim) if axis != dim]
    along = (gradient * unit).sum(others, keepdim=True) if others else gradient * unit
    return ((gradient - unit * along) * (length / norms)).to(direction.dtype), along.to(length.dtype)


@composite("mv")
def _matrix_times_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix.mm(vector.unsqueeze(1)).squeeze(1)


@composite("addmv")
def _vector_plus_product(x: Tensor, matrix: Tensor, vector: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(x.unsqueeze(-1), matrix, vector.unsqueeze(1), **factors).squeeze(1)


@composite("_cdist_forward")
def _distances(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor:
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    if not p:  # a count of the differences, unless one is NaN
        return differences.abs().ceil().clamp(max=1).sum(-1)
    return torch.linalg.vector_norm(differences, p, -1) if differences.numel() else differences.sum(-1)


def _distance_slopes(differences: Tensor, distances: Tensor, p: float) -> Tensor:
    shares = differences.abs() / distances.unsqueeze(-1)
    slopes = shares == 1 if p == math.inf else shares ** (p - 1)
    signs = torch.where(differences.isnan(), differences, differences.sign())
    return torch.where(differences == 0, 0, signs * slopes)


@composite("_cdist_backward")
def _distances_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    if not gradient.numel():
        return torch.zeros_like(a)
    if a.dtype == torch.float16:  # the distances were rounded
        a, b = a.float(), b.float()
        return _distances_backward(gradient.float(), a, b, p, _distances(a, b, p, None)).half()
    if not p:
        return gradient.new_zeros(*gradient.shape[:-1], a.shape[-1])
    return (
        (gradient.unsqueeze(-1) * _distance_slopes(a.unsqueeze(-2) - b.unsqueeze(-3), distances, p))
        .sum(-2)
        .contiguous()
    )


def _pairs(x: Tensor) -> tuple[Tensor, ...]:
    return torch.triu_indices(len(x), len(x), 1, device="cpu").to(x.device).unbind()


@composite("_pdist_forward")
def _pair_distances(x: Tensor, p: float = 2) -> Tensor:
    return _distances(x, x, p, None)[_pairs(x)]


@composite("_pdist_backward")
def _pair_distances_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    if not p:
        return torch.zeros_like(x)
    points, upper = wide(x), x.new_zeros(len(x), len(x)).index_put(_pairs(x), gradient)
    slopes = _distance_slopes(points[:, None] - points, _distances(points, points, p, None), p)
    is_itself = torch.eye(len(x), dtype=torch.bool, device=x.device)[..., None]  # an infinity less itself is NaN
    return ((upper + upper.T)[..., None] * slopes).masked_fill(is_itself, 0).sum(1).to(x.dtype)


@composite("adaptive_max_pool2d")
def _adaptive_max_pool(x: Tensor, size: Any) -> Any:
    """Each window is as long as the longest, and a shorter one repeats its last element."""
    places = []
    for old, new in zip(x.shape[-2:], size):
        starts, stops = [n * old // new for n in range(new)], [-(-(n + 1) * old // new) for n in range(new)]
        longest = max((stop - start for start, stop in zip(starts, stops)), default=1)
        windows = [[min(start + n, stop - 1) for n in range(longest)] for start, stop in zip(starts, stops)]
        places.append(torch.tensor(windows, dtype=torch.int64, device="cpu").reshape(new, longest))
    flat = (places[0][:, None, :, None] * x.shape[-1] + places[1][None, :, None, :]).flatten(2).to(x.device)
    values, taps = x.flatten(-2)[..., flat].max(-1)
    return values, flat.expand(*taps.shape, flat.shape[-1]).gather(-1, taps.unsqueeze(-1)).squeeze(-1)


@composite("adaptive_max_pool2d_backward")
def _adaptive_max_pool_backward(gradient: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    flat = x.new_zeros(x.shape).flatten(-2)
    return flat.scatter_add(-1, indices.flatten(-2), gradient.flatten(-2)).reshape(x.shape)


def _add_quantile(name: str) -> None:
    @above_autograd(name)
    def quantile(x: Tensor, q: Tensor, *args: Any, **options: Any) -> Tensor:
        """PyTorch's definition looks at `q` only if it is on the CPU."""
        aten._assert_async.msg(((q >= 0) & (q <= 1)).all(), f"In {name}, the values of q must be between 0 and 1.")
        return getattr(aten, name).default.decompose(x, q, *args, **options)


_add_quantile("quantile")
_add_quantile("nanquantile")


@composite("var_mean.correction")
def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return aten.var.correction(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


@composite("eye.m_out")
def _eye(rows: int, columns: int, *, out: Tensor) -> Tensor:
    down, across = (torch.arange(n, device=out.device) for n in (rows, columns))
    return _memory.resize(out, [rows, columns]).copy_(down[:, None] == across)


composite("_efficientzerotensor")(torch.zeros)


@composite("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _replication_pad_backward(gradient: Tensor, x: Tensor, padding: Any) -> Tensor:
    for axis, before in zip(range(x.ndim - 1, -1, -1), padding[::2]):
        sources = (torch.arange(gradient.shape[axis], device=x.device) - before).clamp(0, x.shape[axis] - 1)
        empty = gradient.new_zeros(gradient.shape[:axis] + x.shape[axis:])
        gradient = empty.index_add(axis, sources, gradient)
    return gradient


@composite("scatter_reduce.two")
def _scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, kind: str, *, include_self: bool = True) -> Any:
    if not index.numel():
        return x
    source = source[tuple(map(slice, index.shape))] if index.ndim else source.reshape(-1)[0]
    counts = x.new_zeros(x.shape, dtype=torch.int64).scatter_add(dim, index, torch.ones_like(index, dtype=torch.int64))
    if kind in ("sum", "mean"):
        result = (x if include_self else torch.zeros_like(x)).scatter_add(dim, index, source)
        if kind == "mean":
            result = result.div(
                (counts + include_self).clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor"
            )
    elif kind in ("amax", "amin"):  # of repeated indices the last wins, so put the winner last; NaN always wins
        order = (source if kind == "amax" else -source if x.is_floating_point() else ~source).argsort(dim)
        result = x.scatter(dim, index.gather(dim, order), source.gather(dim, order))
        result = (torch.maximum if kind == "amax" else torch.minimum)(x, result) if include_self else result
    else:
        return NotImplemented
    return torch.where(counts > 0, result, x)


@composite("as_strided_scatter")
def _as_strided_scatter(x: Tensor, source: Tensor, size: Any, strides: Any, offset: int | None = None) -> Tensor:
    """The strides refer to the storage, so all of that is copied."""
    count = x.untyped_storage().nbytes() // x.element_size()
    whole = x.as_strided([count], [1], 0).clone()
    whole.as_strided(size, strides, x.storage_offset() if offset is None else offset).copy_(source)
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def _with_view_replaced(view: Operator, operator: Operator, x: Tensor, source: Tensor, *args: Any) -> Tensor:
    if source.shape != (shape := view(x, *args).shape):
        raise RuntimeError(f"The source must have the shape {list(shape)}, but has {list(source.shape)}.")
    return _pytorchs_definition(operator)(x, source.to(x.dtype), *args)


composite("select_scatter")(partial(_with_view_replaced, aten.select.int, aten.select_scatter.default))
composite("slice_scatter")(partial(_with_view_replaced, aten.slice.Tensor, aten.slice_scatter.default))


@composite("put_")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    _validation.long_index(x, index)
    if index.numel() != source.numel():
        raise IndexError(f"put_ needs a value for each index, but got {source.numel()} for {index.numel()}.")
    return x.copy_(x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate).reshape(x.shape))


# These sizes depend on the data, so they wait for the device.


@composite("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    return aten.nonzero_static(x, size=int((x != 0).sum())).T.contiguous().T  # by columns, as on the CPU


@composite("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@composite("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if repeats.ndim != 1 or bool((repeats < 0).any()):
        raise RuntimeError("The repeats must be a vector with no negative element.")
    size = int(repeats.sum())
    if output_size not in (None, size):
        raise RuntimeError(f"The repeats add up to {size}, but output_size is {output_size}.")
    starts = repeats.new_zeros(size + 1).index_put((repeats.cumsum(0),), repeats.new_ones(()), accumulate=True)
    return starts[:size].cumsum(0, dtype=repeats.dtype)


@composite("equal")
def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@composite("_assert_async _assert_async.msg")
def _assert(x: Tensor, message: str = "An asserted tensor is zero.") -> None:
    if not x:
        raise RuntimeError(message)


@composite("masked_scatter_")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    _validation.boolean_mask(x, mask)
    same_dtypes(x, source)
    mask = mask.expand(x.shape)
    ranks = (mask.reshape(-1).cumsum(0) - 1).clamp(0, max(source.numel() - 1, 0)).reshape(x.shape)
    values = torch.where(mask, source.reshape(-1)[ranks], x) if source.numel() else x
    message = f"The mask of masked_scatter selects more elements than the source's {source.numel()}."
    return x.copy_(required(values, mask.sum() <= source.numel(), message))


@composite("_index_put_impl_")
def _index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Tensor:
    return aten.index_put_(x, indices, values, accumulate)


def _moved_into(operator: Operator, *args: Any, out: Tensor, **options: Any) -> Tensor:
    """The `out=` form of an operator that reads its inputs in no fixed order, and so cannot write over one."""
    name, result = schema(operator).name, operator(*args, **options)
    promotes = operator is aten.cat.default and torch.can_cast(result.dtype, out.dtype)
    if (result.dtype != out.dtype and not promotes) or result.device != out.device:
        raise RuntimeError(f"{name} gives {result.dtype} on {result.device}, but out is {out.dtype} on {out.device}.")
    _validation.check_writable(name, Layout.of(out))
    target = Layout.of(out if out.shape == result.shape else result)._replace(offset=int(out.storage_offset()))
    for x in filter(_memory.is_ours, tensors_in(args)):
        is_alias = _memory.buffer_of(x) is _memory.buffer_of(out)
        if x is out or (is_alias and _validation.overlap(Layout.of(x), target)):
            raise _validation.overlap_error(name)
    return _memory.resize_for(out, result).copy_(result)


for _name in ("cat", "gather", "index_select", "masked_select", "multinomial", "take"):
    composite(f"{_name}.out")(partial(_moved_into, getattr(aten, _name).default))


@composite("aminmax.out")
def _extremes_into(x: Tensor, *, min: Tensor, max: Tensor, **options: Any) -> tuple[Tensor, ...]:
    same_dtypes(x, min, max)
    pairs = zip((min, max), torch.aminmax(x, **options))
    return tuple(_memory.resize_for(out, result).copy_(result) for out, result in pairs)

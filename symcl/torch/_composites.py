"""Operators written in terms of others, where PyTorch has no such definition or its own does not suit."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from symcl.torch import _memory
from symcl.torch._private import Operator, decompositions
from symcl.torch._table.rules import overloads

aten = torch.ops.aten
COMPOSITES: dict[Operator, Callable[..., Any]] = {}


def composite(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def add(function: Callable[..., Any]) -> Callable[..., Any]:
        COMPOSITES.update(dict.fromkeys(overloads(names), function))
        return function

    return add


@composite("native_batch_norm _native_batch_norm_legit")
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *settings: Any) -> Any:
    running = [x.new_zeros(x.shape[1]) if value is None else value for value in (mean, variance)]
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
    y, mean, inverse = aten.native_layer_norm(x.reshape(batch, groups, size), [size], None, None, epsilon)
    y = y.reshape(batch, channels, area)
    y = y if weight is None else y * weight[:, None]
    return (y if bias is None else y + bias[:, None]).reshape(x.shape), mean.squeeze(2), inverse.squeeze(2)


@composite("_weight_norm_interface_backward")
def _weight_norm_backward(gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int) -> Any:
    unit, others = direction / norms, [axis for axis in range(direction.ndim) if axis != dim]
    along = (gradient * unit).sum(others, keepdim=True) if others else gradient * unit
    return (gradient - unit * along) * (length / norms), along


@composite("mv")
def _matrix_times_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix.mm(vector.unsqueeze(1)).squeeze(1)


@composite("addmv")
def _vector_plus_product(x: Tensor, matrix: Tensor, vector: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(x.unsqueeze(-1), matrix, vector.unsqueeze(1), **factors).squeeze(1)


@cache
def _pytorchs_definition(operator: Operator) -> Callable[..., Any]:
    return dict(decompositions())[operator]


@composite("linalg_vector_norm")
def _vector_norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    """PyTorch 2.11's definition keeps an axis of extent 1 that is counted from the end."""
    axes = dim and [axis + x.ndim if -x.ndim <= axis < 0 else axis for axis in dim]
    return _pytorchs_definition(aten.linalg_vector_norm.default)(x, ord, axes, keepdim, **options)


@composite("_cdist_forward")
def _distances(a: Tensor, b: Tensor, p: float, mode: int | None) -> Tensor:
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    return torch.linalg.vector_norm(differences, p, -1) if differences.numel() else differences.sum(-1)


def _distance_slopes(differences: Tensor, distances: Tensor, p: float) -> Tensor:
    shares = differences.abs() / distances.unsqueeze(-1)
    slopes = shares == 1 if p == math.inf else shares ** (p - 1) if p else 0
    return torch.where(differences == 0, 0, differences.sign() * slopes)


@composite("_cdist_backward")
def _distances_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    return (gradient.unsqueeze(-1) * _distance_slopes(a.unsqueeze(-2) - b.unsqueeze(-3), distances, p)).sum(-2)


def _pairs(x: Tensor) -> tuple[Tensor, ...]:
    return torch.triu_indices(len(x), len(x), 1, device="cpu").to(x.device).unbind()


@composite("_pdist_forward")
def _pair_distances(x: Tensor, p: float = 2) -> Tensor:
    return _distances(x, x, p, None)[_pairs(x)]


@composite("_pdist_backward")
def _pair_distances_backward(gradient: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    upper, square = (x.new_zeros(len(x), len(x)).index_put(_pairs(x), values) for values in (gradient, distances))
    return _distances_backward(upper + upper.T, x, x, p, square + square.T)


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
    source = source[tuple(map(slice, index.shape))]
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


@composite("put_")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.copy_(x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate).reshape(x.shape))


# These sizes depend on the data, so they wait for the device.


@composite("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    return aten.nonzero_static(x, size=int((x != 0).sum()))


@composite("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@composite("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if repeats.ndim != 1 or bool((repeats < 0).any()):
        raise RuntimeError("The repeats must be a vector with no negative element.")
    size = int(repeats.sum()) if output_size is None else output_size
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
    mask = mask.expand(x.shape)
    ranks = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0).reshape(x.shape)
    return x.copy_(torch.where(mask, source.reshape(-1)[ranks], x)) if source.numel() else x


@composite("_index_put_impl_")
def _index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Tensor:
    return aten.index_put_(x, indices, values, accumulate)

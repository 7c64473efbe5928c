"""Decompositions of the operators for which PyTorch has none, or one that does not suit."""

import math
from collections.abc import Sequence
from functools import partial
from types import NotImplementedType
from typing import cast

import torch
from torch import Tensor

from symcl.torch._aten import validation
from symcl.torch._aten.arguments import Scalar, tensors_in
from symcl.torch._aten.dtypes import COMPUTE_DTYPES
from symcl.torch._aten.layouts import Layout
from symcl.torch._aten.private import Operator, composite_kernel, schema
from symcl.torch._aten.validation import same_dtypes
from symcl.torch._decompositions.registry import (
    above_autograd,
    decomposition,
    pytorch_decomposition,
    required,
    wide,
)
from symcl.torch._lazy import memory

aten = torch.ops.aten


@decomposition("native_batch_norm _native_batch_norm_legit")
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    *settings: float,
) -> tuple[Tensor, ...]:
    running = [wide(x.new_zeros(x.shape[1])) if value is None else value for value in (mean, variance)]
    results = aten._native_batch_norm_legit_functional(x, weight, bias, *running, training, *settings)
    if training and mean is not None and variance is not None:
        mean.copy_(results[3])
        variance.copy_(results[4])
    return results[:3] if training else (results[0], x.new_empty(0), x.new_empty(0))


@decomposition("_native_batch_norm_legit.no_stats")
def _batch_norm_alone(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, *settings: float
) -> tuple[Tensor, ...]:
    return _batch_norm(x, weight, bias, None, None, training, *settings)


@decomposition("_native_batch_norm_legit_no_training")
def _batch_norm_fixed(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, *settings: float
) -> tuple[Tensor, ...]:
    return _batch_norm(x, weight, bias, mean, variance, False, *settings)


@decomposition("native_group_norm")
def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    epsilon: float,
) -> tuple[Tensor, ...]:
    size = channels // groups * area
    y, mean, inverse = aten.native_layer_norm(wide(x).reshape(batch, groups, size), [size], None, None, epsilon)
    y = y.reshape(batch, channels, area)
    y = y if weight is None else y * weight[:, None]
    y = y if bias is None else y + bias[:, None]
    return y.reshape(x.shape).to(x.dtype), mean.squeeze(2), inverse.squeeze(2)


@decomposition("native_group_norm_backward")
def _group_norm_backward(
    grad_output: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None, *rest: object
) -> tuple[Tensor | None, ...]:
    """Group norm's gradients. PyTorch's would have the statistics' dtype, and divide by an empty group's size."""
    if not x.numel():
        zeros = [torch.zeros_like(x), *((x if weight is None else weight).new_zeros(x.shape[1]) for _ in range(2))]
        return tuple(zero if is_wanted else None for zero, is_wanted in zip(zeros, cast("list[bool]", rest[-1])))
    results = pytorch_decomposition(aten.native_group_norm_backward.default)(
        grad_output, x, mean, inverse, weight, *rest
    )
    models = x, *[x if weight is None else weight] * 2
    return tuple(result if result is None else result.to(model.dtype) for result, model in zip(results, models))


@decomposition("_weight_norm_interface")
def _weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    values, others = wide(direction), [axis for axis in range(direction.ndim) if axis != dim]
    norms = torch.linalg.vector_norm(values, 2, others, True) if others else values.abs()
    return (values * (length / norms)).to(direction.dtype), norms


@decomposition("native_dropout_backward")
def _dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    return grad_output * mask * scale


@decomposition("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, *rest: object) -> Tensor:
    losses = pytorch_decomposition(aten.binary_cross_entropy.default)(x, target, *rest)
    for name, values in (("input", x), ("target", target)):
        message = f"In binary_cross_entropy, all elements of {name} should be between 0 and 1."
        losses = required(losses, (values >= 0) & (values <= 1), message)
    return losses


@decomposition("huber_loss")
def _huber_loss(x: Tensor, *rest: object) -> Tensor:
    return pytorch_decomposition(aten.huber_loss.default)(x, *rest).to(x.dtype)


def _loss_backward(operator: Operator, grad_output: Tensor, x: Tensor, target: Tensor, *rest: object) -> Tensor:
    """A loss's gradient, also for an empty batch, whose size PyTorch's decompositions would divide by."""
    return pytorch_decomposition(operator)(grad_output, x, target, *rest) if x.numel() else x - target


decomposition("mse_loss_backward")(partial(_loss_backward, aten.mse_loss_backward.default))
decomposition("huber_loss_backward")(partial(_loss_backward, aten.huber_loss_backward.default))


@decomposition("bucketize.Tensor")
def _bucketize(x: Tensor, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """Each element's bucket. With no boundaries, PyTorch's decomposition would give the dtype of `x`."""
    buckets = pytorch_decomposition(aten.bucketize.Tensor)(x, boundaries, out_int32=out_int32, right=right)
    return buckets.to(torch.int32 if out_int32 else torch.int64)


@decomposition("smooth_l1_loss_backward")
def _smooth_l1_backward(grad_output: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    differences = x - target
    slopes = torch.where(differences <= -beta, -1, torch.where(differences >= beta, 1, differences / beta))
    return slopes * (grad_output / x.numel() if reduction == 1 else grad_output)


@decomposition("soft_margin_loss_backward")
def _soft_margin_backward(grad_output: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return -target * (-target * x).sigmoid() * (grad_output / x.numel() if reduction == 1 else grad_output)


def _unpool(operator: Operator, rank: int, x: Tensor, indices: Tensor, size: Sequence[int], *rest: object) -> Tensor:
    is_inside = (indices >= 0) & (indices < math.prod(size))
    message = f"An index given to max_unpool{rank}d is outside the output, whose size is {list(size)}."
    return required(pytorch_decomposition(operator)(x, indices * is_inside, size, *rest), is_inside, message)


decomposition("max_unpool2d")(partial(_unpool, aten.max_unpool2d.default, 2))
decomposition("max_unpool3d")(partial(_unpool, aten.max_unpool3d.default, 3))
decomposition("_trilinear")(composite_kernel(aten._trilinear.default))
decomposition("addr")(lambda *args, **factors: pytorch_decomposition(aten.addr.default)(*args, **factors))
decomposition("view_copy")(lambda x, size: x.reshape(size))


@decomposition("new_empty_strided")
def _new_empty_strided(
    x: Tensor,
    size: Sequence[int],
    strides: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    **_: object,
) -> Tensor:
    return torch.empty_strided(size, strides, dtype=dtype or x.dtype, device=device or x.device)


@decomposition("_weight_norm_interface_backward")
def _weight_norm_backward(
    grad_output: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    unit, others = wide(direction) / norms, [axis for axis in range(direction.ndim) if axis != dim]
    along = (grad_output * unit).sum(others, keepdim=True) if others else grad_output * unit
    return ((grad_output - unit * along) * (length / norms)).to(direction.dtype), along.to(length.dtype)


@decomposition("mv")
def _mv(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix.mm(vector.unsqueeze(1)).squeeze(1)


@decomposition("addmv")
def _addmv(x: Tensor, matrix: Tensor, vector: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    return torch.addmm(x.unsqueeze(-1), matrix, vector.unsqueeze(1), beta=beta, alpha=alpha).squeeze(1)


@decomposition("_cdist_forward")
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


@decomposition("_cdist_backward")
def _distances_backward(grad_output: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    if not grad_output.numel():
        return torch.zeros_like(a)
    if a.dtype in COMPUTE_DTYPES:  # the distances were rounded
        x, y = wide(a), wide(b)
        return _distances_backward(wide(grad_output), x, y, p, _distances(x, y, p, None)).to(a.dtype)
    if not p:
        return grad_output.new_zeros(*grad_output.shape[:-1], a.shape[-1])
    return (
        (grad_output.unsqueeze(-1) * _distance_slopes(a.unsqueeze(-2) - b.unsqueeze(-3), distances, p))
        .sum(-2)
        .contiguous()
    )


def _pairs(x: Tensor) -> tuple[Tensor, ...]:
    return torch.triu_indices(len(x), len(x), 1, device="cpu").to(x.device).unbind()


@decomposition("_pdist_forward")
def _pair_distances(x: Tensor, p: float = 2) -> Tensor:
    return _distances(x, x, p, None)[_pairs(x)]


@decomposition("_pdist_backward")
def _pair_distances_backward(grad_output: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    if not p:
        return torch.zeros_like(x)
    points, upper = wide(x), x.new_zeros(len(x), len(x)).index_put(_pairs(x), grad_output)
    slopes = _distance_slopes(points[:, None] - points, _distances(points, points, p, None), p)
    is_itself = torch.eye(len(x), dtype=torch.bool, device=x.device)[..., None]  # an infinity less itself is NaN
    return ((upper + upper.T)[..., None] * slopes).masked_fill(is_itself, 0).sum(1).to(x.dtype)


@decomposition("adaptive_max_pool2d")
def _adaptive_max_pool(x: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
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


@decomposition("adaptive_max_pool2d_backward")
def _adaptive_max_pool_backward(grad_output: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    flat = x.new_zeros(x.shape).flatten(-2)
    return flat.scatter_add(-1, indices.flatten(-2), grad_output.flatten(-2)).reshape(x.shape)


def _add_quantile(name: str) -> None:
    @above_autograd(name)
    def quantile(x: Tensor, q: Tensor, *args: object, **options: object) -> Tensor:
        """PyTorch's decomposition looks at `q` only if it is on the CPU."""
        aten._assert_async.msg(((q >= 0) & (q <= 1)).all(), f"In {name}, the values of q must be between 0 and 1.")
        return getattr(aten, name).default.decompose(x, q, *args, **options)


_add_quantile("quantile")
_add_quantile("nanquantile")


@decomposition("var_mean.correction")
def _var_mean(
    x: Tensor, dim: list[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    return aten.var.correction(x, dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim)


@decomposition("eye.m_out")
def _eye(rows: int, columns: int, *, out: Tensor) -> Tensor:
    down, across = (torch.arange(n, device=out.device) for n in (rows, columns))
    return memory.resize(out, [rows, columns]).copy_(down[:, None] == across)


decomposition("_efficientzerotensor")(torch.zeros)


@decomposition("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def _replication_pad_backward(grad_output: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    for axis, before in zip(range(x.ndim - 1, -1, -1), padding[::2]):
        sources = (torch.arange(grad_output.shape[axis], device=x.device) - before).clamp(0, x.shape[axis] - 1)
        empty = grad_output.new_zeros(grad_output.shape[:axis] + x.shape[axis:])
        grad_output = empty.index_add(axis, sources, grad_output)
    return grad_output


@decomposition("scatter_reduce.two")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, kind: str, *, include_self: bool = True
) -> Tensor | NotImplementedType:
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


@decomposition("as_strided_scatter")
def _as_strided_scatter(
    x: Tensor, source: Tensor, size: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Tensor:
    """The strides refer to the storage, so all of that is copied."""
    count = x.untyped_storage().nbytes() // x.element_size()
    whole = x.as_strided([count], [1], 0).clone()
    whole.as_strided(size, strides, x.storage_offset() if offset is None else offset).copy_(source)
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def _with_view_replaced(view: Operator, operator: Operator, x: Tensor, source: Tensor, *args: object) -> Tensor:
    if source.shape != (shape := view(x, *args).shape):
        raise RuntimeError(f"The source must have the shape {list(shape)}, but has {list(source.shape)}.")
    return pytorch_decomposition(operator)(x, source.to(x.dtype), *args)


decomposition("select_scatter")(partial(_with_view_replaced, aten.select.int, aten.select_scatter.default))
decomposition("slice_scatter")(partial(_with_view_replaced, aten.slice.Tensor, aten.slice_scatter.default))


@decomposition("put_")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    validation.long_index(x, index)
    if index.numel() != source.numel():
        raise IndexError(f"put_ needs a value for each index, but got {source.numel()} for {index.numel()}.")
    return x.copy_(x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate).reshape(x.shape))


# These sizes depend on the data, so they wait for the device.


@decomposition("nonzero")
def _nonzero(x: Tensor) -> Tensor:
    return aten.nonzero_static(x, size=int((x != 0).sum())).T.contiguous().T  # by columns, as on the CPU


@decomposition("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@decomposition("repeat_interleave.Tensor")
def _repeat_interleave(repeats: Tensor, *, output_size: int | None = None) -> Tensor:
    if repeats.ndim != 1 or bool((repeats < 0).any()):
        raise RuntimeError("The repeats must be a vector with no negative element.")
    size = int(repeats.sum())
    if output_size not in (None, size):
        raise RuntimeError(f"The repeats add up to {size}, but output_size is {output_size}.")
    starts = repeats.new_zeros(size + 1).index_put((repeats.cumsum(0),), repeats.new_ones(()), accumulate=True)
    return starts[:size].cumsum(0, dtype=repeats.dtype)


@decomposition("equal")
def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@decomposition("_assert_async _assert_async.msg")
def _assert(x: Tensor, message: str = "An asserted tensor is zero.") -> None:
    if not x:
        raise RuntimeError(message)


@decomposition("masked_scatter_")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    validation.boolean_mask(x, mask)
    same_dtypes(x, source)
    mask = mask.expand(x.shape)
    ranks = (mask.reshape(-1).cumsum(0) - 1).clamp(0, max(source.numel() - 1, 0)).reshape(x.shape)
    values = torch.where(mask, source.reshape(-1)[ranks], x) if source.numel() else x
    message = f"The mask of masked_scatter selects more elements than the source's {source.numel()}."
    return x.copy_(required(values, mask.sum() <= source.numel(), message))


@decomposition("_index_put_impl_")
def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, unsafe: bool = False
) -> Tensor:
    return aten.index_put_(x, indices, values, accumulate)


def _moved_into(operator: Operator, *args: object, out: Tensor, **options: object) -> Tensor:
    """The `out=` form of an operator that reads its inputs in no fixed order, and so cannot write over one."""
    name, result = schema(operator).name, operator(*args, **options)
    promotes = operator is aten.cat.default and torch.can_cast(result.dtype, out.dtype)
    if (result.dtype != out.dtype and not promotes) or result.device != out.device:
        raise RuntimeError(f"{name} gives {result.dtype} on {result.device}, but out is {out.dtype} on {out.device}.")
    validation.check_writable(name, Layout.of(out))
    target = Layout.of(out if out.shape == result.shape else result)._replace(offset=int(out.storage_offset()))
    for x in filter(memory.is_ours, tensors_in(args)):
        is_alias = memory.buffer_of(x) is memory.buffer_of(out)
        if x is out or (is_alias and validation.overlap(Layout.of(x), target)):
            raise validation.overlap_error(name)
    return memory.resize_for(out, result).copy_(result)


for _name in ("cat", "gather", "index_select", "masked_select", "multinomial", "take"):
    decomposition(f"{_name}.out")(partial(_moved_into, getattr(aten, _name).default))


@decomposition("aminmax.out")
def _extremes_into(
    x: Tensor, *, min: Tensor, max: Tensor, dim: int | None = None, keepdim: bool = False
) -> tuple[Tensor, ...]:
    same_dtypes(x, min, max)
    pairs = zip((min, max), torch.aminmax(x, dim=dim, keepdim=keepdim))
    return tuple(memory.resize_for(out, result).copy_(result) for out, result in pairs)

"""Decompositions of attention: the CPU's fused kernel, found in compiled CPU models, and `torch.nn`'s fast paths."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from symcl.torch._decompositions.registry import above_autograd, decomposition, wide, with_bias

aten = torch.ops.aten


def _scores(query: Tensor, key: Tensor, causal: bool, mask: Tensor | None, scale: float | None) -> tuple[Tensor, float]:
    """The scores, which in a narrow float could overflow before they are scaled, and the scale."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = with_bias(wide(query) @ wide(_for_each_head(key, query)).mT * scale, mask)
    if causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores, scale


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return x if x.shape[1] == query.shape[1] else x.repeat_interleave(query.shape[1] // x.shape[1], 1)


@decomposition("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    scores, _ = _scores(query, key, causal, attn_mask, scale)
    return aten._safe_softmax(scores, -1).to(value.dtype) @ _for_each_head(value, query), scores.logsumexp(-1)


@decomposition("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    scores, scale = _scores(query, key, causal, attn_mask, scale)
    weights = aten._safe_softmax(scores, -1)
    grad_weights = wide(grad_output) @ wide(_for_each_head(value, query)).mT
    grad_scores = weights * (grad_weights - (wide(grad_output) * output).sum(-1, keepdim=True)) * scale
    grad_scores, weights = grad_scores.to(query.dtype), weights.to(query.dtype)  # as operands of matrix instructions
    per_head = wide(grad_scores).mT @ wide(query), wide(weights).mT @ wide(grad_output)
    shared = (x.unflatten(1, (key.shape[1], -1)).sum(2).to(query.dtype) for x in per_head)
    return grad_scores @ _for_each_head(key, query), *shared


def _would_fuse(query: Tensor, key: Tensor, value: Tensor, shares_heads: bool) -> bool:
    """Whether the CPU's fused kernel takes these operands."""
    operands = query, key, value
    if not all(x.ndim == 4 and x.numel() and x.stride(3) == 1 and x.dtype == query.dtype for x in operands):
        return False
    heads_fit = query.shape[1] % key.shape[1] == 0 if shares_heads else query.shape[1] == key.shape[1]
    return heads_fit and key.shape == value.shape and key.shape[::3] == query.shape[::3] and query.is_floating_point()


@above_autograd("scaled_dot_product_attention")
def _attention_as_fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's plain decomposition of attention, with two traits of the CPU's fused kernel where that would be used.

    A NaN in a later key does not reach a causal query. And the result is ordered like the query, so that the heads
    can be joined by a view.
    """
    is_fused = not dropout and (mask is None or not mask.requires_grad)
    is_fused = is_fused and _would_fuse(query, key, value, enable_gqa)
    if is_fused and causal and mask is None:
        scores, _ = _scores(query, key, True, None, scale)
        output = (aten._safe_softmax(scores, -1) @ wide(_for_each_head(value, query))).to(query.dtype)
    else:
        output = aten.scaled_dot_product_attention.default.decompose(
            query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa
        )
    if not is_fused or query.is_contiguous() or 0 in query.stride():
        return output
    order = sorted(range(4), key=lambda axis: -query.stride()[axis])
    return output.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


@decomposition("_native_multi_head_attention")
def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    projected = map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    scores, _ = _scores(query, key, False, None, None)
    if mask is not None:  # type 1 marks each sample's padding
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -math.inf)
    weights = scores.softmax(-1).to(value.dtype)
    output = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, (weights.mean(1) if average else weights) if need_weights else None


@decomposition("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (gelu, norm_first, epsilon), norms, dense = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        return aten._native_multi_head_attention(y, y, y, width, heads, *projections, mask, False, True, mask_type)[0]

    def feed(y: Tensor) -> Tensor:
        y = functional.linear(y, *dense[:2])
        return functional.linear(functional.gelu(y) if gelu else y.relu(), *dense[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], weight, bias, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], weight, bias, epsilon)
    return x

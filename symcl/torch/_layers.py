"""PyTorch's fused recurrent, attention and embedding operators, written in terms of others."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from symcl.torch._composites import above_autograd, composite, required, wide

aten = torch.ops.aten

# The fused recurrent cells that PyTorch uses on every device but the CPU. The workspace is ours to define.


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@composite("_thnn_fused_lstm_cell")
def _lstm_cell(inputs: Tensor, hidden: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


@composite("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(for_hidden: Any, for_cell: Any, old: Tensor, new: Tensor, gates: Tensor, biased: bool) -> Any:
    for_hidden, for_cell = (torch.zeros_like(new) if x is None else x for x in (for_hidden, for_cell))
    admit, forget, candidate, emit = (x.tanh() if n == 2 else x.sigmoid() for n, x in enumerate(gates.chunk(4, 1)))
    for_cell = for_cell + aten.tanh_backward(for_hidden * emit, new.tanh())
    parts = [
        aten.sigmoid_backward(for_cell * candidate, admit),
        aten.sigmoid_backward(for_cell * old, forget),
        aten.tanh_backward(for_cell * admit, candidate),
        aten.sigmoid_backward(for_hidden * new.tanh(), emit),
    ]
    for_gates = torch.cat(parts, 1)
    return for_gates, for_cell * forget, for_gates.sum(0) if biased else None


def _lstm_steps(x: Tensor, weights: Any, hidden: Tensor, cell: Tensor, reverse: bool, biased: bool) -> list[Any]:
    """For each step in the order taken: the two states before it, the two after it, and its gates."""
    rows = functional.linear(x, weights[0], weights[2] + weights[3] if biased else None).unbind()
    hidden, cell, steps = hidden.reshape(x.shape[1], -1), cell.reshape(x.shape[1], -1), []
    for row in reversed(rows) if reverse else rows:
        steps.append((hidden, cell, *_lstm_cell(row, hidden @ weights[1].T, cell)))
        hidden, cell = steps[-1][2:4]
    return steps


@composite("mkldnn_rnn_layer")
def _lstm_layer(x: Tensor, *rest: Any) -> Any:
    """The CPU's LSTM, which compiled CPU models contain."""
    weights, (hidden, cell, reverse), biased = rest[:4], rest[4:7], rest[11]
    steps = _lstm_steps(x, weights, hidden, cell, reverse, biased)
    output = torch.stack([step[2] for step in steps[:: -1 if reverse else 1]])
    return (
        output,
        steps[-1][2].reshape(hidden.shape),
        steps[-1][3].reshape(cell.shape),
        x.new_empty(0, dtype=torch.uint8),
    )


@composite("mkldnn_rnn_layer_backward")
def _lstm_layer_backward(x: Tensor, *rest: Any) -> Any:
    weights, (hidden, cell), (for_output, *for_last), reverse, biased = (
        rest[:4],
        rest[4:6],
        rest[9:12],
        rest[12],
        rest[16],
    )
    steps, found = _lstm_steps(x, weights, hidden, cell, reverse, biased), []
    for_hidden, for_cell = (torch.zeros_like(steps[0][0]) if g is None else g.reshape(x.shape[1], -1) for g in for_last)
    for number, (_, old, _, new, gates) in reversed(list(enumerate(steps))):
        for_hidden = for_hidden if for_output is None else for_hidden + for_output[~number if reverse else number]
        for_gates, for_cell, _ = _lstm_cell_backward(for_hidden, for_cell, old, new, gates, False)
        for_hidden = for_gates @ weights[1]
        found.append(for_gates)
    for_gates = torch.cat(found if reverse else found[::-1])
    states = torch.cat([step[0] for step in steps[:: -1 if reverse else 1]])
    for_biases = [for_gates.sum(0) if biased else torch.zeros_like(bias) for bias in weights[2:]]
    for_weights = for_gates.T @ x.flatten(0, 1), for_gates.T @ states, *for_biases
    for_x = (for_gates @ weights[0]).reshape(x.shape)
    return for_x, *for_weights, for_hidden.reshape(hidden.shape), for_cell.reshape(cell.shape)


@composite("_thnn_fused_gru_cell")
def _gru_cell(inputs: Tensor, hidden: Tensor, state: Tensor, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    given, kept = _biased(inputs, input_bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1)
    reset, update = (given[0] + kept[0]).sigmoid(), (given[1] + kept[1]).sigmoid()
    candidate = (given[2] + reset * kept[2]).tanh()
    return candidate + update * (state - candidate), torch.cat([reset, update, candidate, state, kept[2]], 1)


@composite("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(gradient: Tensor, workspace: Tensor, biased: bool) -> Any:
    reset, update, candidate, state, kept = workspace.chunk(5, 1)
    for_candidate = aten.tanh_backward(gradient * (1 - update), candidate)
    shared = [
        aten.sigmoid_backward(for_candidate * kept, reset),
        aten.sigmoid_backward(gradient * (state - candidate), update),
    ]
    inputs, hidden = torch.cat([*shared, for_candidate], 1), torch.cat([*shared, for_candidate * reset], 1)
    return inputs, hidden, gradient * update, *((inputs.sum(0), hidden.sum(0)) if biased else (None, None))


# Attention: the CPU's fused kernel, which compiled CPU models contain, and the inference paths of torch.nn.


def _scores(query: Tensor, key: Tensor, causal: bool, mask: Tensor | None, scale: float | None) -> tuple[Tensor, float]:
    """The scores, which in float16 could overflow before they are scaled, and the scale."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _biased(wide(query) @ wide(_for_each_head(key, query)).mT * scale, mask)
    if causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    return scores, scale


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return x if x.shape[1] == query.shape[1] else x.repeat_interleave(query.shape[1] // x.shape[1], 1)


@composite("_scaled_dot_product_flash_attention_for_cpu")
def _attention(query: Tensor, key: Tensor, value: Tensor, dropout: float = 0, causal: bool = False, **rest: Any) -> Any:
    scores, _ = _scores(query, key, causal, rest.get("attn_mask"), rest.get("scale"))
    return aten._safe_softmax(scores, -1).to(value.dtype) @ _for_each_head(value, query), scores.logsumexp(-1)


@composite("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *saved: Any, **rest: Any) -> Any:
    output, _, _, causal = saved
    scores, scale = _scores(query, key, causal, rest.get("attn_mask"), rest.get("scale"))
    weights = aten._safe_softmax(scores, -1)
    for_weights = wide(gradient) @ wide(_for_each_head(value, query)).mT
    for_scores = weights * (for_weights - (wide(gradient) * output).sum(-1, keepdim=True)) * scale
    for_scores, weights = for_scores.to(query.dtype), weights.to(query.dtype)  # as operands of matrix instructions
    for_each = wide(for_scores).mT @ wide(query), wide(weights).mT @ wide(gradient)
    shared = (x.unflatten(1, (key.shape[1], -1)).sum(2).to(query.dtype) for x in for_each)
    return for_scores @ _for_each_head(key, query), *shared


def _would_fuse(query: Tensor, key: Tensor, value: Tensor, shares_heads: bool) -> bool:
    """Whether the CPU's fused kernel takes these operands."""
    operands = query, key, value
    if not all(x.ndim == 4 and x.numel() and x.stride(3) == 1 and x.dtype == query.dtype for x in operands):
        return False
    heads_fit = query.shape[1] % key.shape[1] == 0 if shares_heads else query.shape[1] == key.shape[1]
    return heads_fit and key.shape == value.shape and key.shape[::3] == query.shape[::3] and query.is_floating_point()


@above_autograd("scaled_dot_product_attention")
def _attention_as_fused(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
    """PyTorch's plain definition of attention, with two traits of the CPU's fused kernel where that would be used.

    A NaN in a later key does not reach a causal query. And the result is ordered like the query, so that the heads
    can be joined by a view.
    """
    mask, dropout, causal = (*rest, None, None, None)[:3]
    is_fused = not dropout and (mask is None or not mask.requires_grad)
    is_fused = is_fused and _would_fuse(query, key, value, options.get("enable_gqa", False))
    if is_fused and causal and mask is None:
        scores, _ = _scores(query, key, True, None, options.get("scale"))
        output = (aten._safe_softmax(scores, -1) @ wide(_for_each_head(value, query))).to(query.dtype)
    else:
        output = aten.scaled_dot_product_attention.default.decompose(query, key, value, *rest, **options)
    if not is_fused or query.is_contiguous() or 0 in query.stride():
        return output
    order = sorted(range(4), key=lambda axis: -query.stride()[axis])
    return output.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


@composite("_native_multi_head_attention")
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
) -> Any:
    projected = map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3))
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected)
    scores, _ = _scores(query, key, False, None, None)
    if mask is not None:  # type 1 marks each sample's padding
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -math.inf)
    weights = scores.softmax(-1).to(value.dtype)
    output = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, (weights.mean(1) if average else weights) if need_weights else None


@composite("_transformer_encoder_layer_fwd")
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


# Bags of embeddings. An index that is padding goes to a spare bag after the last, which is then dropped.

_MEAN, _MAX = 1, 2


@composite("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    factors: Tensor | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> Any:
    indices, offsets, count = indices.long(), offsets.long(), len(offsets) - has_end
    is_ordered = (offsets[:1] == 0).all() & (offsets.diff() >= 0).all() & (offsets <= len(indices)).all()
    message = f"The offsets of embedding_bag must start at 0, never fall, and not pass the {len(indices)} indices."
    offsets = required(offsets, is_ordered, message).clamp(0, len(indices))
    owners = indices.new_zeros(len(indices) + 1).index_add(0, offsets, torch.ones_like(offsets))[:-1].cumsum(0) - 1
    bags, rows = owners.masked_fill(indices == padding, count), weight.index_select(0, indices)
    sizes = indices.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))[:count]
    output = weight.new_zeros(count + 1, weight.shape[1])
    if mode != _MAX or not len(indices):
        output = output.index_add(0, bags, rows if factors is None else rows * factors[:, None])[:count]
        output = output / sizes.clamp(min=1)[:, None] if mode == _MEAN else output
        return output, owners, sizes, indices.new_zeros(output.shape if mode == _MAX else count)
    places = bags[:, None].expand(rows.shape)
    output = output.scatter_reduce(0, places, rows, "amax", include_self=False)
    wins = (rows == output[bags]) | rows.isnan()
    positions = torch.arange(len(indices), device=rows.device)[:, None].where(wins, len(indices) - 1)
    firsts = positions.new_zeros(output.shape).scatter_reduce(0, places, positions, "amin", include_self=False)
    return output[:count], owners, sizes, indices[firsts[:count]]


def _for_each_index(gradient: Tensor, indices: Tensor, owners: Tensor, padding: int, factors: Tensor | None) -> Tensor:
    """The gradient of each index's bag times its factors, or zeros if it is padding."""
    rows = functional.pad(gradient, (0, 0, 0, 1))[owners]  # an index may come after the last bag's end
    rows = rows if factors is None else rows * factors
    return rows.masked_fill((indices == padding)[:, None], 0)


@composite("_embedding_bag_backward")
def _embedding_bag_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    owners: Tensor,
    sizes: Tensor,
    winners: Tensor,
    height: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    padding: int = -1,
) -> Any:
    if sparse or by_frequency:
        return NotImplemented
    result = gradient.new_zeros(height, gradient.shape[1])
    if mode == _MAX:
        return result.scatter_add(0, winners, gradient.where(sizes[:, None] > 0, 0))
    shares = gradient / sizes.clamp(min=1)[:, None] if mode == _MEAN else gradient
    rows = _for_each_index(shares, indices, owners, padding, None if factors is None else factors[:, None])
    return result.index_add(0, indices, rows)


@composite("_embedding_bag_per_sample_weights_backward")
def _embedding_bag_factors_backward(
    gradient: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, owners: Tensor, mode: int, padding: int = -1
) -> Tensor:
    return _for_each_index(gradient, indices, owners, padding, weight[indices]).sum(1)

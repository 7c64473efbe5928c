"""Decompositions of `embedding_bag`. A padding index goes to a spare bag after the last, which is then dropped."""

from types import NotImplementedType

import torch
from torch import Tensor
from torch.nn import functional

from symcl.torch._decompositions.registry import decomposition, required

_MEAN, _MAX = 1, 2


@decomposition("_embedding_bag _embedding_bag_forward_only")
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
) -> tuple[Tensor, ...]:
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


def _for_each_index(
    grad_output: Tensor, indices: Tensor, owners: Tensor, padding: int, factors: Tensor | None
) -> Tensor:
    """The gradient of each index's bag times its factors, or zeros if it is padding."""
    rows = functional.pad(grad_output, (0, 0, 0, 1))[owners]  # an index may come after the last bag's end
    rows = rows if factors is None else rows * factors
    return rows.masked_fill((indices == padding)[:, None], 0)


@decomposition("_embedding_bag_backward")
def _embedding_bag_backward(
    grad_output: Tensor,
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
) -> Tensor | NotImplementedType:
    if sparse or by_frequency:
        return NotImplemented
    result = grad_output.new_zeros(height, grad_output.shape[1])
    if mode == _MAX:
        return result.scatter_add(0, winners, grad_output.where(sizes[:, None] > 0, 0))
    shares = grad_output / sizes.clamp(min=1)[:, None] if mode == _MEAN else grad_output
    rows = _for_each_index(shares, indices, owners, padding, None if factors is None else factors[:, None])
    return result.index_add(0, indices, rows)


@decomposition("_embedding_bag_per_sample_weights_backward")
def _embedding_bag_factors_backward(
    grad_output: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, owners: Tensor, mode: int, padding: int = -1
) -> Tensor:
    return _for_each_index(grad_output, indices, owners, padding, weight[indices]).sum(1)

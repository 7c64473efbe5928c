"""Operators that are made of several steps round to float16 only at the end, as PyTorch's own kernels do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from symcl.torch._arguments import mapped, tensors_in
from symcl.torch._table.rules import overloads

# Those whose definitions, ours or PyTorch's, would round on the way. Most of PyTorch's widen their arguments already.
IN_FLOAT32 = frozenset(
    overloads("""
    addr _addmm_activation _trilinear linalg_cross renorm std.correction std_mean.correction _cdist_forward
    _pdist_forward scatter_reduce.two unfold_backward
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward
    multi_margin_loss multilabel_margin_loss_forward huber_loss smooth_l1_loss_backward soft_margin_loss_backward
    _embedding_bag _embedding_bag_forward_only _embedding_bag_backward _embedding_bag_per_sample_weights_backward
    _thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell _thnn_fused_gru_cell_backward
    """)
)


def _converted(old: torch.dtype, new: torch.dtype, values: Any) -> Any:
    return mapped(lambda x: x.to(new) if isinstance(x, torch.Tensor) and x.dtype == old else x, values)


def in_float32(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The function's results. If all its floats are float16, it is given float32 and its results are rounded."""
    if {x.dtype for x in tensors_in(args) if x.is_floating_point()} != {torch.float16}:
        return function(*args, **kwargs)
    args, values = _converted(torch.float16, torch.float32, (args, list(kwargs.values())))
    return _converted(torch.float32, torch.float16, function(*args, **dict(zip(kwargs, values))))

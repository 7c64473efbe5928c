"""The precision of decomposed operators, which round to a narrow float only at the end, as PyTorch's own kernels do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from symcl.torch._aten.arguments import mapped, tensors_in
from symcl.torch._aten.dtypes import COMPUTE_DTYPES
from symcl.torch._aten.operators import overloads

# Those whose decompositions, ours or PyTorch's, would round on the way. Most of PyTorch's widen their arguments.
COMPUTED_WIDE = frozenset(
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


def _converted(old: torch.dtype, new: torch.dtype, values: object) -> Any:
    return mapped(lambda x: x.to(new) if isinstance(x, torch.Tensor) and x.dtype == old else x, values)


def call_widened(function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """The function's results. If all its floats have one narrow dtype, they are widened and its results rounded."""
    dtypes = {x.dtype for x in tensors_in(args) if x.is_floating_point()}
    if len(dtypes) != 1 or (narrow := dtypes.pop()) not in COMPUTE_DTYPES:
        return function(*args, **kwargs)
    args, values = _converted(narrow, COMPUTE_DTYPES[narrow], (args, list(kwargs.values())))
    return _converted(COMPUTE_DTYPES[narrow], narrow, function(*args, **dict(zip(kwargs, values))))

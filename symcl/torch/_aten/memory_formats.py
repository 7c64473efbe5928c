"""The memory formats of the CPU's results, for operators whose meta kernel or decomposition gives another.

Values do not depend on this, but whether a later `view` is possible does. A format function takes the arguments in the
order of the schema, and gives a model for each leading result: a memory format, a tensor whose order of axes to take,
or None.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from symcl.torch._aten.layouts import Layout
from symcl.torch._aten.meta import elementwise_result, on_meta, structured_kernel
from symcl.torch._aten.operators import overloads
from symcl.torch._aten.private import Operator, suggested_format

Model = torch.memory_format | Tensor | None
FormatFunction = Callable[..., Sequence[Model]]
_ROW_MAJOR = torch.contiguous_format
_CHANNELS_LAST_1D = torch.empty(2, 2, 2, device="meta").mT


def _preserved(x: Tensor) -> Tensor:
    return torch.empty_like(on_meta(x))


def elementwise(*operands: object) -> list[Model]:
    """The format function of an elementwise operator."""
    return [elementwise_result(*operands)]


def _convolved(x: Tensor, weight: Tensor) -> Model:
    """Channels last if either operand is. A convolution along one axis runs as one of a row-major image of one row."""
    if x.ndim == 3:
        is_row_major = suggested_format(on_meta(weight).unsqueeze(2)) == _ROW_MAJOR
        return _ROW_MAJOR if is_row_major else _CHANNELS_LAST_1D
    return next((found for found in map(suggested_format, (x, weight)) if found != _ROW_MAJOR), _ROW_MAJOR)


def _pooled_in_3d(x: Tensor) -> Model:
    if x.ndim == 4 and not x.is_contiguous() and x.permute(1, 2, 3, 0).is_contiguous():  # channels last, unbatched
        return x
    return suggested_format(x) if x.ndim == 5 else _ROW_MAJOR


def _rolled(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> list[Model]:
    """Each axis is a concatenation of two parts, which is row-major if one of them is empty."""
    moves = dims and x.ndim and x.numel() and all(shift % x.shape[dim] for shift, dim in zip(shifts, dims))
    return [suggested_format(x) if moves else _ROW_MAJOR]


_FUNCTIONS: dict[str, FormatFunction] = {
    "convolution": lambda x, weight, *_: [_convolved(x, weight)],
    "convolution_backward": lambda grad_output, x, weight, *_: [_convolved(x, weight)] * 2,
    """_native_batch_norm_legit_functional native_group_norm _adaptive_avg_pool2d max_unpool2d
    reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d
    pixel_shuffle pixel_unshuffle channel_shuffle""": lambda x, *_: [suggested_format(x)],
    """native_batch_norm_backward native_group_norm_backward _adaptive_avg_pool2d_backward
    reflection_pad2d_backward reflection_pad3d_backward
    replication_pad2d_backward replication_pad3d_backward""": lambda grad_output, x, *_: [suggested_format(x)],
    "max_pool3d_with_indices": lambda x, *_: [_pooled_in_3d(x)] * 2,
    "max_pool3d_with_indices_backward": lambda grad_output, x, *_: [_pooled_in_3d(x)],
    """hardtanh index_fill.int_Scalar index_fill.int_Tensor select_scatter slice_scatter diagonal_scatter
    binary_cross_entropy""": lambda x, *_: [_preserved(x)],
    "hardtanh_backward hardswish_backward native_dropout_backward floor_divide": elementwise,
    "native_layer_norm_backward": lambda *_: [_ROW_MAJOR] * 3,
    "roll": _rolled,
    "soft_margin_loss_backward": lambda grad_output, x, target, reduction: elementwise(target, x),
    "rsub.Tensor": lambda a, b, alpha: [elementwise_result(b, a)],
    "binary_cross_entropy_backward": lambda grad_output, x, *_: [_preserved(x)],
    """native_layer_norm nonzero_static masked_fill.Scalar masked_fill.Tensor glu_backward
    select_backward _adaptive_avg_pool3d _adaptive_avg_pool3d_backward _cdist_forward _pdist_backward
    narrow_copy view_copy alias_copy diagonal_copy expand_copy permute_copy squeeze_copy squeeze_copy.dim t_copy
    squeeze_copy.dims transpose_copy.int unfold_copy unsqueeze_copy as_strided_copy max_unpool3d im2col col2im
    grid_sampler_2d log_sigmoid_forward unfold_backward diag_embed take index_select embedding var.correction
    std.correction mse_loss_backward smooth_l1_loss_backward""": lambda *_: [_ROW_MAJOR],
}
_FORMATS = {operator: function for names, function in _FUNCTIONS.items() for operator in overloads(names)}
_ONLY_TAGGED_ELEMENTWISE = overloads("clone equal")


def format_function(operator: Operator) -> FormatFunction | None:
    """The operator's format function, if it needs one."""
    is_elementwise = torch.Tag.pointwise in operator.tags and operator not in _ONLY_TAGGED_ELEMENTWISE
    return _FORMATS.get(operator, elementwise if is_elementwise and not structured_kernel(operator) else None)


def laid_out(layout: Layout, model: Model) -> Layout:
    """A dense layout of the same shape and dtype that follows the model."""
    if model is None or (isinstance(model, Tensor) and model.ndim != len(layout.shape)):
        return layout
    if not isinstance(model, Tensor):
        return Layout.of(torch.empty(layout.shape, dtype=layout.dtype, device="meta", memory_format=model))
    if model.shape == layout.shape and Layout.of(model).is_dense:
        return Layout(layout.shape, model.stride(), 0, layout.dtype)
    order = sorted(range(model.ndim), key=lambda axis: -model.stride()[axis])
    return Layout.of(torch.empty_permuted(layout.shape, order, dtype=layout.dtype, device="meta"))

"""Validators for the arguments that PyTorch's CPU kernels refuse, but its meta kernels and decompositions let through.

A validator takes the arguments in the order of the operator's schema, and looks at no tensor's values.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from symcl.torch._aten.arguments import Scalar
from symcl.torch._aten.dtypes import COMPUTE_DTYPES
from symcl.torch._aten.layouts import Layout
from symcl.torch._aten.operators import overloads
from symcl.torch._aten.private import Operator

Validator = Callable[..., None]
VALIDATORS: dict[Operator, list[Validator]] = defaultdict(list)


def validates(names: str) -> Callable[[Validator], Validator]:
    """Add a validator to each of the operators."""

    def add(validator: Validator) -> Validator:
        for operator in overloads(names):
            VALIDATORS[operator].append(validator)
        return validator

    return add


# Dtypes


def same_dtypes(*args: object) -> None:
    """Refuse tensors of different dtypes, for operators that do not promote."""
    if len(dtypes := {x.dtype for x in args if isinstance(x, torch.Tensor)}) > 1:
        raise RuntimeError(f"Expected tensors of one dtype, but got {' and '.join(sorted(map(str, dtypes)))}.")


def _promoted(operands: Sequence[Tensor | Scalar]) -> torch.dtype:
    return torch.result_type(operands[0], operands[-1])


def _needs_floats(name: str, count: int, *args: Tensor | Scalar) -> None:
    if not (dtype := _promoted(args[:count])).is_floating_point:
        raise NotImplementedError(f"{name} is not implemented for {dtype}. Convert the input with .float().")


def _needs_numbers(name: str, count: int, *args: Tensor | Scalar) -> None:
    if _promoted(args[:count]) == torch.bool:
        raise NotImplementedError(f"{name} is not implemented for torch.bool. Convert the input with .int().")


# Each has the number of leading arguments that decide the dtype.
for _check, _count, _names in (
    (
        _needs_floats,
        1,
        """_softmax _log_softmax frac round.decimals lerp.Scalar lerp.Tensor silu gelu glu mish elu softplus hardswish
        hardsigmoid hardshrink softshrink leaky_relu log_sigmoid_forward _prelu_kernel var.correction std.correction
        var_mean.correction std_mean.correction _native_batch_norm_legit_functional native_layer_norm native_group_norm
        _adaptive_avg_pool2d _adaptive_avg_pool3d upsample_linear1d upsample_trilinear3d grid_sampler_2d
        nll_loss_forward nll_loss2d_forward multi_margin_loss multilabel_margin_loss_forward binary_cross_entropy
        _embedding_bag _embedding_bag_forward_only _cdist_forward _pdist_forward huber_loss""",
    ),
    (_needs_floats, 2, "logaddexp logaddexp2 hypot mse_loss smooth_l1_loss"),
    (
        _needs_numbers,
        1,
        """abs ceil floor trunc round relu threshold hardtanh argmax argmin topk trace mm bmm addmm baddbmm addmv dot
        vdot convolution avg_pool2d avg_pool3d isin.Tensor_Tensor isin.Tensor_Scalar""",
    ),
    (
        _needs_numbers,
        2,
        """fmod.Tensor fmod.Scalar remainder.Tensor remainder.Scalar remainder.Scalar_Tensor floor_divide addcmul
        pow.Tensor_Tensor pow.Scalar bitwise_left_shift.Tensor bitwise_right_shift.Tensor __lshift__.Tensor
        __lshift__.Scalar __rshift__.Tensor __rshift__.Scalar""",
    ),
):
    for _name in _names.split():
        validates(_name)(partial(_check, _name.partition(".")[0], _count))


@validates("div.Tensor_mode div.Scalar_mode")
def _rounded_division(a: Tensor | Scalar, b: Tensor | Scalar, mode: str | None) -> None:
    if mode:
        _needs_numbers("A rounded division", 2, a, b)


@validates("upsample_bilinear2d upsample_bicubic2d")
def _interpolation(x: Tensor, *_: object) -> None:
    if x.dtype != torch.uint8:
        _needs_floats("Interpolation", 1, x)


@validates("scatter_reduce.two")
def _scattered_mean(x: Tensor, dim: int, index: Tensor, source: Tensor, kind: str, *_: object) -> None:
    if kind == "mean":
        _needs_numbers("A scattered mean", 1, x)


@validates("rsub.Tensor rsub.Scalar sub.Scalar")
def _subtraction(a: Tensor | Scalar, b: Tensor | Scalar, alpha: Scalar) -> None:
    if any(getattr(x, "dtype", type(x)) in (torch.bool, bool) for x in (a, b)):
        raise RuntimeError("Subtraction is not defined for bool. To invert a mask, use ~.")


@validates("cumsum cumprod")
def _prefix_scan(x: Tensor, dim: int, dtype: torch.dtype | None) -> None:
    if dtype == torch.bool and x.ndim and x.numel():
        raise NotImplementedError("cumsum and cumprod are not implemented for dtype=torch.bool.")


@validates("arange.start_step linspace")
def _range(start: Scalar, end: Scalar, step: Scalar, dtype: torch.dtype | None, *_: object) -> None:
    if dtype == torch.bool:
        raise NotImplementedError("Ranges are not implemented for dtype=torch.bool.")


@validates("masked_select masked_fill.Scalar masked_fill.Tensor")
def boolean_mask(x: Tensor, mask: Tensor, *_: object) -> None:
    """Refuse a mask of numbers, which could be mistaken for indices."""
    if mask.dtype != torch.bool:
        raise RuntimeError(f"The mask must be a BoolTensor, but is {mask.dtype}. Convert it with .bool().")


validates("mm bmm addmm baddbmm addmv dot vdot linalg_cross grid_sampler_2d")(same_dtypes)
validates("_cdist_forward _softmax_backward_data _log_softmax_backward_data")(same_dtypes)
validates("index_put")(lambda x, indices, values, add: same_dtypes(x, values))
validates("nll_loss_forward nll_loss2d_forward")(lambda x, target, weight, *_: same_dtypes(x, weight))


@validates("native_batch_norm _native_batch_norm_legit native_layer_norm native_group_norm")
def _norm_parameters(x: Tensor, *rest: object) -> None:
    """They have the input's dtype, or for a narrow float all have its compute dtype."""
    dtypes = {parameter.dtype for parameter in rest if isinstance(parameter, Tensor)}
    if dtypes != {COMPUTE_DTYPES.get(x.dtype)}:
        same_dtypes(x, *rest)


@validates("nll_loss_forward nll_loss2d_forward")
def _labels(x: Tensor, target: Tensor, *_: object) -> None:
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"Class labels must be torch.int64, but are {target.dtype}. Convert them with .long().")


# Numbers that a dtype cannot hold


def _check_fits(dtype: torch.dtype, *numbers: object) -> None:
    """As in PyTorch, a negative integer may wrap around an unsigned dtype once."""
    if dtype == torch.bool:
        return
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    for number in numbers:
        if isinstance(number, int | float) and (math.isfinite(number) or not dtype.is_floating_point):
            least = -limits.max if isinstance(number, int) and not limits.min else limits.min
            if not least <= number <= limits.max:
                raise RuntimeError(f"The value {number} cannot be converted to type {dtype} without overflow.")


@validates("clamp clamp_min clamp_max")
def _promoting_numbers(x: Tensor, *numbers: Scalar | None) -> None:
    given = [number for number in numbers if number is not None]
    _check_fits(torch.result_type(x, max(given, key=lambda n: isinstance(n, float), default=False)), *given)


@validates("pow.Tensor_Scalar")
def _exponent(x: Tensor, exponent: Scalar) -> None:
    if x.dtype != torch.float32:  # for which the CPU keeps the exponent in float64
        _promoting_numbers(x, exponent)


@validates("masked_fill.Scalar constant_pad_nd scatter.value index_fill.int_Scalar")
def _written_number(x: Tensor, *rest: object) -> None:
    _check_fits(x.dtype, rest[-1])


validates("hardtanh threshold")(lambda x, *numbers: _check_fits(x.dtype, *numbers))


def _filling(x: Tensor, value: Tensor | Scalar) -> None:
    if x.ndim or not x.is_floating_point():  # PyTorch turns a number into a tensor this way, and lets that overflow
        _check_fits(x.dtype, value)


def _scaling(a: Tensor | Scalar, b: Tensor | Scalar, alpha: Scalar = 1) -> None:
    if alpha != 1:
        _check_fits(torch.result_type(a, b), alpha)


# These numbers are no part of a call's signature, so each new one is checked. They take the arguments as they came.
NUMBER_VALIDATORS: dict[Operator, Validator] = {
    **dict.fromkeys(overloads("fill.Scalar"), _filling),
    **dict.fromkeys(overloads("add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Tensor rsub.Scalar"), _scaling),
}


# Shapes


@validates("convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> None:
    same_dtypes(x, weight, bias)
    if min(*stride, *dilation, groups) < 1 or min(*padding, *extra, 0) < 0:
        raise RuntimeError(
            f"A convolution needs a positive stride, dilation and number of groups, and no negative padding, but got "
            f"stride={list(stride)}, dilation={list(dilation)}, groups={groups} and padding={list(padding)}."
        )
    channels, features = weight.shape[1] * groups, weight.shape[0]
    channels, features = (features, channels) if transposed else (channels, features)
    if x.ndim != weight.ndim or x.shape[1] != channels or weight.shape[0] % groups:
        raise RuntimeError(
            f"Filters of shape {list(weight.shape)} in {groups} groups need an input with {weight.ndim} axes and "
            f"{channels} channels, and a first axis that the groups divide. The input's shape is {list(x.shape)}."
        )
    if not weight.shape[0]:
        raise RuntimeError(f"A convolution needs at least one filter, but their shape is {list(weight.shape)}.")
    if bias is not None and bias.shape != (features,):
        raise RuntimeError(f"The bias must have the shape [{features}], but has {list(bias.shape)}.")
    if transposed and any(n >= max(s, d) for n, s, d in zip(extra, list(stride) * 3, list(dilation) * 3)):
        raise RuntimeError(f"The output padding {list(extra)} must be smaller than the stride or the dilation.")


@validates("_native_batch_norm_legit_functional native_group_norm")
def _features(x: Tensor, *rest: object) -> None:
    for parameter in rest:
        if isinstance(parameter, Tensor) and parameter.numel() != x.shape[1]:
            raise RuntimeError(f"The norm has {parameter.numel()} features, but the input has {x.shape[1]} channels.")


def _check_index(index: Tensor, error: type[Exception], dtypes: Sequence[torch.dtype]) -> None:
    if index.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise error(f"The index must be {wanted}, but is {index.dtype}. Convert it with .long().")


def _check_vector(index: Tensor, error: type[Exception]) -> None:
    if index.ndim > 1:
        raise error(f"The index must be a vector, but its shape is {list(index.shape)}.")


@validates("index_select")
def _selected_index(x: Tensor, dim: int, index: Tensor) -> None:
    _check_vector(index, IndexError)
    _check_index(index, RuntimeError, [torch.int64, torch.int32])


@validates("index_fill.int_Scalar index_fill.int_Tensor")
def _filled_index(x: Tensor, dim: int, index: Tensor, value: Tensor | Scalar) -> None:
    _check_vector(index, RuntimeError)
    _check_index(index, IndexError, [torch.int64])


@validates("take max_unpool2d max_unpool3d multi_margin_loss multilabel_margin_loss_forward")
def long_index(x: Tensor, index: Tensor, *_: object) -> None:
    """Refuse an index that is not int64."""
    _check_index(index, RuntimeError, [torch.int64])


@validates("_embedding_bag _embedding_bag_forward_only")
def _bags(weight: Tensor, indices: Tensor, offsets: Tensor, *rest: object) -> None:
    same_dtypes(weight, rest[3])
    for index in (indices, offsets):
        _check_index(index, RuntimeError, [torch.int64, torch.int32])


@validates("index_add index_copy index_fill.int_Scalar index_fill.int_Tensor")
def _indexed_axis(x: Tensor, dim: int, index: Tensor, *_: object) -> None:
    """The result is empty, so nothing would run to find the index out of range."""
    if x.ndim and index.numel() and not x.size(dim):
        raise IndexError(f"An index is out of range, because axis {dim} of the shape {list(x.shape)} is empty.")


def _check_broadcast(x: Tensor, shape: Sequence[int]) -> None:
    if x.ndim > len(shape) or any(n not in (1, wanted) for n, wanted in zip(reversed(x.shape), reversed(shape))):
        raise RuntimeError(f"A tensor of shape {list(x.shape)} cannot be broadcast to the shape {list(shape)}.")


validates("addmm baddbmm")(lambda x, a, b, *_: _check_broadcast(x, a.shape[:-1] + b.shape[-1:]))


@validates("binary_cross_entropy")
def _probabilities(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> None:
    same_dtypes(x, target)
    if weight is not None:
        _check_broadcast(weight, x.shape)


@validates("index_put")
def _written_values(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, add: bool) -> None:
    part = torch.ops.aten.index.Tensor(x, indices).shape
    _check_broadcast(values, (1,) * (values.ndim - len(part)) + part)


@validates("as_strided_scatter")
def _scattered_source(x: Tensor, source: Tensor, size: Sequence[int], *_: object) -> None:
    if source.shape != tuple(size):
        raise RuntimeError(f"The source must have the shape {list(size)}, but has {list(source.shape)}.")


@validates("max min")
def _extreme(x: Tensor) -> None:
    if not x.numel():
        raise RuntimeError(f"A tensor of shape {list(x.shape)} has no largest or smallest element. Give a dim.")


@validates("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _pooled_axes(x: Tensor, size: Sequence[int]) -> None:
    if 0 in x.shape[-len(size) :]:
        raise RuntimeError(f"Adaptive pooling cannot average over an empty axis of the shape {list(x.shape)}.")


@validates("reflection_pad2d")
def _reflection(x: Tensor, padding: Sequence[int]) -> None:
    if any(n >= x.shape[-1 - place // 2] for place, n in enumerate(padding)):
        raise RuntimeError(f"The padding {list(padding)} must be less than the extents of the shape {list(x.shape)}.")


@validates("embedding")
def _embedding(weight: Tensor, *_: object) -> None:
    if weight.ndim != 2:
        raise RuntimeError(f"An embedding's weight must be 2-D, but its shape is {list(weight.shape)}.")


# Memory


def overlap(a: Layout, b: Layout) -> str | None:
    """How two views of a storage meet: "full", "partial" or None. As in PyTorch, those with gaps are not examined."""
    if not all(x.size and x._replace(offset=0).is_dense for x in (a, b)) or a.span <= b.offset or b.span <= a.offset:
        return None
    return "full" if (a.offset, a.span, a.strides) == (b.offset, b.span, b.strides) else "partial"


def overlap_error(name: str) -> RuntimeError:
    """The error for writing over an input that is still to be read."""
    return RuntimeError(
        f"{name} cannot write here, because some elements of the input tensor and the written-to tensor refer to a "
        "single memory location. Clone the input."
    )


def check_writable(name: str, target: Layout) -> None:
    """Refuse a view whose elements repeat."""
    if target.size and any(n > 1 and not stride for n, stride in zip(target.shape, target.strides)):
        raise RuntimeError(f"{name} cannot write to an expanded tensor, whose elements repeat. Clone it.")

"""Convolutions, their gradients as operations in their own right, and upsampling.

Images are (batch, channels, ...) and filters are (features, channels per group, ...). The common arguments:

- `border_mode`: "valid", "full", "half" (half the filter on each side), "same" (the output has `ceil(n / stride)`
  positions), an integer, or for each axis an integer or a (before, after) pair of zeros to add.
- `subsample` is the stride, and `filter_dilation` the step between a filter's taps.
- `filter_flip=True` convolves; False cross-correlates, as PyTorch does.
- `input_shape` and `filter_shape` are optional, may hold None, and are checked. Speed does not depend on them.
- `unshared` filters are (features, output rows, output columns, channels per group, rows, columns).
"""

from collections.abc import Iterable

from symcl.graph.core import Variable
from symcl.graph.ops.views import extents
from symcl.tensor.conversion import as_tensor_variable
from symcl.tensor.nnet._arguments import BorderMode, Size, entries, fixed_sizes
from symcl.tensor.nnet._geometry import ConvGeometry, padding, read_border
from symcl.tensor.nnet.upsampling import bilinear_kernel_1D, bilinear_kernel_2D, bilinear_upsampling
from symcl.tensor.typing import IntLike, PartialShape, ShapeLike, TensorLike

__all__ = [
    "AbstractConv",
    "AbstractConv2d",
    "AbstractConv2d_gradInputs",
    "AbstractConv2d_gradWeights",
    "AbstractConv3d",
    "AbstractConv3d_gradInputs",
    "AbstractConv3d_gradWeights",
    "AbstractConv_gradInputs",
    "AbstractConv_gradWeights",
    "bilinear_kernel_1D",
    "bilinear_kernel_2D",
    "bilinear_upsampling",
    "causal_conv1d",
    "conv1d",
    "conv2d",
    "conv2d_grad_wrt_inputs",
    "conv2d_grad_wrt_weights",
    "conv3d",
    "conv3d_grad_wrt_inputs",
    "conv3d_grad_wrt_weights",
    "get_conv_output_shape",
    "separable_conv2d",
    "separable_conv3d",
]


class AbstractConv(ConvGeometry):
    """An N-d convolution, to be called on images and filters."""

    def __call__(self, img: TensorLike, kern: TensorLike) -> Variable:
        return self._output(img, kern)


class AbstractConv_gradInputs(ConvGeometry):
    """The transpose of an N-d convolution, to be called on filters, an output and the image's spatial extents."""

    def __call__(
        self, kern: TensorLike, topgrad: TensorLike, shape: ShapeLike, add_assert_shape: bool = True
    ) -> Variable:
        return self._image_gradient(kern, topgrad, shape)


class AbstractConv_gradWeights(ConvGeometry):
    """The filters' gradient in an N-d convolution, to be called on images, an output and the filters' extents."""

    def __call__(
        self, img: TensorLike, topgrad: TensorLike, shape: ShapeLike, add_assert_shape: bool = True
    ) -> Variable:
        return self._filter_gradient(img, topgrad, shape)


class _OfRank(ConvGeometry):
    """A `ConvGeometry` whose class fixes the number of spatial axes."""

    _rank: int

    def __init__(
        self,
        imshp: PartialShape | None = None,
        kshp: PartialShape | None = None,
        border_mode: BorderMode = "valid",
        subsample: ShapeLike | None = None,
        filter_flip: bool = True,
        filter_dilation: ShapeLike | None = None,
        num_groups: int = 1,
        unshared: bool = False,
    ) -> None:
        settings = border_mode, subsample, filter_flip, filter_dilation, num_groups, unshared
        super().__init__(self._rank, imshp, kshp, *settings)


class AbstractConv2d(_OfRank, AbstractConv):
    """`AbstractConv` in 2 dimensions."""

    _rank = 2


class AbstractConv2d_gradInputs(_OfRank, AbstractConv_gradInputs):
    """`AbstractConv_gradInputs` in 2 dimensions."""

    _rank = 2


class AbstractConv2d_gradWeights(_OfRank, AbstractConv_gradWeights):
    """`AbstractConv_gradWeights` in 2 dimensions."""

    _rank = 2


class AbstractConv3d(_OfRank, AbstractConv):
    """`AbstractConv` in 3 dimensions."""

    _rank = 3


class AbstractConv3d_gradInputs(_OfRank, AbstractConv_gradInputs):
    """`AbstractConv_gradInputs` in 3 dimensions."""

    _rank = 3


class AbstractConv3d_gradWeights(_OfRank, AbstractConv_gradWeights):
    """`AbstractConv_gradWeights` in 3 dimensions."""

    _rank = 3


def conv1d(
    input: TensorLike,
    filters: TensorLike,
    input_shape: PartialShape | None = None,
    filter_shape: PartialShape | None = None,
    border_mode: BorderMode = "valid",
    subsample: ShapeLike = 1,
    filter_flip: bool = True,
    filter_dilation: ShapeLike = 1,
    num_groups: int = 1,
) -> Variable:
    """Convolve (batch, channels, length) signals with (features, channels, length) filters."""
    return AbstractConv(1, input_shape, filter_shape, border_mode, subsample, filter_flip, filter_dilation, num_groups)(
        input, filters
    )


def causal_conv1d(
    input: TensorLike,
    filters: TensorLike,
    filter_shape: PartialShape | None = None,
    input_shape: PartialShape | None = None,
    subsample: int = 1,
    filter_flip: bool = True,
    filter_dilation: int = 1,
    num_groups: int = 1,
    unshared: bool = False,
) -> Variable:
    """`conv1d` padded at the front alone, so that no output depends on a later input."""
    if unshared:
        raise NotImplementedError("Unshared filters exist only for 2-d convolutions.")
    border = [((extents(as_tensor_variable(filters))[-1] - 1) * filter_dilation, 0)]
    return conv1d(
        input, filters, input_shape, filter_shape, border, subsample, filter_flip, filter_dilation, num_groups
    )


def conv2d(
    input: TensorLike,
    filters: TensorLike,
    input_shape: PartialShape | None = None,
    filter_shape: PartialShape | None = None,
    border_mode: BorderMode = "valid",
    subsample: ShapeLike = (1, 1),
    filter_flip: bool = True,
    filter_dilation: ShapeLike = (1, 1),
    num_groups: int = 1,
    unshared: bool = False,
) -> Variable:
    """Convolve (batch, channels, rows, columns) images with (features, channels, rows, columns) filters."""
    settings = border_mode, subsample, filter_flip, filter_dilation, num_groups, unshared
    return AbstractConv2d(input_shape, filter_shape, *settings)(input, filters)


def conv3d(
    input: TensorLike,
    filters: TensorLike,
    input_shape: PartialShape | None = None,
    filter_shape: PartialShape | None = None,
    border_mode: BorderMode = "valid",
    subsample: ShapeLike = (1, 1, 1),
    filter_flip: bool = True,
    filter_dilation: ShapeLike = (1, 1, 1),
    num_groups: int = 1,
) -> Variable:
    """Convolve (batch, channels, depth, rows, columns) volumes with filters of the same rank."""
    settings = border_mode, subsample, filter_flip, filter_dilation, num_groups
    return AbstractConv3d(input_shape, filter_shape, *settings)(input, filters)


def _spatial(shape: PartialShape, ndim: int, rank: int, name: str) -> list[IntLike]:
    found = entries(shape, ndim, name)[-rank:]
    if any(extent is None for extent in found):
        raise ValueError(f"The last {rank} entries of {name} set the result's shape and cannot be None: got {shape!r}.")
    return found


def conv2d_grad_wrt_inputs(
    output_grad: TensorLike,
    filters: TensorLike,
    input_shape: PartialShape,
    filter_shape: PartialShape | None = None,
    border_mode: BorderMode = "valid",
    subsample: ShapeLike = (1, 1),
    filter_flip: bool = True,
    filter_dilation: ShapeLike = (1, 1),
    num_groups: int = 1,
    unshared: bool = False,
) -> Variable:
    """The gradient of `conv2d` for images of `input_shape`: the transposed convolution."""
    settings = border_mode, subsample, filter_flip, filter_dilation, num_groups, unshared
    shape = _spatial(input_shape, 4, 2, "input_shape")
    return AbstractConv2d_gradInputs(input_shape, filter_shape, *settings)(filters, output_grad, shape)


def conv2d_grad_wrt_weights(
    input: TensorLike,
    output_grad: TensorLike,
    filter_shape: PartialShape,
    input_shape: PartialShape | None = None,
    border_mode: BorderMode = "valid",
    subsample: ShapeLike = (1, 1),
    filter_flip: bool = True,
    filter_dilation: ShapeLike = (1, 1),
    num_groups: int = 1,
    unshared: bool = False,
) -> Variable:
    """The gradient of `conv2d` for filters of `filter_shape`."""
    settings = border_mode, subsample, filter_flip, filter_dilation, num_groups, unshared
    shape = _spatial(filter_shape, 6 if unshared else 4, 2, "filter_shape")
    return AbstractConv2d_gradWeights(input_shape, filter_shape, *settings)(input, output_grad, shape)


def separable_conv2d(
    input: TensorLike,
    depthwise_filters: TensorLike,
    pointwise_filters: TensorLike,
    num_channels: int,
    input_shape: PartialShape | None = None,
    depthwise_filter_shape: PartialShape | None = None,
    pointwise_filter_shape: PartialShape | None = None,
    border_mode: BorderMode = "valid",
    subsample: ShapeLike = (1, 1),
    filter_flip: bool = True,
    filter_dilation: ShapeLike = (1, 1),
) -> Variable:
    """A `conv2d` of each of the `num_channels` channels alone, then one with filters of extent 1 that mixes them."""
    settings = border_mode, subsample, filter_flip, filter_dilation, num_channels
    apart = conv2d(input, depthwise_filters, input_shape, depthwise_filter_shape, *settings)
    return conv2d(apart, pointwise_filters, None, pointwise_filter_shape, filter_flip=filter_flip)


def conv3d_grad_wrt_inputs(
    output_grad: TensorLike,
    filters: TensorLike,
    input_shape: PartialShape,
    filter_shape: PartialShape | None = None,
    border_mode: BorderMode = "valid",
    subsample: ShapeLike = (1, 1, 1),
    filter_flip: bool = True,
    filter_dilation: ShapeLike = (1, 1, 1),
    num_groups: int = 1,
) -> Variable:
    """The gradient of `conv3d` for images of `input_shape`: the transposed convolution."""
    settings = border_mode, subsample, filter_flip, filter_dilation, num_groups
    shape = _spatial(input_shape, 5, 3, "input_shape")
    return AbstractConv3d_gradInputs(input_shape, filter_shape, *settings)(filters, output_grad, shape)


def conv3d_grad_wrt_weights(
    input: TensorLike,
    output_grad: TensorLike,
    filter_shape: PartialShape,
    input_shape: PartialShape | None = None,
    border_mode: BorderMode = "valid",
    subsample: ShapeLike = (1, 1, 1),
    filter_flip: bool = True,
    filter_dilation: ShapeLike = (1, 1, 1),
    num_groups: int = 1,
) -> Variable:
    """The gradient of `conv3d` for filters of `filter_shape`."""
    settings = border_mode, subsample, filter_flip, filter_dilation, num_groups
    shape = _spatial(filter_shape, 5, 3, "filter_shape")
    return AbstractConv3d_gradWeights(input_shape, filter_shape, *settings)(input, output_grad, shape)


def separable_conv3d(
    input: TensorLike,
    depthwise_filters: TensorLike,
    pointwise_filters: TensorLike,
    num_channels: int,
    input_shape: PartialShape | None = None,
    depthwise_filter_shape: PartialShape | None = None,
    pointwise_filter_shape: PartialShape | None = None,
    border_mode: BorderMode = "valid",
    subsample: ShapeLike = (1, 1, 1),
    filter_flip: bool = True,
    filter_dilation: ShapeLike = (1, 1, 1),
) -> Variable:
    """A `conv3d` of each of the `num_channels` channels alone, then one with filters of extent 1 that mixes them."""
    settings = border_mode, subsample, filter_flip, filter_dilation, num_channels
    apart = conv3d(input, depthwise_filters, input_shape, depthwise_filter_shape, *settings)
    return conv3d(apart, pointwise_filters, None, pointwise_filter_shape, filter_flip=filter_flip)


def get_conv_output_shape(
    image_shape: Iterable[Size | None],
    kernel_shape: Iterable[Size | None],
    border_mode: BorderMode,
    subsample: ShapeLike,
    filter_dilation: ShapeLike | None = None,
) -> tuple[Size | None, ...]:
    """The shape of a convolution's output, with None where it depends on an extent that is None."""
    image_shape, kernel_shape = list(image_shape), list(kernel_shape)
    rank = len(image_shape) - 2
    strides = fixed_sizes(subsample, rank, "subsample")
    dilations = fixed_sizes(1 if filter_dilation is None else filter_dilation, rank, "filter_dilation")
    shape = [image_shape[0], kernel_shape[0]]
    for n, k, border, stride, dilation in zip(
        image_shape[2:], kernel_shape[-rank:], read_border(border_mode, rank), strides, dilations
    ):
        if n is None or k is None:
            shape.append(None)
        else:
            span = (k - 1) * dilation + 1
            before, after = padding(border, n, span, stride)
            shape.append((n + (before + after) - span) // stride + 1)
    return tuple(shape)

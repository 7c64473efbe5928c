"""The two convolutions whose signatures in `nnet` differ from those in `abstract_conv`."""

from symcl.graph.core import Variable
from symcl.tensor.nnet import abstract_conv
from symcl.tensor.nnet._arguments import BorderMode
from symcl.tensor.nnet.conv import refuse_unknown
from symcl.tensor.typing import PartialShape, ShapeLike, TensorLike


def conv2d(
    input: TensorLike,
    filters: TensorLike,
    input_shape: PartialShape | None = None,
    filter_shape: PartialShape | None = None,
    border_mode: BorderMode = "valid",
    subsample: ShapeLike = (1, 1),
    filter_flip: bool = True,
    image_shape: PartialShape | None = None,
    filter_dilation: ShapeLike = (1, 1),
    num_groups: int = 1,
    unshared: bool = False,
    **kwargs: object,
) -> Variable:
    """Convolve (batch, channels, rows, columns) images with (features, channels per group, rows, columns) filters.

    `border_mode` is "valid", "full", "half", "same", an integer, or for each axis an integer or a (before, after)
    pair. `subsample` is the stride. `filter_flip=False` cross-correlates, as PyTorch does. `input_shape` (formerly
    `image_shape`) and `filter_shape` are optional, may hold None, and are checked.
    """
    refuse_unknown(kwargs)
    if image_shape is not None and input_shape is not None:
        raise ValueError("image_shape is the old name of input_shape. Give only one of them.")
    shape = image_shape if input_shape is None else input_shape
    settings = border_mode, subsample, filter_flip, filter_dilation, num_groups, unshared
    return abstract_conv.conv2d(input, filters, shape, filter_shape, *settings)


def conv2d_transpose(
    input: TensorLike,
    filters: TensorLike,
    output_shape: PartialShape,
    filter_shape: PartialShape | None = None,
    border_mode: BorderMode = "valid",
    input_dilation: ShapeLike = (1, 1),
    filter_flip: bool = True,
    filter_dilation: ShapeLike = (1, 1),
    num_groups: int = 1,
    unshared: bool = False,
) -> Variable:
    """The transpose of the `conv2d` that takes images of `output_shape` to `input`, with stride `input_dilation`.

    The filters are (input channels, output channels per group, rows, columns).
    """
    settings = border_mode, input_dilation, filter_flip, filter_dilation, num_groups, unshared
    return abstract_conv.conv2d_grad_wrt_inputs(input, filters, output_shape, filter_shape, *settings)

"""Convolution of images that have no channels."""

from symcl.graph.core import Variable
from symcl.graph.ops.views import dimshuffle
from symcl.tensor.conversion import as_tensor_variable
from symcl.tensor.nnet import conv
from symcl.tensor.nnet._arguments import BorderMode, with_shape
from symcl.tensor.typing import PartialShape, ShapeLike, TensorLike

__all__ = ["conv2d"]


def conv2d(
    input: TensorLike,
    filters: TensorLike,
    image_shape: PartialShape | None = None,
    filter_shape: PartialShape | None = None,
    border_mode: BorderMode = "valid",
    subsample: ShapeLike = (1, 1),
    **kargs: object,
) -> Variable:
    """Convolve an image, or each of a stack, with a filter, or each of a stack.

    The result is (images, filters, rows, columns), without the axis of an argument that is no stack.
    """
    x, w = as_tensor_variable(input), as_tensor_variable(filters)
    if not {x.ndim, w.ndim} <= {2, 3}:
        raise TypeError(f"Images and filters must have 2 or 3 axes, but have {x.ndim} and {w.ndim}. See nnet.conv2d.")
    order: dict[int, list[int | str]] = {2: ["x", "x", 0, 1], 3: [0, "x", 1, 2]}
    images = dimshuffle(with_shape(x, image_shape, "image_shape"), order[x.ndim])
    bank = dimshuffle(with_shape(w, filter_shape, "filter_shape"), order[w.ndim])
    result = conv.conv2d(images, bank, None, None, border_mode, subsample, **kargs)
    return dimshuffle(result, [0] * (x.ndim == 3) + [1] * (w.ndim == 3) + [2, 3])

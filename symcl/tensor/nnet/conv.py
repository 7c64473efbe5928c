"""The older signature of `conv2d`."""

from collections.abc import Mapping

from symcl.graph.core import Variable
from symcl.tensor.nnet import abstract_conv
from symcl.tensor.nnet._arguments import BorderMode
from symcl.tensor.typing import PartialShape, ShapeLike, TensorLike

__all__ = ["conv2d"]

_TUNING_HINTS = ("unroll_batch", "unroll_kern", "unroll_patch", "openmp", "verbose", "version", "direction_hint")


def refuse_unknown(keywords: Mapping[str, object]) -> None:
    """Accept Theano's hints to its C code, which change no result, and nothing else."""
    if unknown := [name for name in keywords if name not in _TUNING_HINTS]:
        raise TypeError(
            f"conv2d has no argument {unknown[0]!r}. The stride is `subsample`, the padding is `border_mode`, and "
            "nnet.conv2d also takes `filter_flip`, `filter_dilation` and `num_groups`."
        )


def conv2d(
    input: TensorLike,
    filters: TensorLike,
    image_shape: PartialShape | None = None,
    filter_shape: PartialShape | None = None,
    border_mode: BorderMode = "valid",
    subsample: ShapeLike = (1, 1),
    **kargs: object,
) -> Variable:
    """`nnet.conv2d` with flipped filters."""
    refuse_unknown(kargs)
    return abstract_conv.conv2d(input, filters, image_shape, filter_shape, border_mode, subsample)

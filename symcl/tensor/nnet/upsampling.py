"""Upsampling of images. Both methods are views and elementwise arithmetic, so their gradients need no scatter."""

from collections.abc import Sequence

from symcl.configuration import config
from symcl.graph.constants import as_size
from symcl.graph.core import Array, Variable
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.slicing import take_slices
from symcl.graph.ops.views import Concatenate, Iota, broadcast, extents, pad_right, reshape, restore_axes
from symcl.tensor.conversion import as_tensor_variable, widened
from symcl.tensor.nnet._arguments import Size, as_floats, check_rank, entries, sizes
from symcl.tensor.typing import IntLike, ShapeLike, TensorLike


def nearest_upsampling(input: TensorLike, ratio: ShapeLike) -> Variable:
    """Repeat each element of (batch, channels, ...) `ratio` times along every spatial axis, or by a ratio for each."""
    x = as_tensor_variable(input)
    if x.ndim < 3:
        raise TypeError(f"Upsampling needs the axes (batch, channels, ...), but got {x.ndim} axes.")
    leading, pairs = extents(x)[:2], list(zip(extents(x)[2:], sizes(ratio, x.ndim - 2, "ratio")))
    repeated = broadcast(restore_axes(x, range(3, 2 * x.ndim - 2, 2)), [*leading, *(n for pair in pairs for n in pair)])
    return reshape(repeated, [*leading, *(n * times for n, times in pairs)])


def _interpolated(x: Variable, axis: int, times: Size, step: Size) -> Variable:
    """Output `j` is the value at position `(j * step - (times - 1) // 2) / times`, with the edges continued."""
    before, shape = [slice(None)] * axis, extents(x)
    left = restore_axes(Concatenate(axis)(take_slices(x, [*before, slice(1)]), x), [axis + 1])
    right = restore_axes(Concatenate(axis)(x, take_slices(x, [*before, slice(-1, None)])), [axis + 1])
    share = pad_right(cast(Iota()(as_size(times)), x.dtype) / cast(as_size(times), x.dtype), x.ndim - axis)
    # A weight of zero would turn an infinite neighbour into NaN.
    mixed = elementwise("switch", elementwise("eq", share, 0), left, left * (1 - share) + right * share)
    fine = reshape(mixed, [*shape[:axis], (shape[axis] + 1) * times, *shape[axis + 1 :]])
    start = times - (times - 1) // 2
    return take_slices(fine, [*before, slice(start, start + shape[axis] * times, step)])


def bilinear_upsampling(
    input: TensorLike,
    ratio: ShapeLike | None = None,
    frac_ratio: Sequence[ShapeLike] | Variable | Array | None = None,
    batch_size: IntLike | None = None,
    num_input_channels: IntLike | None = None,
    use_1D_kernel: bool = True,
) -> Variable:
    """Enlarge (batch, channels, rows, columns) images by linear interpolation.

    Give an integer `ratio`, or `frac_ratio` as (numerator, denominator) or one such pair for each axis. The input's
    pixels lie `(ratio - 1) // 2` places into their blocks, as in Theano. The other arguments have no effect.
    """
    if (ratio is None) == (frac_ratio is None):
        raise ValueError("Give exactly one of ratio and frac_ratio.")
    stored = check_rank(as_floats(input)[0], 4, "The input of bilinear_upsampling")
    if ratio is not None:
        fractions = [[times, 1] for times in sizes(ratio, 2, "ratio")]
    else:
        parts = entries(frac_ratio, 2, "frac_ratio")
        fractions = [
            sizes(part, 2, "frac_ratio") for part in (parts if isinstance(parts[0], Sequence) else [parts] * 2)
        ]
    x = widened(stored)
    for axis, (times, step) in enumerate(fractions, start=2):
        x = _interpolated(x, axis, times, step)
    return cast(x, stored.dtype)


def bilinear_kernel_1D(ratio: ShapeLike, normalize: bool = True) -> Variable:
    """The triangle 1, 2, ..., `ratio`, ..., 2, 1, divided by `ratio` if `normalize` is set."""
    peak = as_size(sizes(ratio, 1, "ratio")[0])
    triangle = cast(peak - abs(Iota()(2 * peak - 1) - (peak - 1)), config.floatX)
    return triangle / cast(peak, config.floatX) if normalize else triangle


def bilinear_kernel_2D(ratio: ShapeLike, normalize: bool = True) -> Variable:
    """The outer product of two `bilinear_kernel_1D`. `ratio` may be a pair."""
    rows, columns = (bilinear_kernel_1D(times, normalize) for times in sizes(ratio, 2, "ratio"))
    return pad_right(rows, 2) * columns

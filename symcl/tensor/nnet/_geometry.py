"""The settings of a convolution, and the three arrays that they relate."""

from collections.abc import Sequence

from symcl.graph.constants import as_size
from symcl.graph.core import Variable
from symcl.graph.ops.contractions import Contraction, Convolution
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.slicing import take_slices, write_slices
from symcl.graph.ops.views import broadcast, extents, rebroadcast, reshape
from symcl.graph.ops.windows import OverlapAdd, Windows
from symcl.tensor.nnet._arguments import (
    BorderMode,
    Size,
    as_floats,
    check_rank,
    coefficient,
    entries,
    fixed_sizes,
    sizes,
    with_shape,
)
from symcl.tensor.typing import PartialShape, ShapeLike, TensorLike

NAMED_BORDERS = ("valid", "full", "half", "same")


def read_border(border_mode: BorderMode, rank: int) -> list[str | tuple[Size, ...]]:
    """For each axis, a mode's name or the padding before and after."""
    if not isinstance(border_mode, str):
        return [tuple(sizes(entry, 2, "border_mode", 0)) for entry in entries(border_mode, rank, "border_mode")]
    if border_mode not in NAMED_BORDERS:
        raise ValueError(
            f"border_mode must be one of {', '.join(NAMED_BORDERS)}, an integer, or an integer or pair for each axis, "
            f"but got {border_mode!r}."
        )
    return [border_mode] * rank


def padding(border: str | tuple[Size, ...], extent: Size, span: Size, stride: int) -> tuple[Size, Size]:
    """The zeros before and after one axis, for a filter that spans `span` positions."""
    if not isinstance(border, str):
        return border[0], border[1]
    if border == "valid":
        return 0, 0
    if border == "full":
        return span - 1, span - 1
    if border == "half":
        return span // 2, span // 2
    total = span - 1 if stride == 1 else span - 1 - (extent - 1) % stride
    total = max(total, 0) if isinstance(total, int) else elementwise("maximum", total, 0)
    return total // 2, total - total // 2


class ConvGeometry:
    """A convolution's checked settings. Each of its methods gives one of the three arrays from the other two."""

    def __init__(
        self,
        convdim: int,
        imshp: PartialShape | None = None,
        kshp: PartialShape | None = None,
        border_mode: BorderMode = "valid",
        subsample: ShapeLike | None = None,
        filter_flip: bool = True,
        filter_dilation: ShapeLike | None = None,
        num_groups: int = 1,
        unshared: bool = False,
    ) -> None:
        if unshared and convdim != 2:
            raise NotImplementedError("Unshared filters exist only for 2-d convolutions.")
        self.convdim, self.imshp, self.kshp, self.border_mode = convdim, imshp, kshp, border_mode
        self.subsample = fixed_sizes(1 if subsample is None else subsample, convdim, "subsample")
        self.filter_dilation = fixed_sizes(
            1 if filter_dilation is None else filter_dilation, convdim, "filter_dilation"
        )
        (self.num_groups,) = fixed_sizes(num_groups, 1, "num_groups")
        self.filter_flip, self.unshared = bool(filter_flip), bool(unshared)
        self._borders = read_border(border_mode, convdim)

    def _image(self, x: Variable) -> Variable:
        return with_shape(check_rank(x, self.convdim + 2, "The input of this convolution"), self.imshp, "input_shape")

    def _filters(self, x: Variable) -> Variable:
        ndim = 6 if self.unshared else self.convdim + 2
        return with_shape(check_rank(x, ndim, "The filter bank of this convolution"), self.kshp, "filter_shape")

    def _flipped(self, filters: Variable) -> Variable:
        kept = [slice(None)] * (filters.ndim - self.convdim)
        return take_slices(filters, kept + [slice(None, None, -1)] * self.convdim) if self.filter_flip else filters

    def _spans(self, window: Sequence[Size]) -> list[Size]:
        return [k if d == 1 else (k - 1) * d + 1 for k, d in zip(window, self.filter_dilation)]

    def _padding(self, image: Sequence[Size], window: Sequence[Size]) -> list[tuple[Size, Size]]:
        return [padding(*axis) for axis in zip(self._borders, image, self._spans(window), self.subsample)]

    def _apply(self, result: str, a: Variable, b: Variable, image: Sequence[Size], window: Sequence[Size]) -> Variable:
        wanted = {"output": [], "image": image, "filters": window}[result]
        operands = [*(side for pair in self._padding(image, window) for side in pair), *wanted]
        return Convolution(result, self.subsample, self.filter_dilation, self.num_groups)(a, b, *map(as_size, operands))

    def _output(self, image: TensorLike, filters: TensorLike) -> Variable:
        x, w = as_floats(image, filters)
        x, w = self._image(x), self._flipped(self._filters(w))
        window = extents(w)[-self.convdim :]
        if self.unshared:
            y = Contraction(_PATCHES, _FILTERS, _OUTPUT)(self._patches(x, window), self._grouped(w, 0))
            y = _merged(y, 1)
        else:
            y = self._apply("output", x, w, extents(x)[2:], window)
        return rebroadcast(y, (x.broadcastable[0], w.broadcastable[0]) + (False,) * self.convdim)

    def _image_gradient(self, filters: TensorLike, grad_output: TensorLike, shape: ShapeLike) -> Variable:
        w, g = as_floats(filters, grad_output)
        w, g = self._flipped(self._filters(w)), check_rank(g, self.convdim + 2, "The output's gradient")
        image, window = sizes(shape, self.convdim, "The image's extents", 0), extents(w)[-self.convdim :]
        if not self.unshared:
            return self._image(self._apply("image", w, g, image, window))
        patches = _merged(Contraction(_OUTPUT, _FILTERS, _PATCHES)(self._grouped(g, 1), self._grouped(w, 0)), 1)
        empty = broadcast(coefficient(0, g), [*extents(patches)[:4], *self._spans(window)])
        spread = write_slices(empty, self._taps(), patches)
        return self._image(OverlapAdd(2)(spread, *self._window_operands(image, window), *map(as_size, image)))

    def _filter_gradient(self, image: TensorLike, grad_output: TensorLike, shape: ShapeLike) -> Variable:
        x, g = as_floats(image, grad_output)
        x, g = self._image(x), check_rank(g, self.convdim + 2, "The output's gradient")
        window = sizes(shape, self.convdim, "The filters' extents")
        if self.unshared:
            w = _merged(Contraction(_PATCHES, _OUTPUT, _FILTERS)(self._patches(x, window), self._grouped(g, 1)), 0)
        else:
            w = self._apply("filters", x, g, extents(x)[2:], window)
        return self._filters(self._flipped(w))

    # Unshared filters make a batched matmul with the image's patches.

    def _grouped(self, x: Variable, axis: int) -> Variable:
        shape = extents(x)
        return reshape(x, [*shape[:axis], self.num_groups, shape[axis] // self.num_groups, *shape[axis + 1 :]])

    def _taps(self) -> list[slice]:
        return [slice(None)] * 4 + [slice(None, None, step) for step in self.filter_dilation]

    def _window_operands(self, image: Sequence[Size], window: Sequence[Size]) -> list[Variable]:
        axes = zip(image, self._spans(window), self.subsample, self._padding(image, window))
        parts = [(span, step, low, (n + low + high - span) // step + 1) for n, span, step, (low, high) in axes]
        return [as_size(part) for axis in parts for part in axis]

    def _patches(self, x: Variable, window: Sequence[Size]) -> Variable:
        return self._grouped(
            take_slices(Windows(2, 0)(x, *self._window_operands(extents(x)[2:], window)), self._taps()), 1
        )


def _merged(x: Variable, axis: int) -> Variable:
    shape = extents(x)
    return reshape(x, [*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]])


# Labels: batch, group, channel, feature, the output's row and column, the filter's row and column.
_PATCHES, _FILTERS, _OUTPUT = (tuple(map("bgcfyxij".index, axes)) for axes in ("bgcyxij", "gfyxcij", "bgfyx"))

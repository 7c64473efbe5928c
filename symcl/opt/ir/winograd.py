"""The anchors for the transforms of Winograd convolutions."""

from collections.abc import Callable
from dataclasses import dataclass

from symcl.graph.shapes.integers import Integer, Shape, product
from symcl.opt.ir.anchors import Anchor, EpilogueHook
from symcl.opt.ir.tensors import Tensor, axes_of
from symcl.opt.ir.values import Value
from symcl.opt.target import Target

_MOST_EPILOGUE_VALUES = 128  # since an epilogue is written out for each element of a tile


@dataclass(eq=False, repr=False)
class Transform(Anchor):
    """A tile transform: at each position of `space`, several elements that share their loads and their arithmetic."""

    space: Shape
    parts: list[tuple[tuple[Integer, ...], Value]]  # each element's position and formula, in the space's indices
    waits_for: Tensor | None = None  # something to compute first, so that this one takes its memory late

    is_rearrangement = True

    @property
    def bodies(self) -> tuple[Value, ...]:
        return tuple(body for _, body in self.parts)

    def rewrite(self, function: Callable[[Value], Value]) -> None:
        self.parts = [(position, function(body)) for position, body in self.parts]

    @property
    def loop_indices(self) -> tuple[Integer, ...]:
        return axes_of(self.space)

    @property
    def sources(self) -> list[Tensor]:
        return [*super().sources, *filter(None, [self.waits_for])]

    @property
    def pointwise_iterations(self) -> Integer:
        return product(self.space)


@dataclass(eq=False, repr=False)
class OutputTransform(Transform):
    """Winograd's output transform, whose parts make up one tile of the result, so that it takes an epilogue.

    `space` counts the tiles along each axis, and the last ones may stick out. The parts come in row-major order.
    """

    is_rearrangement = False

    @property
    def m_axes(self) -> tuple[int, ...]:
        """All axes but the innermost in memory."""
        return (self.order or ())[:-1]

    @property
    def n_axes(self) -> tuple[int, ...]:
        """The innermost axis in memory."""
        return (self.order or ())[-1:]

    def epilogue_hook(self, target: Target) -> EpilogueHook:
        return EpilogueHook(
            self.m_axes,
            self.n_axes,
            _MOST_EPILOGUE_VALUES,
            overruns_edges=True,
            needs_contiguous_loads=True,
            needs_contiguous_stores=True,
            takes_reductions=True,
        )

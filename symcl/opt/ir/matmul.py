"""The matmul anchor."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from symcl.graph.shapes.integers import Integer, Shape, index, product
from symcl.opt.ir.anchors import Anchor, EpilogueHook
from symcl.opt.ir.tensors import Tensor, reduction_axes
from symcl.opt.ir.values import Read, Value
from symcl.opt.target import Target


@dataclass(eq=False, repr=False)
class Matmul(Anchor):
    """A batched matmul over index maps: each element is the sum of `left * right` over `reduction_shape`, its K.

    `batch_axes`, `m_axes` and `n_axes` divide up the axes. `left` does not vary along N, nor `right` along M.
    A CPU takes `panel_width` columns at a time. With `is_packed`, `right` reads a copy in panels, in terms of the two
    indices from `panel_axes`.
    """

    reduction_shape: Shape
    left: Value
    right: Value
    batch_axes: tuple[int, ...]
    m_axes: tuple[int, ...]
    n_axes: tuple[int, ...]
    panel_width: int = 0
    is_packed: bool = False

    uses_matrix_instructions = True
    reduction_label = "K ="

    @property
    def reduced_extents(self) -> Shape:
        return self.reduction_shape

    @property
    def bodies(self) -> tuple[Value, ...]:
        return (self.left, self.right)

    def rewrite(self, function: Callable[[Value], Value]) -> None:
        self.left, self.right = function(self.left), function(self.right)

    @property
    def loop_indices(self) -> tuple[Integer, ...]:
        panels = panel_axes(self.right.tensor.shape) if self.is_packed and isinstance(self.right, Read) else ()
        return self.axes + reduction_axes(self.reduction_shape) + panels

    @property
    def iterations(self) -> Integer:
        return self.size * product(self.reduction_shape)

    @property
    def unshifted_sources(self) -> Sequence[Tensor]:
        return self.sources

    def epilogue_hook(self, target: Target) -> EpilogueHook:
        if not target.heuristics.packs_matmuls:  # a tiled matmul is slow enough to hide scattered stores
            return EpilogueHook(self.m_axes, self.n_axes, needs_contiguous_loads=True, takes_reductions=True)
        innermost = [axis for axis in self.order or range(len(self.shape)) if self.shape[axis] != 1][-1]
        is_in_order = innermost not in self.m_axes
        return EpilogueHook(self.m_axes, self.n_axes, is_in_memory_order=is_in_order, takes_reductions=True)

    def extents(self, axes: Iterable[int]) -> Shape:
        """The extents of the batch, M or N axes."""
        return tuple(self.shape[axis] for axis in axes)


def panel_axes(packed: Shape) -> tuple[Integer, Integer]:
    """The indices of a panel and of a column in it, for a packed operand of shape (panels, ..., columns)."""
    return index("panel", packed[0]), index("column", packed[-1])

"""The interface between the scheduler and the kinds of kernel that are not plain loop nests.

A kind of kernel is a subclass of `Anchor`, with a generator marked `@generates` in `symcl.codegen`. Layout, fusion,
memory planning and the reports ask the anchor, and never test its class.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from symcl.graph.shapes.integers import Integer, Shape
from symcl.opt.ir.tensors import Tensor
from symcl.opt.target import Target


class EpilogueHook(NamedTuple):
    """An anchor's constraints on its epilogue: the pointwise work that takes its results tile by tile."""

    m_axes: tuple[int, ...]  # down a tile
    n_axes: tuple[int, ...]  # across a tile
    most_values: int | None = None  # of an epilogue, if it must be smaller than any other kernel
    overruns_edges: bool = False  # the epilogue is also evaluated past the edge of the array
    is_in_memory_order: bool = True  # otherwise an epilogue would not pay
    needs_contiguous_loads: bool = False  # along `n_axes`, in any large array
    needs_contiguous_stores: bool = False
    takes_reductions: bool = False  # over exactly `m_axes`; its generator then emits `Group.reduction_epilogue`


@dataclass(eq=False, repr=False)
class Anchor(Tensor):
    """A tensor that needs a kernel of its own kind."""

    inlines_operands: ClassVar[bool] = False  # otherwise whatever its formulas read is materialised
    uses_matrix_instructions: ClassVar[bool] = False  # where the device has them
    is_rearrangement: ClassVar[bool] = False  # reports show it as laying out data for the operation that it serves
    reduction_label: ClassVar[str] = "reduced over"  # in reports, before `reduced_extents`

    @property
    def reduced_extents(self) -> Shape:
        """The extents that its kernel reduces over, for reports."""
        return ()

    def epilogue_hook(self, target: Target) -> EpilogueHook | None:
        """What can be fused after it, if anything."""
        return None

    def replace_arrays(self, holder: Callable[[Tensor], Tensor]) -> None:
        """Replace each whole row-major array that its kernel indexes by the tensor that holds it in memory."""

    @property
    def unshifted_sources(self) -> Sequence[Tensor]:
        """The sources that must start their buffers, because an offset would slow its inner loop."""
        return ()

    @property
    def pointwise_iterations(self) -> Integer:
        """How often its formulas are evaluated, where its kernel's own count of flops leaves them out."""
        return 0

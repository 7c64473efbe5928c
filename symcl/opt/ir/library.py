"""The anchors of library kernels: fixed algorithms over whole row-major arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from symcl.graph.shapes.integers import Integer
from symcl.opt.ir.anchors import Anchor
from symcl.opt.ir.tensors import Tensor

ScanFunction: TypeAlias = Literal["add", "mul", "recurrence"]


@dataclass(eq=False, repr=False)
class LibraryCall(Anchor):
    """The result of a library kernel, whose body runs once for each of `items`. Subclasses name its inputs."""

    arrays: dict[str, Tensor]
    sizes: dict[str, Integer]
    items: Integer

    @property
    def sources(self) -> list[Tensor]:
        return list(dict.fromkeys(self.arrays.values()))

    def replace_arrays(self, holder: Callable[[Tensor], Tensor]) -> None:
        self.arrays = {name: holder(array) for name, array in self.arrays.items()}


class SortRuns(LibraryCall):
    """The stable sorting order within each `run` of `keys`, in lines of `length`. An item is a key."""


class MergeRuns(LibraryCall):
    """The sorting `order` of `keys` with each two neighbouring sorted stretches of `run` merged. An item is a key."""


@dataclass(eq=False, repr=False)
class BinarySearch(LibraryCall):
    """A binary search: where each of `values` belongs among `length` sorted `keys`. An item is a value."""

    side: str


class SegmentSum(LibraryCall):
    """A segment sum: for each segment of `order`, which `starts` bound, the sum of the rows of `values` that it names.

    The rows have `inner` columns, and an item is one column of one sum.
    """


@dataclass(eq=False, repr=False)
class PrefixScan(LibraryCall):
    """A sequential scan of `x`, of shape (lines, `length`, `inner`, words). An item is one of a line's `runs` of `run`.

    With `carries`, each run starts from the total of those before it. A recurrence also takes a `scale`. Between the
    kernels of a long line, a total of floats has two words: a sum with its rounding error, or a product's mantissa with
    its exponent, since a run may overflow where no prefix does.
    """

    function: ScanFunction
    only_totals: bool  # it stores the total of each run, rather than that after each element
    input_words: int
    result_words: int

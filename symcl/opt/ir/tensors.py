"""Tensors with bound shapes, each defined by a formula for one element. Lowering makes them; fusion groups them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from symcl.graph.core import Apply, Array
from symcl.graph.shapes.integers import Integer, Shape, index, product, recombine, total
from symcl.graph.traversal import postorder
from symcl.opt.ir.values import Choose, IndexValue, Read, Value, reads
from symcl.opt.target import Target

if TYPE_CHECKING:
    from symcl.opt.ir.reducers import Reducer


@dataclass(frozen=True)
class Setting:
    """Everything apart from the graph that decides which kernels are generated."""

    target: Target
    estimate: Callable[[Integer], int]  # a typical value of a size; it may guide speed but not results
    excluding: frozenset[str] = frozenset()


@lru_cache(maxsize=4096)
def axes_of(shape: Shape, prefix: str = "i") -> tuple[Integer, ...]:
    """A loop index for each axis. Axes of extent 1 get 0 and no name, so they never make two spaces differ."""
    numbers = iter(range(len(shape)))
    return tuple(0 if extent == 1 else index(f"{prefix}{next(numbers)}", extent) for extent in shape)


def reduction_axes(depth: Shape) -> tuple[Integer, ...]:
    """The loop indices of the axes that are summed or otherwise reduced away."""
    return axes_of(depth, "r")


@dataclass(eq=False, repr=False)
class Tensor:
    """An array whose extents are all positive, or else all of whose readers are empty too."""

    shape: Shape
    dtype: str
    order: tuple[int, ...] | None = field(default=None, kw_only=True)  # axes from outermost in memory; set by layout
    materialised: bool = field(default=False, kw_only=True)  # must exist in memory
    offset: Integer = field(default=0, kw_only=True)  # where it starts in its buffer: a loop's current row
    node: Apply | None = field(default=None, kw_only=True)  # what it was lowered from
    _sources: tuple[tuple[Value, ...], list[Tensor]] = field(default=((), []), init=False)

    @property
    def axes(self) -> tuple[Integer, ...]:
        """The indices that its formula is written in."""
        return axes_of(self.shape)

    @property
    def size(self) -> Integer:
        """The number of elements."""
        return product(self.shape)

    @property
    def nbytes(self) -> Integer:
        """The number of bytes."""
        return self.size * np.dtype(self.dtype).itemsize

    @property
    def bodies(self) -> tuple[Value, ...]:
        """Its formulas."""
        return ()

    @property
    def sources(self) -> list[Tensor]:
        """The tensors that it reads."""
        if self._sources[0] != (bodies := self.bodies):  # passes replace formulas, but ask far more often
            self._sources = bodies, list(dict.fromkeys(read.tensor for read in reads(bodies)))
        return self._sources[1].copy()

    def stride(self, axis: int) -> Integer:
        """How many elements apart two neighbours along the axis lie."""
        order = self.order or tuple(range(len(self.shape)))
        return product(self.shape[inner] for inner in order[order.index(axis) + 1 :])

    def address(self, position: Sequence[Integer]) -> Integer:
        """Where an element lies, counted from the tensor's start."""
        return _address(self.shape, self.order, tuple(position))


@lru_cache(maxsize=16384)
def _address(shape: Shape, order: tuple[int, ...] | None, position: tuple[Integer, ...]) -> Integer:
    terms: list[Integer] = []
    stride: Integer = 1
    for axis in reversed(order or range(len(shape))):
        terms.append(position[axis] * stride)
        stride = stride * shape[axis]
    return recombine(total(terms))


@dataclass(eq=False, repr=False)
class Source(Tensor):
    """An input or a constant, row-major."""

    data: Array | None = None
    by_value: bool = False  # a scalar that kernels get as an argument


@dataclass(eq=False, repr=False)
class Map(Tensor):
    """Each element is `body`."""

    body: Value
    wanted_order: tuple[int, ...] | None = None  # marks a copy that layout keeps only if the source does not suit
    spared_by: Tensor | None = None  # another such copy; if its source suits, this one is not kept either

    @property
    def bodies(self) -> tuple[Value, ...]:
        return (self.body,)


@dataclass(eq=False, repr=False)
class Reduction(Tensor):
    """Each element is a result of the reducer over `body` at every position of `depth`."""

    depth: Shape
    body: Value
    reducer: Reducer
    result: int = 0
    unrolled: bool = False  # short enough to write out, and then fused like a Map

    @property
    def bodies(self) -> tuple[Value, ...]:
        return (self.body,)


@dataclass(eq=False, repr=False)
class Matmul(Tensor):
    """Each element is the sum of `left * right` over `depth`.

    `batch`, `rows` and `columns` divide up the axes. `left` does not vary with the columns, nor `right` with the rows.
    A CPU takes `panel_width` columns at a time. With `is_packed`, `right` reads a copy in panels, in terms of the two
    indices from `panel_axes`.
    """

    depth: Shape
    left: Value
    right: Value
    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    panel_width: int = 0
    is_packed: bool = False

    @property
    def bodies(self) -> tuple[Value, ...]:
        return (self.left, self.right)

    @property
    def has_rows_innermost(self) -> bool:
        """Whether the result's neighbours in memory are in different rows, rather than columns."""
        return [axis for axis in self.order or range(len(self.shape)) if self.shape[axis] != 1][-1] in self.rows

    def extents(self, axes: Iterable[int]) -> Shape:
        """The extents of the batch, the rows or the columns."""
        return tuple(self.shape[axis] for axis in axes)


def panel_axes(packed: Shape) -> tuple[Integer, Integer]:
    """The indices of a panel and of a column in it, for a packed operand of shape (panels, ..., columns)."""
    return index("panel", packed[0]), index("column", packed[-1])


@dataclass(eq=False, repr=False)
class LibraryCall(Tensor):
    """The result of a template of its own, run once for each of `items`, on whole row-major arrays."""

    template: str
    inputs: dict[str, Tensor]
    sizes: dict[str, Integer]
    items: Integer
    options: dict[str, str | int] = field(default_factory=dict)  # further variables of the template

    @property
    def sources(self) -> list[Tensor]:
        return list(dict.fromkeys(self.inputs.values()))


@dataclass(eq=False, repr=False)
class Transform(Tensor):
    """At each position of `space`, several elements whose formulas share their loads and their arithmetic."""

    space: Shape
    parts: list[tuple[tuple[Integer, ...], Value]]  # each element's position and formula, in the space's indices
    waits_for: Tensor | None = None  # something to compute first, so that this one takes its memory late

    @property
    def bodies(self) -> tuple[Value, ...]:
        return tuple(body for _, body in self.parts)

    @property
    def sources(self) -> list[Tensor]:
        return [*super().sources, *filter(None, [self.waits_for])]


@dataclass(eq=False, repr=False)
class OutputTransform(Transform):
    """A transform whose parts make up one tile, so that it takes an epilogue as a product does.

    `space` counts the tiles along each axis, and the last ones may stick out. The parts come in row-major order.
    """

    @property
    def rows(self) -> tuple[int, ...]:
        """All axes but the innermost in memory."""
        return (self.order or ())[:-1]

    @property
    def columns(self) -> tuple[int, ...]:
        """The innermost axis in memory."""
        return (self.order or ())[-1:]


def address_of(read: Read) -> Integer:
    """The part of a read's address that depends on no data."""
    return read.tensor.address(read.position)


def integers_in(values: Iterable[Value]) -> Iterator[Integer]:
    """Every address, condition and index value among the values."""
    for value in values:
        if isinstance(value, Read):
            yield from (address_of(value), *value.mask)
        elif isinstance(value, Choose):
            yield from value.conditions
        elif isinstance(value, IndexValue):
            yield value.integer


def tensor_order(results: Iterable[Tensor]) -> list[Tensor]:
    """The results and all that they need, each after its sources."""
    return postorder(results, lambda tensor: tensor.sources)

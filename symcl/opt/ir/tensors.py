"""The tensors of the loop IR: each has a bound shape, and a formula for one element."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

from symcl.graph.core import Apply, Array
from symcl.graph.dtypes import DTYPES
from symcl.graph.shapes.integers import Integer, Shape, index, product, recombine, total
from symcl.graph.traversal import postorder
from symcl.opt.ir.values import Choose, IndexValue, Read, Value, reads
from symcl.opt.target import Target

if TYPE_CHECKING:
    from symcl.opt.ir.reducers import Reducer


@dataclass(frozen=True)
class Setting:
    """The context of a compilation: everything apart from the graph that decides which kernels are generated."""

    target: Target
    estimate: Callable[[Integer], int]  # a typical value of a size; it may guide speed but not results
    excluding: frozenset[str] = frozenset()


@lru_cache(maxsize=4096)
def axes_of(shape: Shape, prefix: str = "i") -> tuple[Integer, ...]:
    """A loop index for each axis. Axes of extent 1 get 0 and no name, so they never make two spaces differ."""
    numbers = iter(range(len(shape)))
    return tuple(0 if extent == 1 else index(f"{prefix}{next(numbers)}", extent) for extent in shape)


def reduction_axes(reduction_shape: Shape) -> tuple[Integer, ...]:
    """The loop indices of the axes that are summed or otherwise reduced away."""
    return axes_of(reduction_shape, "r")


@dataclass(eq=False, repr=False)
class Tensor:
    """An array whose extents are all positive, or else all of whose readers are empty too."""

    shape: Shape
    dtype: str
    order: tuple[int, ...] | None = field(default=None, kw_only=True)  # axes from outermost in memory; set by layout
    materialised: bool = field(default=False, kw_only=True)  # it must exist in memory
    offset: Integer = field(default=0, kw_only=True)  # where it starts in its buffer: a loop's current row
    node: Apply | None = field(default=None, kw_only=True)  # what it was lowered from
    overwrites: Tensor | None = field(default=None, kw_only=True)  # the tensor whose memory it takes over
    _sources: tuple[tuple[Value, ...], list[Tensor]] = field(default=((), []), init=False)

    @property
    def storage(self) -> Tensor:
        """The first tensor in its memory, which stands for that memory in kernels and plans."""
        tensor = self
        while tensor.overwrites:
            tensor = tensor.overwrites
        return tensor

    @property
    def axes(self) -> tuple[Integer, ...]:
        """The loop index of each axis."""
        return axes_of(self.shape)

    @property
    def loop_indices(self) -> tuple[Integer, ...]:
        """All the indices that its formulas may use."""
        return self.axes

    @property
    def size(self) -> Integer:
        """The number of elements."""
        return product(self.shape)

    @property
    def nbytes(self) -> Integer:
        """The number of bytes."""
        return self.size * DTYPES[self.dtype].itemsize

    @property
    def bodies(self) -> tuple[Value, ...]:
        """Its formulas."""
        return ()

    def rewrite(self, function: Callable[[Value], Value]) -> None:
        """Replace each formula by the function's result for it."""

    @property
    def iterations(self) -> Integer:
        """The number of points in its loop nest."""
        return self.size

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
    """A pointwise tensor: each element is `body`."""

    body: Value
    wanted_order: tuple[int, ...] | None = (
        None  # marks a relayout: a copy that is kept only if the source does not suit
    )
    spared_by: Tensor | None = None  # another such copy; if its source suits, this one is not kept either

    @property
    def bodies(self) -> tuple[Value, ...]:
        return (self.body,)

    def rewrite(self, function: Callable[[Value], Value]) -> None:
        self.body = function(self.body)


@dataclass(eq=False, repr=False)
class Reduction(Tensor):
    """A reduction: each element is a result of the reducer over `body` at every position of `reduction_shape`."""

    reduction_shape: Shape
    body: Value
    reducer: Reducer
    result: int = 0
    unrolled: bool = False  # short enough to write out, and then fused like a Map

    @property
    def bodies(self) -> tuple[Value, ...]:
        return (self.body,)

    def rewrite(self, function: Callable[[Value], Value]) -> None:
        self.body = function(self.body)

    @property
    def loop_indices(self) -> tuple[Integer, ...]:
        return self.axes + reduction_axes(self.reduction_shape)

    @property
    def iterations(self) -> Integer:
        return self.size * product(self.reduction_shape)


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

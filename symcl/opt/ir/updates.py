"""The anchor of an update in place, whose kernel visits only the elements that change."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from symcl.graph.dtypes import widened_dtype
from symcl.graph.shapes.integers import Integer, Shape, product
from symcl.opt.ir.anchors import Anchor
from symcl.opt.ir.tensors import Map, Tensor, address_of, reduction_axes
from symcl.opt.ir.values import ALWAYS, Read, Value, call, convert, literal


class Copy(Map):
    """Values that are stored only for an update's sake: its own base, or old elements that are still needed."""


class SortedWrites(NamedTuple):
    """The writes of a scatter, ordered so that those to one target are neighbours and keep their turns."""

    rank: int  # the leading axes of the region, which number the writes
    keys: Tensor  # the target of each write
    order: Tensor


@dataclass(eq=False, repr=False)
class Update(Anchor):
    """The tensor that it `overwrites`, with `value` written or added at each point of `region`.

    A point's element is at `position` with `lookups`, as for a `Read`. Points share elements only with `sorted_writes`.
    """

    inlines_operands: ClassVar[bool] = True

    region: Shape
    position: tuple[Integer, ...]
    lookups: tuple[tuple[int, Value], ...]
    value: Value
    add: bool
    sorted_writes: SortedWrites | None = None
    condition: Value | None = None  # one for the whole region, which seldom holds. Otherwise nothing is written.

    @property
    def base(self) -> Tensor:
        """What it changes: a copy of its own, until `overwrite_bases` finds that the original can be spared."""
        assert self.overwrites is not None
        return self.overwrites

    @property
    def target(self) -> Read:
        """The element at a point of the region."""
        return Read(self.dtype, self, self.position, ALWAYS, self.lookups)

    @property
    def bodies(self) -> tuple[Value, ...]:
        return (self.value, *(place for _, place in self.lookups), *([self.condition] if self.condition else []))

    def rewrite(self, function: Callable[[Value], Value]) -> None:
        self.value, self.condition = function(self.value), self.condition and function(self.condition)
        self.lookups = tuple((axis, function(place)) for axis, place in self.lookups)

    @property
    def sources(self) -> list[Tensor]:
        arrays = (self.sorted_writes.keys, self.sorted_writes.order) if self.sorted_writes else ()
        return list(dict.fromkeys([self.base, *super().sources, *arrays]))

    def replace_arrays(self, holder: Callable[[Tensor], Tensor]) -> None:
        if self.sorted_writes:
            self.sorted_writes = self.sorted_writes._replace(keys=holder(self.sorted_writes.keys))

    @property
    def loop_indices(self) -> tuple[Integer, ...]:
        return reduction_axes(self.region)

    @property
    def iterations(self) -> Integer:
        return product(self.region)

    @property
    def pointwise_iterations(self) -> Integer:
        return 0 if self.condition else self.iterations

    def is_own_element(self, read: Read) -> bool:
        """Whether a read of its memory is of the element that the same point, and no other, then writes."""

        def place(access: Read) -> tuple[Integer, set[tuple[Integer, Value]]]:
            return address_of(access), {(access.tensor.stride(axis), value) for axis, value in access.lookups}

        return not self.sorted_writes and place(read) == place(self.target)


def written(old: Value, new: Value, add: bool) -> Value:
    """What an element becomes when it is set or added to."""
    if not add or old is literal(0, old.dtype):
        return convert(new, old.dtype)
    return convert(
        call("add", convert(old, widened_dtype(old.dtype)), convert(new, widened_dtype(old.dtype))), old.dtype
    )

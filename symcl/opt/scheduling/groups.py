"""Fusion groups: materialised tensors that one kernel computes together, in one loop nest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from symcl.graph.shapes.integers import Integer, Shape, Symbol, product, substitute, symbols_of
from symcl.opt.ir.anchors import Anchor
from symcl.opt.ir.expansion import Binding, Expander
from symcl.opt.ir.reducers import Reducer
from symcl.opt.ir.strides import stride_estimate
from symcl.opt.ir.tensors import Setting, Tensor, address_of, axes_of, integers_in, reduction_axes
from symcl.opt.ir.values import Read, Value, walk

MOST_VALUES = 600  # in one kernel
CACHED = 65536  # elements that a kernel may touch often, and in any order
CPU_LARGE = 2**17  # elements that no longer fit a core's caches


@dataclass(frozen=True, eq=False)
class Member:
    """One materialised tensor, written in its group's loop indices.

    With a reducer, `body` is what is reduced over the group's `reduction_shape`. An anchor has no body.
    """

    tensor: Tensor
    address: Integer  # of the element that it computes
    body: Value | None = None
    reducer: Reducer | None = None
    result: int = 0

    @cached_property
    def values(self) -> list[Value]:
        """Everything that its body is computed from."""
        return walk([self.body] if self.body else [])

    @cached_property
    def reads(self) -> list[Read]:
        """The reads among its values."""
        return [value for value in self.values if isinstance(value, Read)]

    @cached_property
    def sizes(self) -> set[Symbol]:
        """The dynamic sizes in its code, each of which takes an argument."""
        integers = (self.address, *self.tensor.shape, *integers_in(self.values))
        return {symbol for integer in integers for symbol in symbols_of(integer) if symbol.extent is None}

    def moved(self, expand: Expander, binding: Binding) -> Member:
        """The member in another group's indices."""
        if not binding:
            return self
        return replace(self, address=substitute(self.address, binding), body=self.body and expand(self.body, binding))


def accumulators(members: Sequence[Member]) -> dict[tuple[Reducer, Value], list[Member]]:
    """The members by what they accumulate: a mean and a variance share their state."""
    found: dict[tuple[Reducer, Value], list[Member]] = {}
    for member in members:
        if member.reducer and member.body:
            found.setdefault((member.reducer, member.body), []).append(member)
    return found


class ReductionEpilogue(NamedTuple):
    """A column reduction fused into its producer's epilogue, such as batch-norm statistics after a convolution.

    It gets kernels of its own after all if the producer's schedule has no room for it.
    """

    group: Group
    binding: Binding  # of its indices to the producer's
    spared: frozenset[Tensor]  # the producer's tensors that only it reads


@dataclass(eq=False)
class Group:
    """A fusion group: members in an order that can be computed, the anchor first. Those needed outside are `stored`."""

    shape: Shape
    reduction_shape: Shape  # empty unless it reduces
    members: list[Member]
    anchor: Anchor | None = None
    stored: set[Tensor] = field(default_factory=set)
    unfused: list[tuple[Tensor, str]] = field(default_factory=list)  # why it is not fused with what it reads
    runs_once: bool = False  # in a loop's body: it is the same at every step, so only the first one runs it
    reduction_epilogue: ReductionEpilogue | None = None
    after: Sequence[Tensor] = ()  # what must be computed before it overwrites something, though it does not read them

    @property
    def axes(self) -> list[Integer]:
        """The loop indices of its shape."""
        return [axis for axis in axes_of(self.shape) if axis != 0]

    @property
    def reduction_axes(self) -> list[Integer]:
        """The loop indices that it reduces over."""
        return [axis for axis in reduction_axes(self.reduction_shape) if axis != 0]

    @property
    def reduces(self) -> bool:
        """Whether it has a member with a reducer."""
        return bool(self.reduction_shape)

    @property
    def tensors(self) -> list[Tensor]:
        """What it computes."""
        return [member.tensor for member in self.members]

    @property
    def sources(self) -> list[Tensor]:
        """What it reads from memory, with its reduction epilogue."""
        own = set(self.tensors)
        read = [read.tensor for member in self.members for read in member.reads]
        read += self.anchor.sources if self.anchor else []
        read += self.reduction_epilogue.group.sources if self.reduction_epilogue else []
        return [t for t in dict.fromkeys(read) if t not in own]

    @property
    def predecessors(self) -> list[Tensor]:
        """All that must be computed before it."""
        return [*self.sources, *self.after]

    @property
    def overwrites(self) -> bool:
        """Whether it writes in place, so that no element may be computed twice."""
        return any(tensor.overwrites for tensor in self.tensors)

    @property
    def sizes(self) -> set[Symbol]:
        """The dynamic sizes in its members' code."""
        return set().union(*(member.sizes for member in self.members))

    @property
    def state(self) -> list[Value]:
        """The starting value of each number that it keeps while it reduces."""
        return [value for reducer, _ in accumulators(self.members) for value in reducer.start()]

    def accesses(self) -> Iterator[tuple[Tensor, Integer]]:
        """The tensor and the address of each write, and of each read that depends on no data."""
        for member in self.members:
            yield member.tensor, member.address
            yield from ((read.tensor, address_of(read)) for read in member.reads if not read.lookups)

    def spans_reduction(self, member: Member) -> bool:
        """Whether the member has an element for each position of the reduced axes too."""
        return any(symbols_of(axis) <= symbols_of(member.address) for axis in self.reduction_axes)

    def pass_numbers(self) -> dict[Member, int]:
        """The pass over the reduced axes for each member that is in one. A reduction's readers are in a later pass."""
        available: dict[Tensor, int] = {}
        numbers = {}
        for member in self.members:
            number = max((available.get(read.tensor, 0) for read in member.reads), default=0)
            available[member.tensor] = number + (member.reducer is not None)
            if member.reducer or self.spans_reduction(member):
                numbers[member] = number
        return numbers

    def memory_order(self, setting: Setting) -> list[Integer]:
        """All its loop indices, with the one that walks the most memory in the smallest steps last."""
        axes = self.axes + self.reduction_axes
        accesses = list(dict.fromkeys(self.accesses()))

        def reach(access: tuple[Tensor, Integer]) -> tuple[int, bool]:
            tensor, address = access
            extents = [symbol.extent for symbol in symbols_of(address) if symbol.extent is not None]
            # Scattered writes cost more than scattered reads.
            return setting.estimate(product(extents)), tensor in self.stored

        moving = dict.fromkeys(axes, 0)
        for _, address in sorted(accesses, key=reach, reverse=True)[:1]:
            moving = {axis: stride_estimate(address, axis, setting) for axis in axes}
        return sorted(axes, key=lambda axis: (moving[axis] != 0, -moving[axis]))

    def takes_whole_rows(self, setting: Setting) -> bool:
        """Whether giving each result to a single work-group keeps the device busy and the loads contiguous."""
        rows, length = setting.estimate(product(self.shape)), setting.estimate(product(self.reduction_shape))
        if rows * length <= 16384:
            return True
        along_rows = self.memory_order(setting)[-1] in self.reduction_axes
        return along_rows and (length <= 16384 or rows >= 2 * setting.target.compute_units)

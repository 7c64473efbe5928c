"""The lazy trace: the operations that are recorded and have not run yet, and the slots that they read and write."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from symcl.configuration import compile_flags
from symcl.graph.core import Apply, Array
from symcl.linker.array import DeviceArray
from symcl.tensor import TensorVariable
from symcl.torch._aten.arguments import Scalar
from symcl.torch._aten.layouts import Layout
from symcl.torch._lazy.templates import OpBuilder, OpForm, OpLowering, SlotValues
from symcl.torch._lowerings.registry import ValueCheck, converted
from symcl.torch._values.shadows import ShadowValue

if TYPE_CHECKING:
    from symcl.torch._lazy.device_state import DeviceState
    from symcl.torch._lazy.inline_cache import InlineCache
    from symcl.torch._lazy.value_checks import CheckAnalysis

TraceInput: TypeAlias = DeviceArray | Array  # what a trace starts from: a buffer's array, or a number on the host
PredictedTrace: TypeAlias = dict[int, "InlineCache"]  # for each position in a trace, the call that came there last time


class AllValueChecks(list[ValueCheck]):
    """A list that asks an operation for every check of a call, even those of parts whose results are not needed."""

    def __init__(self) -> None:
        self.visited: set[Apply] = set()  # the nodes whose own checks are listed
        self.needs_floats = False  # whether the float results of the operation that is being lowered are used


@lru_cache(4096)
def key_of(serial: int, layout: Layout) -> str:
    """A key for a layout on a numbered device, for call signatures. Unlike a tuple, a string keeps its hash."""
    return repr((serial, tuple(layout.shape), *layout[1:]))


class TraceSlot:
    """A variable that operations read and write. `array` is its value before the trace, or None if it has had none."""

    __slots__ = ("array",)

    def __init__(self, array: TraceInput | None) -> None:
        self.array = array

    @property
    def is_in_use(self) -> bool:
        """Whether a tensor still shows it."""
        return False


class LazyBuffer(TraceSlot):
    """The contents of one storage, in the shape of the dense `layout`. `owner()` is None once the storage has gone."""

    __slots__ = ("key", "layout", "owner", "state")

    array: DeviceArray | None
    key: str | None  # stands for the device and the layout in a signature, and is None while the buffer is lost
    owner: Callable[[], object]

    def __init__(self, state: "DeviceState", layout: Layout) -> None:
        self.array, self.state = None, state
        self.lay_out(layout)

    def lay_out(self, layout: Layout) -> None:
        """Set the layout."""
        self.layout, self.key = layout, key_of(self.state.serial, layout)

    @property
    def is_in_use(self) -> bool:
        """Whether a tensor still shows it."""
        return self.owner() is not None

    @property
    def is_lost(self) -> bool:
        """Whether the run that was to give it its first value failed."""
        return self.key is None


@dataclass(eq=False)
class TracedOp:
    """An operation on arguments of fixed layouts.

    It reads `reads` slots. Its results go to those of them that `written` lists, and then to `creates` new ones.
    """

    build: OpBuilder
    written: Sequence[int]
    creates: int
    reads: int = 0
    analysis: "CheckAnalysis | None" = None  # made at its first call
    is_plain: bool = False  # it is known to have no checks and no integer results
    has_run: bool = False  # in some compiled trace, so there was memory for it

    @cached_property
    def form(self) -> OpForm:
        """Its template, its vector and its lowering."""
        return OpForm(self.build, (self.reads, tuple(self.written), self.creates))


class TraceNode(NamedTuple):
    """An operation, with the numbers of its slots."""

    op: TracedOp
    reads: Sequence[int]
    writes: Sequence[int]


class LazyTrace:
    """The recorded operations, in the order of their calls.

    A call only lists its slots. They are numbered later, all at once, which takes a fraction of the time.
    """

    def __init__(self, predicted: PredictedTrace) -> None:
        self.predicted = predicted
        self.flags = compile_flags()  # those under which the operations were recorded
        self.ops: list[TracedOp] = []
        self.unnumbered: list[TraceSlot] = []  # for each operation, those that it reads and then those that it creates
        self.written: set[TraceSlot] = set()  # their current values are still to be computed
        self.shadows: dict[TraceSlot, ShadowValue] = {}  # for those of them that hold integers
        self.undo: list[Callable[[set[TraceSlot]], None]] = []  # each gets `written` if the operations fail to run
        self.has_backward = False
        self.host_reads = 0  # of its results, which the host could work out and so did not end it
        self._numbers: dict[TraceSlot, int] = {}
        self._uses: list[int] = []
        self._counter = itertools.count()
        self._scalars: dict[tuple[Scalar, str], TraceSlot] = {}

    def add(self, op: TracedOp, reads: Sequence[TraceSlot], created: Sequence[TraceSlot]) -> None:
        """Record an operation."""
        # Ctrl-C takes effect at a call, so with none here an operation is never half recorded.
        self.ops += (op,)
        self.unnumbered += reads
        self.unnumbered += created
        self.written.update(created, map(reads.__getitem__, op.written))

    def scalar(self, value: Scalar, dtype: str) -> TraceSlot:
        """The slot of a number. Equal floats share it, so that an optimiser's kernels take few arguments."""
        if type(value) is int:  # a position or a length, which would change the wiring whenever it met another
            return TraceSlot(converted(value, dtype))
        slot = self._scalars.get((value, dtype))
        if slot is None:
            slot = self._scalars[value, dtype] = TraceSlot(converted(value, dtype))
        return slot

    def numbers(self, slots: Iterable[TraceSlot]) -> list[int]:
        """The number of each slot. Traces of the same operations on the same pattern of slots give the same numbers."""
        self._number_the_rest()
        return list(map(self._numbers.setdefault, slots, self._counter))

    def _number_the_rest(self) -> None:
        self._uses += map(self._numbers.setdefault, self.unnumbered, self._counter)
        self.unnumbered = []

    def detach_from(self, buffer: LazyBuffer) -> None:
        """Let the operations so far keep a buffer's old value, because it is about to be given another from outside."""
        self._number_the_rest()
        self.written.discard(buffer)
        self.shadows.pop(buffer, None)
        if buffer in self._numbers:
            self._numbers[TraceSlot(buffer.array)] = self._numbers.pop(buffer)

    def slots(self) -> Iterable[TraceSlot]:
        """All that have a number."""
        self._number_the_rest()
        return self._numbers.keys()

    def leaves(self) -> dict[int, TraceInput]:
        """The arrays that the operations start from, by the numbers of their slots."""
        self._number_the_rest()
        return {number: slot.array for slot, number in self._numbers.items() if slot.array is not None}

    def mark_as_run(self) -> None:
        """Note that there was memory for the operations."""
        for op in itertools.filterfalse(attrgetter("has_run"), self.ops):
            op.has_run = True

    def wiring(self) -> Hashable:
        """Which slots each operation reads and creates. With the operations themselves, it gives the nodes."""
        self._number_the_rest()
        return tuple(self._uses)

    def nodes(self) -> list[TraceNode]:
        """The operations in order."""
        self._number_the_rest()
        nodes, uses = [], iter(self._uses)
        for op in self.ops:
            reads = list(itertools.islice(uses, op.reads))
            nodes.append(
                TraceNode(op, reads, [*(reads[n] for n in op.written), *(next(uses) for _ in range(op.creates))])
            )
        return nodes


def replay(
    nodes: Sequence[TraceNode],
    lowerings: Sequence[OpLowering],
    leaves: Mapping[int, TensorVariable | None],
    wanted: Sequence[int],
    checks: list[ValueCheck],
) -> SlotValues:
    """The expressions of the wanted slots, by a lowering for each node. Nodes that they do not need are left out."""
    if isinstance(checks, AllValueChecks):
        return _replay_for_checks(nodes, lowerings, leaves, wanted, checks)
    needed, chosen = set(wanted), []
    for node, lower in zip(reversed(nodes), reversed(lowerings), strict=True):
        if not needed.isdisjoint(node.writes):
            needed.update(node.reads)
            chosen.append((node, lower))
    values = dict(leaves)
    for (_, reads, writes), lower in reversed(chosen):
        values.update(zip(writes, lower(list(map(values.get, reads)), checks), strict=True))
    return list(map(values.get, wanted))


def _replay_for_checks(
    nodes: Sequence[TraceNode],
    lowerings: Sequence[OpLowering],
    leaves: Mapping[int, TensorVariable | None],
    wanted: Sequence[int],
    checks: AllValueChecks,
) -> SlotValues:
    """Lower only what checks and integer results depend on, which is little of a network. Other results are None."""
    analyses = [node.op.analysis for node in nodes if node.op.analysis is not None]
    needs_floats = checks.needs_floats
    needs_all = needs_floats or any(analysis.summary.divides for analysis in analyses)
    needed, integers = set(wanted if needs_all else ()), set(wanted)
    chosen: list[bool | None] = []  # for each node, whether its floats are needed, or None if nothing of it is
    for (_, reads, writes), analysis in zip(reversed(nodes), reversed(analyses), strict=True):
        summary = analysis.summary
        own = {writes[n] for n in summary.integers}
        if not needed.isdisjoint(set(writes) - own):
            chosen.append(True)
            needed.update(reads)
        elif summary.has_checks or not needed.isdisjoint(own) or not integers.isdisjoint(own):
            chosen.append(False)
            needed.update(reads[n] for n in summary.reads)
        else:
            chosen.append(None)
    values = dict(leaves)
    for (_, reads, writes), analysis, lower, choice in zip(nodes, analyses, lowerings, reversed(chosen)):
        if choice is None:
            values.update(dict.fromkeys(writes))
        else:
            checks.needs_floats = choice
            values.update(zip(writes, lower(analysis.completed(list(map(values.get, reads))), checks), strict=True))
    checks.needs_floats = needs_floats
    return list(map(values.get, wanted))

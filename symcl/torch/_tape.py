"""The record of operations that have not run yet, and the compiled function that runs one."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import symcl
import symcl.tensor as T
from symcl.configuration import compile_flags
from symcl.graph.core import Apply
from symcl.graph.ops.control import Control
from symcl.graph.traversal import toposort
from symcl.linker.execution.program import CompiledProgram
from symcl.torch._known import Known
from symcl.torch._layouts import Layout, Symbolic, key_of, shaped


class Check(NamedTuple):
    """A condition that must hold in every element, and the error to raise if it does not."""

    holds: Symbolic
    error: type[Exception]
    message: str
    details: Sequence[Symbolic] = ()  # scalars for the message's braces


class AllChecks(list[Check]):
    """Asks a step for every check of a call, even those of parts whose results are not needed."""

    def __init__(self) -> None:
        self.visited: set[Apply] = set()  # the nodes whose own checks are listed


class Cell:
    """Something that steps read and write. `array` is its value before the tape, or None if it has had none."""

    __slots__ = ("array",)

    def __init__(self, array: Any) -> None:
        self.array = array

    @property
    def is_in_use(self) -> bool:
        """Whether a tensor still shows it."""
        return False


class Buffer(Cell):
    """The contents of one storage, in the shape of the dense `layout`. `owner()` is None once the storage has gone."""

    __slots__ = ("key", "layout", "owner", "queue")

    key: str | None  # stands for the device and the layout in a signature, and is None while the buffer is lost
    owner: Callable[[], object]

    def __init__(self, queue: Any, layout: Layout) -> None:
        self.array, self.queue = None, queue
        self.lay_out(layout)

    def lay_out(self, layout: Layout) -> None:
        """Set the layout."""
        self.layout, self.key = layout, key_of(self.queue.serial, layout)

    @property
    def is_in_use(self) -> bool:
        """Whether a tensor still shows it."""
        return self.owner() is not None

    @property
    def is_lost(self) -> bool:
        """Whether the run that was to give it its first value failed."""
        return self.key is None


@dataclass(eq=False)
class Step:
    """An operation on arguments of fixed layouts.

    It reads `reads` cells. Its results go to those of them that `written` lists, and then to new ones.
    """

    lower: Callable[[list[Symbolic], list[Check]], list[Symbolic]]
    written: Sequence[int]
    created: Sequence[Layout]
    reads: int = 0
    analysis: Any = None  # of its checks, made at its first call
    is_plain: bool = False  # it is known to have no checks and no integer results
    has_run: bool = False  # in some program, so there was memory for it


class Entry(NamedTuple):
    """A step, with the numbers of its cells."""

    step: Step
    reads: Sequence[int]
    writes: Sequence[int]


class Tape:
    """Steps in the order of their calls.

    A call only lists its cells. They are numbered later, all at once, which takes a fraction of the time.
    """

    def __init__(self, expected: dict[int, Any]) -> None:
        self.expected = expected  # for each position, a shortcut for the call that came there last time
        self.flags = compile_flags()  # those under which the steps were recorded
        self.steps: list[Step] = []
        self.unnumbered: list[Cell] = []  # for each step, those that it reads and then those that it creates
        self.written: set[Buffer] = set()  # their current values are still to be computed
        self.known: dict[Cell, Known] = {}  # for those of them that hold integers
        self.undo: list[Callable[[set[Buffer]], None]] = []  # each gets `written` if the steps fail to run
        self.has_backward = False
        self._numbers: dict[Cell, int] = {}
        self._uses: list[int] = []
        self._counter = itertools.count()
        self._scalars: dict[tuple[Any, str], Cell] = {}

    def add(self, step: Step, reads: Sequence[Any], created: Sequence[Any]) -> None:
        """Record a step."""
        # Ctrl-C takes effect at a call, so with none here a step is never half recorded.
        self.steps += (step,)
        self.unnumbered += reads
        self.unnumbered += created
        self.written.update(created, map(reads.__getitem__, step.written))

    def scalar(self, value: Any, dtype: str) -> Cell:
        """The cell of a number. Equal ones share it, so that an optimiser's kernels take few arguments."""
        cell = self._scalars.get((value, dtype))
        if cell is None:
            with np.errstate(over="ignore"):
                cell = self._scalars[value, dtype] = Cell(np.asarray(value).astype(dtype))
        return cell

    def numbers(self, cells: Iterable[Cell]) -> list[int]:
        """The number of each cell. Tapes of the same steps on the same pattern of cells give the same numbers."""
        self._number_the_rest()
        return list(map(self._numbers.setdefault, cells, self._counter))

    def _number_the_rest(self) -> None:
        self._uses += map(self._numbers.setdefault, self.unnumbered, self._counter)
        self.unnumbered = []

    def part_from(self, buffer: Buffer) -> None:
        """Let the steps so far keep a buffer's old value, because it is about to be given another from outside."""
        self._number_the_rest()
        self.written.discard(buffer)
        self.known.pop(buffer, None)
        if buffer in self._numbers:
            self._numbers[Cell(buffer.array)] = self._numbers.pop(buffer)

    def cells(self) -> Iterable[Cell]:
        """All that have a number."""
        self._number_the_rest()
        return self._numbers.keys()

    def leaves(self) -> dict[int, Any]:
        """The arrays that the steps start from, by the numbers of their cells."""
        self._number_the_rest()
        return {number: cell.array for cell, number in self._numbers.items() if cell.array is not None}

    def signature(self) -> tuple[Any, ...]:
        """Equal for two tapes only if their entries are."""
        self._number_the_rest()
        return tuple(self.steps), tuple(self._uses)

    def entries(self) -> list[Entry]:
        """The steps in order."""
        self._number_the_rest()
        entries, uses = [], iter(self._uses)
        for step in self.steps:
            reads = list(itertools.islice(uses, step.reads))
            entries.append(Entry(step, reads, [*(reads[n] for n in step.written), *(next(uses) for _ in step.created)]))
        return entries


def replay(
    entries: Sequence[Entry], leaves: dict[int, Symbolic], wanted: Sequence[int], checks: list[Check]
) -> list[Symbolic]:
    """The expressions of the wanted cells, or None for one never written. Steps that they do not need are left out."""
    needed, chosen = set(wanted), []
    for entry in reversed(entries):
        if isinstance(checks, AllChecks) or not needed.isdisjoint(entry.writes):
            needed.update(entry.reads)
            chosen.append(entry)
    values = dict(leaves)
    for step, reads, writes in reversed(chosen):
        values.update(zip(writes, step.lower(list(map(values.get, reads)), checks), strict=True))
    return list(map(values.get, wanted))


def placeholder(dtype: str, shape: Sequence[int]) -> Symbolic:
    """An input of this dtype and shape."""
    return shaped(T.TensorType(dtype, [n == 1 for n in shape])(), shape)


class _NoPlans(dict[Any, None]):
    """Stays empty, in the place of a function's list of the plans whose checks it has to wait for."""

    def __setitem__(self, plan: Any, value: None) -> None:
        pass


class Program:
    """A tape compiled for one choice of results. A call does not wait: each step was checked when it was recorded."""

    def __init__(self, tape: Tape, wanted: Sequence[int], device: Any) -> None:
        leaves = tape.leaves()
        inputs = [placeholder(x.dtype.name, x.shape) for x in leaves.values()]
        results = replay(tape.entries(), dict(zip(leaves, inputs)), wanted, [])
        self.sequel: dict[int, Any] = {}  # what the tape after this one expects
        # A copy needs no kernel, because arrays never change.
        given = {x: n for n, (x, leaf) in enumerate(zip(inputs, leaves.values())) if type(leaf) is symcl.DeviceArray}
        computed = [x for x in dict.fromkeys(results) if x is not None and x not in given]
        places = given | {x: n for n, x in enumerate(computed, len(inputs))}
        self._places = [places.get(x, -1) for x in results]
        outputs = [symcl.Out(x, on_device=True) for x in computed]
        self.function = symcl.function(inputs, outputs, on_unused_input="ignore", device=device) if outputs else None
        runner = self.function and self.function._runner
        # Nothing has looked into the inner graphs of loops.
        if isinstance(runner, CompiledProgram) and not any(isinstance(x.op, Control) for x in toposort(computed)):
            runner._state.unchecked = _NoPlans()

    def __call__(self, leaves: Iterable[Any]) -> list[Any]:
        values = [*leaves, *(self.function(*leaves) if self.function else ()), None]
        return [values[place] for place in self._places]

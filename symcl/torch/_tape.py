"""The record of operations that have not run yet, and the compiled function that runs one."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import symcl
import symcl.tensor as T
from symcl.torch._layouts import Layout, Symbolic, key_of, shaped

Check = tuple[Symbolic, str]  # a condition that must hold, and the message of the IndexError if it does not
Slot = int | None  # a result's number, ~n for leaf n, or None for memory that was never written


class Buffer:
    """The contents of one storage. `array` is its last computed value, in the shape of the dense `layout`.

    While `token` is a tape's, the current value is `slot` of that tape.
    """

    __slots__ = ("__weakref__", "array", "layout", "layout_key", "lost", "queue", "slot", "token")

    def __init__(self, queue: Any, layout: Layout) -> None:
        self.queue = queue
        self.lay_out(layout)
        self.array: Any = None
        self.token: object = None
        self.slot: Slot = None
        self.lost = False  # whether the run that was to give it its first value failed

    def lay_out(self, layout: Layout) -> None:
        """Set the layout, and the key that stands for it."""
        self.layout, self.layout_key = layout, key_of(layout)


@dataclass(eq=False)
class Step:
    """An operation on arguments of fixed layouts. It reads some slots and fills `count` new ones."""

    lower: Callable[[list[Symbolic], list[Check]], list[Symbolic]]
    count: int


class Tape:
    """Steps in the order of their calls. Leaves are the arrays and numbers that they start from."""

    def __init__(self) -> None:
        self.token = object()
        self.entries: list[tuple[Step, tuple[Slot, ...]]] = []
        self.leaves: list[Any] = []
        self.count = 0
        self.has_backward = False
        self._numbers: dict[tuple[Any, str], int] = {}
        self._written: list[weakref.ref[Buffer]] = []

    def leaf(self, value: Any) -> int:
        """A new slot for a value from outside."""
        self.leaves.append(value)
        return -len(self.leaves)

    def number(self, value: Any, dtype: str) -> int:
        """The slot of a number. Equal ones share it, so that an optimiser's kernels take few arguments."""
        slot = self._numbers.get((value, dtype))
        if slot is None:
            with np.errstate(over="ignore"):
                slot = self._numbers[value, dtype] = self.leaf(np.asarray(value).astype(dtype))
        return slot

    def slots(self, buffers: Iterable[Buffer]) -> list[Slot]:
        """Where each buffer's current value is."""
        slots, token = [], self.token
        for buffer in buffers:
            if buffer.token is not token and buffer.array is not None:
                buffer.token, buffer.slot = token, self.leaf(buffer.array)
            slots.append(buffer.slot if buffer.token is token else None)
        return slots

    def is_pending(self, buffer: Buffer) -> bool:
        """Whether the buffer's current value is still to be computed."""
        return buffer.token is self.token and buffer.slot is not None and buffer.slot >= 0

    def add(self, step: Step, slots: Iterable[Slot], targets: Sequence[Buffer]) -> None:
        """Record a step whose results become the values of the targets."""
        self.entries.append((step, tuple(slots)))
        for buffer in targets:
            buffer.token, buffer.slot, buffer.lost = self.token, self.count, False
            self._written.append(weakref.ref(buffer))
            self.count += 1

    def pending(self) -> list[Buffer]:
        """The buffers that wait for a value and that some tensor still uses."""
        alive = dict.fromkeys([reference() for reference in self._written])
        return [buffer for buffer in alive if buffer is not None and self.is_pending(buffer)]


def replay(
    entries: Sequence[tuple[Step, tuple[Slot, ...]]],
    leaves: Sequence[Symbolic],
    wanted: Sequence[Slot],
    checks: list[Check],
) -> list[Symbolic]:
    """The expressions of the wanted slots. Steps that they do not need are left out."""
    needed, chosen = set(wanted), []
    end = sum(step.count for step, _ in entries)
    for step, slots in reversed(entries):
        end -= step.count
        if not needed.isdisjoint(range(end, end + step.count)):
            needed.update(slots)
            chosen.append((end, step, slots))
    values: dict[Slot, Symbolic] = {None: None} | {~number: leaf for number, leaf in enumerate(leaves)}
    for start, step, slots in reversed(chosen):
        values.update(enumerate(step.lower([values[slot] for slot in slots], checks), start))
    return [values[slot] for slot in wanted]


class Program:
    """A tape compiled for one choice of results. A call gives those, then whether each of `messages` is unfounded."""

    def __init__(self, tape: Tape, wanted: Sequence[Slot], device: Any) -> None:
        inputs = [shaped(T.TensorType(x.dtype.name, [n == 1 for n in x.shape])(), x.shape) for x in tape.leaves]
        checks: list[Check] = []
        results = replay(tape.entries, inputs, wanted, checks) + [condition for condition, _ in checks]
        self.messages = [message for _, message in checks]
        # A copy needs no kernel, because arrays never change.
        given = {x: n for n, x in enumerate(inputs) if isinstance(tape.leaves[n], symcl.DeviceArray)}
        computed = [x for x in dict.fromkeys(results) if x is not None and x not in given]
        places = given | {x: n for n, x in enumerate(computed, len(inputs))}
        self._places = [places.get(x, -1) for x in results]
        outputs = [symcl.Out(x, on_device=True) for x in computed]
        self.function = symcl.function(inputs, outputs, on_unused_input="ignore", device=device) if outputs else None

    def __call__(self, leaves: list[Any]) -> list[Any]:
        values = [*leaves, *(self.function(*leaves) if self.function else ()), None]
        return [values[place] for place in self._places]

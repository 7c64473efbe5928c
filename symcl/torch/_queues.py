"""Each device's pending work, compiled programs and random state."""

import hashlib
import itertools
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

import symcl
from symcl.configuration import compile_flags
from symcl.errors import DeviceError, DeviceMemoryError
from symcl.linker.devices import default_device
from symcl.linker.opencl.driver import list_devices
from symcl.torch._known import Known
from symcl.torch._storages import Storages
from symcl.torch._tape import Buffer, Program, Tape

NAME = "ocl"
_MOST_PROGRAMS = 64
_FEW_UPLOADS = 8
_MOST_HELD_BYTES = 32 * 2**20

lock = threading.RLock()  # held by every kernel
chosen_index: ContextVar[int | None] = ContextVar("ocl", default=None)  # by `torch.ocl.device`
is_saving = ContextVar("is_saving", default=False)  # within `torch.save`, which pickling calls too
_open: dict[int, "Queue"] = {}
_serials = itertools.count()
_seed: int | None = None


class NeedsValues(Exception):
    """A function that was being traced asked for the contents of a tensor."""


class Queue:
    """The state of one `ocl:N`."""

    def __init__(self, index: int, device: Any) -> None:
        self.serial, self.device, self.place = next(_serials), device, torch.device(NAME, index)
        self.process = os.getpid()
        self.storages = Storages(partial(Buffer, self))
        self.tape = Tape({})
        self.is_tracing = False
        self.programs: OrderedDict[Any, Program] = OrderedDict()
        self.known: WeakKeyDictionary[symcl.DeviceArray, Known] = WeakKeyDictionary()
        self.has_lost_values = False
        self.postponed: Exception | None = None
        self._recent: list[Known] = []  # those from the last tape
        self._uploads = self._uploaded_bytes = 0
        self.seed(torch.initial_seed() if _seed is None else _seed)

    def seed(self, seed: int) -> None:
        """Restart the random numbers. Each draw takes the next key, so nearby seeds must start far apart."""
        self.next_key = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:7], "little")

    @contextmanager
    def tracing(self) -> Iterator[Tape]:
        """Record on a separate tape that never runs. Its random keys count from 0."""
        before = self.tape, self.is_tracing, self.next_key
        self.tape, self.is_tracing, self.next_key = Tape({}), True, 0
        try:
            yield self.tape
        finally:
            self.tape, self.is_tracing, self.next_key = before

    def flush(self) -> None:
        """Start all recorded work. If it fails, every tensor keeps the value that it had before that work."""
        if self.is_tracing:
            raise NeedsValues
        tape = self.tape
        tape.written.difference_update(self.storages.take_back())
        alive = [buffer for buffer in tape.written if buffer.owner() is not None]
        by_number = dict(zip(tape.numbers(alive), alive))
        wanted = tuple(sorted(by_number))
        targets = list(map(by_number.__getitem__, wanted))
        try:
            results, expected = self.run(tape, wanted) if wanted else ([], tape.expected)
        except Exception as error:
            self._drop(tape, targets)
            error.add_note(
                f"{self.place} runs operations late, so the cause may be an earlier line. The {len(tape.steps)} "
                "that were waiting have been dropped, and tensors that they changed keep their earlier values."
            )
            raise
        # In one call, or after Ctrl-C the tape could run again on some of its own results.
        deque(map(setattr, [self, *targets], ["tape", *["array"] * len(targets)], [Tape(expected), *results]), maxlen=0)
        self._uploads = self._uploaded_bytes = 0
        if wanted:
            self._carry_over(tape, targets)

    def _drop(self, tape: Tape, targets: list[Buffer]) -> None:
        self.tape = Tape({})
        for buffer in targets:
            if buffer.array is None:
                buffer.key, self.has_lost_values = None, True
        for undo in reversed(tape.undo):
            undo(tape.written)

    def _carry_over(self, tape: Tape, targets: list[Buffer]) -> None:
        """Keep what is known of a tape's results. Formulas last one more tape, in which labels are used."""
        older, self._recent = self._recent, []
        for buffer in filter(tape.known.__contains__, targets):
            if buffer.array is not None and buffer.array not in self.known:
                self.known[buffer.array] = known = tape.known[buffer].held_in(buffer.array)
                self._recent.append(known)
        for known in older:
            known.forget_formula()

    def run(self, tape: Tape, wanted: tuple[int, ...]) -> tuple[list[Any], dict[int, Any]]:
        """Start a tape's program. Gives the wanted cells' arrays, and what the next tape expects."""
        leaves = tape.leaves()
        key = tape.signature(), tuple(leaves), wanted, tape.flags
        program = self.programs.pop(key, None)
        is_new = program is None
        if program is None:
            pairs = zip(tape.flags._asdict().items(), compile_flags())
            with symcl.change_flags({name: then for (name, then), now in pairs if then != now}):
                program = Program(tape, wanted, self.device)
        try:
            results = program(leaves.values())
        except DeviceMemoryError:
            self.programs.clear()  # each holds working memory
            results = program(leaves.values())
        self.programs[key] = program
        for step in tape.steps if is_new else ():
            step.has_run = True
        if len(self.programs) > _MOST_PROGRAMS:
            self.programs.popitem(last=False)
        return results, program.sequel

    def follow_flags(self) -> None:
        """Let the next operations be compiled under the current flags, and those so far under their own."""
        if self.tape.steps and self.tape.flags != compile_flags():
            self.flush()
        self.tape.flags = compile_flags()

    def raise_postponed(self) -> None:
        """Raise the error, if any, that was kept back so that a file could be written to its end."""
        if self.postponed is not None:
            error, self.postponed = self.postponed, None
            raise error

    def synchronize(self) -> None:
        """Run all recorded work, and wait for it."""
        self.raise_postponed()
        self.flush()
        self.device.synchronize()

    def fetch(self, buffer: Buffer) -> torch.Tensor:
        """A CPU tensor whose storage is a copy of the buffer."""
        with lock:
            try:
                if not is_saving.get():
                    self.raise_postponed()
                if self.is_tracing or buffer in self.tape.written:
                    self.flush()
            except Exception as error:
                if not is_saving.get() or buffer.is_lost:
                    raise
                self.postponed = error  # the file is open, so it gets the values from before the dropped work
        if buffer.is_lost:
            raise lost_error()
        shape, strides, _, dtype = buffer.layout
        whole = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        return whole.zero_() if buffer.array is None else whole.copy_(torch.from_numpy(np.asarray(buffer.array.get())))

    def store(self, buffer: Buffer, values: torch.Tensor) -> None:
        """Replace a buffer's contents by a CPU tensor of its shape and dtype."""
        source = values.detach().resolve_neg().numpy()
        with lock:
            if not self.is_tracing:
                self._count_upload(source.nbytes)
            array = symcl.DeviceArray.from_numpy(source, self.device)
            self.known[array] = Known.of_upload(source, array)
            self.storages.give_away(buffer)
            self.tape.part_from(buffer)
            buffer.array = array
            buffer.lay_out(buffer.layout)

    def _count_upload(self, nbytes: int) -> None:
        """Run the tape if it alone holds on to many uploads. The few of one step never cut that step."""
        if self._uploads >= _FEW_UPLOADS and self._uploaded_bytes >= _MOST_HELD_BYTES:
            self._uploads = self._uploaded_bytes = 0
            held = [x.array.nbytes for x in self.tape.cells() if type(x.array) is symcl.DeviceArray and not x.is_in_use]
            if len(held) >= _FEW_UPLOADS // 2 and sum(held) >= _MOST_HELD_BYTES // 2:
                self.flush()
        self._uploads += 1
        self._uploaded_bytes += nbytes


def lost_error() -> RuntimeError:
    """The error for a use of a tensor whose computation failed."""
    return RuntimeError("This ocl tensor has no value, because the run that was to compute it failed. Compute it anew.")


def device_names() -> list[str]:
    """The symcl device that each index stands for."""
    return ["numpy"] if symcl.config.device == "numpy" else [info.name for info in list_devices()]


def default_index() -> int:
    """The index of symcl's default device. PyTorch has its own default dtype, so floatX plays no part."""
    name, names = default_device(needs_float64=False).name, device_names()
    if name not in names:
        raise DeviceError("No OpenCL device works here. `symcl doctor` says why.")
    return names.index(name)


def current_index() -> int:
    """The index that a bare "ocl" stands for."""
    index = chosen_index.get()
    return default_index() if index is None else index


def queue_for(index: int | None) -> Queue:
    """The queue of a device, which is opened on first use."""
    index = current_index() if index is None else index
    if index not in _open:
        names = device_names()
        if not 0 <= index < len(names):
            known = ", ".join(f"{NAME}:{n} ({name})" for n, name in enumerate(names)) or "none"
            raise DeviceError(f"There is no device {NAME}:{index}. This machine has: {known}. See `symcl devices`.")
        _open[index] = Queue(index, symcl.get_device(names[index]))
    return _open[index]


def open_queues() -> list[Queue]:
    """The queues of the devices in use."""
    return list(_open.values())


def seed_all(seed: int) -> None:
    """Seed every device, without opening any."""
    global _seed
    _seed = seed
    for queue in open_queues():
        queue.seed(seed)

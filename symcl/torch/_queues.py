"""Each device's pending work, compiled programs and random state."""

import hashlib
import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

import symcl
from symcl.errors import DeviceError, DeviceMemoryError
from symcl.linker.driver import list_devices
from symcl.torch._storages import Storages
from symcl.torch._tape import Buffer, Program, Tape

NAME = "ocl"
_MOST_PROGRAMS = 64
_MOST_UNREAD_CHECKS = 256

lock = threading.RLock()  # held by every kernel
_open: dict[int, "Queue"] = {}
_serials = itertools.count()
_seed: int | None = None


class NeedsValues(Exception):
    """A function that was being traced asked for the contents of a tensor."""


class Queue:
    """The state of one `ocl:N`."""

    def __init__(self, index: int, device: Any) -> None:
        self.serial, self.device, self.place = next(_serials), device, torch.device(NAME, index)
        self.storages = Storages(partial(Buffer, self))
        self.tape = Tape({})
        self.is_tracing = False
        self.programs: OrderedDict[Any, Program] = OrderedDict()
        self._unread: list[tuple[symcl.DeviceArray, tuple[type[Exception], str]]] = []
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
            results, expected = self._run(tape, wanted) if wanted else ([], tape.expected)
        except Exception as error:
            self.tape = Tape({})
            for buffer in targets:
                buffer.key = None if buffer.array is None else buffer.key
            error.add_note(
                f"{self.place} runs operations late, so the cause may be an earlier line. The {len(tape.steps)} "
                "that were waiting have been dropped, and tensors that they changed keep their earlier values."
            )
            raise
        # In one call, or after Ctrl-C the tape could run again on some of its own results.
        deque(map(setattr, [self, *targets], ["tape", *["array"] * len(targets)], [Tape(expected), *results]), maxlen=0)
        if len(self._unread) > _MOST_UNREAD_CHECKS:
            self._raise_failed_checks()

    def _run(self, tape: Tape, wanted: tuple[int, ...]) -> tuple[list[Any], dict[int, Any]]:
        leaves = tape.leaves()
        key = tape.signature(), tuple(leaves), wanted, symcl.config.matmul_precision, symcl.config.vendor_kernels
        program = self.programs.pop(key, None) or Program(tape, wanted, self.device)
        try:
            results = program(leaves.values())
        except DeviceMemoryError:
            self.programs.clear()  # each holds working memory
            results = program(leaves.values())
        self.programs[key] = program
        if len(self.programs) > _MOST_PROGRAMS:
            self.programs.popitem(last=False)
        self._unread += zip(results[len(wanted) :], program.messages)
        return results, program.sequel

    def _raise_failed_checks(self) -> None:
        unread, self._unread = self._unread, []
        for holds, (error, message) in unread:
            if not holds:
                raise error(f"{message} {self.place} runs operations late, so the cause may be an earlier line.")

    def synchronize(self) -> None:
        """Run all recorded work, and wait for it."""
        self.flush()
        self.device.synchronize()
        self._raise_failed_checks()

    def fetch(self, buffer: Buffer) -> torch.Tensor:
        """A CPU tensor whose storage is a copy of the buffer."""
        with lock:
            if self.is_tracing or buffer in self.tape.written:
                self.flush()
            self._raise_failed_checks()
        if buffer.is_lost:
            raise lost_error()
        shape, strides, _, dtype = buffer.layout
        whole = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        return whole.zero_() if buffer.array is None else whole.copy_(torch.from_numpy(np.asarray(buffer.array.get())))

    def store(self, buffer: Buffer, values: torch.Tensor) -> None:
        """Replace a buffer's contents by a CPU tensor of its shape and dtype."""
        array = symcl.DeviceArray.from_numpy(values.detach().resolve_neg().numpy(), self.device)
        with lock:
            self.storages.give_away(buffer)
            self.tape.part_from(buffer)
            buffer.array = array
            buffer.lay_out(buffer.layout)


def lost_error() -> RuntimeError:
    """The error for a use of a tensor whose computation failed."""
    return RuntimeError("This ocl tensor has no value, because the run that was to compute it failed. Compute it anew.")


def device_names() -> list[str]:
    """The symcl device that each index stands for."""
    return ["numpy"] if symcl.config.device == "numpy" else [info.name for info in list_devices()]


def default_index() -> int:
    """The index of symcl's default device."""
    name, names = symcl.get_device().name, device_names()
    if name not in names:
        raise DeviceError("No OpenCL device works here. `symcl doctor` says why.")
    return names.index(name)


def queue_for(index: int | None) -> Queue:
    """The queue of a device, which is opened on first use."""
    index = default_index() if index is None else index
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

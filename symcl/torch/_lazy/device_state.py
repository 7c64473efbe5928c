"""The state of each open `ocl` device: its lazy trace, its compiled traces and its random generator."""

import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch

import symcl
from symcl.configuration import compile_flags
from symcl.errors import DeviceError
from symcl.linker.array import DeviceArray, hold
from symcl.linker.base_device import Device
from symcl.linker.devices import default_device
from symcl.linker.opencl.driver import list_devices
from symcl.torch._lazy.lazy_trace import LazyBuffer, LazyTrace, PredictedTrace
from symcl.torch._lazy.storages import StoragePool
from symcl.torch._lazy.trace_cache import TraceCache
from symcl.torch._values.shadows import ShadowValue

NAME = "ocl"
_FEW_UPLOADS = 8
_MOST_HELD_BYTES = 32 * 2**20

lock = threading.RLock()  # held by every kernel
chosen_index: ContextVar[int | None] = ContextVar("ocl", default=None)  # by `torch.ocl.device`
is_saving = ContextVar("is_saving", default=False)  # within `torch.save`, which pickling calls too
_open: dict[int, "DeviceState"] = {}
on_first_use: list[Callable[[], None]] = []  # called once, before the first device opens
_serials = itertools.count()
_seed: int | None = None


class DataDependent(Exception):
    """The signal that a function cannot be captured, because it needs the contents of a tensor."""


class DeviceState:
    """The state of one `ocl:N`."""

    def __init__(self, index: int, device: Device) -> None:
        self.serial, self.device, self.torch_device = next(_serials), device, torch.device(NAME, index)
        self.process = os.getpid()
        self.storages = StoragePool(self.torch_device, partial(LazyBuffer, self))
        self.trace = LazyTrace({})
        self.is_capturing = False
        self.compiled_traces = TraceCache(device)
        self.shadows: WeakKeyDictionary[symcl.DeviceArray, ShadowValue] = WeakKeyDictionary()
        self.has_lost_values = False
        self.postponed: Exception | None = None
        self._recent: list[ShadowValue] = []  # those from the last trace
        self._uploads = self._uploaded_bytes = 0
        self.seed(torch.initial_seed() if _seed is None else _seed)

    def seed(self, seed: int) -> None:
        """Restart the random numbers. Each draw takes the next key, so nearby seeds must start far apart."""
        self.next_key = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:7], "little")

    @contextmanager
    def capturing(self) -> Iterator[LazyTrace]:
        """Capture operations on a separate trace that never runs. Its random keys count from 0."""
        before = self.trace, self.is_capturing, self.next_key
        self.trace, self.is_capturing, self.next_key = LazyTrace({}), True, 0
        try:
            yield self.trace
        finally:
            self.trace, self.is_capturing, self.next_key = before

    def flush(self) -> None:
        """Start all recorded work. If it fails, every tensor keeps the value that it had before that work."""
        if self.is_capturing:
            raise DataDependent
        trace = self.trace
        trace.written.difference_update(self.storages.take_back())
        alive = [x for x in trace.written if isinstance(x, LazyBuffer) and x.owner() is not None]
        by_number = dict(zip(trace.numbers(alive), alive))
        wanted = tuple(sorted(by_number))
        targets = list(map(by_number.__getitem__, wanted))

        def publish(predicted: PredictedTrace, results: list[DeviceArray | None]) -> Iterator[None]:
            # In one step, or after Ctrl-C the trace could run again on some of its own results.
            names = ["trace", *["array"] * len(targets)]
            return map(setattr, [self, *targets], names, [LazyTrace(predicted), *results])

        try:
            if wanted:
                self.run(trace, wanted, publish)
            else:
                self.trace = LazyTrace(trace.predicted)
        except Exception as error:
            self._drop(trace, targets)
            error.add_note(
                f"{self.torch_device} runs operations late, so the cause may be an earlier line. The {len(trace.ops)} "
                "that were waiting have been dropped, and tensors that they changed keep their earlier values."
            )
            raise
        self._uploads = self._uploaded_bytes = 0
        if wanted:
            self._carry_over(trace, targets)

    def _drop(self, trace: LazyTrace, targets: list[LazyBuffer]) -> None:
        self.trace = LazyTrace({})
        for buffer in targets:
            if buffer.array is None:
                buffer.key, self.has_lost_values = None, True
        for undo in reversed(trace.undo):
            undo(trace.written)

    def _carry_over(self, trace: LazyTrace, targets: list[LazyBuffer]) -> None:
        """Keep what is known of a trace's results. Formulas last one more trace, in which labels are used."""
        older, self._recent = self._recent, []
        for buffer in filter(trace.shadows.__contains__, targets):
            if buffer.array is not None and buffer.array not in self.shadows:
                self.shadows[buffer.array] = shadow = trace.shadows[buffer].held_in(buffer.array)
                self._recent.append(shadow)
        for shadow in older:
            shadow.forget_formula()

    def run(
        self,
        trace: LazyTrace,
        wanted: tuple[int, ...],
        publish: Callable[[PredictedTrace, list[DeviceArray | None]], Iterable[object]] = lambda *_: (),
    ) -> tuple[list[DeviceArray | None], PredictedTrace]:
        """Compile a trace if it is new, and start it. Gives the wanted slots' arrays and the next prediction.

        A wanted slot that had a value may lose it, so `publish` must then put the new one in its place.
        """
        compiled, arguments, predicted = self.compiled_traces.prepare(trace, wanted)
        results = compiled(arguments, partial(publish, predicted))
        trace.mark_as_run()
        return results, predicted

    def follow_flags(self) -> None:
        """Let the next operations be compiled under the current flags, and those so far under their own."""
        if self.trace.ops and self.trace.flags != compile_flags():
            self.flush()
        self.trace.flags = compile_flags()

    def flush_quietly(self) -> None:
        """Start all recorded work, and postpone any error to the device's next use."""
        try:
            self.flush()
        except Exception as error:
            self.postponed = self.postponed or error

    def raise_postponed(self) -> None:
        """Raise the error, if any, that was kept back because it came while a file was being saved."""
        if self.postponed is not None:
            error, self.postponed = self.postponed, None
            raise error

    def synchronize(self) -> None:
        """Run all recorded work, and wait for it."""
        self.raise_postponed()
        self.flush()
        self.device.synchronize()

    def fetch(self, buffer: LazyBuffer) -> torch.Tensor:
        """A CPU tensor whose storage is a copy of the buffer."""
        with lock:
            try:
                if not is_saving.get():
                    self.raise_postponed()
                if self.is_capturing or buffer in self.trace.written:
                    self.flush()
            except Exception as error:
                if not is_saving.get() or buffer.is_lost:
                    raise
                self.postponed = error  # the file is open, so it gets the values from before the dropped work
            if buffer.is_lost:
                raise lost_error()
            (shape, strides, _, dtype), array = buffer.layout, buffer.array
            hold([array])  # while this thread waits for it, another may record and run an update
        whole = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        if array is None:
            return whole.zero_()
        values = np.asarray(array.get())
        with lock:
            array._holds -= 1
        return whole.copy_(torch.from_numpy(values))

    def store(self, buffer: LazyBuffer, values: torch.Tensor) -> None:
        """Replace a buffer's contents by a CPU tensor of its shape and dtype."""
        source = values.detach().resolve_neg().numpy()
        with lock:
            if not self.is_capturing:
                self._count_upload(source.nbytes)
            array = symcl.DeviceArray.from_numpy(source, self.device)
            self.shadows[array] = ShadowValue.of_upload(source, array)
            self.storages.give_away(buffer)
            self.trace.detach_from(buffer)
            buffer.array, array._holds = array, 0
            buffer.lay_out(buffer.layout)

    def _count_upload(self, nbytes: int) -> None:
        """Run the trace if it alone holds on to many uploads. The few of one training step never cut it."""
        if self._uploads >= _FEW_UPLOADS and self._uploaded_bytes >= _MOST_HELD_BYTES:
            self._uploads = self._uploaded_bytes = 0
            held = [
                x.array.nbytes for x in self.trace.slots() if type(x.array) is symcl.DeviceArray and not x.is_in_use
            ]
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


def state_for(index: int | None) -> DeviceState:
    """The state of a device, which is opened on first use."""
    index = current_index() if index is None else index
    if index not in _open:
        names = device_names()
        if not 0 <= index < len(names):
            known = ", ".join(f"{NAME}:{n} ({name})" for n, name in enumerate(names)) or "none"
            raise DeviceError(f"There is no device {NAME}:{index}. This machine has: {known}. See `symcl devices`.")
        while on_first_use:
            on_first_use.pop()()
        _open[index] = DeviceState(index, symcl.get_device(names[index]))
    return _open[index]


def open_states() -> list[DeviceState]:
    """The states of the devices in use."""
    return list(_open.values())


def seed_all(seed: int) -> None:
    """Seed every device, without opening any."""
    global _seed
    _seed = seed
    for state in open_states():
        state.seed(seed)

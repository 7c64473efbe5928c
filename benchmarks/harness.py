"""Timing, checking and reporting."""

import gc
import importlib
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

import symcl

PEERS = ("torch", "compile", "jax", "tinygrad", "pytensor")  # "compile" is torch.compile


class Absent(Exception):
    """A peer is not installed, cannot use this device, or was left out."""


@dataclass
class Row:
    """One comparison. Times are in seconds and memory in bytes."""

    name: str
    ours: float | None
    peer: str
    theirs: float | None
    target: float | None = None  # the least ratio that we hold ourselves to
    error: float | None = None
    limit: float | None = None  # the largest error that counts as right
    first_call: float | None = None
    memory: int | None = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """The peer's time over ours."""
        return self.theirs / self.ours if self.theirs and self.ours else None

    @property
    def correct(self) -> bool:
        """Whether the error is within its limit, which NaN is not."""
        return self.error is None or self.limit is None or self.error <= self.limit

    def __str__(self) -> str:
        def cell(value: float | None, width: int, style: str, scale: float = 1) -> str:
            return f"{'-' if value is None else format(value * scale, style):>{width}}"

        short = "<" if self.ratio and self.target and self.ratio < self.target else " "
        return (
            f"{self.name:26}{cell(self.ours, 9, '.4g', 1e3)}  {self.peer:17}{cell(self.theirs, 9, '.4g', 1e3)}"
            f"{cell(self.ratio, 7, '.2f')}{short}{cell(self.target, 5, '.2f')}{cell(self.error, 9, '.1e')}"
            f"{cell(self.first_call, 7, '.1f')}{cell(self.memory, 6, '.0f', 2**-20)}"
            + ("" if self.correct else f"  WRONG: the limit is {self.limit:.1e}")
            + (f"\n    {self.note}" if self.note else "")
        )


HEADER = (
    f"{'case':26}{'ours ms':>9}  {'peer':17}{'peer ms':>9}{'ratio':>7}{'must':>6}{'error':>9}{'1st s':>7}{'MiB':>6}"
)


@dataclass(frozen=True)
class Case:
    """A named benchmark, and the kinds of device on which it runs by default."""

    run: Callable[["Bench"], Iterable[Row]]
    kinds: tuple[str, ...]
    summary: str
    first: bool = False


@dataclass
class Usage:
    """What compiling and first calling a function took."""

    seconds: float = 0
    memory: int | None = None


class Bench:
    """The device and the settings of one run, and the peers' results so far."""

    def __init__(self, small: bool = False, seconds: float = 0.5, skip: Iterable[str] = ()) -> None:
        self.small, self.seconds, self.skip = small, 0 if small else seconds, set(skip)
        self.device: Any = symcl.get_device()
        self.is_opencl = self.device.name != "numpy"
        self.kind = "gpu" if self.is_opencl and not self.device.target.is_cpu else "cpu"
        self.description = str(self.device.info) if self.is_opencl else "numpy"
        self.absent: dict[str, str] = {}
        self._remembered: dict[Hashable, Any] = {}

    def upload(self, array: np.ndarray) -> symcl.DeviceArray:
        """Copy an input to the device."""
        return symcl.DeviceArray.from_numpy(array)

    def time(self, call: Callable[[], Any], synchronize: Callable[[], Any] | None = None) -> float:
        """The median time of a call after warm-up. Short calls are queued in batches, as a training loop would."""
        wait = synchronize or self.device.synchronize

        def sample(calls: int) -> float:
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            wait()
            return (time.perf_counter() - start) / calls

        if self.small:
            return sample(1)
        estimate = min(sample(1), sample(1))
        calls = max(1, min(200, round(self.seconds / 15 / estimate)))
        return statistics.median(sample(calls) for _ in range(max(3, min(15, int(self.seconds / estimate)))))

    @contextmanager
    def usage(self, **flags: Any) -> Iterator[Usage]:
        """Measure the time and the peak device memory of what runs inside, under the given flags."""
        pool = self.device.pool if self.is_opencl else None
        gc.collect()
        if pool:
            self.device.empty_cache()
            before = pool.peak_bytes = pool.used_bytes
        usage, start = Usage(), time.perf_counter()
        with symcl.change_flags(**flags):
            yield usage
        self.device.synchronize()
        usage.seconds = time.perf_counter() - start
        usage.memory = pool.peak_bytes - before if pool else None

    def require(self, peer: str, module: str | None = None) -> Any:
        """Import a peer's module, or raise `Absent`."""
        if peer in self.skip:
            raise Absent(f"--skip names {peer}")
        try:
            return importlib.import_module(module or peer)
        except ImportError as error:
            raise Absent(f"{peer} cannot be imported ({error})") from None

    def once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """A result that several rows share."""
        if key not in self._remembered:
            self._remembered[key] = compute()
        return self._remembered[key]

    def peer(self, name: str, key: Hashable, measure: Callable[[], Any]) -> Any:
        """A peer's measurement, taken once; None, with the reason noted, if it is absent or fails."""

        def guarded() -> Any:
            try:
                return measure()
            except Absent as reason:
                self.absent[name] = str(reason)
            except Exception as error:
                self.absent[f"{name} for {key}"] = f"it failed with {type(error).__name__}: {error!s:.300}"
            return None

        return self.once((name, key), guarded)


def relative_error(results: Sequence[Any], references: Sequence[Any]) -> float:
    """The norm of the difference over that of the float64 references, taking all the arrays as one vector."""
    difference = size = 0.0
    for result, reference in zip(results, references, strict=True):
        result = np.asarray(result, "float64")
        if result.shape != np.shape(reference):
            raise ValueError(f"Expected a result of shape {np.shape(reference)}, but got {result.shape}.")
        difference += float(np.square(result - reference).sum())
        size += float(np.square(reference).sum())
    return (difference / size) ** 0.5

"""Parallel builds. A driver compiles one program at a time in a process, so worker processes fill the disk cache."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, Popen
from time import perf_counter, sleep
from typing import TypeAlias

from symcl.codegen.emit.sources import KernelSource
from symcl.configuration import config
from symcl.graph.shapes.integers import ceiling_divide
from symcl.linker.opencl import driver
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.opencl.programs import Program
from symcl.linker.opencl.workarounds import pocl_scratch

Build: TypeAlias = tuple[str, tuple[str, ...], int]  # a source, its options, and the number of its kernels

_KERNELS_IN_CPU_PROGRAM, _KERNELS_IN_GPU_PROGRAM = 400, 4
_CHARACTERS_IN_GPU_PROGRAM = 80_000  # or the last long programs would keep all other builders waiting
_CHARACTERS_PER_WORKER = 40_000  # of source: about what compiles in the time that one takes to start
_MEMORY_PER_WORKER = 4 * 2**30  # each opens a context, which takes a small share of this
_MAX_WORKERS = 16
_SLOW_LOAD_SECONDS = 0.25
_POLL_SECONDS, _TIMEOUT_SECONDS = 0.01, 600


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _max_builders(device: OpenCLDevice) -> int:
    """How many processes may build for the device at once, this one included."""
    if not driver.can_start_python():
        return 1
    return max(min(device.info.memory // _MEMORY_PER_WORKER, _usable_cores(), _MAX_WORKERS), 1)


def _program_count(device: OpenCLDevice, kernels: int, characters: int) -> int:
    if device.info.kind != "cpu":
        return max(characters // _CHARACTERS_IN_GPU_PROGRAM, ceiling_divide(kernels, _KERNELS_IN_GPU_PROGRAM))
    # PoCL pays a large fixed price for each program, so there are only enough to give each core an equal share.
    cores = _max_builders(device) if device.target.is_cpu else 1  # workers would not build as a simulated GPU does
    return max(min(characters // _CHARACTERS_PER_WORKER, cores), ceiling_divide(kernels, _KERNELS_IN_CPU_PROGRAM))


def _equal_shares(lengths: dict[str, int], count: int) -> list[list[str]]:
    """The names in at most `count` lists, whose total lengths are about equal."""
    shares: list[list[str]] = [[] for _ in range(count)]
    totals = [0] * count
    for name in sorted(lengths, key=lambda name: -lengths[name]):
        shortest = totals.index(min(totals))
        shares[shortest].append(name)
        totals[shortest] += lengths[name]
    return list(filter(None, shares))


def into_programs(device: OpenCLDevice, kernels: Sequence[KernelSource]) -> list[list[KernelSource]]:
    """Distinct kernels, divided among programs. Those of one program have the same options."""
    by_options: dict[tuple[str, ...], dict[str, KernelSource]] = {}
    for kernel in kernels:
        by_options.setdefault(kernel.options, {})[kernel.name] = kernel
    programs: list[list[KernelSource]] = []
    for by_name in by_options.values():
        lengths = {name: len(kernel.text) for name, kernel in by_name.items()}
        shares = _equal_shares(lengths, _program_count(device, len(lengths), sum(lengths.values())))
        programs += [[by_name[name] for name in share] for share in shares]
    return programs


def _build_waiting(device: OpenCLDevice, folder: Path, builder: str) -> None:
    """Build each program that nobody else has taken. Its file bears the builder's name meanwhile.

    Files need no thread to hand them out, which a driver that holds Python's lock would stall.
    """
    for waiting in sorted(folder.glob("*.waiting")):
        try:
            taken = waiting.rename(waiting.with_suffix(f".{builder}"))
            source, options, kernel_count = json.loads(taken.read_bytes())
        except OSError:
            continue
        device.build(source, tuple(options), kernel_count)
        taken.unlink(missing_ok=True)


def serve() -> None:
    """The main function of a worker process."""
    name, config.base_compiledir, config.cache_size, folder, builder = sys.argv[1:]
    _build_waiting(OpenCLDevice(driver.devices_by_name()[name]), Path(folder), builder)


def _start_worker(device: OpenCLDevice, folder: Path, builder: str) -> Popen[bytes]:
    command = [sys.executable, "-c", f"import {__name__} as worker; worker.serve()"]
    command += [device.name, str(config.base_compiledir), str(config.cache_size), str(folder), builder]
    path = os.pathsep.join(str(entry) for entry in (Path(__file__).parents[3], *sys.path) if entry)
    environment = os.environ | {"PYTHONPATH": path, "POCL_CACHE_DIR": str(folder)}  # so that it leaves nothing behind
    return Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, env=environment)


def _build_in_parallel(device: OpenCLDevice, builds: Sequence[Build], count: int) -> None:
    """Build with workers, the longest source first. One that starts too late to take any is not waited for."""
    with tempfile.TemporaryDirectory(prefix="builds-", dir=pocl_scratch.folder(), ignore_cleanup_errors=True) as name:
        folder, workers = Path(name), {}
        for number, build in enumerate(sorted(builds, key=lambda build: -len(build[0]))):
            (folder / f"{number:06}.waiting").write_text(json.dumps(build))
        try:
            for builder in map(str, range(1, count)):
                workers[builder] = _start_worker(device, folder, builder)
            _build_waiting(device, folder, "0")
            deadline = perf_counter() + _TIMEOUT_SECONDS
            for builder, worker in workers.items():
                while any(folder.glob(f"*.{builder}")) and worker.poll() is None and perf_counter() < deadline:
                    sleep(_POLL_SECONDS)
        finally:
            for worker in workers.values():
                worker.kill()
            for worker in workers.values():
                worker.wait()


def _slow_to_build(device: OpenCLDevice, builds: Sequence[Build]) -> list[Build]:
    """Those that are not cached, or all but one if that one was slow to load.

    NVIDIA's binaries are not yet machine code. That is in a cache of the driver's, which may have lost it.
    """
    cached = [build for build in builds if device.has_built(*build[:2])]
    if cached and device.info.kind == "gpu":
        largest, start = max(cached, key=lambda build: len(build[0])), perf_counter()
        device.build(*largest)
        if perf_counter() - start > _SLOW_LOAD_SECONDS:
            cached = [largest]
    return [build for build in builds if build not in cached]


def build_all(device: OpenCLDevice, builds: Sequence[Build]) -> list[Program]:
    """The programs, in order."""
    missing = _slow_to_build(device, builds) if len(builds) > 1 else []
    count = min(
        len(missing),
        sum(len(source) for source, *_ in missing) // _CHARACTERS_PER_WORKER,
        _max_builders(device),
    )
    if count > 1 and config.cache_size:  # workers hand their programs over through the cache
        # A worker that fails costs only time: what is missing is then built here, where errors are reported.
        with suppress(OSError):
            _build_in_parallel(device, missing, count)
    return [device.build(*build) for build in builds]

"""Builds many programs at once. A driver compiles one at a time in a process, so helpers fill the cache on disk."""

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

from symcl.codegen.emit.kernel import Kernel
from symcl.configuration import config
from symcl.linker.devices import get_device
from symcl.linker.opencl import driver
from symcl.linker.opencl.device import OpenCLDevice, Program
from symcl.linker.opencl.workarounds import pocl_scratch

Build: TypeAlias = tuple[str, tuple[str, ...]]  # a source and its options

_KERNELS_IN_CPU_PROGRAM, _KERNELS_IN_GPU_PROGRAM = 400, 4
_CHARACTERS_IN_GPU_PROGRAM = 80_000  # or the last long programs would keep all other builders waiting
_CHARACTERS_FOR_A_HELPER = 40_000  # of source: about what compiles in the time that one takes to start
_MEMORY_FOR_A_HELPER = 4 * 2**30  # each opens a context, which takes a small share of this
_MOST_HELPERS = 16
_SLOW_LOAD_SECONDS = 0.25
_POLL_SECONDS, _PATIENCE_SECONDS = 0.01, 600


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _most_builders(device: OpenCLDevice) -> int:
    """How many processes may build for the device at once, this one included."""
    if not driver.can_start_python():
        return 1
    return max(min(device.info.memory // _MEMORY_FOR_A_HELPER, _usable_cores(), _MOST_HELPERS), 1)


def _program_count(device: OpenCLDevice, kernels: int, characters: int) -> int:
    if device.info.kind != "cpu":
        return max(characters // _CHARACTERS_IN_GPU_PROGRAM, -(-kernels // _KERNELS_IN_GPU_PROGRAM))
    # PoCL pays a large fixed price for each program, so there are only enough to give each core an equal share.
    cores = _most_builders(device) if device.target.is_cpu else 1  # helpers would not build as a simulated GPU does
    return max(min(characters // _CHARACTERS_FOR_A_HELPER, cores), -(-kernels // _KERNELS_IN_CPU_PROGRAM))


def _equal_shares(lengths: dict[str, int], count: int) -> list[list[str]]:
    """The names in at most `count` lists, whose total lengths are about equal."""
    shares: list[list[str]] = [[] for _ in range(count)]
    totals = [0] * count
    for name in sorted(lengths, key=lambda name: -lengths[name]):
        shortest = totals.index(min(totals))
        shares[shortest].append(name)
        totals[shortest] += lengths[name]
    return list(filter(None, shares))


def into_programs(device: OpenCLDevice, kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    """The kernels of each program. Those of one program have the same options."""
    by_options: dict[tuple[str, ...], dict[str, list[Kernel]]] = {}
    for kernel in kernels:
        by_options.setdefault(kernel.options, {}).setdefault(kernel.name, []).append(kernel)
    batches: list[list[Kernel]] = []
    for by_name in by_options.values():
        lengths = {name: len(alike[0].text) for name, alike in by_name.items()}
        programs = _equal_shares(lengths, _program_count(device, len(lengths), sum(lengths.values())))
        batches += [[kernel for name in program for kernel in by_name[name]] for program in programs]
    return batches


def _build_waiting(device: OpenCLDevice, folder: Path, builder: str) -> None:
    """Build each program that nobody else has taken. Its file bears the builder's name meanwhile.

    Files need no thread to hand them out, which a driver that holds Python's lock would stall.
    """
    for waiting in sorted(folder.glob("*.waiting")):
        try:
            taken = waiting.rename(waiting.with_suffix(f".{builder}"))
            source, options = json.loads(taken.read_bytes())
        except OSError:
            continue
        device.build(source, tuple(options))
        taken.unlink(missing_ok=True)


def serve() -> None:
    """A helper's work."""
    name, config.base_compiledir, config.cache_size, folder, builder = sys.argv[1:]
    device = get_device(name)
    assert isinstance(device, OpenCLDevice)
    _build_waiting(device, Path(folder), builder)


def _start_helper(device: OpenCLDevice, folder: Path, builder: str) -> Popen[bytes]:
    command = [sys.executable, "-c", f"import {__name__} as helper; helper.serve()"]
    command += [device.name, str(config.base_compiledir), str(config.cache_size), str(folder), builder]
    path = os.pathsep.join(str(entry) for entry in (Path(__file__).parents[3], *sys.path) if entry)
    environment = os.environ | {"PYTHONPATH": path, "POCL_CACHE_DIR": str(folder)}  # so that it leaves nothing behind
    return Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, env=environment)


def _share_out(device: OpenCLDevice, builds: Sequence[Build], count: int) -> None:
    """Build with helpers, the longest source first. One that starts too late to take any is not waited for."""
    with tempfile.TemporaryDirectory(prefix="builds-", dir=pocl_scratch.folder(), ignore_cleanup_errors=True) as name:
        folder, helpers = Path(name), {}
        for number, build in enumerate(sorted(builds, key=lambda build: -len(build[0]))):
            (folder / f"{number:06}.waiting").write_text(json.dumps(build))
        try:
            for builder in map(str, range(1, count)):
                helpers[builder] = _start_helper(device, folder, builder)
            _build_waiting(device, folder, "0")
            deadline = perf_counter() + _PATIENCE_SECONDS
            for builder, helper in helpers.items():
                while any(folder.glob(f"*.{builder}")) and helper.poll() is None and perf_counter() < deadline:
                    sleep(_POLL_SECONDS)
        finally:
            for helper in helpers.values():
                helper.kill()
            for helper in helpers.values():
                helper.wait()


def _slow_to_build(device: OpenCLDevice, builds: Sequence[Build]) -> list[Build]:
    """Those that are not cached, or all but one if that one was slow to load.

    NVIDIA's binaries are not yet machine code. That is in a cache of the driver's, which may have lost it.
    """
    cached = [build for build in builds if device.has_built(*build)]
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
        sum(len(source) for source, _ in missing) // _CHARACTERS_FOR_A_HELPER,
        _most_builders(device),
    )
    if count > 1 and config.cache_size:  # helpers hand their programs over through the cache
        # A helper that fails costs only time: what is missing is then built here, where errors are reported.
        with suppress(OSError):
            _share_out(device, missing, count)
    return [device.build(*build) for build in builds]

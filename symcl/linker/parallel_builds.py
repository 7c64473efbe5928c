"""Builds many programs at once. A driver compiles one at a time in a process, so helpers fill the cache on disk."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import TypeAlias

from symcl.codegen.kernel import Kernel
from symcl.configuration import config
from symcl.linker.devices import get_device
from symcl.linker.opencl import OpenCLDevice, Program

Build: TypeAlias = tuple[str, tuple[str, ...]]  # a source and its options

_KERNELS_IN_CPU_PROGRAM, _KERNELS_IN_GPU_PROGRAM = 400, 4
_CHARACTERS_FOR_A_HELPER = 40_000  # of source: about what compiles in the time that one takes to start
_MEMORY_FOR_A_HELPER = 4 * 2**30  # each opens a context, which takes a small share of this
_MOST_HELPERS = 8
_SLOW_LOAD_SECONDS = 0.25
_PATIENCE_SECONDS = 600


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _most_builders(device: OpenCLDevice) -> int:
    """How many processes may build for the device at once, this one included."""
    is_frozen = getattr(sys, "frozen", False)  # such an application's executable is no Python
    return 1 if is_frozen else max(min(device.info.memory // _MEMORY_FOR_A_HELPER, _usable_cores(), _MOST_HELPERS), 1)


def _cpu_programs(device: OpenCLDevice, lengths: dict[str, int]) -> list[list[str]]:
    """PoCL pays a large fixed price for each program, so there are only enough to give each core an equal share."""
    cores = _most_builders(device) if device.target.is_cpu else 1  # helpers would not build as a simulated GPU does
    count = max(
        min(sum(lengths.values()) // _CHARACTERS_FOR_A_HELPER, cores), -(-len(lengths) // _KERNELS_IN_CPU_PROGRAM)
    )
    programs: list[list[str]] = [[] for _ in range(count)]
    totals = [0] * count
    for name in sorted(lengths, key=lambda name: -lengths[name]):
        shortest = totals.index(min(totals))
        programs[shortest].append(name)
        totals[shortest] += lengths[name]
    return list(filter(None, programs))


def into_programs(device: OpenCLDevice, kernels: Sequence[Kernel]) -> list[list[int]]:
    """The numbers of the kernels in each program. Those of one program have the same options."""
    by_options: dict[tuple[str, ...], dict[str, list[int]]] = {}
    for number, kernel in enumerate(kernels):
        by_options.setdefault(kernel.options, {}).setdefault(kernel.name, []).append(number)
    batches: list[list[int]] = []
    for by_name in by_options.values():
        if device.info.kind == "cpu":
            programs = _cpu_programs(device, {name: len(kernels[alike[0]].text) for name, alike in by_name.items()})
        else:
            names, size = list(by_name), _KERNELS_IN_GPU_PROGRAM
            programs = [names[start : start + size] for start in range(0, len(names), size)]
        batches += [[number for name in program for number in by_name[name]] for program in programs]
    return batches


def _ask_helper(device: OpenCLDevice, builds: Sequence[Build]) -> None:
    """A helper that fails costs only time: what is missing is then built here, where errors are reported."""
    request = json.dumps([device.name, str(config.base_compiledir), builds]).encode()
    path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, sys.path)])
    command = [sys.executable, "-c", f"import {__name__} as helper; helper.serve()"]
    with suppress(OSError, subprocess.SubprocessError):
        environment = os.environ | {"PYTHONPATH": path}
        subprocess.run(command, input=request, capture_output=True, env=environment, timeout=_PATIENCE_SECONDS)


def serve() -> None:
    """A helper's work."""
    name, config.base_compiledir, builds = json.load(sys.stdin)
    device = get_device(name)
    assert isinstance(device, OpenCLDevice)
    for source, options in builds:
        device.build(source, tuple(options))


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
    if count > 1:
        missing.sort(key=lambda build: -len(build[0]))
        with ThreadPoolExecutor(count) as pool:
            for number in range(1, count):
                pool.submit(_ask_helper, device, missing[number::count])
            for build in missing[::count]:
                device.build(*build)
    return [device.build(*build) for build in builds]

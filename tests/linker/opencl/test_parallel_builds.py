"""Which programs are shared out among worker processes, and what those leave in the cache."""

import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.targets import checked_function, numbers

import symcl
import symcl.tensor as T
from symcl.errors import BuildError
from symcl.linker.opencl import parallel_builds
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.opencl.workarounds import pocl_scratch

BUILDS = [(f"kernel void fill(global int *x) {{ x[0] = {10**n}; }}", (), 1) for n in range(4)]


@pytest.fixture
def workers(empty_cache, monkeypatch):
    """The processes that get started, one at a time. `workers.code` replaces theirs."""

    def start(command, **options):
        started.processes.append(subprocess.Popen([*command[:2], started.code or command[2], *command[3:]], **options))
        return started.processes[-1]

    started = SimpleNamespace(processes=[], code=None)
    monkeypatch.setattr(parallel_builds, "Popen", start)
    monkeypatch.setattr(parallel_builds, "_CHARACTERS_PER_WORKER", 10)
    monkeypatch.setattr(parallel_builds, "_MEMORY_PER_WORKER", 1)
    monkeypatch.setattr(parallel_builds, "_MAX_WORKERS", 2)
    monkeypatch.setattr(parallel_builds, "_usable_cores", lambda: 2)
    yield started
    for process in started.processes:
        folder = Path(process.args[-2])
        assert process.returncode is not None and not folder.exists() and str(folder.parent) == pocl_scratch.folder()


def slow_device(monkeypatch, workers, kind=None):
    """A device of its own, whose builds in this process wait until workers have taken all the other programs."""

    def build(*parts):
        while any(any(Path(process.args[-2]).glob("*.waiting")) for process in workers.processes):
            time.sleep(0.01)
        return OpenCLDevice.build(device, *parts)

    device = OpenCLDevice(symcl.get_device(kind).info)
    monkeypatch.setattr(device, "build", build)
    return device


def test_a_worker_takes_all_that_this_process_is_too_slow_for(workers, monkeypatch):
    device = slow_device(monkeypatch, workers)
    assert [program.source for program in parallel_builds.build_all(device, BUILDS)] == [text for text, *_ in BUILDS]
    assert device.builds_from_source <= 1


def test_workers_start_with_a_path_object_on_the_search_path(workers, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    device = slow_device(monkeypatch, workers)
    parallel_builds.build_all(device, BUILDS[:3])
    assert device.builds_from_source <= 1


def test_an_embedded_python_builds_alone(workers, monkeypatch):
    device = OpenCLDevice(symcl.get_device().info)
    monkeypatch.setattr(sys, "executable", None)
    parallel_builds.build_all(device, BUILDS[:2])
    assert device.builds_from_source == 2 and not workers.processes


def test_a_worker_that_is_slow_to_start_is_not_waited_for(workers):
    workers.code, device = "import time; time.sleep(3600)", OpenCLDevice(symcl.get_device().info)
    parallel_builds.build_all(device, BUILDS[:2])
    assert device.builds_from_source == 2 and len(workers.processes) == 1


@pytest.mark.parametrize(("then", "patience"), [("os._exit(1)", 3600), ("time.sleep(3600)", 0.1)])
def test_the_program_of_a_worker_that_dies_or_hangs_is_built_here(workers, monkeypatch, then, patience):
    workers.code = f"""
import os, time
from symcl.linker.opencl import parallel_builds
parallel_builds.OpenCLDevice.build = lambda *_: {then}
parallel_builds.serve()"""
    monkeypatch.setattr(parallel_builds, "_TIMEOUT_SECONDS", patience)
    device = slow_device(monkeypatch, workers)
    assert len(parallel_builds.build_all(device, BUILDS[:2])) == device.builds_from_source == 2


@pytest.mark.parametrize("text", ["nonsense", "nonsense" + " " * 100], ids=["a worker's", "this process's"])
def test_an_error_in_a_program_is_reported_here(workers, monkeypatch, text):
    with pytest.raises(BuildError, match="nonsense"):
        parallel_builds.build_all(slow_device(monkeypatch, workers), [BUILDS[0], (text, (), 1)])


@pytest.mark.pocl
@pytest.mark.parametrize("workers_work", [True, False])
def test_a_cpus_kernels_are_shared_out_among_its_cores(workers, monkeypatch, workers_work):
    device, x = slow_device(monkeypatch, workers, "cpu"), T.fmatrix()
    if not workers_work:
        monkeypatch.setattr(sys, "executable", "/no/such/python")
    checked_function([x], [T.nnet.softmax(x @ x.T), T.sort(x), x.var(0)], [numbers(5, 7)], device)
    assert device.builds_from_source == (1 if workers_work else 2)


@pytest.mark.parametrize(("seconds", "wanted"), [(0.01, [3]), (2, [0, 1, 3])])
def test_cached_programs_are_shared_out_too_if_one_loads_slowly(monkeypatch, seconds, wanted):
    loaded = []
    device = SimpleNamespace(
        info=SimpleNamespace(kind="gpu"),
        has_built=lambda source, options: (source, options, 1) in BUILDS[:3],
        build=lambda *build: loaded.append(build),
    )
    monkeypatch.setattr(parallel_builds, "perf_counter", lambda: seconds * len(loaded))
    assert parallel_builds._slow_to_build(device, BUILDS) == [BUILDS[n] for n in wanted]


def test_a_gpus_long_kernels_get_programs_of_their_own():
    lengths = [100_000] * 3 + [1000] * 12
    kernels = [SimpleNamespace(name=f"k{n}", options=(), text="x" * length) for n, length in enumerate(lengths)]
    programs = parallel_builds.into_programs(SimpleNamespace(info=SimpleNamespace(kind="gpu")), kernels)
    assert sorted(sum(len(kernel.text) for kernel in program) for program in programs) == [12_000, *[100_000] * 3]

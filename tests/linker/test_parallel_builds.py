"""Which programs are shared out among helper processes, and what those leave in the cache."""

import sys
from types import SimpleNamespace

import pytest
from backend.targets import checked_function, numbers

import symcl
import symcl.tensor as T
from symcl.linker import parallel_builds
from symcl.linker.opencl import OpenCLDevice

BUILDS = [(f"kernel void fill(global int *x) {{ x[0] = {10**n}; }}", ()) for n in range(4)]


def test_a_helpers_programs_are_not_built_again(empty_cache):
    device = symcl.get_device()
    parallel_builds._ask_helper(device, BUILDS[:2])
    before = device.builds_from_source
    parallel_builds.build_all(device, BUILDS[:3])
    assert device.builds_from_source == before + 1


@pytest.mark.pocl
@pytest.mark.parametrize("helpers_work", [True, False])
def test_a_cpus_kernels_are_shared_out_among_its_cores(empty_cache, monkeypatch, helpers_work):
    device, x = OpenCLDevice(symcl.get_device("cpu").info), T.fmatrix()
    monkeypatch.setattr(parallel_builds, "_CHARACTERS_FOR_A_HELPER", 1000)
    monkeypatch.setattr(parallel_builds, "_MEMORY_FOR_A_HELPER", 1)
    monkeypatch.setattr(parallel_builds, "_MOST_HELPERS", 2)
    monkeypatch.setattr(parallel_builds, "_usable_cores", lambda: 2)
    if not helpers_work:
        monkeypatch.setattr(sys, "executable", "/no/such/python")
    checked_function([x], [T.nnet.softmax(x @ x.T), T.sort(x), x.var(0)], [numbers(5, 7)], device)
    assert device.builds_from_source == (1 if helpers_work else 2)


@pytest.mark.parametrize(("seconds", "wanted"), [(0.01, [3]), (2, [0, 1, 3])])
def test_cached_programs_are_shared_out_too_if_one_loads_slowly(monkeypatch, seconds, wanted):
    loaded = []
    device = SimpleNamespace(
        info=SimpleNamespace(kind="gpu"),
        has_built=lambda *build: build in BUILDS[:3],
        build=lambda *build: loaded.append(build),
    )
    monkeypatch.setattr(parallel_builds, "perf_counter", lambda: seconds * len(loaded))
    assert parallel_builds._slow_to_build(device, BUILDS) == [BUILDS[n] for n in wanted]

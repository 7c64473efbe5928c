"""Which programs are shared out among helper processes, and what those leave in the cache."""

from types import SimpleNamespace

import pytest

import symcl
from symcl.linker import parallel_builds

BUILDS = [(f"kernel void fill(global int *x) {{ x[0] = {10**n}; }}", ()) for n in range(4)]


def test_a_helpers_programs_are_not_built_again(empty_cache):
    device = symcl.get_device()
    parallel_builds._ask_helper(device, BUILDS[:2])
    before = device.builds_from_source
    parallel_builds.build_all(device, BUILDS[:3])
    assert device.builds_from_source == before + 1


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

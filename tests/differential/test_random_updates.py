"""Random updates in place against NumPy. SYMCL_TEST_GRAPHS=1000 runs about that many programs on each target."""

import os

import pytest
from support.targets import device_for
from support.updates import in_place_at_any_size

import symcl
from differential.updates import check_programs

_IN_FUNCTION = 4
COUNT = int(os.environ.get("SYMCL_TEST_GRAPHS", "8"))


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    in_place_at_any_size(monkeypatch.setattr)


@pytest.mark.parametrize(("target", "first"), [("real", 0), pytest.param("gpu", 10**6, marks=pytest.mark.full)])
def test_devices_agree_with_numpy(target, first):
    for seed in range(first, first + COUNT, _IN_FUNCTION):
        check_programs(range(seed, seed + _IN_FUNCTION), device_for(target))


@pytest.mark.full
@pytest.mark.parametrize("name", ["in_place", "fusion", "layout", "launch_packing", "loop_invariants"])
def test_with_a_pass_switched_off(name):
    check_programs(range(100, 108), device_for("real"), symcl.Mode().excluding(name))

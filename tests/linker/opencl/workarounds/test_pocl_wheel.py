"""The PoCL wheel on a CPU where it has AVX-512 half on is patched, or else refused."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from processes import run

from symcl.linker.devices import get_device
from symcl.linker.opencl import driver, health
from symcl.linker.opencl.workarounds import pocl_wheel

ZEN_4 = {"vendor_id": "vendor_id : AuthenticAMD", "cpu family": "cpu family : 25", "flags": "flags : avx2 avx512f"}
WIDE_FUNCTION = """
        import math, numpy as np, symcl, symcl.tensor as T
        x, values = T.dvector(), np.linspace(-1, 1, 35)
        try:
            results = symcl.function([x], T.erf(x), device="cpu")(values)
            print("right" if np.allclose(results, list(map(math.erf, values)), atol=1e-14) else "wrong")
        except symcl.errors.DeviceError as error:
            print("refused" if "before any other use of OpenCL" in str(error) else error)
"""


@pytest.mark.parametrize(
    ("version", "lanes", "wanted"),
    [
        ("OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-znver3", 16, True),  # the wheel on Zen 4
        ("OpenCL 3.0 PoCL HSTR: pthread-x86_64-unknown-linux-gnu-znver3", 8, False),  # and on Zen 3
        ("OpenCL 3.0 PoCL HSTR: pthread-x86_64-pc-linux-gnu-skylake-avx512", 16, False),
        ("OpenCL 3.0 (Build 0)", 16, False),
    ],
)
def test_which_drivers_are_mismatched(version, lanes, wanted):
    assert pocl_wheel.is_mismatched(SimpleNamespace(version=version, native_vector_width_float=lanes)) == wanted


@pytest.mark.parametrize("change", [{"flags": "flags : avx2"}, {"cpu family": "cpu family : 26"}, {"vendor_id": ""}])
def test_other_processors_are_left_alone(tmp_path, change):
    pocl_wheel.load_patched(str(tmp_path), ZEN_4 | change)
    assert not any(tmp_path.iterdir())


def test_a_driver_that_miscompiles_is_refused_whatever_its_verdict(empty_cache):
    info = get_device().info
    for judge in (health.examine, health.problem_with):
        assert "symcl.get_device()" in judge(replace(info, miscompiles=True)).splitlines()[0]
    assert health.problem_with(info) == ""


@pytest.mark.pocl
@pytest.mark.parametrize("first", ["pass", "import pyopencl; pyopencl.get_platforms()"], ids=["symcl", "pyopencl"])
def test_wide_built_in_functions_are_never_wrong_whoever_starts_the_driver(first):
    is_too_late = first != "pass" and any(info.patched_library for info in driver.list_devices())
    assert run(f"\n        {first}{WIDE_FUNCTION}") in (("refused", "right") if is_too_late else ("right",))

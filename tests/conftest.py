"""Options and isolation shared by all tests.

`SYMCL_FLAGS=device=... pytest` chooses the device. Compiled programs are kept in .pytest_cache, or in the folder
that SYMCL_TEST_CACHE names, so a second run is quicker than the first.
"""

import importlib.util
import math
import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

# Through the environment and before symcl is imported, so that subprocesses and notebooks agree with this process.
_cache = os.path.abspath(os.environ.get("SYMCL_TEST_CACHE") or ROOT / ".pytest_cache" / "symcl")
os.environ["SYMCL_FLAGS"] = f'base_compiledir="{_cache}",{os.environ.get("SYMCL_FLAGS", "")}'
os.environ["SYMCLRC"] = os.devnull
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def _has_pocl():
    from symcl.linker.opencl import driver

    return any(info.is_pocl for info in driver.list_devices())


def _has_modules(*names):
    return all(map(importlib.util.find_spec, names))


def _has_torchvision_and_gpu():
    from symcl.linker.opencl import driver

    return _has_modules("torchvision") and any(info.kind == "gpu" for info in driver.list_devices())


def _can_mount():
    command = ["unshare", "--map-root-user", "--mount", "mount", "-t", "tmpfs", "none", str(ROOT / "tests")]
    return bool(shutil.which("unshare")) and subprocess.run(command, capture_output=True).returncode == 0


def _has_large_memory():
    from symcl.linker.devices import get_device

    device = get_device()
    return device.name != "numpy" and device.info.kind == "gpu" and device.target.max_allocation >= 9 * 2**30


def pytest_collection_modifyitems(config, items):
    conditions = {"full": lambda: config.getoption("--full"), "pocl": _has_pocl, "mounts": _can_mount}
    conditions |= {"large_memory": _has_large_memory, "oclgrind": lambda: shutil.which("oclgrind")}
    conditions |= {"torchvision": _has_torchvision_and_gpu, "pretrained": lambda: _has_modules("transformers")}
    for marker, is_met in conditions.items():
        marked = [item for item in items if item.get_closest_marker(marker)]
        if marked and not is_met():
            config.hook.pytest_deselected(items=marked)
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.fixture(scope="session", autouse=True)
def _require_opencl():
    """Without this, a machine with no working device would pass the tests on the NumPy interpreter."""
    from symcl.configuration import config
    from symcl.linker.devices import get_device

    if config.device != "numpy" and get_device().name == "numpy":
        pytest.fail("No OpenCL device works; `symcl doctor` says why.", pytrace=False)


@pytest.fixture(scope="session", autouse=True)
def _no_idle_cores():
    """Each core has a worker already, so helpers that build programs would only add their own starts."""
    from symcl.linker.opencl import parallel_builds

    if "PYTEST_XDIST_WORKER" in os.environ:
        parallel_builds._MAX_WORKERS = 1


@pytest.fixture(scope="session", autouse=True)
def _plan_afresh():
    """A cached plan would hide what a test changes in the compiler. test_plan_cache.py turns that cache on."""
    from symcl.linker.execution import compile_state

    compile_state._MIN_NODES_TO_CACHE = math.inf


@pytest.fixture(scope="session", autouse=True)
def _verify_every_pass():
    from symcl.opt import passes

    passes.verifying = True


@pytest.fixture
def empty_cache(tmp_path):
    """A cache with no programs, made the current one. It knows that the device works, to spare a second test of it."""
    from symcl.configuration import change_flags
    from symcl.linker.cache import disk_cache
    from symcl.linker.devices import get_device
    from symcl.linker.opencl import health

    info = get_device().info
    with change_flags(base_compiledir=tmp_path / "cache"):
        disk_cache().store_verdict(health._verdict_key(info), "")
        yield disk_cache()


@pytest.fixture
def without_linker(tmp_path):
    """Environment variables under which each `ld` that PoCL can find fails, and appends a line to ld.calls."""
    linker = tmp_path / "ld"
    linker.write_text(f"#!/bin/sh\necho >> '{linker}.calls'\nexit 1\n")
    linker.chmod(0o755)
    return {"PATH": tmp_path, "COMPILER_PATH": tmp_path}

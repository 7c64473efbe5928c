"""Health checks: a test of each device in a subprocess before its first use, and the remedy for each failure."""

import hashlib
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from symcl.linker.cache import disk_cache
from symcl.linker.opencl import driver
from symcl.linker.opencl.driver import DeviceInfo

_logger = logging.getLogger("symcl.devices")
PROBE_SECONDS = 120
# A failure may pass, as when a driver is reinstalled, so it is not trusted for ever.
_FAILURE_MEMORY_SECONDS = 24 * 3600

INSTALL_POCL = "`sudo apt install pocl-opencl-icd` on Debian and Ubuntu, or `conda install -c conda-forge pocl`"
_INSTALL_LINKER = "`sudo apt install gcc` on Debian and Ubuntu, `sudo dnf install gcc` on Fedora"
CPU_TOO_NEW = f"This CPU is too new for this build of PoCL. Install a newer one: {INSTALL_POCL}."
_MISCOMPILES = (
    f"{CPU_TOO_NEW} On AMD's Zen 4 the PoCL wheel also serves, if symcl starts it: call `symcl.get_device()` before "
    "any other use of OpenCL.\nIts compiler and its built-in functions disagree on whether the CPU has AVX-512."
)
_BUSY = "The device is busy or out of memory. Stop the other jobs on it, or raise this process's memory limit."
# A scheduler sets these, so one device string means different cards in different jobs.
_VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
# Signs in a driver's output, and what they mean.
_REMEDIES = (
    (("unknown target cpu",), CPU_TOO_NEW),
    (
        ("cannot find -l", "unable to find library", "cannot find crt"),
        f"PoCL's linker cannot find gcc's libraries. Install them: {_INSTALL_LINKER}.",
    ),
    (
        ("failed to map segment", "no space left", "read-only file system"),
        "The driver cannot write and load its kernels. Set POCL_CACHE_DIR to a writable folder that has room "
        "and is not mounted noexec.",
    ),
    (
        ("linker command failed", "final linking", "unable to execute command"),
        f"PoCL needs a working linker (`ld`) at run time. Install one: {_INSTALL_LINKER}.",
    ),
    (
        ("out_of_host_memory", "out_of_resources", "device_not_available", "allocation_failure", "memoryerror"),
        _BUSY,
    ),
)


def remedy(output: str) -> str | None:
    """The cause and remedy of a failure, where the driver's output shows a known one."""
    for signs, advice in _REMEDIES:
        if any(sign in output.lower() for sign in signs):
            return advice
    return None


def _verdict_key(info: DeviceInfo) -> str:
    """A digest of what a verdict depends on, so that another host with this home, or a new linker, is tested again."""
    parts = [socket.gethostname(), info.identity, info.name, shutil.which("ld") if info.is_pocl else None]
    parts += map(os.environ.get, _VISIBILITY_VARIABLES if info.kind != "cpu" else ())
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _run_probe(info: DeviceInfo) -> str:
    """How the test failed, or nothing."""
    device, library = info.handle, str(info.patched_library or "")
    which = json.dumps([device.platform.version, device.name, int(info.name.partition(":")[2]), library])
    environment = driver.environment() | {"PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path)}
    environment.pop("PYTHONWARNINGS", None)
    command = [sys.executable, "-P", str(Path(__file__).with_name("probe.py")), which]
    try:
        # A folder of its own: whatever a crashing driver leaves must not reach this process.
        with tempfile.TemporaryDirectory(dir=environment.get("POCL_CACHE_DIR"), ignore_cleanup_errors=True) as folder:
            done = subprocess.run(
                command,
                env=environment | {"POCL_CACHE_DIR": folder},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=PROBE_SECONDS,
            )
    except subprocess.TimeoutExpired:
        return f"A test kernel did not finish in {PROBE_SECONDS} s."
    if done.returncode == 0:
        return ""
    ending = f"crashed its process (signal {-done.returncode})" if done.returncode < 0 else "failed"
    return f"A test kernel {ending}:\n{done.stdout.decode(errors='replace').strip()[-1500:]}"


def examine(info: DeviceInfo) -> str:
    """Test a device in a subprocess and remember the verdict: its problem and the remedy, or nothing."""
    if info.miscompiles:
        return _MISCOMPILES
    if not driver.can_start_python():
        return ""
    try:
        failure = _run_probe(info)
    except OSError as error:  # which says nothing about the device
        _logger.warning("symcl could not start a process to test %s: %s", info, error)
        return ""
    problem = ""
    if failure:
        problem = f"{remedy(failure) or 'Update or reinstall its driver, or choose another device.'}\n{failure}"
    if not problem.startswith(_BUSY):  # which the next process may well not find
        disk_cache().store_verdict(_verdict_key(info), problem)
    return problem


def problem_with(info: DeviceInfo, *, retry_failure: bool = False) -> str:
    """Like `examine`, but trusts a remembered verdict."""
    if not info.miscompiles and (verdict := disk_cache().load_verdict(_verdict_key(info))):
        problem, age = verdict
        if not problem or (not retry_failure and age < _FAILURE_MEMORY_SECONDS):
            return problem
    return examine(info)

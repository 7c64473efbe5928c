"""`symcl doctor`: a test of the drivers, the devices, the C extension and the cache, with a remedy for each fault."""

import ctypes
import os
import platform
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path

from symcl.configuration import config
from symcl.errors import DeviceError
from symcl.linker.cache import disk_cache
from symcl.linker.opencl import driver, health, selection
from symcl.linker.opencl.bindings import kernels
from symcl.linker.opencl.workarounds import nvidia_icd

_DRIVER_LIBRARIES = (
    nvidia_icd.LIBRARY,
    "libamdocl64.so",
    "intel-opencl/libigdrcl.so",
    "libintelocl.so",
    "libRusticlOpenCL.so.1",
    "libpocl.so.2",
)
_NO_DRIVER = f"""No OpenCL device was found. Install a driver:
For an NVIDIA GPU, NVIDIA's display driver; for AMD, ROCm's OpenCL runtime; for Intel, its compute runtime.
For the CPU, `pip install "pyopencl[pocl]"` on x86-64 Linux, {health.INSTALL_POCL}."""
_BUILD_EXTENSION = """Install a C compiler and Python's headers (on Debian, `sudo apt install gcc python3-dev`).
Then, in symcl's source folder, run `scripts/setup`, or repeat the `pip install` that installed it."""


def _library_folders() -> list[str]:
    folders = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    system = [f"/usr/lib/{platform.machine()}-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib", "/opt/rocm/lib"]
    return [*folders, os.path.join(sys.prefix, "lib"), *system]


def _is_loaded(path: Path) -> bool:
    """Whether the OpenCL loader has found a library by some route other than the system's ICD files."""
    try:
        ctypes.CDLL(str(path), mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def library_problems() -> list[str]:
    """Driver libraries with no ICD entry, and ICD entries with no library."""
    if sys.platform != "linux":
        return []
    problems = []
    registered = driver.registered_libraries()
    for name in registered:
        try:
            ctypes.CDLL(name)
        except OSError as error:
            problems.append(
                f"An ICD entry names the driver library {name!r}, which does not load: {error}\n"
                "Reinstall that driver, or remove the entry."
            )
    for library in _DRIVER_LIBRARIES:
        stem = Path(library).name.partition(".")[0]
        found = [path for folder in _library_folders() if os.path.exists(path := Path(folder, library))]
        if found and not any(stem in name for name in registered) and not any(map(_is_loaded, found)):
            problems.append(
                f"The driver library {found[0]} has no ICD entry, so OpenCL does not see it.\n"
                f"Set OCL_ICD_FILENAMES={found[0]}, or write that path into /etc/OpenCL/vendors/{stem}.icd."
            )
    return problems


def examine_machine(say: Callable[[str], None]) -> bool:
    """Report each finding as it is made. Returns whether some OpenCL device works."""

    def report(verdict: str, text: str) -> None:
        say(f"{verdict:<9}{textwrap.indent(text, ' ' * 9).lstrip()}")

    try:
        devices = driver.list_devices()
    except DeviceError as error:
        report("PROBLEM", str(error))
        return False
    say(f"Python {platform.python_version()}, pyopencl {driver.pyopencl().VERSION_TEXT}, {platform.platform()}")
    for problem in library_problems():
        report("PROBLEM", problem)
    if not devices:
        report("PROBLEM", _NO_DRIVER)
    working, broken = set(), []
    for info in devices:
        if problem := health.examine(info):
            broken.append((info, problem))
        else:
            working.add(info.name)
            report("ok", f"{info}{'' if info.target.float64 else ', with floatX=float32 only'}")
    cpu = next((info for info in devices if info.kind == "cpu" and info.name in working), None)
    for info, problem in broken:
        if cpu and problem.startswith(health.CPU_TOO_NEW):  # the remedy has been applied
            report("skipped", f"{info} is a PoCL too old for this CPU, which {cpu.name} serves instead.")
        else:
            report("PROBLEM", f"{info} does not work.\n{problem}")
    if cause := kernels.extension_problem():
        report("slow", f"symcl's C extension {cause}, so kernels are launched through pyopencl.\n{_BUILD_EXTENSION}")
    else:
        report("ok", "The C extension, which launches kernels")
    cache = disk_cache()
    if cache.is_writable():
        report("ok", f"The cache {cache.path}")
    else:
        report(
            "PROBLEM",
            f"The cache {cache.path} is not writable ({cache.last_fault}), so each run compiles again.\n"
            "Move it with SYMCL_FLAGS=base_compiledir=FOLDER.",
        )
    usable = [info for info in selection.ranked() if info.name in working]
    suited = [info.name for info in usable if info.target.float64 or config.floatX != "float64"]
    say(f"With floatX={config.floatX}, device=auto uses {suited[0] if suited else 'numpy, which is slow'}.")
    return bool(usable)

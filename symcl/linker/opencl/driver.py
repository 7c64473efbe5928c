"""The OpenCL drivers of this process: their start, their devices, and their end at a fork or at exit."""

import atexit
import contextlib
import ctypes
import functools
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Literal, TypeAlias

from symcl.errors import DeviceError
from symcl.linker.opencl.bindings import library
from symcl.linker.opencl.workarounds import (
    address_space,
    llvm_signals,
    nvidia_icd,
    pocl_scratch,
    pocl_specialisation,
    pocl_wheel,
    pyopencl_caches,
)
from symcl.opt.target import Target

if TYPE_CHECKING:
    from pyopencl import Device as DeviceHandle

DeviceKind: TypeAlias = Literal["gpu", "accelerator", "cpu", "simulator"]


@dataclass(frozen=True)
class DeviceInfo:
    """A device as the driver lists it. Holding one opens nothing."""

    name: str  # openclP:D, which selects a device but may change when a driver is installed
    model: str
    platform: str
    kind: DeviceKind
    memory: int
    shares_host_memory: bool
    identity: str  # equal for two devices only if they can run each other's binaries
    target: Target
    handle: "DeviceHandle"
    patched_library: Path | None  # what another process must load first, to have the same driver
    miscompiles: bool  # a driver that is known to give wrong results is never used

    @property
    def is_pocl(self) -> bool:
        """Whether the driver is PoCL, which links each kernel with the system's linker."""
        return self.platform == "Portable Computing Language"

    def __str__(self) -> str:
        return f"{self.name} ({self.model}, {self.platform})"


_lock = threading.RLock()
_started = False
_forked = False
_listing: dict[str, DeviceInfo] | None = None
_environment: dict[str, str] = {}  # the variables that were added while the drivers started
# Callables that wait for a device's queue. Each also keeps its device alive.
finish_at_exit: list[Callable[[], None]] = []


def check_process() -> None:
    """Refuse to use a driver whose threads stayed behind in the parent process, where any wait would hang."""
    if _forked:
        raise DeviceError(
            "OpenCL cannot be used in this process, because it was forked after its parent had started the driver. "
            "Use multiprocessing.get_context('spawn') or 'forkserver', or fork before the first use of a device."
        )


def _after_fork() -> None:
    global _forked, _lock
    _forked, _lock = _started, threading.RLock()
    if _forked:
        # Releasing the parent's queues and pending transfers would wait for threads that are gone, so leak them.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(finish_at_exit))


@atexit.register
def _shut_down() -> None:
    if _forked:
        return
    # A driver that is unloaded while it still compiles or runs a kernel can crash.
    for finish in finish_at_exit:
        with contextlib.suppress(DeviceError):
            finish()
    pocl_scratch.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextlib.contextmanager
def _temporary_environment(values: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@functools.cache
def pyopencl() -> ModuleType:
    """The pyopencl module, imported on first use so that importing symcl loads no driver."""
    with _temporary_environment(pyopencl_caches.environment()):
        return library.pyopencl()


def registered_libraries() -> list[str]:
    """The driver libraries that the system's ICD files and the loader's variables name."""
    names = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    vendors = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH") or "/etc/OpenCL/vendors"
    with contextlib.suppress(OSError):
        for file in sorted(Path(vendors).glob("*.icd")):
            with contextlib.suppress(OSError):
                names.append(file.read_text(errors="replace").strip())
    return names


def can_start_python() -> bool:
    """Whether `sys.executable` is an interpreter, which it is not in an embedded Python or a frozen application."""
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def environment() -> dict[str, str]:
    """The environment in which a subprocess sees the drivers as this process does."""
    list_devices()
    return {**os.environ, **_environment, **pyopencl_caches.DISABLED}


@functools.cache
def _processor() -> dict[str, str]:
    """The lines in which Linux describes the first core, by name."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        return {line.partition(":")[0].strip(): line for line in takewhile(str.strip, file)}
    return {}


def _describe(name: str, device: "DeviceHandle") -> DeviceInfo:
    cl, platform = pyopencl(), device.platform
    types = cl.device_type
    kind: DeviceKind
    if device.type & types.CPU:
        kind = "simulator" if device.type & types.GPU else "cpu"  # Oclgrind claims every type
    else:
        kind = "gpu" if device.type & types.GPU else "accelerator"
    extensions = device.extensions.split()
    capability = None
    if "cl_nv_device_attribute_query" in extensions:
        capability = (device.compute_capability_major_nv, device.compute_capability_minor_nv)
    try:
        shares_host_memory = bool(device.host_unified_memory)
    except cl.Error:  # the query is deprecated
        shares_host_memory = kind == "cpu"
    is_mismatched = pocl_wheel.is_mismatched(device)
    patched = pocl_wheel.patched_library(device) if is_mismatched else None
    lanes = 8 if patched else device.native_vector_width_float
    target = Target(
        is_cpu=kind == "cpu",
        compute_units=device.max_compute_units,
        max_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_memory=device.local_mem_size,
        max_argument_bytes=device.max_parameter_size,
        max_allocation=device.max_mem_alloc_size,
        float64="cl_khr_fp64" in extensions,
        vector_bytes=max(16, 4 * lanes) if kind == "cpu" else 16,
        nvidia_capability=capability,
        # AMD's driver names a GPU by its architecture and features, as in "gfx90a:sramecc+:xnack-".
        amd_architecture=device.name.partition(":")[0] if device.name.startswith("gfx") else "",
    )
    identity = [platform.name, platform.version, device.name, device.version, device.driver_version]
    # A home folder may be shared by machines whose processors have one name and different instructions.
    identity.append(_processor().get("flags", _processor().get("Features", "")) if kind == "cpu" else "")
    identity += ["AVX2 functions"] if patched else []
    return DeviceInfo(
        name=name,
        model=device.name.strip(),
        platform=platform.name.strip(),
        kind=kind,
        memory=device.global_mem_size,
        shares_host_memory=shares_host_memory,
        identity=hashlib.sha256(repr(identity).encode()).hexdigest()[:32],
        target=target,
        handle=device,
        patched_library=patched,
        miscompiles=is_mismatched and not patched,
    )


def _start() -> dict[str, DeviceInfo]:
    global _started
    address_space.warn_if_low()
    cl = pyopencl()
    _environment.update(pocl_specialisation.environment())
    if folder := pocl_scratch.create():
        _environment["POCL_CACHE_DIR"] = folder
        pocl_wheel.load_patched(folder, _processor())
    _environment.update(nvidia_icd.environment(registered_libraries()))
    _started = True
    listing: dict[str, DeviceInfo] = {}
    by_handle: dict[int, DeviceInfo] = {}
    # A platform or device that cannot even be listed is absent; `symcl doctor` looks for the cause.
    with _temporary_environment(_environment), llvm_signals.handlers_preserved(), contextlib.suppress(cl.Error):
        for platform_index, platform in enumerate(cl.get_platforms()):
            with contextlib.suppress(cl.Error):
                for device_index, device in enumerate(platform.get_devices()):
                    name = f"opencl{platform_index}:{device_index}"
                    listing[name] = by_handle.setdefault(device.int_ptr, _describe(name, device))
    return listing


def devices_by_name() -> dict[str, DeviceInfo]:
    """Each valid openclP:D string. A platform that the loader lists twice gives two names for one device."""
    global _listing
    check_process()
    with _lock:
        if _listing is None:
            _listing = _start()
        return _listing


def list_devices() -> list[DeviceInfo]:
    """Each OpenCL device once, in the loader's order."""
    return [info for name, info in devices_by_name().items() if name == info.name]

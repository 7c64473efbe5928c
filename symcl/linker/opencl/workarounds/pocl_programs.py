"""Frees what PoCL would keep of each program until the process ends: its files, and its mappings."""

import contextlib
import ctypes
import functools
import re
import shutil
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from symcl.linker.opencl import driver
from symcl.linker.opencl.driver import DeviceInfo
from symcl.linker.opencl.workarounds import pocl_scratch

_LOADED_KERNELS = 136  # PoCL keeps 128, and a few more if they are in use when it needs an entry
_MOST_PINNED_KERNELS = 16  # these spare a short script the build of the idle kernel
_LEAST_KERNELS_TO_HOLD, _MOST_HELD_KERNELS = 8, 1024
_HEADER_BYTES = 80  # of a binary, which name the program's folder
_LEAST_TO_SWEEP = 4

_lock = threading.Lock()
_folders: dict[Path, list[tuple[weakref.ref[Any], Any]]] = {}  # the owners and handles of the programs in each
_held: dict[Path, list[ctypes.CDLL]] = {}  # the libraries that are kept loaded, the oldest folder first
_builds_under_way = 0
_kept_by_last_sweep = 0
_pinned_kernels = 0


@functools.cache
def _idle_kernel(context: Any, device: Any) -> tuple[Any, Any]:
    """A kernel that does nothing, and a queue for it."""
    cl = driver.pyopencl()
    program = cl._cl._Program(context, "kernel void idle() {}")
    program._build(b"", [device])
    return cl.CommandQueue(context), cl.Kernel(program, "idle")


def _unload_kernels(context: Any, device: Any) -> None:
    """Push all that is not running out of PoCL's table of loaded kernels, where each group size takes an entry."""
    queue, kernel = _idle_kernel(context, device)
    for size in range(1, min(_LOADED_KERNELS, device.max_work_group_size) + 1):
        driver.pyopencl().enqueue_nd_range_kernel(queue, kernel, (size,), (size,))
    queue.finish()


def binary_of(handle: Any, context: Any, info: DeviceInfo) -> bytes:
    """The binary of a program that was built from source. PoCL generates its machine code at this point.

    PoCL 3 loads each kernel when asked for the binary's size. If it is still loaded when the binary itself is asked
    for, it stays so for good, and the process aborts at the system's limit on mappings. So it is unloaded in between.
    """
    global _pinned_kernels
    cl = driver.pyopencl()
    if info.is_pocl and info.handle.driver_version.startswith("3.") and sys.platform == "linux":
        kernels = handle.get_info(cl.program_info.NUM_KERNELS)
        if _pinned_kernels + kernels > _MOST_PINNED_KERNELS:
            binary = ctypes.create_string_buffer(handle.get_info(cl.program_info.BINARY_SIZES)[0])
            _unload_kernels(context, info.handle)
            query = ctypes.CDLL(cl._cl.__file__).clGetProgramInfo  # pyopencl's would ask for the size again
            program, pointer = ctypes.c_void_p(handle.int_ptr), ctypes.c_void_p(ctypes.addressof(binary))
            size = ctypes.c_size_t(ctypes.sizeof(pointer))
            failed = query(program, int(cl.program_info.BINARIES), size, ctypes.byref(pointer), None)
            return b"" if failed else binary.raw
        _pinned_kernels += kernels
    return bytes(handle.get_info(cl.program_info.BINARIES)[0])


def _hold(folder: Path) -> None:
    """Keep a large program's kernels loaded. In a step with more than PoCL keeps, each launch would map one anew."""
    libraries = list(folder.glob("*/*/*.so"))
    if folder not in _held and _LEAST_KERNELS_TO_HOLD <= len(libraries) <= _MOST_HELD_KERNELS:
        while sum(map(len, _held.values())) + len(libraries) > _MOST_HELD_KERNELS:
            _let_go(next(iter(_held)))
        _held[folder] = []
        _held[folder].extend(ctypes.CDLL(str(library)) for library in libraries)


def _let_go(folder: Path) -> None:
    for library in _held.pop(folder, ()):
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))


def adopt(owner: Any, handle: Any, binary: bytes) -> None:
    """Have a program's files removed some time after its owner, its kernels and their launches have gone."""
    name, parent = re.search(rb"[A-P]{2}/[A-P]{37}", binary[:_HEADER_BYTES]), pocl_scratch.folder()
    if name and parent:
        folder = Path(parent, name[0].decode())
        with _lock, contextlib.suppress(OSError):  # a library that does not load is for its launch to report
            _folders.setdefault(folder, []).append((weakref.ref(owner), handle))
            _hold(folder)


def _sweep() -> None:
    global _kept_by_last_sweep
    references = driver.pyopencl().program_info.REFERENCE_COUNT  # each kernel holds one, and each launch its kernel
    for folder, programs in list(_folders.items()):
        programs[:] = [(owner, handle) for owner, handle in programs if owner() or handle.get_info(references) > 1]
        if not programs:
            del _folders[folder]
            _let_go(folder)
            shutil.rmtree(folder, ignore_errors=True)
    _kept_by_last_sweep = len(_folders)


@contextlib.contextmanager
def building(nbytes: int) -> Iterator[None]:
    """Surrounds a build that may write this much. Raises DeviceError if there is no room, where PoCL would abort."""
    global _builds_under_way
    has_room = pocl_scratch.lack_of_room(nbytes) is None
    with _lock:
        is_due = len(_folders) >= _kept_by_last_sweep * 9 // 8 + _LEAST_TO_SWEEP
        # Equal programs share a folder, so another thread's build may be using one that looks abandoned.
        if not _builds_under_way and (is_due or not has_room):
            _sweep()
        _builds_under_way += 1
    try:
        if not has_room and (error := pocl_scratch.lack_of_room(nbytes)):
            raise error
        yield
    finally:
        with _lock:
            _builds_under_way -= 1

"""Management of the files and mappings that PoCL makes for each program.

Fault: PoCL 3 keeps the kernels of a program mapped once its binary has been read, until the process aborts at the
system's limit on mappings (pocl/pocl#1257).
Ends: PoCL 4.0.

Fault: PoCL never deletes a program's files, and aborts when their folder is full. It keeps only 128 kernels loaded, so
in a longer sequence each launch loads one again.
Ends: not fixed as of PoCL 3.0, the newest wheel. The limit of 128 is still in 6.0.
"""

import contextlib
import ctypes
import functools
import re
import shutil
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from symcl.linker.opencl.bindings import kernels, library
from symcl.linker.opencl.bindings.handles import DeviceKernel, DeviceQueue, Handle, ProgramHandle
from symcl.linker.opencl.workarounds import pocl_scratch

if TYPE_CHECKING:
    from pyopencl import Device as DeviceHandle

_LOADED_KERNELS = 136  # PoCL keeps 128, and a few more if they are in use when it needs an entry
_MAX_PINNED_KERNELS = 16  # these spare a short script the build of the idle kernel
_MIN_KERNELS_TO_HOLD, _MAX_HELD_KERNELS = 8, 1024
_HEADER_BYTES = 80  # of a binary, which name the program's folder
_MIN_FOLDERS_TO_SWEEP = 4
# Bounds on what PoCL writes for a program: its bitcode, and a library in folders of its own for each kernel.
_BYTES_PER_PROGRAM, _BYTES_PER_KERNEL, _BYTES_PER_CHARACTER = 2**20, 2**15, 8

_lock = threading.Lock()
_folders: dict[Path, list[tuple[weakref.ref[object], ProgramHandle]]] = {}  # the programs in each, and their owners
_held: dict[tuple[Path, str], list[ctypes.CDLL]] = {}  # the libraries of kernels that stay loaded, the oldest first
_builds_under_way = 0
_kept_by_last_sweep = 0
_pinned_kernels = 0


@functools.cache
def _idle_kernel(context: Handle, device: Handle, native: bool) -> tuple[DeviceQueue, DeviceKernel]:
    """A queue, and a kernel that does nothing."""
    program = library.private_api().new_program(context, "kernel void idle() {}")
    library.private_api().build_program(program, b"", [device])
    return library.pyopencl().CommandQueue(context), kernels.new_kernel(program, "idle", native)


def _unload_kernels(context: Handle, device: "DeviceHandle", native: bool) -> None:
    """Push all that is not running out of PoCL's table of loaded kernels, where each group size takes an entry."""
    queue, kernel = _idle_kernel(context, device, native)
    for size in range(1, min(_LOADED_KERNELS, device.max_work_group_size) + 1):
        kernel.enqueue(queue, size, size)
    queue.finish()


def leaks_kernels(driver_version: str) -> bool:
    """Whether this version of PoCL needs `binary_of`."""
    return driver_version.startswith("3.") and sys.platform == "linux"


def binary_of(handle: ProgramHandle, context: Handle, device: "DeviceHandle", native: bool) -> bytes:
    """The binary of a program that was built from source, or nothing. PoCL generates its machine code at this point.

    PoCL 3 loads each kernel when asked for the binary's size. If it is still loaded when the binary itself is asked
    for, it stays so for good. So it is unloaded in between.
    """
    global _pinned_kernels
    queries = library.pyopencl().program_info
    count = handle.get_info(queries.NUM_KERNELS)
    if _pinned_kernels + count <= _MAX_PINNED_KERNELS:
        _pinned_kernels += count
        return bytes(handle.get_info(queries.BINARIES)[0])
    binary = ctypes.create_string_buffer(handle.get_info(queries.BINARY_SIZES)[0])
    _unload_kernels(context, device, native)
    get_info = library.icd_loader().clGetProgramInfo  # pyopencl's would ask for the size again
    program, pointer = ctypes.c_void_p(handle.int_ptr), ctypes.c_void_p(ctypes.addressof(binary))
    size = ctypes.c_size_t(ctypes.sizeof(pointer))
    failed = get_info(program, int(queries.BINARIES), size, ctypes.byref(pointer), None)
    return b"" if failed else binary.raw


def hold(kernels: Sequence[tuple[Path, str]]) -> None:
    """Keep a large step's kernels loaded, given the folder and the name of each.

    In a step with more than PoCL keeps, each launch would map one anew.
    """
    if not _MIN_KERNELS_TO_HOLD <= len(kernels) <= _MAX_HELD_KERNELS:
        return
    with _lock:
        for kernel in kernels:
            if kernel in _held:
                _held[kernel] = _held.pop(kernel)
            else:
                _held[kernel] = []
                with contextlib.suppress(OSError):  # a library that does not load is for its launch to report
                    _held[kernel].extend(ctypes.CDLL(str(path)) for path in Path(*kernel).glob("*/*.so"))
        for kernel in list(_held)[:-_MAX_HELD_KERNELS]:
            _unload(kernel)


def _unload(kernel: tuple[Path, str]) -> None:
    for loaded in _held.pop(kernel):
        ctypes.CDLL(None).dlclose(ctypes.c_void_p(loaded._handle))


def adopt(owner: object, handle: ProgramHandle, binary: bytes) -> Path | None:
    """The folder of a program's files, which is removed some time after its owner, kernels and launches have gone."""
    name, parent = re.search(rb"[A-P]{2}/[A-P]{37}", binary[:_HEADER_BYTES]), pocl_scratch.folder()
    if not (name and parent):
        return None
    folder = Path(parent, name[0].decode())
    with _lock:
        _folders.setdefault(folder, []).append((weakref.ref(owner), handle))
    return folder


def _sweep() -> None:
    global _kept_by_last_sweep
    references = library.pyopencl().program_info.REFERENCE_COUNT  # each kernel holds one, and each launch its kernel
    for folder, programs in list(_folders.items()):
        programs[:] = [(owner, handle) for owner, handle in programs if owner() or handle.get_info(references) > 1]
        if not programs:
            del _folders[folder]
            for kernel in [kernel for kernel in _held if kernel[0] == folder]:
                _unload(kernel)
            shutil.rmtree(folder, ignore_errors=True)
    _kept_by_last_sweep = len(_folders)


@contextlib.contextmanager
def building(source: str, kernel_count: int) -> Iterator[None]:
    """Surround the build of a program. Raises DeviceError if its files have no room, where PoCL would abort."""
    global _builds_under_way
    nbytes = _BYTES_PER_PROGRAM + _BYTES_PER_KERNEL * kernel_count + _BYTES_PER_CHARACTER * len(source)
    has_room = pocl_scratch.lack_of_room(nbytes) is None
    with _lock:
        is_due = len(_folders) >= _kept_by_last_sweep * 9 // 8 + _MIN_FOLDERS_TO_SWEEP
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

"""The import of pyopencl, and the only module that uses its private names."""

import ctypes
import functools
import sys
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import NamedTuple, TypeAlias

import numpy as np

from symcl.errors import DeviceError
from symcl.linker.opencl.bindings.handles import DeviceBuffer, DeviceEvent, DeviceQueue, Handle, ProgramHandle

# Takes a queue, a buffer, a contiguous array, the offset in the buffer, the events to wait for, and whether to block.
EnqueueTransfer: TypeAlias = Callable[
    [DeviceQueue, DeviceBuffer, np.ndarray, int, list[DeviceEvent] | None, bool], DeviceEvent
]


class PrivateApi(NamedTuple):
    """The parts of pyopencl that are not public. `_PRIVATE_NAMES` says why each is needed."""

    extension_file: str
    new_program: Callable[..., ProgramHandle]  # from (context, source) or (context, devices, binaries)
    build_program: Callable[[ProgramHandle, bytes, list[Handle]], None]
    enqueue_read: EnqueueTransfer
    enqueue_write: EnqueueTransfer
    set_arg_bytes: Callable[[Handle, int, bytes], None]


_PRIVATE_NAMES = {
    # It leads to the ICD loader that pyopencl is linked to, which a wheel bundles under a name of its own.
    "extension_file": "_cl.__file__",
    # The public Program adds a cache that is not checked for damage, and warns about any text in a build log.
    "new_program": "_cl._Program",
    "build_program": "_cl._Program._build",
    # The public enqueue_copy takes longer to choose among its overloads than a small transfer takes.
    "enqueue_read": "_enqueue_read_buffer",
    "enqueue_write": "_enqueue_write_buffer",
    # The public set_arg first tries bytes as a memory object, which takes longer than a launch.
    "set_arg_bytes": "Kernel._set_arg_buf",
}


def _checked_private_api(cl: ModuleType) -> PrivateApi:
    found = {}
    for field, name in _PRIVATE_NAMES.items():
        try:
            found[field] = attrgetter(name)(cl)
        except AttributeError:
            raise DeviceError(
                f"symcl needs pyopencl.{name}, which pyopencl {cl.VERSION_TEXT} does not have. Upgrade symcl, or "
                'install a pyopencl that has it with `pip install "pyopencl==2026.1.*"`.'
            ) from None
    return PrivateApi(**found)


@functools.cache
def _imported() -> tuple[ModuleType, PrivateApi]:
    try:
        import pyopencl as cl

    except (ImportError, OSError) as error:
        raise DeviceError(f"pyopencl cannot be imported ({error}). Install it with `pip install pyopencl`.") from error
    return cl, _checked_private_api(cl)


def pyopencl() -> ModuleType:
    """The pyopencl module. Raises DeviceError if it cannot be imported, or lacks a private name that symcl uses."""
    return _imported()[0]


def private_api() -> PrivateApi:
    """pyopencl's private parts."""
    return _imported()[1]


@functools.cache
def icd_loader() -> ctypes.CDLL:
    """The OpenCL library that pyopencl calls."""
    if sys.platform == "win32":
        return ctypes.WinDLL("OpenCL.dll")
    return ctypes.CDLL(private_api().extension_file)  # dlsym also searches the libraries that this one needs

"""Kernel objects: the C extension's where it is built, and otherwise pyopencl's."""

import ctypes
import functools
import importlib.util
from collections.abc import Callable

from symcl.linker.opencl.bindings import library
from symcl.linker.opencl.bindings.handles import DeviceBuffer, DeviceEvent, DeviceKernel, DeviceQueue, Handle

_EXTENSION = f"{__package__}._native"
_ENTRY_POINTS = ("clCreateKernel", "clReleaseKernel", "clSetKernelArg", "clEnqueueNDRangeKernel")


class StatusError(Exception):
    """The failure of an OpenCL function that the extension called."""

    def __init__(self, function: str, status: int) -> None:
        super().__init__(f"{function} failed: {library.pyopencl().status_code.to_string(status, 'status %d')}")


def extension_is_built() -> bool:
    """Whether symcl was installed with its C extension. This does not import pyopencl."""
    return importlib.util.find_spec(_EXTENSION) is not None


@functools.cache
def extension_problem() -> str | None:
    """Why the C extension cannot be used, or None once it is ready."""
    if not extension_is_built():
        return "was not built"
    try:
        from symcl.linker.opencl.bindings import _native

        loader = library.icd_loader()
        addresses = {name: ctypes.cast(loader[name], ctypes.c_void_p).value or 0 for name in _ENTRY_POINTS}
    except (ImportError, OSError, AttributeError) as error:
        return f"does not load ({error})"
    _native.bind(StatusError, library.pyopencl().Event.from_int_ptr, **addresses)
    return None


class PyopenclKernel:
    """A `DeviceKernel` that goes through pyopencl."""

    def __init__(self, program: Handle, name: str) -> None:
        cl = library.pyopencl()
        self._kernel = cl.Kernel(program, name)
        self._set_bytes, self._enqueue = library.private_api().set_arg_bytes, cl.enqueue_nd_range_kernel

    def set_buffer(self, position: int, buffer: DeviceBuffer, /) -> None:
        self._kernel.set_arg(position, buffer)

    def set_bytes(self, position: int, value: bytes, /) -> None:
        self._set_bytes(self._kernel, position, value)

    def enqueue(
        self, queue: DeviceQueue, global_size: int, group_size: int, wait_for: list[DeviceEvent] | None = None
    ) -> DeviceEvent:
        return self._enqueue(queue, self._kernel, (global_size,), (group_size,), None, wait_for)


def launcher(kernel: DeviceKernel, queue: DeviceQueue, global_size: int, group_size: int) -> Callable[[], DeviceEvent]:
    """A function that launches the kernel and runs no Python, so that Ctrl-C cannot come in between several."""
    if isinstance(kernel, PyopenclKernel):
        return functools.partial(kernel._enqueue, queue, kernel._kernel, (global_size,), (group_size,))
    return functools.partial(kernel.enqueue, queue, global_size, group_size)


def new_kernel(program: Handle, name: str, native: bool) -> DeviceKernel:
    """A kernel object of a built program. It may be `native` only if `extension_problem` found none."""
    if not native:
        return PyopenclKernel(program, name)
    from symcl.linker.opencl.bindings import _native

    return _native.NativeKernel(program, name)

"""The interface of the C extension in _native.c."""

from collections.abc import Callable

from symcl.linker.opencl.bindings.handles import DeviceBuffer, DeviceEvent, DeviceKernel, DeviceQueue, Handle

def bind(
    error_type: Callable[[str, int], Exception],
    adopt_event: Callable[[int, bool], DeviceEvent],
    clCreateKernel: int,
    clReleaseKernel: int,
    clSetKernelArg: int,
    clEnqueueNDRangeKernel: int,
) -> None:
    """Give the module the addresses of OpenCL's entry points, and the means to make errors and events."""

class NativeKernel(DeviceKernel):
    """A `cl_kernel`."""

    def __init__(self, program: Handle, name: str) -> None: ...
    def set_buffer(self, position: int, buffer: DeviceBuffer, /) -> None: ...
    def set_bytes(self, position: int, value: bytes, /) -> None: ...
    def enqueue(
        self, queue: DeviceQueue, global_size: int, group_size: int, wait_for: list[DeviceEvent] | None = ...
    ) -> DeviceEvent: ...

class CommandList:
    """A fixed sequence of launches, made in one call and without events, which slow both host and device.

    `kernels` must be this module's. A binding is a launch's number, the position of one of its arguments, and the
    number of the buffer that `run` passes there. Only the launch numbered `event_launch`, if any, makes an event.
    """

    def __init__(
        self,
        queue: DeviceQueue,
        kernels: tuple[DeviceKernel, ...],
        bindings: tuple[tuple[int, int, int], ...],
        buffer_count: int,
        event_launch: int,
    ) -> None: ...
    @property
    def event(self) -> DeviceEvent | None:
        """The event of `event_launch`, from the last time that it ran."""

    def resize(self, sizes: list[tuple[int, int]], /) -> None:
        """Give each launch its global size and its work-group size."""

    def run(self, buffers: list[DeviceBuffer], stop: int = ..., /) -> None:
        """Pass the buffers to the kernels, and launch them all, or those before `stop`."""

    def launch(self, first: int, /) -> None:
        """Launch the kernels from this one on, with the arguments that they have."""

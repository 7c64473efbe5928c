"""The types of OpenCL objects, as far as symcl uses them. Importing these does not import pyopencl."""

from typing import Any, Protocol


class Handle(Protocol):
    """Any OpenCL object, such as a context."""

    @property
    def int_ptr(self) -> int:
        """The pointer that OpenCL's C interface takes."""

    def __hash__(self) -> int: ...


class DeviceBuffer(Handle, Protocol):
    """Device memory."""

    @property
    def size(self) -> int:
        """Its size in bytes."""


class EventTimes(Protocol):
    """The times of a command on a profiling queue, in nanoseconds by the device's clock."""

    queued: int
    start: int
    end: int


class DeviceEvent(Handle, Protocol):
    """The state of a queued command."""

    command_execution_status: int  # positive while it is pending, 0 when it is complete, and negative if it failed
    profile: EventTimes

    def wait(self) -> None:
        """Block until the command ends. Ctrl-C cannot interrupt this, unlike `OpenCLDevice.wait`."""


class DeviceQueue(Handle, Protocol):
    """An in-order command queue."""

    context: Handle

    def flush(self) -> None:
        """Send the queued commands to the device."""

    def finish(self) -> None:
        """Block until all queued commands have ended."""


class ProgramHandle(Handle, Protocol):
    """An OpenCL program object."""

    def get_info(self, query: int, /) -> Any:
        """A property, whose type depends on the query."""

    def get_build_info(self, device: Handle, query: int, /) -> str:
        """Text about the latest build, such as its log."""


class DeviceKernel(Protocol):
    """An OpenCL kernel object, which keeps its arguments from one launch to the next."""

    def set_buffer(self, position: int, buffer: DeviceBuffer, /) -> None:
        """Set a pointer argument. The caller keeps the buffer alive until the kernel is enqueued."""

    def set_bytes(self, position: int, value: bytes, /) -> None:
        """Set a scalar argument."""

    def enqueue(
        self, queue: DeviceQueue, global_size: int, group_size: int, wait_for: list[DeviceEvent] | None = None
    ) -> DeviceEvent:
        """Launch the kernel over a one-dimensional range."""

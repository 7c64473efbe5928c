"""A plan's launches as one native call. Unlike pyopencl's, they make no events, which slow both host and device.

The call keeps the GIL, as pyopencl's do. NVIDIA's driver has crashed when one thread launched while another flushed.
"""

import ctypes
import functools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from symcl.linker.launch import native_calls
from symcl.linker.opencl import driver
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.planning.plan_spec import PlanSpec

_handle = attrgetter("int_ptr")
_WORD = 8


class _Functions(NamedTuple):
    """The fields are OpenCL's names, and hold addresses."""

    clSetKernelArg: int
    clEnqueueNDRangeKernel: int


@functools.cache
def _functions() -> _Functions | None:
    """Those of the OpenCL library that pyopencl is linked to."""
    try:
        library = ctypes.CDLL(driver.pyopencl()._cl.__file__)
        return _Functions(*(ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in _Functions._fields))
    except (AttributeError, OSError):
        return None


def is_available(device: OpenCLDevice) -> bool:
    """A simulator may have replaced pyopencl's library by its own."""
    return device.info.kind != "simulator" and bool(native_calls.loop() and _functions())


class CommandList:
    """Passes a call's buffers to the kernels that take the `slots`, and launches all the kernels.

    `event` is that of the launch numbered `watched`, from the last time that it ran.
    """

    def __init__(
        self, spec: PlanSpec, kernels: Sequence[Any], device: OpenCLDevice, slots: list[int], watched: int | None
    ) -> None:
        functions, loop = _functions(), native_calls.loop()
        assert functions and loop
        self._device, self._loop, self._kernels = device, loop, kernels
        self._buffers = (ctypes.c_uint64 * len(slots))()
        self._sizes = (ctypes.c_uint64 * (2 * len(kernels)))()  # each launch's global size, then its group's
        self._event_handle = ctypes.c_uint64()
        self.event: Any = None
        places = {slot: ctypes.addressof(self._buffers) + _WORD * n for n, slot in enumerate(slots)}
        rows = [
            [functions.clSetKernelArg, kernel.int_ptr, position, _WORD, places[slot]]
            for launch, kernel in zip(spec.launches, kernels, strict=True)
            for position, slot in enumerate(launch.arguments)
            if slot in places
        ]
        self._first_launch, queue = len(rows), device.queue.int_ptr
        for number, kernel in enumerate(kernels):
            size = ctypes.addressof(self._sizes) + 2 * _WORD * number
            event = ctypes.addressof(self._event_handle) if number == watched else 0
            rows.append(
                [functions.clEnqueueNDRangeKernel, queue, kernel.int_ptr, 1, 0, size, size + _WORD, 0, 0, event]
            )
        self._table = np.array([row + [0] * (native_calls.WORDS - len(row)) for row in [*rows, []]], "uint64")
        self._address = self._table.ctypes.data

    def resize(self, sizes: Sequence[tuple[int, int]]) -> None:
        """Give each launch its global size and the size of its groups."""
        self._sizes[:] = [size for pair in sizes for size in pair]

    def run(self, buffers: Sequence[Any]) -> None:
        """Set the buffers and launch."""
        self._buffers[:] = list(map(_handle, buffers))
        self._finish(self._loop.run(self._address))

    def launch(self, first: int) -> None:
        """Launch the kernels from this one on, with the arguments that they have."""
        self._finish(self._loop.run(self._address + (self._first_launch + first) * self._table.strides[0]))

    def _finish(self, status: int) -> None:
        if handle := self._event_handle.value:
            self._event_handle.value = 0
            self.event = driver.pyopencl().Event.from_int_ptr(handle, retain=False)
        if status:
            name = driver.pyopencl().status_code.to_string(status, "status %d")
            raise self._device.failure(f"launching a kernel gave {name}")

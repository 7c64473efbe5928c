"""The words in which a plan's kernels report indices that are out of range."""

from typing import Any

import numpy as np

from symcl.linker import driver
from symcl.linker.array import DeviceArray
from symcl.linker.opencl import OpenCLDevice


class StatusWords:
    """They are read on the device's second queue, so that the kernels after the last check go on running."""

    def __init__(self, device: OpenCLDevice, count: int) -> None:
        self._device, self._count, self._cl = device, count, driver.pyopencl()
        self._words: DeviceArray | None = None
        self._reading: Any = None  # the event of the copy that is under way
        self._after: Any = None  # and of the kernel that it follows
        self._copy = np.zeros(count, "int32")
        self._pinned: Any = None

    def renew(self) -> Any:
        """A buffer of zeros to give to the kernels, or None if the one that they have is known to be clear."""
        if self._words is not None:
            return None
        self._words = self._device.upload(np.zeros(self._count, "int32"))
        return self._words._data

    def _start(self, last_check: Any) -> None:
        cl, device, queue = self._cl, self._device, self._device.side_queue
        assert self._words is not None
        try:
            if self._pinned is None and not device.info.shares_host_memory:  # a copy to other memory would block
                flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
                pinned = cl.Buffer(device.context, flags, self._copy.nbytes)
                access = cl.map_flags.READ | cl.map_flags.WRITE
                self._copy, _ = cl.enqueue_map_buffer(queue, pinned, access, 0, (self._count,), "int32")
                self._pinned = pinned
            device.queue.flush()
            self._reading = cl._enqueue_read_buffer(queue, self._words._data, self._copy, 0, [last_check], False)
            self._after = last_check
            queue.flush()
        except cl.Error as error:
            raise device.failure(error) from None

    def expect(self, last_check: Any) -> None:
        """Start the copy that `read` will need, so that it arrives while the host is still launching."""
        if self._reading is None:  # dropping an unfinished one would block
            self._start(last_check)

    def read(self, last_check: Any) -> list[int]:
        """Wait for a kernel's event, and give the words after it."""
        if self._words is None:
            return [0] * self._count
        if self._after is not last_check:
            self._device.wait(last_check)
            self._start(last_check)
        words, self._words = self._words, None  # they are trusted again only once they are seen to be clear
        self._device.wait(self._reading)
        self._reading = self._after = None
        found: list[int] = self._copy.tolist()
        if not any(found):
            self._words = words
        return found

    def forget(self) -> None:
        """Drop what the checks found, for a call that has failed anyway."""
        self._words = None

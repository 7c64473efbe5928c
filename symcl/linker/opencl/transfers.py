"""Copies between host arrays and device buffers, in queue order.

Dropping the event of an unfinished transfer blocks, and its host memory must stay as it is, so both are kept here.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from symcl.linker.opencl import driver
from symcl.linker.opencl.bindings import library
from symcl.linker.opencl.bindings.handles import DeviceBuffer, DeviceEvent, DeviceQueue

# These bound how far a loop that never reads can run ahead of the device.
_MAX_PENDING_WRITES = 256
_MAX_PENDING_BYTES = 128 * 2**20
_SMALL_BYTES = 64 * 2**10


def _native(array: np.ndarray, copy: bool | None) -> np.ndarray:
    return np.array(array, dtype=array.dtype.newbyteorder("="), order="C", copy=copy)


def pinned_memory(queue: DeviceQueue, count: int, dtype: np.dtype) -> tuple[DeviceBuffer, np.ndarray]:
    """Page-locked host memory for a positive number of elements, and the buffer that owns it. Waits for the queue."""
    cl = driver.pyopencl()
    buffer = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, count * dtype.itemsize)
    memory, _ = cl.enqueue_map_buffer(queue, buffer, cl.map_flags.READ | cl.map_flags.WRITE, 0, (count,), dtype)
    return buffer, memory


class Transfers:
    """Transfers through ordinary host memory."""

    def __init__(self, queue: DeviceQueue, wait: Callable[[DeviceEvent], None]) -> None:
        self._cl = driver.pyopencl()
        self._enqueue_read, self._enqueue_write = (
            library.private_api().enqueue_read,
            library.private_api().enqueue_write,
        )
        self._queue = queue
        self._wait = wait
        self._lock = threading.RLock()
        self._pending: deque[tuple[DeviceEvent, int]] = deque()
        self._pending_bytes = 0

    def write(self, buffer: DeviceBuffer, array: np.ndarray) -> None:
        """Queue a copy of a non-empty array, in C order and native byte order. The caller may then change it."""
        if array.nbytes > 16 * _SMALL_BYTES and array.flags.c_contiguous and array.dtype.isnative and self._is_idle():
            self._enqueue_write(self._queue, buffer, array, 0, None, True)  # waiting costs less than a second copy
            return
        snapshot = _native(array, copy=True)
        with self._lock:
            self._retire()
            event = self._enqueue_write(self._queue, buffer, snapshot, 0, None, False)
            self._pending.append((event, snapshot.nbytes))
            self._pending_bytes += snapshot.nbytes

    def read(self, buffer: DeviceBuffer, result: np.ndarray) -> None:
        """Fill a non-empty C-contiguous array, once all queued work is done."""
        self._wait(self._enqueue_read(self._queue, buffer, result, 0, None, False))
        if self._pending_bytes > _SMALL_BYTES:
            with self._lock:
                self._retire()

    def _is_idle(self) -> bool:
        marker = self._cl.enqueue_marker(self._queue)
        self._queue.flush()
        return any(marker.command_execution_status == 0 for _ in range(300))

    def _retire(self) -> None:
        pending = self._pending
        while pending:
            event, nbytes = pending[0]
            if event.command_execution_status > 0:
                if len(pending) < _MAX_PENDING_WRITES and self._pending_bytes < _MAX_PENDING_BYTES:
                    return
                self._wait(event)
            self._pending_bytes -= nbytes
            pending.popleft()


@dataclass
class _StagingBlock:
    """Pinned host memory, and the last transfer that used it."""

    buffer: DeviceBuffer
    memory: np.ndarray
    event: DeviceEvent | None = None


class PinnedTransfers(Transfers):
    """Transfers through pinned blocks, which a GPU reads several times faster and without stalling the host."""

    def __init__(
        self, queue: DeviceQueue, wait: Callable[[DeviceEvent], None], block_bytes: int = 4 * 2**20, blocks: int = 32
    ) -> None:
        super().__init__(queue, wait)
        self._block_bytes = block_bytes
        self._max_blocks = blocks
        self._blocks: deque[_StagingBlock] = deque()  # those that no thread holds, the longest unused first
        self._mapping_queue = self._cl.CommandQueue(queue.context)  # mapping on the main queue would wait for kernels

    def write(self, buffer: DeviceBuffer, array: np.ndarray) -> None:
        """Queue a copy block by block, so that filling one overlaps with sending the last."""
        if array.nbytes <= min(_SMALL_BYTES, self._block_bytes):
            super().write(buffer, array)
            return
        data = _native(array, copy=None).reshape(-1).view(np.uint8)
        for start in range(0, data.size, self._block_bytes):
            part = data[start : start + self._block_bytes]
            block = self._take_block()
            try:
                staged = block.memory[: part.size]
                staged[:] = part
                block.event = self._enqueue_write(self._queue, buffer, staged, start, None, False)
                self._queue.flush()
            finally:
                self._blocks.append(block)

    def read(self, buffer: DeviceBuffer, result: np.ndarray) -> None:
        """Fill a non-empty C-contiguous array, once all queued work is done."""
        data = result.reshape(-1).view(np.uint8)
        for start in range(0, data.size, self._block_bytes):
            part = data[start : start + self._block_bytes]
            block = self._take_block()
            try:
                staged = block.memory[: part.size]
                block.event = self._enqueue_read(self._queue, buffer, staged, start, None, False)
                self._wait(block.event)
                part[:] = staged
                block.event = None
            finally:
                (self._blocks.append if block.event else self._blocks.appendleft)(block)

    def _take_block(self) -> _StagingBlock:
        with self._lock:
            blocks = self._blocks
            if blocks:
                event = blocks[0].event
                busy = event is not None and event.command_execution_status > 0
                if not busy or len(blocks) >= self._max_blocks:
                    block = blocks.popleft()
                    try:
                        if block.event is not None and block.event.command_execution_status > 0:
                            self._wait(block.event)
                    except BaseException:
                        blocks.appendleft(block)
                        raise
                    return block
        return _StagingBlock(*pinned_memory(self._mapping_queue, self._block_bytes, np.dtype(np.uint8)))

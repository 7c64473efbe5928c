"""The workspace: the scratch memory that all the plans of a device share."""

from collections.abc import Sequence
from weakref import WeakValueDictionary

from symcl.errors import DeviceMemoryError
from symcl.linker.opencl.bindings.handles import DeviceBuffer
from symcl.linker.opencl.pool import BufferPool

_LEAST_TO_RETURN = 2**24  # bytes of outgrown buffers that are worth a trip to the driver


class ScratchBuffer:
    """One buffer of the workspace. It lasts while some plan refers to it."""

    def __init__(self) -> None:
        self.buffer: DeviceBuffer | None = None
        self.capacity = 0
        self.version = 0  # the workspace's, when it got this buffer


class Workspace:
    """Scratch buffers by rank: each plan's largest temporaries lie in the first, its next largest in the second.

    The queue is in order and no temporary outlives its call, so plans take turns in them. A plan holds the device's
    lock from `reserve` to its last launch. `version` changes whenever a buffer does.
    """

    def __init__(self, pool: BufferPool) -> None:
        self.version = 0
        self._pool = pool
        self._ranks: WeakValueDictionary[int, ScratchBuffer] = WeakValueDictionary()

    @property
    def nbytes(self) -> int:
        """The size of its buffers."""
        return sum(scratch.buffer.size for scratch in self._ranks.values() if scratch.buffer is not None)

    def reserve(self, sizes: Sequence[int]) -> list[ScratchBuffer]:
        """A buffer for each size, given from the largest down."""
        buffers = [self._ranks.get(n) or self._ranks.setdefault(n, ScratchBuffer()) for n in range(len(sizes))]
        if any(scratch.capacity < size for scratch, size in zip(buffers, sizes, strict=True)):
            try:
                self._grow(buffers, sizes)
            except DeviceMemoryError:
                self.release()  # other plans' needs, and the room to grow, may be all that is in the way
                self._grow(buffers, sizes)
        return buffers

    def _grow(self, buffers: Sequence[ScratchBuffer], sizes: Sequence[int]) -> None:
        # A size that has grown once will again, as with a key-value cache, so it gets an eighth more.
        short = {s: max(n, s.capacity + s.capacity // 8) for s, n in zip(buffers, sizes, strict=True) if s.capacity < n}
        outgrown = sum(scratch.capacity for scratch in short)
        self._drop(list(short))
        if outgrown >= _LEAST_TO_RETURN:
            self._pool.release_unused()
        for scratch, size in short.items():
            scratch.buffer, scratch.capacity, scratch.version = self._pool.allocate(size, False), size, self.version

    def _drop(self, buffers: Sequence[ScratchBuffer]) -> None:
        self.version += 1
        for scratch in buffers:
            scratch.capacity, scratch.buffer = 0, None

    def release(self) -> None:
        """Give every buffer back to the driver. Queued kernels keep theirs until they end."""
        self._drop(list(self._ranks.values()))
        self._pool.release_unused()

"""The buffer pool: a device's caching allocator, with a bound on the free memory that it keeps."""

from collections.abc import Callable

from symcl.errors import DeviceMemoryError
from symcl.linker.opencl import driver
from symcl.linker.opencl.bindings.handles import DeviceBuffer, DeviceQueue
from symcl.linker.opencl.driver import DeviceInfo
from symcl.linker.opencl.workarounds import pocl_allocation

_SLACK_BYTES = 64 * 2**20


def format_bytes(count: float) -> str:
    """A size as people read it."""
    if count == 1:
        return "1 byte"
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'bytes' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


class BufferPool:
    """A caching allocator for one in-order queue. A buffer may be dropped while queued commands still use it.

    When the device is full, it calls `reclaim` to have idle buffers dropped, and tries again.
    """

    def __init__(self, info: DeviceInfo, queue: DeviceQueue, max_allocation: int, reclaim: Callable[[], None]) -> None:
        self._cl = cl = driver.pyopencl()
        from pyopencl import tools

        flags = cl.mem_flags.READ_WRITE | pocl_allocation.buffer_flags(info.kind == "cpu")
        self._info, self._reclaim = info, reclaim
        self._allocator = tools.ImmediateAllocator(queue, flags)
        self._pool = tools.MemoryPool(self._allocator)
        self._max_allocation = max_allocation
        self._max_pooled = max_allocation - max_allocation // 8  # the pool rounds sizes up
        self._managed = self._most_used = 0
        self.peak_bytes = self.peak_held_bytes = 0  # the most of `used_bytes` and `held_bytes` since `reset_peaks`

    @property
    def used_bytes(self) -> int:
        """The size of the pooled buffers that are in use."""
        return self._pool.active_bytes

    @property
    def held_bytes(self) -> int:
        """The size of all pooled buffers, in use or kept for reuse."""
        return self._pool.managed_bytes

    def reset_peaks(self) -> None:
        """Start the peaks again from the present sizes."""
        self.peak_bytes, self.peak_held_bytes = self.used_bytes, self.held_bytes

    def allocate(self, nbytes: int, may_reclaim: bool = True) -> DeviceBuffer:
        """A buffer of at least this size, with undefined contents. It returns to the pool when dropped."""
        try:
            return self._allocate(nbytes)
        except DeviceMemoryError:
            if not may_reclaim or nbytes > self._max_allocation:
                raise
        self._reclaim()
        return self._allocate(nbytes)

    def _allocate(self, nbytes: int) -> DeviceBuffer:
        pool = self._pool
        try:
            if nbytes > self._max_pooled:
                return self.allocate_unpooled(nbytes)
            buffer = pool.allocate(nbytes or 1)  # OpenCL has no empty buffers
        except self._cl.Error as error:
            raise self._exhausted(nbytes, str(error)) from None
        if pool.managed_bytes != self._managed:
            if pool.active_bytes > self._info.memory:  # a CPU driver would go on until the system kills the process
                del buffer
                self.release_unused()
                raise self._exhausted(nbytes, "the device is full")
            self._note_growth()
        self.peak_bytes = max(self.peak_bytes, pool.active_bytes)
        return buffer

    def allocate_each(self, sizes: list[int]) -> list[DeviceBuffer]:
        """A buffer for each positive size. This is quicker than `allocate`."""
        pool, total = self._pool, sum(sizes)
        if total <= self._max_pooled and pool.active_bytes + 2 * total <= self._info.memory:  # so all will fit
            try:
                buffers = list(map(pool.allocate, sizes))
                if pool.managed_bytes != self._managed:
                    self._note_growth()
                self.peak_bytes = max(self.peak_bytes, pool.active_bytes)
                return buffers
            except self._cl.Error:
                pass  # `allocate` explains it
        return [self.allocate(size) for size in sizes]

    def _note_growth(self) -> None:
        pool = self._pool
        self._most_used = max(self._most_used, self.peak_bytes, pool.active_bytes)
        self.peak_held_bytes = max(self.peak_held_bytes, pool.managed_bytes)
        if pool.managed_bytes > min(2 * self._most_used + _SLACK_BYTES, self._info.memory):
            pool.free_held()
        self._managed = pool.managed_bytes

    def allocate_unpooled(self, nbytes: int) -> DeviceBuffer:
        """A buffer that is never handed out again, so any queue may use it."""
        if nbytes > self._max_allocation:
            raise DeviceMemoryError(
                f"An array of {format_bytes(nbytes)} does not fit on {self._info}, where one array can take at most "
                f"{format_bytes(self._max_allocation)}. Split it, or use a smaller batch or dtype."
            )
        if nbytes > self._max_pooled:
            self.release_unused()
        try:
            return self._allocator(nbytes or 1)
        except self._cl.Error as error:
            raise self._exhausted(nbytes, str(error)) from None

    def release_unused(self) -> None:
        """Give the buffers that are kept for reuse back to the driver."""
        self._pool.free_held()
        self._managed = self._pool.managed_bytes

    def _exhausted(self, nbytes: int, cause: str) -> DeviceMemoryError:
        return DeviceMemoryError(
            f"Cannot allocate {format_bytes(nbytes)} on {self._info}: {cause}. symcl is using "
            f"{format_bytes(self.used_bytes)} of its {format_bytes(self._info.memory)}. "
            "Use a smaller batch or dtype, or drop arrays and functions that are no longer needed."
        )

"""An open OpenCL device: its context, queue, memory and programs."""

import threading
from functools import cache

import numpy as np

from symcl.errors import DeviceError, DeviceMemoryError
from symcl.linker.array import DeviceArray
from symcl.linker.base_device import Device, storable_dtype
from symcl.linker.opencl import driver, waiting
from symcl.linker.opencl.bindings import library
from symcl.linker.opencl.bindings.handles import DeviceBuffer, DeviceEvent, DeviceQueue, Handle
from symcl.linker.opencl.bindings.kernels import StatusError
from symcl.linker.opencl.driver import DeviceInfo
from symcl.linker.opencl.pool import BufferPool
from symcl.linker.opencl.programs import Program, ProgramBuilder
from symcl.linker.opencl.transfers import PinnedTransfers, Transfers
from symcl.linker.opencl.workarounds import oclgrind, pocl_specialisation
from symcl.linker.opencl.workspace import Workspace
from symcl.opt.target import Target

_OUT_OF_MEMORY = "OUT_OF_HOST_MEMORY", "MEM_OBJECT_ALLOCATION_FAILURE"


@cache
def _context(device: Handle) -> Handle:
    """The one context of a physical device. Each takes hundreds of megabytes of a GPU's memory."""
    return driver.pyopencl().Context([device])


class OpenCLDevice(Device):
    """An OpenCL device with one in-order queue and a buffer pool.

    `get_device` opens one. Tests construct their own, with a `target` that simulates other limits. Its methods raise
    DeviceError. Code that uses a queue or a kernel directly catches `errors`, and raises `failure(error)` instead.
    """

    check_process = staticmethod(driver.check_process)

    def __init__(self, info: DeviceInfo, target: Target | None = None) -> None:
        self.check_process()
        self._cl = cl = driver.pyopencl()
        self.errors: tuple[type[Exception], ...] = (cl.Error, StatusError)
        self.name = info.name
        self.info = info
        self.lock, self.calls = threading.RLock(), set()
        self.target = target or info.target
        self._enqueue_read, self._enqueue_write = (
            library.private_api().enqueue_read,
            library.private_api().enqueue_write,
        )
        # Polling takes a core from a CPU device's own threads, so it is kept short there.
        self._poll_seconds = 2e-3 if info.kind == "gpu" else 1e-4
        if info.is_pocl:
            pocl_specialisation.disable()
        try:
            self.context = _context(info.handle)
            self.queue: DeviceQueue = cl.CommandQueue(self.context)
            self._side_queue: DeviceQueue = cl.CommandQueue(self.context)
            self.pool = BufferPool(info, self.queue, self.target.max_allocation, self.empty_cache)
            self.workspace = Workspace(self.pool)
            self._transfers = (Transfers if info.shares_host_memory else PinnedTransfers)(self.queue, self.wait)
        except cl.Error as error:
            raise DeviceError(f"Cannot open {info}: {error}. `symcl doctor` looks for the cause.") from None
        self._options: tuple[str, ...] = oclgrind.BUILD_OPTIONS if info.kind == "simulator" else ()
        if info.kind == "cpu" and not self.target.is_cpu:
            # A CPU runs a GPU's kernels only to check results, and optimising them takes it six times as long.
            self._options = ("-cl-opt-disable",)
        self._builder = ProgramBuilder(info, self.context, self.wait)
        driver.finish_at_exit.append(self.synchronize)

    @property
    def builds_from_source(self) -> int:
        """How many programs this process has compiled for the device, as opposed to loaded from a cache."""
        return self._builder.builds_from_source

    @property
    def has_native_kernels(self) -> bool:
        """Whether its kernel objects are the C extension's, which command lists need."""
        return self._builder.has_native_kernels

    def allocate(self, nbytes: int) -> DeviceBuffer:
        """A pooled buffer with undefined contents, for use on `queue` only. Raises DeviceMemoryError."""
        return self.pool.allocate(nbytes)

    def empty_cache(self) -> None:
        """Give the workspace, and the buffers that the pool keeps for reuse, back to the driver."""
        with self.lock:
            self.workspace.release()

    def copy(self, array: DeviceArray) -> DeviceArray:
        """A copy of an array in a buffer of its own, without waiting for it."""
        result = DeviceArray._wrap(self, self.allocate(array.nbytes), array.shape, array.dtype)
        if array.size:
            self.enqueue_copy(result._data, 0, array._data, 0, array.nbytes)
        return result

    def build(self, source: str, options: tuple[str, ...] = (), kernel_count: int = 1) -> Program:
        """Compile OpenCL C, or find it in a cache. Raises BuildError.

        `kernel_count` serves to estimate the room that the driver's files need.
        """
        self.check_process()
        return self._builder.build(source, options + self._options, kernel_count)

    def has_built(self, source: str, options: tuple[str, ...] = ()) -> bool:
        """Whether `build` would find the program in a cache."""
        return self._builder.has_built(source, options + self._options)

    def upload(self, array: np.ndarray) -> DeviceArray:
        """Copy an array to the device, without waiting for queued kernels."""
        self.check_process()
        dtype = storable_dtype(array.dtype)
        buffer = self.pool.allocate(array.nbytes)
        if array.size:
            try:
                self._transfers.write(buffer, array)
            except self.errors as error:
                raise self.failure(error) from None
        return DeviceArray._wrap(self, buffer, array.shape, dtype)

    def download(self, data: DeviceBuffer, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Wait for queued work, and copy the start of a buffer to a new array."""
        self.check_process()
        result = np.empty(shape, dtype)
        if result.size:
            try:
                self._transfers.read(data, result)
            except self.errors as error:
                raise self.failure(error) from None
        return result

    def download_bytes(self, data: DeviceBuffer, start: int, stop: int) -> np.ndarray:
        """Wait for queued work, and copy a part of a buffer to a new array."""
        self.check_process()
        result = np.empty(stop - start, "uint8")
        self.wait(self.enqueue_read(self.queue, data, result, offset=start))
        return result

    def download_after(self, event: DeviceEvent, array: DeviceArray) -> np.ndarray:
        """Copy a small array once a command has ended, while the commands queued after that one go on running."""
        self.wait(event)
        result = np.empty(array.shape, array.dtype)
        try:
            self._enqueue_read(self._side_queue, array._data, result, 0, None, True)
        except self.errors as error:
            raise self.failure(error) from None
        return result

    def new_queue(self, profiling: bool = False) -> DeviceQueue:
        """Another in-order queue. With `profiling` its events have times, which slows every launch."""
        properties = self._cl.command_queue_properties.PROFILING_ENABLE if profiling else 0
        try:
            return self._cl.CommandQueue(self.context, properties=properties)
        except self.errors as error:
            raise self.failure(error) from None

    def enqueue_read(
        self,
        queue: DeviceQueue,
        buffer: DeviceBuffer,
        into: np.ndarray,
        after: DeviceEvent | None = None,
        offset: int = 0,
    ) -> DeviceEvent:
        """Queue a copy from a buffer into a contiguous array. Dropping the event waits for the copy."""
        try:
            return self._enqueue_read(queue, buffer, into, offset, [after] if after else None, False)
        except self.errors as error:
            raise self.failure(error) from None

    def enqueue_write(self, buffer: DeviceBuffer, array: np.ndarray) -> DeviceEvent:
        """Queue a copy of a contiguous array, which must not change meanwhile. Dropping the event waits for it."""
        try:
            return self._enqueue_write(self.queue, buffer, array, 0, None, False)
        except self.errors as error:
            raise self.failure(error) from None

    def enqueue_copy(
        self, target: DeviceBuffer, target_offset: int, source: DeviceBuffer, source_offset: int, nbytes: int
    ) -> DeviceEvent:
        """Queue a copy of a positive number of bytes between two buffers."""
        try:
            return self._cl.enqueue_copy(
                self.queue, target, source, byte_count=nbytes, src_offset=source_offset, dst_offset=target_offset
            )
        except self.errors as error:
            raise self.failure(error) from None

    def enqueue_fill(self, buffer: DeviceBuffer, value: np.generic, nbytes: int) -> DeviceEvent:
        """Queue a fill of the start of a buffer with one value."""
        try:
            return self._cl.enqueue_fill_buffer(self.queue, buffer, value, 0, nbytes)
        except self.errors as error:
            raise self.failure(error) from None

    def enqueue_marker(self) -> DeviceEvent:
        """An event that completes when all the work that is queued now has ended."""
        try:
            return self._cl.enqueue_marker(self.queue)
        except self.errors as error:
            raise self.failure(error) from None

    def enqueue_barrier(self, event: DeviceEvent) -> None:
        """Hold back all later work until a command of another queue has ended."""
        try:
            self._cl.enqueue_barrier(self.queue, wait_for=[event])
        except self.errors as error:
            raise self.failure(error) from None

    def wait(self, event: DeviceEvent) -> None:
        """Wait for one queued command. Ctrl-C ends the wait; the command still runs to its end."""
        try:
            self.queue.flush()
            waiting.wait(event, self._poll_seconds)
        except self.errors as error:
            raise self.failure(error) from None
        if (status := event.command_execution_status) < 0:
            raise self.failure(f"a command ended with status {status}")

    def synchronize(self) -> None:
        """Wait until all queued work is done."""
        self.check_process()
        self.wait(self.enqueue_marker())

    def failure(self, error: Exception | str) -> DeviceError:
        """The error to raise in place of one of `errors`."""
        if isinstance(error, self._cl.MemoryError) or any(name in str(error) for name in _OUT_OF_MEMORY):
            return DeviceMemoryError(f"{self.info} ran out of memory: {error}. Use a smaller batch or dtype.")
        return DeviceError(f"{self.info} failed: {error}. `symcl doctor` tests the device.")

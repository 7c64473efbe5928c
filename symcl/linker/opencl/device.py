"""An open OpenCL device: its context, queue, memory and programs."""

from functools import cache
from typing import Any

import numpy as np

from symcl.errors import DeviceError, DeviceMemoryError
from symcl.linker.array import DeviceArray
from symcl.linker.devices import Device, storable_dtype
from symcl.linker.opencl import driver, waiting
from symcl.linker.opencl.driver import DeviceInfo
from symcl.linker.opencl.pool import BufferPool
from symcl.linker.opencl.programs import Program, ProgramBuilder
from symcl.linker.opencl.transfers import PinnedTransfers, Transfers
from symcl.opt.target import Target

_OUT_OF_MEMORY = "OUT_OF_HOST_MEMORY", "MEM_OBJECT_ALLOCATION_FAILURE"


@cache
def _context(handle: Any) -> Any:
    """One for all the objects of a device, as each takes hundreds of megabytes of a GPU's memory."""
    return driver.pyopencl().Context([handle])


class OpenCLDevice(Device):
    """Use `get_device` to get one. Tests construct their own with a `target` that simulates smaller limits."""

    check_process = staticmethod(driver.check_process)

    def __init__(self, info: DeviceInfo, target: Target | None = None) -> None:
        self.check_process()
        self._cl = cl = driver.pyopencl()
        self.name = info.name
        self.info = info
        self.target = target or info.target
        # Polling takes a core from a CPU device's own threads, so it is kept short there.
        self._poll_seconds = 2e-3 if info.kind == "gpu" else 1e-4
        try:
            self.context = _context(info.handle)
            self.queue = cl.CommandQueue(self.context)
            self._side_queue = cl.CommandQueue(self.context)
            self.pool = BufferPool(info, self.queue, self.target.max_allocation)
            self._transfers = (Transfers if info.shares_host_memory else PinnedTransfers)(self.queue, self.wait)
        except cl.Error as error:
            raise DeviceError(f"Cannot open {info}: {error}. `symcl doctor` looks for the cause.") from None
        # A CPU stands in for a GPU only to check results, and optimising those kernels takes it six times as long.
        stands_in = info.kind == "cpu" and not self.target.is_cpu
        # Oclgrind does not wrap the integers of odd widths, such as 31 bits, that the optimiser makes from range tests.
        self._options = ("-cl-opt-disable",) if stands_in or info.kind == "simulator" else ()
        self._builder = ProgramBuilder(info, self.context, self.wait)
        driver.finish_at_exit.append(self.synchronize)

    @property
    def builds_from_source(self) -> int:
        """How many programs this process has compiled for the device, as opposed to loaded from a cache."""
        return self._builder.builds_from_source

    def allocate(self, nbytes: int) -> Any:
        """A pooled buffer with undefined contents, for use on `queue` only. Raises DeviceMemoryError."""
        return self.pool.allocate(nbytes)

    def build(self, source: str, options: tuple[str, ...] = ()) -> Program:
        """Compile OpenCL C, or find it in a cache. Raises BuildError."""
        self.check_process()
        return self._builder.build(source, options + self._options)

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
            except self._cl.Error as error:
                raise self.failure(error) from None
        return DeviceArray._wrap(self, buffer, array.shape, dtype)

    def download(self, data: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Wait for queued work, and copy the start of a buffer to a new array."""
        self.check_process()
        result = np.empty(shape, dtype)
        if result.size:
            try:
                self._transfers.read(data, result)
            except self._cl.Error as error:
                raise self.failure(error) from None
        return result

    def download_after(self, event: Any, array: DeviceArray) -> np.ndarray:
        """Copy a small array once a command has ended, while the commands queued after that one go on running."""
        self.wait(event)
        result = np.empty(array.shape, array.dtype)
        try:
            self._cl._enqueue_read_buffer(self._side_queue, array._data, result)
        except self._cl.Error as error:
            raise self.failure(error) from None
        return result

    def wait(self, event: Any) -> None:
        """Wait for one queued command. Ctrl-C ends the wait; the command still runs to its end."""
        try:
            self.queue.flush()
            waiting.wait(event, self._poll_seconds)
        except self._cl.Error as error:
            raise self.failure(error) from None
        if (status := event.command_execution_status) < 0:
            raise self.failure(f"a command ended with status {status}")

    def synchronize(self) -> None:
        """Wait until all queued work is done."""
        self.check_process()
        try:
            self.wait(self._cl.enqueue_marker(self.queue))
        except self._cl.Error as error:
            raise self.failure(error) from None

    def failure(self, error: object) -> DeviceError:
        """The error to raise in place of one of pyopencl's."""
        if isinstance(error, self._cl.MemoryError) or any(name in str(error) for name in _OUT_OF_MEMORY):
            return DeviceMemoryError(f"{self.info} ran out of memory: {error}. Use a smaller batch or dtype.")
        return DeviceError(f"{self.info} failed: {error}. `symcl doctor` tests the device.")

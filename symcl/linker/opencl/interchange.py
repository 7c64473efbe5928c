"""Conversion between DeviceArray and pyopencl's arrays.

Both directions copy: pyopencl's arrays can be written to, while symcl relies on a DeviceArray never changing.
"""

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from symcl.linker.array import DeviceArray
from symcl.linker.base_device import Device, storable_dtype
from symcl.linker.opencl import driver
from symcl.linker.opencl.device import OpenCLDevice

if TYPE_CHECKING:
    from pyopencl import CommandQueue
    from pyopencl.array import Array


def _array_module() -> ModuleType:
    driver.check_process()
    driver.pyopencl()
    import pyopencl.array

    return pyopencl.array


def _read(array: "Array", queue: "CommandQueue") -> np.ndarray:
    """The values of an array of any strides, which pyopencl's own `get` refuses."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    if array.flags.forc:
        return array.get(queue)
    reaches = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides)]
    before = -sum(reach for reach in reaches if reach < 0)
    span = np.empty(sum(map(abs, reaches)) + array.dtype.itemsize, np.uint8)
    driver.pyopencl().enqueue_copy(queue, span, array.base_data, src_offset=array.offset - before)
    return np.ndarray(array.shape, array.dtype, span, before, array.strides)


def as_pyopencl_array(array: object) -> "Array":
    """The argument, which must be one of pyopencl's arrays."""
    if not isinstance(array, _array_module().Array):
        raise TypeError(f"Expected a pyopencl.array.Array, got {type(array).__name__}.")
    return array


def device_name(array: "Array") -> str | None:
    """The device string for the place where one of pyopencl's arrays is."""
    handle = array.queue.device if array.queue else array.context.devices[0]
    return next((info.name for info in driver.list_devices() if info.handle == handle), None)


def from_pyopencl(array: "Array", device: Device) -> DeviceArray:
    """See `DeviceArray.from_pyopencl`."""
    cl = driver.pyopencl()
    dtype = storable_dtype(array.dtype)
    queue = array.queue or cl.CommandQueue(array.context)
    if not (isinstance(device, OpenCLDevice) and queue == device.queue):
        queue.finish()  # a user's own kernels leave no event on the array
    array.finish()
    is_plain = array.flags.c_contiguous and array.dtype.isnative and isinstance(array.base_data, cl.MemoryObjectHolder)
    if not (isinstance(device, OpenCLDevice) and array.context == device.context and is_plain and array.size):
        return device.upload(_read(array, queue))
    buffer = device.allocate(array.nbytes)
    copied = device.enqueue_copy(buffer, 0, array.base_data, array.offset, array.nbytes)
    device.wait(copied)  # the caller may overwrite the source from any queue as soon as this returns
    return DeviceArray._wrap(device, buffer, tuple(map(int, array.shape)), dtype)


def to_pyopencl(array: DeviceArray, queue: "CommandQueue | None") -> "Array":
    """See `DeviceArray.to_pyopencl`."""
    arrays, cl, device = _array_module(), driver.pyopencl(), array.device
    if queue is not None and not isinstance(queue, cl.CommandQueue):
        raise TypeError(f"Expected a pyopencl.CommandQueue, got {type(queue).__name__}.")
    if not isinstance(device, OpenCLDevice) or (queue is not None and queue.context != device.context):
        if queue is None:
            raise ValueError("This array is on the NumPy device, so to_pyopencl needs a queue to copy it to.")
        return arrays.to_device(queue, array.get())
    queue = queue or device.queue
    if not array.size:
        return arrays.to_device(queue, array.get())
    buffer = device.pool.allocate_unpooled(array.nbytes)
    copied = device.enqueue_copy(buffer, 0, array._data, 0, array.nbytes)
    device.queue.flush()
    if queue != device.queue:
        device.wait(copied)
    return arrays.Array(queue, array.shape, array.dtype, data=buffer, events=[copied])

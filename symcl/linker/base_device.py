"""The interface of a device, and the NumPy device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from symcl.graph.dtypes import DTYPES
from symcl.linker import array as array_module
from symcl.linker.array import DeviceArray

_STORABLE = {dtype: row.numpy for row in DTYPES.values() for dtype in (row.numpy, row.numpy.newbyteorder())}


def storable_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype that an array has once it is on a device, where the byte order is the host's."""
    try:
        return _STORABLE[dtype]
    except KeyError:
        raise TypeError(f"A device holds booleans, integers and floats of up to 64 bits, not {dtype}.") from None


class Device(ABC):
    """A place where arrays live and functions run. `name` is its canonical device string."""

    name: str
    # Held while a plan uses the workspace or overwrites arrays, and by whoever takes a hold on a variable's array.
    lock: AbstractContextManager[object] = nullcontext()
    calls: set[object] | None = None  # those in progress that read shared variables, if the device overwrites arrays

    @abstractmethod
    def upload(self, array: np.ndarray) -> DeviceArray:
        """Copy an array of any strides and byte order to the device."""

    @abstractmethod
    def download(self, data: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Copy a DeviceArray's storage, whose type each kind of device chooses, to a new array."""

    @abstractmethod
    def download_bytes(self, data: Any, start: int, stop: int) -> np.ndarray:
        """A part of a DeviceArray's storage, not empty, as bytes that the caller must not change."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all queued work is done."""

    def __repr__(self) -> str:
        return f"<symcl device {self.name}>"

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Callable[[str], "Device"], tuple[str]]:
        return array_module.backends.get_device, (self.name,)


class NumpyDevice(Device):
    """The host, where the NumPy interpreter runs."""

    name = "numpy"

    def upload(self, array: np.ndarray) -> DeviceArray:
        """Copy an array."""
        data = np.array(array, dtype=storable_dtype(array.dtype), order="C")
        return DeviceArray._wrap(self, data, data.shape, data.dtype)

    def download(self, data: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Copy an array."""
        return np.array(data, dtype=dtype, order="C")

    def download_bytes(self, data: np.ndarray, start: int, stop: int) -> np.ndarray:
        """A view of the bytes."""
        return data.reshape(-1).view("uint8")[start:stop]

    def synchronize(self) -> None:
        """Return at once: nothing is ever queued."""

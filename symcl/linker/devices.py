"""Devices, and the one function that turns a device string into one."""

import os
import threading
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from symcl.configuration import config
from symcl.linker.array import DeviceArray
from symcl.linker.opencl import driver, selection


def storable_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype that an array has once it is on a device."""
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"A device holds booleans, integers and floats of up to 64 bits, not {dtype}.")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


class Device(ABC):
    """A place where arrays live and functions run. `name` is its canonical device string."""

    name: str

    @abstractmethod
    def upload(self, array: np.ndarray) -> DeviceArray:
        """Copy an array of any strides and byte order to the device."""

    @abstractmethod
    def download(self, data: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Copy a DeviceArray's storage to a new array."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all queued work is done."""

    def __repr__(self) -> str:
        return f"<symcl device {self.name}>"

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.name,)


class NumpyDevice(Device):
    """The host, where the NumPy interpreter runs."""

    name = "numpy"

    def upload(self, array: np.ndarray) -> DeviceArray:
        """Copy an array."""
        data = np.array(array, dtype=storable_dtype(array.dtype), order="C")
        return DeviceArray._wrap(self, data, data.shape, data.dtype)

    def download(self, data: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Copy an array."""
        return np.array(data, dtype=dtype, order="C")

    def synchronize(self) -> None:
        """Return at once: nothing is ever queued."""


_open: dict[str, Device] = {"numpy": NumpyDevice()}
_resolved: dict[tuple[str, bool], Device] = {}  # by device string, and whether float64 is needed
_lock = threading.RLock()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _resolved.clear()  # so that asking for the parent's device fails at once


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def get_device(spec: str | Device | None = None) -> Device:
    """The device that a string names, opened on first use. None stands for `config.device`.

    The strings are `auto`, `gpu`, `cpu`, `numpy`, `openclP` and `openclP:D`.
    """
    if isinstance(spec, Device):
        return spec
    if spec is None:
        spec = config.device
    elif not isinstance(spec, str):
        raise TypeError(f"Expected a device or a device string such as 'opencl0:0', got {spec!r}.")
    return _resolve(spec, config.floatX == "float64")


def default_device(needs_float64: bool = False) -> Device:
    """The device that `config.device` means for a user whose need of float64 does not follow from floatX."""
    return _resolve(config.device, needs_float64)


def _resolve(spec: str, needs_float64: bool) -> Device:
    key = (spec, needs_float64)
    if key not in _resolved:
        with _lock:
            if key not in _resolved:
                _resolved[key] = _opened(selection.choose(*key))
    return _resolved[key]


def _opened(info: driver.DeviceInfo | None) -> Device:
    from symcl.linker.opencl.device import OpenCLDevice  # which derives from this module's Device

    if info is None:
        return _open["numpy"]
    if info.name not in _open:
        _open[info.name] = OpenCLDevice(info)
    return _open[info.name]

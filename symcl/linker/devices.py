"""The registry of open devices, and the function that turns a device string into one."""

import os
import threading

from symcl.configuration import config
from symcl.linker.array import Backends, DeviceArray, register_backends
from symcl.linker.base_device import Device, NumpyDevice
from symcl.linker.opencl import driver, interchange, selection
from symcl.linker.opencl.device import OpenCLDevice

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
    if info is None:
        return _open["numpy"]
    if info.name not in _open:
        _open[info.name] = OpenCLDevice(info)
    return _open[info.name]


def _from_pyopencl(source: object, spec: str | Device | None) -> DeviceArray:
    checked = interchange.as_pyopencl_array(source)
    return interchange.from_pyopencl(checked, get_device(interchange.device_name(checked) if spec is None else spec))


# New pickles name `symcl.get_device`. Those of release 0.1 name this module, so it must keep the function.
get_device.__module__ = "symcl"
register_backends(Backends(get_device, _from_pyopencl, interchange.to_pyopencl))

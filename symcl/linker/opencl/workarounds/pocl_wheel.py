"""A patched load of the PoCL wheel on AMD's Zen 4.

Fault: the wheel's LLVM 14 takes that CPU for Zen 3, which has no AVX-512, yet PoCL links the built-in functions that
were made for AVX-512. The two pass wide vectors differently, so builds hang or results are wrong.
Ends: with a PoCL built on LLVM 16, the first to know Zen 4. Not fixed as of pocl-binary-distribution 3.0, the newest.

PoCL finds those functions beside the path that it was loaded by. So it is loaded from a tree of links, where they are
the ones for AVX2.
"""

import contextlib
import ctypes
import importlib.util
import os
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pyopencl import Device as DeviceHandle

_DISTRIBUTION = "pocl_binary_distribution"
_patched: Path | None = None


class _SymbolInfo(ctypes.Structure):
    """The `Dl_info` that `dladdr` fills."""

    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def _is_zen_4(processor: dict[str, str]) -> bool:
    marks = {"vendor_id": "AuthenticAMD", "cpu family": "25", "flags": "avx512f"}
    return all(word in processor.get(name, "").split() for name, word in marks.items())


def load_patched(folder: str, processor: dict[str, str]) -> None:
    """Load the wheel from links made in the folder, if this CPU needs that. Call it before the drivers start."""
    global _patched
    spec = importlib.util.find_spec(_DISTRIBUTION) if _is_zen_4(processor) else None
    if spec is None or spec.origin is None:
        return
    packages, links = Path(spec.origin).absolute().parents[1], Path(folder).absolute() / "wheel"
    with contextlib.suppress(OSError, ValueError):  # the device is then refused
        for package in (_DISTRIBUTION, "pyopencl"):
            shutil.copytree(packages / package / ".libs", links / package / ".libs", copy_function=os.symlink)
        (functions,) = links.rglob("kernel-*-avx512.bc")
        functions.unlink()
        functions.symlink_to(functions.name.replace("avx512", "avx2"))
        (library,) = links.rglob("libpocl-*.so")
        ctypes.CDLL(str(library))  # OpenCL's loader gets this copy when it asks for the same file
        _patched = library


def is_mismatched(device: "DeviceHandle") -> bool:
    """Whether PoCL compiles for a model without AVX-512, on a CPU that has it."""
    is_narrow = re.search(r"(?i)pocl.*-(znver[123]|alderlake)$", device.version)
    return bool(is_narrow) and device.native_vector_width_float == 16


def patched_library(device: "DeviceHandle") -> Path | None:
    """The link by which the device's driver was loaded. None for another driver, or if the wheel was loaded earlier."""
    if _patched is None:
        return None
    table, found = ctypes.c_void_p.from_address(device.platform.int_ptr), _SymbolInfo()  # the driver's entry points
    ctypes.CDLL(None).dladdr(table, ctypes.byref(found))
    return _patched if found.file == bytes(_patched) else None

"""Mends the PoCL wheel on AMD's Zen 4.

Its compiler takes that CPU for Zen 3, which has no AVX-512, yet it links the built-in functions that were made for
AVX-512. The two pass wide vectors differently, so builds hang or results are wrong. PoCL finds those functions beside
the path that it was loaded by. So it is loaded from a tree of links, where they are the ones for AVX2.
"""

import contextlib
import ctypes
import importlib.util
import os
import re
import shutil
from pathlib import Path
from typing import Any

_DISTRIBUTION = "pocl_binary_distribution"
_mended: Path | None = None


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def _is_zen_4(processor: dict[str, str]) -> bool:
    marks = {"vendor_id": "AuthenticAMD", "cpu family": "25", "flags": "avx512f"}
    return all(word in processor.get(name, "").split() for name, word in marks.items())


def load_mended(folder: str, processor: dict[str, str]) -> None:
    """Load the wheel from links made in the folder, if this CPU needs that. Call it before the drivers start."""
    global _mended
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
        _mended = library


def is_mismatched(device: Any) -> bool:
    """Whether PoCL compiles for a model without AVX-512, on a CPU that has it."""
    is_narrow = re.search(r"(?i)pocl.*-(znver[123]|alderlake)$", device.version)
    return bool(is_narrow) and device.native_vector_width_float == 16


def mended_library(device: Any) -> Path | None:
    """The link by which the device's driver was loaded. None for another driver, or if the wheel was loaded earlier."""
    if _mended is None:
        return None
    table, found = ctypes.c_void_p.from_address(device.platform.int_ptr), _SymbolInfo()  # the driver's entry points
    ctypes.CDLL(None).dladdr(table, ctypes.byref(found))
    return _mended if found.file == bytes(_mended) else None

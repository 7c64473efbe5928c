"""Avoidance of pyopencl's disk cache of kernel invokers.

Fault: each new `pyopencl.Kernel` goes through a cache in the home folder, which fails if that is read-only or if the
cache is corrupt (see inducer/pyopencl#207). Only a variable that pyopencl reads when it is imported turns it off.
Ends: not fixed as of pyopencl 2026.1.
"""

import os

from symcl.linker.opencl.bindings.kernels import extension_is_built

DISABLED = {"PYOPENCL_NO_CACHE": "1"}


def environment() -> dict[str, str]:
    """The variables to import pyopencl under. With the C extension there are none, as plans need no such kernels."""
    return {} if extension_is_built() or DISABLED.keys() <= os.environ.keys() else DISABLED

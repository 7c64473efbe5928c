"""A warning about a low limit on the address space.

Fault: a driver that runs out of address space while it loads or compiles aborts the process, and does not say why.
Ends: not fixed as of PoCL 3.0, the newest wheel.
"""

import contextlib
import sys
import warnings
from pathlib import Path

from symcl.errors import SymclWarning

_MIN_FREE_BYTES = 2**30


def warn_if_low() -> None:
    """Warn if `ulimit -v` leaves too little for a driver. Call it before one is loaded."""
    if sys.platform != "linux":
        return
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    with contextlib.suppress(OSError):
        left = limit - int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        if limit != resource.RLIM_INFINITY and left < _MIN_FREE_BYTES:
            warnings.warn(
                f"The limit on this process's memory leaves {left // 2**20} MiB, and an OpenCL driver may crash with "
                f"less than {_MIN_FREE_BYTES // 2**20} MiB. Raise the limit (`ulimit -v`), or set device=numpy.",
                SymclWarning,
                stacklevel=2,
            )

"""Protection of the process's signal handlers from the LLVM inside a driver.

Fault: when PoCL starts, its LLVM replaces the handlers of most signals (pocl/pocl#213). It then swallows SIGUSR1, by
which job schedulers ask for a checkpoint, and no longer ignores SIGXFSZ, which Python turns into an OSError.
Ends: not fixed as of PoCL 7.1.
"""

import contextlib
import ctypes
import signal
import sys
from collections.abc import Iterator

# Only signals that are not faults of the running code. PoCL needs SIGFPE, and Intel's GPU driver SIGSEGV.
_SIGNALS = ("SIGHUP", "SIGINT", "SIGPIPE", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGXFSZ")
_SIGACTION_BYTES = 512  # more than `struct sigaction` takes on any system


@contextlib.contextmanager
def handlers_preserved() -> Iterator[None]:
    """Put the handlers back after a block that starts the drivers. LLVM installs its own only once.

    The `signal` module cannot do this: it works only on the main thread, and sees no handler that C code installed.
    """
    if sys.platform == "win32":
        yield
        return
    sigaction = ctypes.CDLL(None).sigaction
    saved = {int(signal.Signals[name]): ctypes.create_string_buffer(_SIGACTION_BYTES) for name in _SIGNALS}
    for number, action in saved.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in saved.items():
            sigaction(number, action, None)

"""One compilation for each kernel on PoCL.

Fault: PoCL compiles a kernel again for each work-group size, for large grids, and for the saved binary. No build option
turns that off, only an environment variable.
Ends: not fixed as of PoCL 6.0, where it is by design.

PoCL reads the variable at every launch (`pocl_check_kernel_dlhandle_cache`), so it cannot be restored. It is the one
change to the environment that lasts, and is made only in a process that opens a PoCL device.
"""

import os

_VARIABLE = "POCL_WORK_GROUP_SPECIALIZATION"


def environment() -> dict[str, str]:
    """The variable that turns specialisation off, unless the user has set it."""
    return {} if _VARIABLE in os.environ else {_VARIABLE: "0"}


def disable() -> None:
    """Turn specialisation off for the rest of the process."""
    os.environ.update(environment())

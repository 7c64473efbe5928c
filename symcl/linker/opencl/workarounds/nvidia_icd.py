"""Registration of NVIDIA's driver inside containers.

Fault: the NVIDIA Container Toolkit mounts the driver's library, but not the ICD file that tells the loader about it
(NVIDIA/nvidia-container-toolkit#682).
Ends: with the toolkit's releases that hold its pull request 1893, of June 2026.
"""

import ctypes
import os
import sys

LIBRARY = "libnvidia-opencl.so.1"


def environment(registered_libraries: list[str]) -> dict[str, str]:
    """The variables under which the ICD loader finds the library, if it is there and is not registered."""
    if sys.platform != "linux" or "OCL_ICD_VENDORS" in os.environ:  # that variable is the user's own choice of drivers
        return {}
    if any("libnvidia-opencl" in name for name in registered_libraries):
        return {}
    try:
        ctypes.CDLL(LIBRARY)
    except OSError:
        return {}
    return {"OCL_ICD_FILENAMES": os.pathsep.join(filter(None, [os.environ.get("OCL_ICD_FILENAMES"), LIBRARY]))}

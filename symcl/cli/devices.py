"""`symcl devices`: the table of this machine's devices."""

import argparse

from symcl.inspection.formatting import aligned
from symcl.linker.opencl import driver
from symcl.linker.opencl.pool import format_bytes


def run(arguments: argparse.Namespace) -> int:
    """Return the exit status."""
    rows = [("DEVICE", "TYPE", "NAME", "PLATFORM", "MEMORY", "FLOAT64")]
    for info in driver.list_devices():
        float64 = "yes" if info.target.float64 else "no"
        rows.append((info.name, info.kind, info.model, info.platform, format_bytes(info.memory), float64))
    print(*aligned([*rows, ("numpy", "host", "NumPy interpreter", "-", "-", "yes")]), sep="\n")
    if not driver.list_devices():
        print("No OpenCL device was found; `symcl doctor` says how to get one.")
    return 0

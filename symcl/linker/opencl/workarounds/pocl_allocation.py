"""Eager allocation of a CPU device's buffers.

Fault: PoCL allocates a buffer's memory at its first use, and aborts the process if that fails.
Ends: not fixed as of PoCL 3.0, the newest wheel.
"""

from symcl.linker.opencl.bindings import library


def buffer_flags(is_cpu: bool) -> int:
    """The flags with which a lack of memory is an error of `clCreateBuffer`."""
    return library.pyopencl().mem_flags.ALLOC_HOST_PTR if is_cpu else 0

"""A script that builds and runs one kernel on one device, in a process that a faulty driver is free to kill.

It is run by path and imports nothing of symcl's, so that it starts quickly.
"""

import ctypes
import json
import sys

# Wide vectors show whether a CPU's driver and its built-in functions agree on the instruction set.
SOURCE = """
kernel void probe(global float *values) {
    const size_t i = get_global_id(0);
    vstore16(fma(vload16(i, values), (float16)2.0f, (float16)1.0f), i, values);
}
"""


def main(platform_version: str, device_name: str, device_index: int, library: str) -> None:
    """Exit with status 0 only if the device computes the right values."""
    import numpy as np
    import pyopencl as cl

    if library:
        ctypes.CDLL(library)
    # Platform numbers can differ from the parent's, if it loaded its drivers before symcl did.
    listings = [platform.get_devices() for platform in cl.get_platforms() if platform.version == platform_version]
    devices = [device for listing in listings for device in listing[device_index:] if device.name == device_name]
    if not devices:
        sys.exit("a new process does not see this device")
    context = cl.Context(devices[:1])
    queue = cl.CommandQueue(context)
    values = np.arange(64, dtype=np.float32)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    kernel = cl.Kernel(cl.Program(context, SOURCE).build(["-w"]), "probe")
    kernel.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, (len(values) // 16,), (1,)).wait()
    result = np.empty_like(values)
    cl.enqueue_copy(queue, result, buffer)
    if not np.array_equal(result, 2 * values + 1):
        sys.exit("a test kernel ran and gave wrong values")


if __name__ == "__main__":
    sys.tracebacklimit = 0
    main(*json.loads(sys.argv[1]))

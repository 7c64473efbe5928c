"""A script that builds and runs one kernel on one device, in a process that a faulty driver is free to kill.

It is run by path and imports nothing of symcl's, so that it starts quickly.
"""

import json
import sys

SOURCE = """
kernel void probe(global float *values) {
    const size_t i = get_global_id(0);
    values[i] = 2.0f * values[i] + 1.0f;
}
"""


def main(platform_version: str, device_name: str, device_index: int) -> None:
    """Exit with status 0 only if the device computes the right values."""
    import numpy as np
    import pyopencl as cl

    # Platform numbers can differ from the parent's, if it loaded its drivers before symcl did.
    listings = [platform.get_devices() for platform in cl.get_platforms() if platform.version == platform_version]
    devices = [device for listing in listings for device in listing[device_index:] if device.name == device_name]
    if not devices:
        sys.exit("a new process does not see this device")
    context = cl.Context(devices[:1])
    queue = cl.CommandQueue(context)
    values = np.arange(16, dtype=np.float32)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=values)
    kernel = cl.Kernel(cl.Program(context, SOURCE).build(), "probe")
    kernel.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, values.shape, (1,)).wait()
    result = np.empty_like(values)
    cl.enqueue_copy(queue, result, buffer)
    if not np.array_equal(result, 2 * values + 1):
        sys.exit("a test kernel ran and gave wrong values")


if __name__ == "__main__":
    sys.tracebacklimit = 0
    main(*json.loads(sys.argv[1]))

"""Measures the most that a device does in a second: bytes moved, and multiply-adds."""

from functools import cache

import numpy as np

from symcl.linker.launch.instrumentation import timing_queue
from symcl.linker.opencl.bindings.handles import DeviceKernel
from symcl.linker.opencl.device import OpenCLDevice

_COPY = """
kernel void copy(global const float16 *restrict from, global float16 *restrict to) {
    for (size_t i = get_global_id(0) * SPAN; i < (get_global_id(0) + 1) * SPAN; i++)
        ((global PIECE *)to)[i] = ((global const PIECE *)from)[i];
}
"""
_CHAINS = 12  # enough independent sums to cover an instruction's latency, few enough for 16 registers
_ENOUGH_SECONDS = 5e-4  # short runs, so that some escape a busy machine's interruptions


def _seconds(device: OpenCLDevice, kernel: DeviceKernel, items: int, runs: int) -> float:
    group = 1 if device.info.kind == "cpu" else min(256, device.info.target.max_group_size)
    queue = timing_queue(device)
    device.synchronize()
    try:
        events = [kernel.enqueue(queue, items // group * group, group) for _ in range(runs)]
        queue.finish()
        return max(min(event.profile.end - event.profile.start for event in events), 1) * 1e-9
    except device.errors as error:
        raise device.failure(error) from None


@cache
def bytes_per_second(device: OpenCLDevice) -> float:
    """The bytes read and written by a copy that is too large for the caches."""
    is_cpu = device.info.kind == "cpu"
    size = min(2**26 if is_cpu else 2**28, device.info.memory // 16, device.target.max_allocation // 2) // 2**16 * 2**16
    span, piece, width = (1024, "float16", 64) if is_cpu else (1, "float4", 16)
    kernel = device.build(_COPY.replace("SPAN", str(span)).replace("PIECE", piece), ("-w",)).new_kernel("copy")
    buffers = [device.pool.allocate_unpooled(size) for _ in range(2)]
    for position, buffer in enumerate(buffers):
        device.enqueue_fill(buffer, np.float32(1), size)
        kernel.set_buffer(position, buffer)
    return 2 * size / _seconds(device, kernel, size // (span * width), 5)


@cache
def flops_per_second(device: OpenCLDevice, dtype: str) -> float:
    """The rate of multiply-adds in registers, each counted as two operations. `dtype` is float32 or float64."""
    target, is_cpu, itemsize = device.info.target, device.info.kind == "cpu", np.dtype(dtype).itemsize
    lanes = min(max(target.vector_bytes // itemsize, 2), 16) if is_cpu else 1
    scalar = "double" if dtype == "float64" else "float"
    vector, chains = scalar + str(lanes) * is_cpu, range(_CHAINS)
    source = [
        "#pragma OPENCL EXTENSION cl_khr_fp64 : enable" * (dtype == "float64"),
        "#pragma OPENCL FP_CONTRACT ON",  # some CPU drivers make a real call of fma()
        f"kernel void peak(global {vector} *out, const {scalar} a, const int steps) {{",
        *(f"{vector} s{i} = a * (get_global_id(0) % 7 + {i});" for i in chains),
        "for (int step = 0; step < steps; step++) {",
        *(f"s{i} = s{i} * a + a;" for _ in range(16) for i in chains),
        f"}} out[get_global_id(0)] = {' + '.join(f's{i}' for i in chains)}; }}",
    ]
    kernel = device.build("\n".join(source), ("-w",)).new_kernel("peak")
    items, steps = target.compute_units * (8 if is_cpu else 8192), 1
    out = device.allocate(items * lanes * itemsize)
    kernel.set_buffer(0, out)
    kernel.set_bytes(1, np.dtype(dtype).type(0.5).tobytes())
    while True:
        kernel.set_bytes(2, np.int32(steps).tobytes())
        if _seconds(device, kernel, items, 3) > _ENOUGH_SECONDS or steps >= 2**20:
            return 2 * 16 * _CHAINS * lanes * items * steps / _seconds(device, kernel, items, 30)
        steps *= 2

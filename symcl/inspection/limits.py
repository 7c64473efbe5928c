"""A device's measured peak bandwidth and FLOP rate."""

from functools import cache

import numpy as np

from symcl.codegen.emit.c_types import register_type
from symcl.graph.dtypes import DTYPES
from symcl.linker.launch.instrumentation import timing_queue
from symcl.linker.opencl.bindings.handles import DeviceKernel
from symcl.linker.opencl.device import OpenCLDevice

# The build options define the names in capitals.
_COPY = """
kernel void copy(global const float16 *restrict from, global float16 *restrict to) {
    for (size_t i = get_global_id(0) * SPAN; i < (get_global_id(0) + 1) * SPAN; i++)
        ((global PIECE *)to)[i] = ((global const PIECE *)from)[i];
}
"""
_PEAK = """
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#pragma OPENCL FP_CONTRACT ON  // some CPU drivers make a real call of fma()

// Enough independent sums to cover an instruction's latency, and few enough for 16 registers.
#define EACH_SUM(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11)
#define FOUR_TIMES(statements) statements statements statements statements
#define START(i) VECTOR s##i = a * (get_global_id(0) % 7 + i);
#define ADVANCE(i) s##i = s##i * a + a;
#define PLUS(i) + s##i

kernel void peak(global VECTOR *out, const SCALAR a, const int steps) {
    EACH_SUM(START)
    for (int step = 0; step < steps; step++) {
        FOUR_TIMES(FOUR_TIMES(EACH_SUM(ADVANCE)))
    }
    out[get_global_id(0)] = EACH_SUM(PLUS);
}
"""
_MULTIPLY_ADDS_IN_STEP = 4 * 4 * 12
_ENOUGH_SECONDS = 5e-4  # short runs, so that some escape a busy machine's interruptions


def _seconds(device: OpenCLDevice, kernel: DeviceKernel, items: int, runs: int) -> float:
    target = device.info.target
    group = 1 if target.heuristics.serial_work_groups else min(256, target.max_group_size)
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
    wanted, span, lanes = (2**26, 1024, 16) if device.info.target.heuristics.serial_work_groups else (2**28, 1, 4)
    size = min(wanted, device.info.memory // 16, device.target.max_allocation // 2) // 2**16 * 2**16
    kernel = device.build(_COPY, ("-w", f"-DSPAN={span}", f"-DPIECE=float{lanes}")).new_kernel("copy")
    buffers = [device.pool.allocate_unpooled(size) for _ in range(2)]
    for position, buffer in enumerate(buffers):
        device.enqueue_fill(buffer, np.float32(1), size)
        kernel.set_buffer(position, buffer)
    return 2 * size / _seconds(device, kernel, size // (span * lanes * 4), 5)


@cache
def flops_per_second(device: OpenCLDevice, dtype: str) -> float:
    """The rate of multiply-adds in registers, each counted as two operations. `dtype` is float32 or float64."""
    target, row = device.info.target, DTYPES[dtype]
    lanes = min(max(target.vector_bytes // row.itemsize, 2), 16) if target.heuristics.explicit_vectors else 1
    options = "-w", f"-DSCALAR={row.c_type}", f"-DVECTOR={register_type(dtype, lanes)}"
    kernel = device.build(_PEAK, options).new_kernel("peak")
    items, steps = target.compute_units * (8 if target.heuristics.serial_work_groups else 8192), 1
    out = device.allocate(items * lanes * row.itemsize)
    kernel.set_buffer(0, out)
    kernel.set_bytes(1, np.array(0.5, row.numpy).tobytes())
    while True:
        kernel.set_bytes(2, np.int32(steps).tobytes())
        if _seconds(device, kernel, items, 3) > _ENOUGH_SECONDS or steps >= 2**20:
            return 2 * _MULTIPLY_ADDS_IN_STEP * lanes * items * steps / _seconds(device, kernel, items, 30)
        steps *= 2

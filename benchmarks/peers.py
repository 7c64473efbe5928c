"""How each peer is set up and timed."""

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.harness import Absent, Bench, relative_error

Expression = Callable[..., Any]  # takes a module with NumPy's function names, then the arrays

_COPY = "kernel void copy(global const float4 *a, global float4 *b) { b[get_global_id(0)] = a[get_global_id(0)]; }"


def copy_time(bench: Bench, traffic: int) -> float | None:
    """The faster of the driver's copy and a kernel's, for `traffic` bytes read and written in all."""

    def measure() -> float:
        if not bench.is_opencl:
            raise Absent("device=numpy has no copy kernel")
        import pyopencl as cl

        queue, size = bench.device.queue, traffic // 2
        source, target = (cl.Buffer(queue.context, cl.mem_flags.READ_WRITE, size) for _ in range(2))
        cl.enqueue_copy(queue, source, np.random.default_rng(0).random(size // 4, "float32"))
        kernel = bench.once("copy kernel", lambda: cl.Program(queue.context, _COPY).build().copy)
        kernel.set_args(source, target)
        by_kernel = bench.time(lambda: cl.enqueue_nd_range_kernel(queue, kernel, (size // 16,), None))
        return min(by_kernel, bench.time(lambda: cl.enqueue_copy(queue, target, source)))

    return bench.peer("copy", traffic, measure)


def torch_setup(bench: Bench, tf32: bool = False, timed: bool = True) -> tuple[Any, str]:
    """PyTorch and its name for our device. For results alone (`timed=False`), its CPU will do."""
    torch = bench.require("torch")
    cuda = bench.kind == "gpu" and torch.cuda.is_available()
    if bench.kind == "gpu" and timed and not cuda:
        raise Absent("this PyTorch cannot use the GPU")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = True
    if bench.kind == "cpu" and bench.is_opencl:
        torch.set_num_threads(bench.device.target.compute_units)
    return torch, "cuda" if cuda else "cpu"


def torch_time(bench: Bench, call: Callable[[], Any], as_graph: bool = False) -> float:
    """The time of a PyTorch call, replayed as a CUDA graph if `as_graph` is set."""
    torch = bench.require("torch")
    if bench.kind == "cpu":
        return bench.time(call)
    if as_graph:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                call()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        call = graph.replay
    return bench.time(call, torch.cuda.synchronize)


def _host_only(bench: Bench, peer: str) -> None:
    if bench.kind == "gpu":
        raise Absent(f"{peer} is compared on CPUs only")


def _check(result: Any, expression: Expression, arrays: Sequence[np.ndarray]) -> None:
    """A peer's time counts only if it did the work."""
    error = relative_error([result], [expression(np, *arrays)])
    if not error < 1e-5:
        raise ValueError(f"its result differs from NumPy's by {error:.1e}")


def numpy_time(bench: Bench, expression: Expression, arrays: Sequence[np.ndarray]) -> float:
    """The time of the expression in NumPy."""
    _host_only(bench, "NumPy")
    return bench.time(lambda: expression(np, *arrays))


def jax_time(bench: Bench, expression: Expression, arrays: Sequence[np.ndarray]) -> float:
    """The time of the expression under `jax.jit`."""
    _host_only(bench, "JAX")
    jax = bench.require("jax")
    compiled = jax.jit(lambda *inputs: expression(jax.numpy, *inputs))
    inputs = [jax.device_put(array, jax.devices("cpu")[0]) for array in arrays]
    _check(compiled(*inputs), expression, arrays)
    return bench.time(lambda: compiled(*inputs).block_until_ready())


def pytensor_time(bench: Bench, expression: Expression, arrays: Sequence[np.ndarray]) -> float:
    """The time of the expression in PyTensor's default mode."""
    _host_only(bench, "PyTensor")
    pytensor, tensor = bench.require("pytensor"), bench.require("pytensor", "pytensor.tensor")
    inputs = [tensor.tensor(dtype=array.dtype.name, shape=(None,) * array.ndim) for array in arrays]
    compiled = pytensor.function(inputs, expression(tensor, *inputs))
    _check(compiled(*arrays), expression, arrays)
    return bench.time(lambda: compiled(*arrays))


def tinygrad_time(bench: Bench, expression: Expression, arrays: Sequence[np.ndarray]) -> float:
    """The time of the expression under `TinyJit` in tinygrad's OpenCL back end. Its BEAM variable turns tuning on."""
    tinygrad = _tinygrad_on_our_device(bench)
    inputs = [tinygrad.Tensor(array, device="CL").realize() for array in arrays]
    compiled = tinygrad.TinyJit(lambda *inputs: expression(tinygrad.Tensor, *inputs).realize())
    for _ in range(3):  # it runs, records, and only then replays
        result = compiled(*inputs)
    _check(result.numpy(), expression, arrays)
    return bench.time(lambda: compiled(*inputs), tinygrad.Device["CL"].synchronize)


def _tinygrad_on_our_device(bench: Bench) -> Any:
    """Left to itself, tinygrad looks only at the first platform, and only for the system's loader."""
    if not bench.is_opencl:
        raise Absent("tinygrad is compared on OpenCL devices only")
    os.environ.setdefault("OPENCL_PATH", _loaded_opencl_library())
    os.environ.setdefault("DEV", "CL")  # else it may open CUDA and leave its context current, which breaks cuDNN
    back_end = bench.require("tinygrad", "tinygrad.runtime.ops_cl")
    back_end.CLDevice.device_ids = [ctypes.cast(bench.device.info.handle.int_ptr, back_end.cl.cl_device_id)]
    return bench.require("tinygrad")


def _loaded_opencl_library() -> str:
    """The loader that pyopencl brought, which may be the machine's only one."""
    if not os.path.exists("/proc/self/maps"):
        return ""
    with open("/proc/self/maps") as maps:
        return next((line.split(maxsplit=5)[-1].strip() for line in maps if "libOpenCL" in line), "")

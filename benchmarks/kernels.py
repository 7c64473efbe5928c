"""Single operations: an elementwise chain, matmuls and row reductions."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import symcl
import symcl.tensor as T
from benchmarks import peers
from benchmarks.harness import Bench, Case, Row, Usage, relative_error


def _random(*shapes: tuple[int, ...], dtype: str = "float32") -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, "float32").astype(dtype, copy=False) for shape in shapes]


def _measure(
    bench: Bench, expression: Callable[..., Any], arrays: Sequence[np.ndarray], **flags: Any
) -> tuple[float, np.ndarray, Usage]:
    """Our time for an expression of the arrays, its value, and what the first call took."""
    inputs = [T.TensorType(array.dtype, [False] * array.ndim)() for array in arrays]
    with bench.usage(**flags) as usage:
        arguments = [bench.upload(array) for array in arrays]
        function = symcl.function(inputs, symcl.Out(expression(*inputs), on_device=True))
        result = function(*arguments)
    return bench.time(lambda: function(*arguments)), result.get(), usage


def _optional_peers(bench: Bench, name: str, ours: float, expression: peers.Expression, arrays: Any) -> Iterator[Row]:
    for peer, measure in (("tinygrad", peers.tinygrad_time), ("PyTensor", peers.pytensor_time)):
        if theirs := bench.peer(peer, name, partial(measure, bench, expression, arrays)):
            yield Row(name, ours, peer, theirs)


def _chain(library: Any, u: Any, v: Any, w: Any) -> Any:
    return library.tanh(u * v + w) / (1 + library.exp(-u)) + 0.5 * v * v


def chain(bench: Bench) -> Iterator[Row]:
    """One fused kernel over three vectors."""
    count = 2**12 if bench.small else 2**26 if bench.kind == "gpu" else 2**22
    arrays = _random(*[(count,)] * 3)
    ours, result, usage = _measure(bench, lambda u, v, w: T.tanh(u * v + w) * T.nnet.sigmoid(u) + 0.5 * v * v, arrays)
    some = slice(None, None, -61)
    error = relative_error([result[some]], [_chain(np, *(array[some].astype("float64") for array in arrays))])
    checks = error, 5e-7, usage.seconds, usage.memory
    if bench.kind == "gpu" or bench.small:
        yield Row("chain", ours, "copy", peers.copy_time(bench, 16 * count), 0.8, *checks)
    if bench.kind == "cpu":
        yield Row("chain", ours, "NumPy", peers.numpy_time(bench, _chain, arrays), 4, *checks)
        yield Row("chain", ours, "JAX", bench.peer("JAX", "chain", lambda: peers.jax_time(bench, _chain, arrays)), 0.7)
    yield from _optional_peers(bench, "chain", ours, _chain, arrays)


def _matmul(
    bench: Bench,
    name: str,
    shapes: tuple[tuple[int, ...], tuple[int, ...]],
    target: float | None,
    layout: str = "nn",
    dtype: str = "float32",
    **flags: Any,
) -> Row:
    """`a @ b` for operands of the given shapes, each stored transposed where `layout` has a "t"."""
    if bench.small:
        shapes = tuple(tuple(min(n, 40 + n % 7) for n in shape) for shape in shapes)
    arrays = _random(*(shape[::-1] if flag == "t" else shape for shape, flag in zip(shapes, layout)), dtype=dtype)

    def operands(*stored: Any) -> list[Any]:
        return [x.T if flag == "t" else x for x, flag in zip(stored, layout)]

    def matmul(*stored: Any) -> Any:
        a, b = operands(*stored)
        return a @ b

    ours, result, usage = _measure(bench, matmul, arrays, **flags)
    a, b = operands(*arrays)
    rows = np.unique(np.linspace(0, a.shape[-2] - 1, 67).astype(int))
    computed = result[rows] if b.ndim == 1 else result[..., rows, :]
    error = relative_error([computed], [a[..., rows, :].astype("float64") @ b.astype("float64")])
    tf32 = flags.get("matmul_precision") == "tf32"
    # Twice the error of a float32 loop, which grows with the root of its length.
    limit = 2e-3 if tf32 or dtype == "float16" else max(3e-7, 4e-8 * a.shape[-1] ** 0.5)

    def with_torch() -> float:
        torch, device = peers.torch_setup(bench, tf32)
        tensors = [torch.from_numpy(array).to(device) for array in arrays]
        return peers.torch_time(bench, lambda: matmul(*tensors))

    if bench.kind == "cpu" and not bench.small:
        peer, theirs = "NumPy", bench.time(lambda: matmul(*arrays))
    else:
        peer = "cuBLAS" if bench.kind == "gpu" else "PyTorch"
        theirs = bench.peer(peer, (shapes, layout, dtype, tf32), with_torch)
    return Row(name, ours, peer, theirs, target, error, limit, usage.seconds, usage.memory)


def _square(bench: Bench) -> tuple[tuple[int, int], tuple[int, int]]:
    n = 40 if bench.small else 4096 if bench.kind == "gpu" else 1024
    return (n, n), (n, n)


def gemm(bench: Bench) -> Iterator[Row]:
    """A square float32 matmul."""
    row = _matmul(bench, "gemm", _square(bench), 1.7 if bench.kind == "gpu" else 0.75)
    yield row
    yield from _optional_peers(bench, "gemm", row.ours, lambda _, a, b: a @ b, _random(*_square(bench)))


def gemm_transposed(bench: Bench) -> Iterator[Row]:
    """The other three layouts."""
    for layout in ("nt", "tn", "tt"):
        yield _matmul(bench, f"gemm-{layout}", _square(bench), 1.7, layout)


def gemm_few_rows(bench: Bench) -> Iterator[Row]:
    """A small batch through a large layer, whose weight is stored either way round."""
    for layout in ("nn", "nt"):
        yield _matmul(bench, f"gemm-few-rows-{layout}", ((8, 2048), (2048, 2048)), None, layout)


def _variant(name: str, target: float, bench: Bench, **settings: Any) -> Iterator[Row]:
    yield _matmul(bench, name, _square(bench), target, **settings)


_SHAPES = {
    "1000x999x1001": ((1000, 1001), (1001, 999)),
    "128x4096x4096": ((128, 4096), (4096, 4096)),
    "64x64x65536": ((64, 65536), (65536, 64)),
    "96x512x512x64": ((96, 512, 64), (96, 64, 512)),
    "gemv-8192": ((8192, 8192), (8192,)),
}


def gemm_shapes(bench: Bench) -> Iterator[Row]:
    """Awkward shapes, and the geometric means of their times."""
    rows = []
    for name, shapes in _SHAPES.items():
        rows.append(_matmul(bench, f"gemm-{name}", shapes, None))
        yield rows[-1]
    theirs = statistics.geometric_mean(row.theirs for row in rows) if all(row.theirs for row in rows) else None
    yield Row("gemm-shapes (mean)", statistics.geometric_mean(row.ours for row in rows), rows[0].peer, theirs, 1.0)


def _softmax(x: np.ndarray) -> np.ndarray:
    exponentials = np.exp(x - x.max(1, keepdims=True))
    return exponentials / exponentials.sum(1, keepdims=True)


def _layer_norm(x: np.ndarray, gamma: np.ndarray, beta: np.ndarray) -> np.ndarray:
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * gamma + beta


def reductions(bench: Bench) -> Iterator[Row]:
    """Operations that memory bandwidth should limit."""
    shape = (128, 96) if bench.small else (16384, 4096)
    x, gamma, beta = _random(shape, shape[1:], shape[1:])
    some = slice(None, None, -37)
    rows = x[some].astype("float64")
    for name, expression, arrays, reference, passes in (
        ("softmax", T.nnet.softmax, [x], _softmax(rows), 2),
        ("layer-norm", T.nnet.layer_norm, [x, gamma, beta], _layer_norm(rows, gamma, beta), 2),
        ("sum-axis-0", partial(T.sum, axis=0), [x], x[:, some].sum(0, "float64"), 1),
        ("sum-axis-1", partial(T.sum, axis=1), [x], rows.sum(1), 1),
    ):
        ours, result, usage = _measure(bench, expression, arrays)
        error, theirs = relative_error([result[some]], [reference]), peers.copy_time(bench, passes * x.nbytes)
        yield Row(name, ours, "copy", theirs, 0.75, error, 1e-6, usage.seconds, usage.memory)


_GPU, _BOTH = ("gpu",), ("cpu", "gpu")

CASES = {
    "chain": Case(chain, _BOTH, "tanh(u*v+w)*sigmoid(u) + 0.5*v*v over 2^22 (CPU) or 2^26 values", first=True),
    "gemm": Case(gemm, _BOTH, "float32 matmul, 1024^3 (CPU) or 4096^3", first=True),
    "gemm-few-rows": Case(gemm_few_rows, ("cpu",), "8 x 2048 x 2048, and with the right operand transposed"),
    "gemm-transposed": Case(gemm_transposed, _GPU, "the same with either or both operands transposed"),
    "gemm-portable": Case(
        partial(_variant, "gemm-portable", 0.8, vendor_kernels=False), _GPU, "without vendor kernels"
    ),
    "gemm-tf32": Case(partial(_variant, "gemm-tf32", 0.8, matmul_precision="tf32"), _GPU, "TF32 matmul, 4096^3"),
    "gemm-float16": Case(partial(_variant, "gemm-float16", 0.8, dtype="float16"), _GPU, "float16 matmul, 4096^3"),
    "gemm-shapes": Case(gemm_shapes, _GPU, "odd, flat, long-K and batched matmuls, and a GEMV"),
    "reductions": Case(reductions, _GPU, "softmax, layer norm and sums over 16384 x 4096"),
}

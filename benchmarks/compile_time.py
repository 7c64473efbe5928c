"""What changing models and changing sizes cost: first calls, and calls at new sizes, of a small decoder.

Each peer is symcl itself, doing the work that a cache or a declaration is to spare.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import cycle

import numpy as np

import symcl
import symcl.tensor as T
from benchmarks.harness import Absent, Bench, Case, Row, relative_error
from symcl.graph.core import Variable
from symcl.linker.opencl.device import OpenCLDevice

_HEADS, _PAST, _LIMIT = 4, 20, 1e-4


def _numbers(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


class Decoder:
    """One token through a transformer whose layers attend to a cache of keys and values."""

    def __init__(self, layers: int, width: int, words: int, dynamic: bool = False) -> None:
        x = T.fvector("x")
        self.width, self.inputs = width, [symcl.In(x)]
        self.outputs: list[Variable] = []
        for layer in range(layers):
            x = self._layer(x, layer, {1: "past"} if dynamic else None)
        self.outputs.append(T.nnet.softmax(x @ self._weight(width, words, seed=layers)))

    def _weight(self, rows: int, columns: int, seed: int) -> Variable:
        return symcl.shared(_numbers(rows, columns, seed=seed) / np.float32(rows**0.5))

    def _layer(self, x: Variable, seed: int, dynamic: dict[int, str] | None) -> Variable:
        width, past = self.width, [T.ftensor3(), T.ftensor3()]
        self.inputs += [symcl.In(cache, dynamic=dynamic) for cache in past]
        normal = (x - x.mean()) / T.sqrt(x.var() + 1e-5)
        query, *new = ((normal @ self._weight(width, 3 * width, seed)).reshape((3, _HEADS, 1, -1))[n] for n in range(3))
        keys, values = (T.concatenate(pair, 1) for pair in zip(past, new, strict=True))
        self.outputs += [keys, values]
        x += T.nnet.attention(query, keys, values).reshape((width,))
        return x + T.nnet.gelu(x @ self._weight(width, 4 * width, seed)) @ self._weight(4 * width, width, seed)

    def arguments(self, past: int) -> list[np.ndarray]:
        """A token, and caches of this length."""
        caches = (_numbers(_HEADS, past, self.width // _HEADS, seed=n) for n in range(1, len(self.inputs)))
        return [_numbers(self.width), *caches]

    def function(self, device: OpenCLDevice | str) -> Callable[..., list[symcl.DeviceArray]]:
        """The compiled step."""
        return symcl.function(self.inputs, [symcl.Out(x, on_device=True) for x in self.outputs], device=device)

    def error(self, results: list[symcl.DeviceArray], past: int) -> float:
        """How far the results are from the interpreter's."""
        expected = self.function("numpy")(*self.arguments(past))
        return max(relative_error([ours], [np.asarray(right)]) for ours, right in zip(results, expected, strict=True))


def _reopened(bench: Bench) -> OpenCLDevice:
    """The device with no programs in memory, as in a new process."""
    if not bench.is_opencl:
        raise Absent("the interpreter compiles nothing")
    return OpenCLDevice(bench.device.info)


def _first_call(bench: Bench, model: Decoder, cache: str) -> tuple[float, float]:
    """The seconds to the end of the first call, and its error."""
    device, arguments = _reopened(bench), model.arguments(_PAST)
    with symcl.change_flags(base_compiledir=cache):
        start = time.perf_counter()
        results = model.function(device)(*arguments)
        device.synchronize()
        return time.perf_counter() - start, model.error(results, _PAST)


def changed_model(bench: Bench) -> Iterator[Row]:
    """First calls after the model has changed, against that of the first model with an empty cache."""
    layers, width = (2, 16) if bench.small else (12, 256)
    with tempfile.TemporaryDirectory() as cache:
        cold, _ = _first_call(bench, Decoder(layers, width, 100), cache)
        for change, shape in (("same", (layers, 100)), ("deeper", (layers + 1, 100)), ("head", (layers, 37))):
            ours, error = _first_call(bench, Decoder(shape[0], width, shape[1]), cache)
            yield Row(f"first-call-{change}", ours, "empty cache", cold, 2, error, _LIMIT)


def growing_cache(bench: Bench) -> Iterator[Row]:
    """Calls that each have a new length, against calls at one length under the same plan."""
    model = Decoder(*((2, 16) if bench.small else (12, 256)), 100, dynamic=True)
    device = _reopened(bench)
    step, calls = model.function(device), [list(map(device.upload, model.arguments(past))) for past in range(24, 41)]
    start = time.perf_counter()
    error = model.error(step(*calls[0]), 24)
    first_call, changing = time.perf_counter() - start, cycle(calls)
    ours = bench.time(lambda: step(*next(changing)), device.synchronize)
    theirs = bench.time(lambda: step(*calls[len(calls) // 2]), device.synchronize)
    yield Row("growing-cache", ours, "one length", theirs, 0.5, error, _LIMIT, first_call)


CASES = {
    "changed-model": Case(changed_model, ("cpu", "gpu"), "a decoder's first call: unchanged, deeper, with a new head"),
    "growing-cache": Case(growing_cache, ("cpu", "gpu"), "a decoder's step at a new length for each call"),
}

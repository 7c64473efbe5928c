"""What training a Hugging Face model on `ocl` costs beside its kernels: the first steps, the host's time, and memory.

Each measurement has a process of its own, which has compiled nothing, and where `ocl` may displace CUDA.
"""

import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np

import symcl
import symcl.tensor as T
from benchmarks.harness import Bench, Case, Row, relative_error

_T = TypeVar("_T")
_LIMIT = 2e-3  # of the third step's loss, which TF32 and Adam's first steps both disturb


class _Training:
    """A model with one batch and AdamW. It has no dropout, so that its losses can be compared."""

    def __init__(self, name: str, small: bool, device: str) -> None:
        import torch
        import transformers

        torch.manual_seed(0)
        if name == "gpt2":
            sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2} if small else {}
            config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False, **sizes)
            model = transformers.GPT2LMHeadModel(config)
            tokens = torch.randint(config.vocab_size, (2, 8) if small else (8, 1024))
            batch = {"input_ids": tokens, "labels": tokens}
        else:
            sizes = {"num_stages": 1, "hidden_sizes": [8], "depths": [1]} if small else {}
            model = transformers.ConvNextForImageClassification(transformers.ConvNextConfig(num_labels=1000, **sizes))
            images = torch.randn((2, 3, 16, 16) if small else (64, 3, 224, 224))
            batch = {"pixel_values": images, "labels": torch.arange(len(images))}
        self._model, self._batch = model.to(device).train(), {key: x.to(device) for key, x in batch.items()}
        self._optimizer = torch.optim.AdamW(self._model.parameters(), 1e-4)

    def step(self) -> None:
        """Take one step, and read nothing."""
        loss = self._model(**self._batch).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._loss = loss.detach()

    def first_steps(self) -> tuple[float, float]:
        """The time of three steps, and the last loss."""
        start = time.perf_counter()
        for _ in range(3):
            self.step()
            loss = self._loss.item()
        return time.perf_counter() - start, loss


def _under(flags: dict[str, object], environment: dict[str, str], measure: Callable[[], _T]) -> _T:
    os.environ.update(environment)
    with symcl.change_flags(**flags):
        return measure()


def _in_new_process(bench: Bench, measure: Callable[[], _T], cache: str | None = None) -> _T:
    bench.require("torch")
    bench.require("torch", "transformers")
    flags: dict[str, object] = {"device": symcl.config.device, "base_compiledir": cache or symcl.config.base_compiledir}
    flags |= {"floatX": "float32", "matmul_precision": "tf32"}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_under, flags, {"CUDA_CACHE_PATH": cache} if cache else {}, measure).result()


def _in_pytorch(name: str, small: bool, is_gpu: bool) -> tuple[float, float, int | None]:
    """The time of three steps and the last loss on PyTorch's own device, with the peak memory if that is CUDA."""
    import torch

    has_cuda = is_gpu and torch.cuda.is_available()
    torch.set_float32_matmul_precision("high")
    seconds, loss = _Training(name, small, "cuda" if has_cuda else "cpu").first_steps()
    return seconds, loss, torch.cuda.max_memory_allocated() if has_cuda else None


def _reference(bench: Bench, name: str) -> tuple[float, float, int | None]:
    measure = partial(_in_pytorch, name, bench.small, bench.kind == "gpu")
    return bench.once((name, "three steps"), lambda: _in_new_process(bench, measure))


def _error(bench: Bench, name: str, loss: float) -> float:
    return relative_error([loss], [np.float64(_reference(bench, name)[1])])


def _on_ocl(name: str, small: bool) -> tuple[float, float, int]:
    import torch

    import symcl.torch  # noqa: F401

    return *_Training(name, small, "ocl").first_steps(), torch.ocl.max_memory_allocated()


def first_steps(bench: Bench) -> Iterator[Row]:
    """GPT-2's first three steps with every cache empty, and then in a second process."""
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            seconds, loss, _ = _in_new_process(bench, partial(_on_ocl, "gpt2", bench.small), cache)
            theirs, error = _reference(bench, "gpt2")[0], _error(bench, "gpt2", loss)
            yield Row(f"gpt2-first-steps-{state}", seconds, "PyTorch", theirs, None, error, _LIMIT)


def _step_and_kernels(small: bool) -> tuple[float, float, float]:
    """The time of a step in a loop, that of its kernels alone, and the third loss."""
    import symcl.torch
    from symcl.torch._lazy.device_state import state_for

    bench, training, state = Bench(small, 5), _Training("gpt2", small, "ocl"), state_for(None)
    loss, count = training.first_steps()[1], 1 if small else 10

    def steps() -> None:
        for _ in range(count):
            training.step()

    gc.collect()
    in_loop = bench.time(steps, state.synchronize) / count

    # Other work of a known length keeps the device busy while the host launches the step.
    square = symcl.shared(np.zeros((8, 8) if small else (8192, 8192), "float32"))
    matmul = symcl.function([], symcl.Out(T.dot(square, square), on_device=True))

    def behind_other_work(is_recorded: bool) -> float:
        state.synchronize()
        if is_recorded:
            training.step()
        start = time.perf_counter()
        for _ in range(count):
            matmul()
        state.synchronize()
        return time.perf_counter() - start

    behind_other_work(True)
    both, alone = (statistics.median(behind_other_work(flag) for _ in range(count)) for flag in (True, False))
    return in_loop, max(both - alone, 1e-9), loss


def host_time(bench: Bench) -> Iterator[Row]:
    """GPT-2's eager step, against its own kernels."""
    in_loop, kernels, loss = _in_new_process(bench, partial(_step_and_kernels, bench.small))
    yield Row("gpt2-eager-step", in_loop, "its kernels", kernels, 1 / 1.15, _error(bench, "gpt2", loss), _LIMIT)


def peak_memory(bench: Bench) -> Iterator[Row]:
    """The peak memory of ConvNeXt-T's first three steps."""
    seconds, loss, peak = _in_new_process(bench, partial(_on_ocl, "convnext", bench.small))
    theirs, error = _reference(bench, "convnext")[2], _error(bench, "convnext", loss)
    note = f"{peak / theirs:.2f} of CUDA PyTorch's {theirs / 2**20:.0f} MiB; it must be at most 1" if theirs else ""
    yield Row("convnext-memory", None, "PyTorch", None, None, error, _LIMIT, seconds, peak, note)


CASES = {
    "gpt2-first-steps": Case(first_steps, ("gpu",), "three steps of GPT-2 124M on ocl, with empty and warm caches"),
    "gpt2-eager-step": Case(host_time, ("gpu",), "its step under TF32, 8 x 1024 tokens, against its kernels"),
    "convnext-memory": Case(peak_memory, ("gpu",), "the peak memory of ConvNeXt-T training on ocl, batch 64"),
}

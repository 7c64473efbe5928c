"""A PyTorch training loop on `ocl`, against the same network written in symcl and against PyTorch's own device."""

import gc
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import symcl
from benchmarks import networks
from benchmarks.harness import Bench, Case, Row, Usage, relative_error
from benchmarks.models import LEARNING_RATE, MOMENTUM, compile_step, make_problem


def _breakdown(record: Callable[[], object], repeats: int) -> str:
    """Where a step's time goes when nothing overlaps."""
    from symcl.torch._lazy.device_state import state_for

    state, samples = state_for(None), []
    for _ in range(repeats):
        state.synchronize()
        times = [time.perf_counter()]
        for part in (record, state.flush, state.device.synchronize):
            part()
            times.append(time.perf_counter())
        samples.append(np.diff(times) * 1e3)
    recording, launching, waiting = np.median(samples, axis=0)
    return (
        f"one step alone: {recording:.1f} ms to record, {launching:.1f} ms to launch, {waiting:.1f} ms more on the "
        f"device; {len(state.compiled_traces)} compiled traces"
    )


def _on_ocl(
    model: str, compiled: bool, small: bool, seconds: float, flags: dict[str, object]
) -> tuple[float, str, list[np.ndarray], Usage]:
    """The time of a step, its parts, the first step's gradients, and what that step took."""
    import torch

    from symcl.torch._lazy.device_state import state_for

    with symcl.change_flags(**flags):
        bench, problem, count = Bench(small, seconds), make_problem(model, small), 2 if small else 30
        twin, x, y = problem.in_torch("ocl", "float32")
        forward = torch.compile(twin.train(), backend="symcl") if compiled else twin.train()
        optimizer = torch.optim.SGD(twin.parameters(), LEARNING_RATE, MOMENTUM)

        def steps(count: int = count) -> None:
            for _ in range(count):
                problem.torch_loss(forward(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()

        with bench.usage() as usage:
            steps(1)  # after which the velocities are the gradients
            gradients = [optimizer.state[p]["momentum_buffer"].cpu().numpy() for p in twin.parameters()]
        steps(2)
        torch.ocl.synchronize()
        gc.collect()  # what compiling left, which Python would otherwise walk during the timed steps
        ours = bench.time(steps, torch.ocl.synchronize) / count
        note = _breakdown(partial(steps, 1), min(count, 7))
        state_for(None).compiled_traces.clear()
        torch.ocl.empty_cache()
        return ours, note, gradients, usage


def training(name: str, model: str, compiled: bool, bench: Bench) -> Iterator[Row]:
    """Time a step, after checking that its gradients' error is within ten times PyTorch's own."""
    bench.require("torch")
    flags = {flag: getattr(symcl.config, flag) for flag in ("device", "floatX", "base_compiledir")}
    # In a process of its own, because `ocl` displaces CUDA as PyTorch's accelerator, and the peer needs that.
    pool = bench.once("ocl", lambda: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    ours, note, gradients, usage = pool.submit(_on_ocl, model, compiled, bench.small, bench.seconds, flags).result()

    problem, key = bench.once((model, None), lambda: make_problem(model, bench.small)), (model, None, True)
    exact = bench.once((key, "float64"), lambda: networks._twin_results(bench, problem, True, "float64", False))[1]
    rounded = bench.once((key, False), lambda: networks._twin_results(bench, problem, True, "float32", False))[1]
    error, limit = relative_error(gradients, exact), 10 * max(relative_error(rounded, exact), networks._ROUNDING)

    def native() -> float:
        step = compile_step(problem, training=True)
        step()
        return bench.time(step)

    theirs = bench.peer("symcl", key, native)
    yield Row(name, ours, "symcl", theirs, 0.8, error, limit, usage.seconds, usage.memory, note)
    measure = partial(networks._twin_time, bench, problem, True, False, networks.Peer())
    theirs, _ = bench.peer("PyTorch", (*key, False), measure) or (None, None)
    yield Row(name, ours, "PyTorch", theirs, 0.8, error, limit)


CASES = {
    name: Case(partial(training, name, "resnet18", compiled), ("gpu",), summary)
    for name, compiled, summary in (
        ("torch-ocl-resnet18", False, "resnet18-train as a PyTorch loop on the ocl device"),
        ("torch-compile-resnet18", True, "the same with the model under torch.compile"),
    )
}

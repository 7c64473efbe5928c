"""Whole networks against their PyTorch twins, which also give the float64 references."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks import peers
from benchmarks.harness import Bench, Case, Row, relative_error
from benchmarks.models import LEARNING_RATE, MOMENTUM, Problem, compile_step, make_problem

_ROUNDING = float(np.finfo("float32").eps)  # PyTorch's error in one number can be far below this by luck


@dataclass(frozen=True)
class Peer:
    """One way to run a twin."""

    label: str = "PyTorch"
    as_graph: bool = False
    compiled: bool = False  # torch.compile, with channels last
    method: str = "forward"


def _release(torch: Any) -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def _round_convolutions(torch: Any, model: Any) -> None:
    """Round the operands of the twin's convolutions to TF32, which cuDNN may not do for small ones."""

    def rounded(x: Any) -> Any:
        bits = (x.detach().view(torch.int32) + 0x1000) & ~0x1FFF
        return x + (bits.view(torch.float32) - x.detach())

    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight.data = rounded(layer.weight.data)
            layer.register_forward_pre_hook(lambda layer, inputs: rounded(inputs[0]))


def _twin_results(
    bench: Bench, problem: Problem, training: bool, dtype: str, tf32: bool, coarse: bool = False
) -> list[list[np.ndarray]]:
    """The loss and the gradients, or the outputs."""
    torch, device = peers.torch_setup(bench, tf32, timed=False)
    # cuDNN keeps its first choice of algorithm, so float32 must search here too, or the timed steps would not.
    torch.backends.cudnn.benchmark = dtype == "float32"
    model, x, y = problem.in_torch(device, dtype)
    if coarse:
        _round_convolutions(torch, model)
    if training:
        loss = problem.torch_loss(model.train()(x), y)
        groups = [[loss], torch.autograd.grad(loss, list(model.parameters()))]
    else:
        with torch.no_grad():
            groups = [[model.eval()(x)]]
    return [[tensor.detach().cpu().numpy() for tensor in group] for group in groups]


def _twin_time(bench: Bench, problem: Problem, training: bool, tf32: bool, peer: Peer) -> tuple[float, int | None]:
    """The time of a step, and its peak memory on a GPU."""
    torch, device = peers.torch_setup(bench, tf32)
    if peer.compiled:
        bench.require("compile", "torch")
    _release(torch)
    before = torch.cuda.memory_allocated() if device == "cuda" else 0
    model, x, y = problem.in_torch(device, "float32")
    forward = getattr(model.train(training), peer.method)
    if peer.compiled:
        model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
        forward = torch.compile(forward, backend="eager" if bench.small else "inductor")
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)

    def step() -> None:
        if training:
            optimizer.zero_grad()
            problem.torch_loss(forward(x), y).backward()
            optimizer.step()
        else:
            with torch.no_grad():
                forward(x)

    seconds = peers.torch_time(bench, step, peer.as_graph)
    if device != "cuda" or peer.as_graph:
        return seconds, None
    torch.cuda.reset_peak_memory_stats()  # now that cuDNN has stopped trying algorithms
    step()
    return seconds, torch.cuda.max_memory_allocated() - before


def network(
    name: str,
    model: str,
    training: bool,
    targets: dict[Peer, float | None],
    bench: Bench,
    batch: int | None = None,
    **flags: Any,
) -> Iterator[Row]:
    """Time a step, after checking that its errors are within ten times PyTorch's own at the same precision."""
    torch, tf32 = bench.require("torch"), flags.get("matmul_precision") == "tf32"
    problem = bench.once((model, batch), lambda: make_problem(model, bench.small, batch))
    with bench.usage(**flags) as usage:
        step = compile_step(problem, training)
        first = step()
    results = [[first.get()], step.first_gradients()] if training else [[first.get()]]
    ours = bench.time(step)
    del step, first
    if bench.is_opencl:
        bench.device.empty_cache()

    key = model, batch, training
    exact = bench.once((key, "float64"), lambda: _twin_results(bench, problem, training, "float64", False))
    rounded = bench.once((key, tf32), lambda: _twin_results(bench, problem, training, "float32", tf32))
    errors = [(relative_error(a, e), relative_error(b, e)) for a, b, e in zip(results, rounded, exact, strict=True)]
    if tf32:  # the rounding alone can flip a ReLU and move the gradients far, so a twin that rounds is right too
        coarse = _twin_results(bench, problem, training, "float32", False, coarse=True)
        errors = [(min(e, relative_error(a, c)), own) for (e, own), a, c in zip(errors, results, coarse, strict=True)]
    _release(torch)
    floor = 2**-13 if tf32 else _ROUNDING
    limits = [(error, 10 * max(own, floor)) for error, own in errors]
    error, limit = next((pair for pair in limits if not pair[0] <= pair[1]), limits[-1])
    parts = ("loss", "gradients") if training else ("outputs",)
    note = "errors, ours / PyTorch's: " + ", ".join(f"{p} {a:.1e} / {b:.1e}" for p, (a, b) in zip(parts, errors))
    for peer, target in targets.items():
        measure = partial(_twin_time, bench, problem, training, tf32, peer)
        theirs, memory = bench.peer(peer.label, (*key, tf32), measure) or (None, None)
        note += f"; {peer.label} peaks at {memory / 2**20:.0f} MiB" if memory else ""
        yield Row(name, ours, peer.label, theirs, target, error, limit, usage.seconds, usage.memory, note.lstrip("; "))
        note = ""


_EAGER = Peer()
_COMPILED = Peer("torch.compile", as_graph=True, compiled=True)
_LSTM_PEERS = {Peer("PyTorch loop", method="unrolled"): 4.0, Peer("PyTorch nn.LSTM"): 0.5}
_PORTABLE, _TF32 = {"vendor_kernels": False}, {"matmul_precision": "tf32"}

CASES = {
    name: Case(
        partial(network, name, model, name.endswith("train"), targets, **settings),
        (kind,),
        summary,
        first=name == "resnet18-train",
    )
    for name, kind, model, targets, settings, summary in (
        ("resnet18-train", "gpu", "resnet18", {_EAGER: 1.1}, {}, "batch 64, 224 x 224, SGD with momentum, TF32 off"),
        ("resnet18-infer", "gpu", "resnet18", {_EAGER: 1.3}, {}, "the forward pass with stored statistics"),
        ("lstm-train", "gpu", "lstm", _LSTM_PEERS, {}, "2 layers of 512, batch 64, 100 steps"),
        ("resnet18-portable-train", "gpu", "resnet18", {_EAGER: 0.75}, _PORTABLE, "without vendor kernels"),
        ("resnet18-portable-infer", "gpu", "resnet18", {_EAGER: 0.9}, _PORTABLE, "without vendor kernels"),
        ("resnet50-train", "gpu", "resnet50", {_EAGER: 1.0}, {}, "batch 64, 224 x 224"),
        ("mobilenetv2-train", "gpu", "mobilenetv2", {_EAGER: 1.0}, {}, "batch 64, 224 x 224"),
        ("gpt2-block-train", "gpu", "gpt2-block", {_EAGER: 1.2}, {}, "one GPT-2-small block, 8 x 512 tokens"),
        ("mlp-train", "gpu", "mlp", {Peer("CUDA graph", as_graph=True): 0.8}, {}, "784-512-512-10, batch 128"),
        ("resnet18-tf32-train", "gpu", "resnet18", {_COMPILED: 0.6}, _TF32, "the peer: channels last, a CUDA graph"),
        ("resnet18-tf32-infer", "gpu", "resnet18", {_COMPILED: 0.6}, _TF32, "the peer: channels last, a CUDA graph"),
        ("lenet-train", "cpu", "lenet", {_EAGER: 0.7}, {}, "batch 64, 28 x 28"),
        ("resnet18-batch8-infer", "cpu", "resnet18", {_EAGER: 0.5}, {"batch": 8}, "batch 8, 224 x 224"),
        ("lstm-batch16-train", "cpu", "lstm", dict.fromkeys(_LSTM_PEERS), {"batch": 16}, "2 layers of 512, 100 steps"),
        ("gpt2-block-batch2-train", "cpu", "gpt2-block", {_EAGER: None}, {"batch": 2}, "2 x 512 tokens"),
    )
}

"""A PyTorch training loop on `ocl`, against the same network written in symcl and against PyTorch's own device."""

import gc
from collections.abc import Iterator
from functools import partial

from benchmarks import networks
from benchmarks.harness import Bench, Case, Row, relative_error
from benchmarks.models import LEARNING_RATE, MOMENTUM, compile_step, make_problem


def training(name: str, model: str, compiled: bool, bench: Bench) -> Iterator[Row]:
    """Time a step, after checking that its gradients' error is within ten times PyTorch's own."""
    torch = bench.require("torch")
    from symcl.torch._compile import backend  # by name it would need the package to be installed

    problem = bench.once((model, None), lambda: make_problem(model, bench.small))
    twin, x, y = problem.in_torch("ocl", "float32")
    forward = torch.compile(twin.train(), backend=backend) if compiled else twin.train()
    optimizer = torch.optim.SGD(twin.parameters(), LEARNING_RATE, MOMENTUM)

    def steps(count: int = 2 if bench.small else 10) -> None:
        for _ in range(count):
            problem.torch_loss(forward(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    with bench.usage() as usage:
        steps(1)  # after which the velocities are the gradients
        gradients = [optimizer.state[parameter]["momentum_buffer"].cpu().numpy() for parameter in twin.parameters()]
    steps(2)
    ours = bench.time(steps, torch.ocl.synchronize) / (2 if bench.small else 10)
    gc.collect()

    key = model, None, True
    exact = bench.once((key, "float64"), lambda: networks._twin_results(bench, problem, True, "float64", False))[1]
    rounded = bench.once((key, False), lambda: networks._twin_results(bench, problem, True, "float32", False))[1]
    error, limit = relative_error(gradients, exact), 10 * max(relative_error(rounded, exact), networks._ROUNDING)

    def native() -> float:
        native_step = compile_step(problem, training=True)
        native_step()
        return bench.time(native_step)

    yield Row(name, ours, "symcl", bench.peer("symcl", key, native), 0.8, error, limit, usage.seconds, usage.memory)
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

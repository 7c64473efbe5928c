"""A loop's steps are predicted from the last one. A step that differs must still get its own values."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from symcl.torch._lazy import recording, trace_cache
from symcl.torch._lazy.storages import StoragePool

pytestmark = pytest.mark.usefixtures("on_numpy")


def grid(device, dtype=torch.float32):
    return torch.arange(-4, 5, dtype=dtype).reshape(3, 3).to(device)


def doubled(*tensors):
    torch._foreach_mul_(tensors, 2)
    return tensors


def scaled(operator, *numbers):
    return lambda x, y, n: getattr(torch, f"_foreach_{operator}")([x, n], list(numbers))


def with_default_dtype(dtype, function):
    torch.set_default_dtype(dtype)
    try:
        return function()
    finally:
        torch.set_default_dtype(torch.float32)


# What a loop has done several times, and what it then does instead. x and y hold floats, and n integers.
CHANGES = {
    "strides": (lambda x, y, n: x + y, lambda x, y, n: x + y.t()),
    "shape": (lambda x, y, n: x + y, lambda x, y, n: x + y[:1]),
    "offset": (lambda x, y, n: x[:, 0].exp(), lambda x, y, n: x[:, 1].exp()),
    "dtype": (lambda x, y, n: x + y, lambda x, y, n: x + n),
    "dtype of a view": (lambda x, y, n: x.abs(), lambda x, y, n: n.view(torch.float32).isnan()),
    "buffer's layout": (lambda x, y, n: x.view(9).exp(), lambda x, y, n: y.view(9).clone().exp()),
    "same buffer twice": (lambda x, y, n: x - y, lambda x, y, n: x - x),
    "same target twice": (lambda x, y, n: doubled(x, y), lambda x, y, n: doubled(x, x.detach())),
    "two buffers": (lambda x, y, n: x - x, lambda x, y, n: x - y),
    "which are shared": (lambda x, y, n: torch.cat([x, x, y]), lambda x, y, n: torch.cat([x, y, y])),
    "length of a list": (lambda x, y, n: torch.cat([x, y]), lambda x, y, n: torch.cat([x, y, x])),
    "number": (lambda x, y, n: x * 2, lambda x, y, n: x * 3),
    "number's type": (lambda x, y, n: n * 2, lambda x, y, n: n * 2.0),
    "zero's sign": (lambda x, y, n: (x * 0.0).reciprocal(), lambda x, y, n: (x * -0.0).reciprocal()),
    "types in a list": (lambda x, y, n: torch._foreach_mul([n], [2]), lambda x, y, n: torch._foreach_mul([n], [2.0])),
    "a later type": (scaled("mul", 2, 2), scaled("mul", 2, 2.0)),
    "a later sign": (scaled("div", 2, 0.0), scaled("div", 2, -0.0)),
    "types of powers": (scaled("pow", 2, 2), scaled("pow", 2.0, 2.0)),
    "types of bounds": (scaled("clamp_min", 2, 2), scaled("clamp_min", 2.0, 2.0)),
    "tensor for a number": (lambda x, y, n: x * 2, lambda x, y, n: x * y),
    "tensor from the host": (lambda x, y, n: x * y[0, 0], lambda x, y, n: x * torch.tensor(5.0)),
    "axes": (lambda x, y, n: x.sum([0]), lambda x, y, n: x.sum([1])),
    "keyword": (lambda x, y, n: x.add(y, alpha=2), lambda x, y, n: x.add(y, alpha=3)),
    "no keyword": (lambda x, y, n: x.add(y, alpha=2), lambda x, y, n: x.add(y)),
    "new keyword": (lambda x, y, n: x.add(y), lambda x, y, n: x.add(y, alpha=2)),
    "operator": (lambda x, y, n: x.sin(), lambda x, y, n: x.cos()),
    "default dtype": (lambda x, y, n: n.exp(), lambda x, y, n: with_default_dtype(torch.float64, n.exp)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_step_that_differs_from_those_before(change):
    def run(device):
        usual, other = CHANGES[change]
        results = []
        for function in [usual] * 4 + [other, usual] + [other] * 4:
            result = function(grid(device), grid("cpu").square().to(device), grid(device, torch.int32))
            results.append([x.cpu() for x in result] if isinstance(result, list | tuple) else result.cpu())
        return results

    assert_close(run("ocl"), run("cpu"), equal_nan=True)


def test_a_loop_under_way_builds_no_signature_and_makes_no_storage(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.ReLU(True)).to("ocl")
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1, 0.9), torch.randn(2, 1, 4, 4).to("ocl")
    for step in range(7):
        if step == 5:
            monkeypatch.setattr(recording.Recorder, "_look_up", lambda self, *_: pytest.fail(self.name))
            monkeypatch.setattr(StoragePool, "_new", lambda *_: pytest.fail("A storage was made."))
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.ocl.synchronize()


def test_ctrl_c_while_compiling_loses_and_repeats_nothing(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    x = grid("ocl")
    x += (x * 2).neg()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trace_cache, "CompiledTrace", interrupt)
        x.cpu()
    x += (x * 5).neg()
    assert_close(x.cpu(), grid("cpu") * 4)


def random_loop(seed, device):
    """The same few statements many times, each time with a small chance of other operands."""
    generator = np.random.default_rng(seed)
    values, seen = [torch.from_numpy(generator.normal(size=(3, 3))).to(device) for _ in range(5)], []
    host = torch.from_numpy(generator.normal(size=(3, 3)))
    statements = [
        lambda a, b: (a + b).tanh(),
        lambda a, b: (a @ b).sin(),
        lambda a, b: a.mul_(b.cos()),
        lambda a, b: a.t(),
        lambda a, b: a,
        lambda a, b: a.clone(),
        lambda a, b: a.copy_(host),
        lambda a, b: (a[1].copy_(b[:, 2] * 0.5), a)[1],
        lambda a, b: b - a[2],
        lambda a, b: (seen.append(a.cpu().clone()), b)[1],
        lambda a, b: (seen.append(a * 3), b)[1],
        lambda a, b: torch.empty_like(a).copy_(b),
    ]
    body = generator.integers([len(statements), 5, 5, 5], size=(8, 4))
    for _ in range(10):
        for statement, *places in body:
            a, b, result = generator.integers(5, size=3) if generator.random() < 0.06 else places
            values[result] = statements[statement](values[a], values[b])
        torch.ocl.synchronize()
    return [x.cpu() for x in values + seen]


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 500), marks=pytest.mark.full)])
def test_random_loops(seeds):
    for seed in seeds:
        assert_close(random_loop(seed, "ocl"), random_loop(seed, "cpu"), msg=lambda text, seed=seed: f"{seed}: {text}")

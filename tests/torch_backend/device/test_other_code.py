"""Work that involves no `ocl` tensor runs as it would without symcl."""

import gc
import sys
import threading
from functools import partial

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch_backend.subprocesses import run_python

from symcl.errors import DeviceMemoryError
from symcl.torch._lazy.compiled_trace import CompiledTrace

pytestmark = pytest.mark.usefixtures("on_numpy")


def test_importing_and_training_leave_the_process_as_it_was():
    run_python("""
import gc, sys, torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

def settings():
    pinning = torch._C._dispatch_dump("aten::_pin_memory")
    return torch.autograd.is_multithreading_enabled(), gc.isenabled(), gc.get_threshold(), sys.excepthook, pinning

def hooks():
    counts = len(_global_optimizer_pre_hooks), len(_global_optimizer_post_hooks)
    return torch.autograd._engine_run_backward, torch.UntypedStorage.clone, counts

def train(device):
    model, seen = torch.nn.Linear(2, 1).to(device), []
    model.weight.register_hook(lambda _: seen.append(settings()))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x in torch.ones(2, 3, 2):
        model(x.to(device)).sum().backward()
        optimizer.step()
    model.weight.tolist()
    return seen

before, hooks_before = settings(), hooks()
import symcl.torch
symcl.config.device = "numpy"
assert train("cpu") == [before] * 2 and settings() == before and hooks() == hooks_before
train("ocl")
assert settings() == before and train("cpu") == [before] * 2
""")


def settings():
    return torch.autograd.is_multithreading_enabled(), gc.isenabled(), sys.excepthook


@pytest.mark.parametrize("root", ["on ocl", "on the cpu", "an edge"])
def test_a_pass_through_ocl_stays_on_its_thread_and_restores_the_settings(root):
    def fail(_):
        threads.append(threading.get_ident())
        raise ValueError("from the hook")

    before, threads = settings(), []
    y = torch.ones(2, requires_grad=True).to("ocl").exp()
    y.register_hook(fail)
    loss = y.sum() if root == "on ocl" else y.cpu().sum()
    with pytest.raises(ValueError, match="from the hook"):
        torch.autograd.backward([get_gradient_edge(loss) if root == "an edge" else loss], [torch.ones_like(loss)])
    assert threads == [threading.get_ident()] and settings() == before


def test_failing_work_on_ocl_does_not_fail_a_cpu_step_or_save(monkeypatch, tmp_path):
    def fail(*_):
        raise DeviceMemoryError("The device ran out of memory.")

    monkeypatch.setattr(CompiledTrace, "__call__", fail)
    waiting, weight = torch.ones(7, 11, device="ocl").exp(), torch.ones(2, requires_grad=True)
    weight.sum().backward()
    torch.optim.SGD([weight], 0.5).step()
    torch.save(weight, tmp_path / "weight")
    assert torch.load(tmp_path / "weight").tolist() == [0.5, 0.5]
    with pytest.raises(DeviceMemoryError):
        waiting.cpu()


class Labelled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2, "label", x.long()

    @staticmethod
    def backward(ctx, grad_output, *_):
        ctx.settings = settings()
        return grad_output * 2


@pytest.mark.parametrize("wrap", [lambda f: f, partial(torch.compile, backend="aot_eager")], ids=["eager", "compiled"])
@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_cpu_pass_through_a_custom_function_is_not_guarded(wrap):
    def step(x):
        y = Labelled.apply(x)[0]
        y.sum().backward()
        return y.grad_fn

    torch.ones(1, device="ocl")
    x = torch.ones(2, requires_grad=True)
    node = wrap(step)(x)
    assert x.grad.tolist() == [2, 2] and node.settings == settings()


def test_a_cpu_storage_has_its_usual_methods():
    torch.ones(1, device="ocl")
    storage = (x := torch.arange(3, dtype=torch.uint8)).untyped_storage()
    assert storage.data_ptr() == x.data_ptr() and storage.cpu() is storage and storage.clone().tolist() == [0, 1, 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_pins_memory_goes_on_without(workers):
    loader = torch.utils.data.DataLoader(torch.arange(4.0), batch_size=2, pin_memory=True, num_workers=workers)
    with pytest.warns(UserWarning, match="pinned memory won't be used"):
        assert [x.to("ocl", non_blocking=True).sum().item() for x in loader] == [1, 5]
    assert torch.ocl.is_available() and torch.accelerator.is_available()

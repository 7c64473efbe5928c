"""The `torch.compile` back end."""

import configparser
import contextlib
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch_backend.subprocesses import run_python

from symcl.torch._lazy import device_state


@pytest.mark.usefixtures("on_numpy")
def test_compiled_code_with_breaks_mutation_and_changing_shapes():
    def function(x, total):
        total += x.sum()
        y = x.t() * 2
        return (y[1:], y) if total.item() > 0 else (x[0], -y)

    for device in ("cpu", "ocl"):
        torch.compiler.reset()
        compiled, ours, theirs = (
            torch.compile(function, backend="symcl"),
            torch.zeros((), device=device),
            torch.zeros(()),
        )
        for rows, value in ((2, 1.0), (3, 1.0), (4, -9.0)):
            x = torch.arange(rows * 3.0).reshape(rows, 3) * value
            assert_close(compiled(x.to(device), ours), function(x, theirs), check_device=False)
            assert ours.item() == theirs.item()


@pytest.mark.usefixtures("on_numpy")
def test_compiled_code_with_constant_tensors():
    def function(x):
        return torch.add(x * torch.tensor([1.0, 2, 3], device=x.device), torch.tensor([1.0], device=x.device), alpha=2)

    assert torch.compile(function, backend="symcl")(torch.ones(3, device="ocl")).tolist() == [3, 4, 5]


@pytest.mark.usefixtures("on_numpy")
def test_compiled_code_that_depends_on_strides():
    def function(x):
        y = nn.functional.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3)  # the CPU's keeps those strides
        y.as_strided((2, 3), (8, 1), 1).mul_(2)
        return y.as_strided((4, 2), (5, 1))

    x = torch.randn(2, 3, 2, 4)
    assert_close(torch.compile(function, backend="symcl")(x), function(x))


@pytest.mark.usefixtures("on_numpy")
def test_a_compiled_model_keeps_ocl_tensors_off_the_host(monkeypatch):
    model, x = nn.Linear(3, 2).to("ocl"), torch.ones(4, 3).to("ocl")
    with monkeypatch.context() as patch:
        patch.setattr(device_state.DeviceState, "fetch", lambda *_: pytest.fail("A tensor was read."))
        torch.compile(model, backend="symcl")(x).sum().backward()
        torch.ocl.synchronize()
    assert model.weight.grad.tolist() == [[4] * 3] * 2


@pytest.mark.parametrize("saving", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
@pytest.mark.usefixtures("on_numpy")
def test_what_a_compiled_model_saves_outlives_a_read_and_a_backward_pass(saving):
    def run(device, wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2), nn.Sigmoid()).to(device)
        with saving():
            first, second = (wrap(model)(torch.randn(5, 3).to(device)) for _ in range(2))
        results = [first.tolist()]
        (first * second).sum().backward(retain_graph=True)
        first.sum().backward()
        return results, model.state_dict(), [parameter.grad for parameter in model.parameters()]

    torch.compiler.reset()
    found = run("ocl", lambda model: torch.compile(model, backend="symcl"))
    assert_close(found, run("cpu", lambda model: model), rtol=1e-4, atol=1e-5, check_device=False)


@pytest.mark.usefixtures("on_numpy")
def test_a_change_to_what_a_compiled_model_saved_is_noticed():
    y = torch.compile(lambda x: x.exp(), backend="symcl")(torch.ones(2, device="ocl", requires_grad=True))
    with pytest.raises(RuntimeError, match="modified"):
        y.mul_(2).sum().backward()


@pytest.mark.usefixtures("on_numpy")
def test_compiled_code_reads_any_slice_with_one_compiled_trace_and_writes_to_one(compiled_traces):
    add = torch.compile(lambda total, x: total.add_(x).sum(), backend="symcl")
    totals, data = torch.zeros(6).to("ocl"), torch.arange(8.0).to("ocl")
    assert [add(totals[2:4], data[start : start + 2]).item() for start in (2, 4, 6)] == [5, 14, 27]
    assert totals.tolist() == [0, 0, 12, 15, 0, 0] and len(compiled_traces) == 1


@pytest.mark.full
@pytest.mark.parametrize("is_installed", [False, True])
def test_the_back_end_is_found_by_name(is_installed):
    """Through the entry point that setup.cfg declares, or with none, through the import."""
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[2] / "setup.cfg")
    name, value = map(str.strip, setup["options.entry_points"]["torch_dynamo_backends"].split("="))
    run_python(f"""
from importlib import metadata
points = metadata.EntryPoints([metadata.EntryPoint({name!r}, {value!r}, "torch_dynamo_backends")] * {is_installed})
metadata.entry_points = points.select
import torch
{"" if is_installed else "import symcl.torch"}
assert torch.compile(lambda x: x * 2, backend="symcl")(torch.ones(1)).item() == 2
""")


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.usefixtures("on_numpy")
def test_a_compiled_view_of_a_cpu_input_shares_its_memory(needs_gradient):
    torch.compiler.reset()
    function = torch.compile(lambda x: (x.chunk(2, 1)[1], x * 2), backend="symcl")
    for columns in (4, 6, 8):
        x = torch.ones(3, columns, requires_grad=needs_gradient).clone()[1:]
        function(x)[0].detach().zero_()
        assert x.sum(1).tolist() == [columns / 2] * 2

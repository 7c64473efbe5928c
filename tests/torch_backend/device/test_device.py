"""The `ocl` device in ordinary PyTorch code."""

import contextlib
import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_backend.subprocesses import run_python

import symcl
import symcl.torch
from symcl.configuration import compile_flags
from symcl.errors import DeviceError, SymclWarning
from symcl.linker import devices
from symcl.linker.opencl import driver, selection
from symcl.torch._lazy import device_state, trace_cache


def fit(device, make_optimizer, after_step=lambda: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3)).to(device)
    data, labels = torch.randn(32, 5).to(device), torch.randint(3, (32,)).to(device)
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.93)
    for start in range(0, 32, 4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(data[start : start + 4]), labels[start : start + 4]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        after_step()
    return {name: value.cpu() for name, value in model.state_dict().items()}


def test_a_loop_compiles_nothing_once_it_has_started(compiled_traces):
    counts = []
    found = fit("ocl", torch.optim.AdamW, lambda: counts.append(len(compiled_traces)))
    assert_close(found, fit("cpu", torch.optim.AdamW))
    assert counts[3] == counts[-1] <= 3


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.usefixtures("on_numpy")
def test_a_step_is_one_compiled_trace_that_keeps_only_the_parameters(compiled, compiled_traces):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3)).to("ocl")
    forward = torch.compile(model, backend="symcl") if compiled else model
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.ones(4, 5).to("ocl")
    for _ in range(3):
        forward(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.ocl.synchronize()
    # A first step runs before its gradients are dropped, in case it lacks memory.
    assert len(compiled_traces) <= 2 and len(compiled_traces[-1].function.maker.outputs) == 4


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam"])
@pytest.mark.usefixtures("on_numpy")
def test_optimizers_match_the_cpu(name, foreach):
    def make(parameters):
        options = {"momentum": 0.9, "nesterov": True} if name == "SGD" else {}
        return getattr(torch.optim, name)(parameters, lr=0.05, weight_decay=0.01, foreach=foreach, **options)

    assert_close(fit("ocl", make), fit("cpu", make), rtol=1e-4, atol=1e-5)


VIEWS = [
    lambda x: x.permute(2, 0, 1),
    lambda x: x[1:, ::2, 1::3],
    lambda x: x[2, 1:4].t(),
    lambda x: x.view(-1)[7:67].view(6, 10)[:, 3],
    lambda x: x.diagonal(1, 1, 2),
    lambda x: x.as_strided((3, 2), (4, 6), 5),
    lambda x: x[1, 2, 3],
    lambda x: x[:, :0],
]


def through_views(device, views):
    results = []
    for view in views:
        x = torch.arange(105.0).reshape(3, 5, 7).to(device)
        alias, part = x.view(15, 7), view(x)
        part.mul_(2).add_(torch.arange(part.numel()).reshape(part.shape).to(device))
        results += [alias, part + 1, alias.t().unfold(0, 3, 2).clone()]
    return [x.cpu() for x in results]


def test_a_write_through_a_view_is_seen_by_every_alias():
    assert_close(through_views("ocl", VIEWS), through_views("cpu", VIEWS), check_stride=True)


@pytest.mark.usefixtures("on_numpy")
def test_random_chains_of_views():
    def chain(seed):
        def view(x):
            generator = np.random.default_rng(seed)
            for _ in range(3):
                x = x.permute(generator.permutation(x.ndim).tolist())
                x = x[tuple(slice(generator.integers(n // 2 + 1), None, generator.integers(1, 3)) for n in x.shape[:2])]
            return x

        return view

    views = list(map(chain, range(60)))
    assert_close(through_views("ocl", views), through_views("cpu", views))


@pytest.mark.usefixtures("on_numpy")
def test_promotion_masks_and_out_arguments():
    def run(device):
        x, n = torch.linspace(-2, 2, 6, device=device), torch.arange(-3, 3, dtype=torch.int32, device=device)
        y, z = x.clone(), torch.empty(0, device=device)
        y[n > 0] = 7
        y[[0, 1]] += x[n > 0]
        torch.mul(x, n, out=z)
        mixed = [n / 2, n * 2.5, n + 2, n // 2, n % -2, n**2, x * torch.tensor(3.0).double(), (n > 0) + (n < -2)]
        return [y, z, *mixed, n.sum(), x.half() * 3, x.view(torch.int32)[0].clone(), n.nonzero(), n == 1.5]

    assert_close(run("ocl"), run("cpu"), check_device=False)


@pytest.mark.usefixtures("on_numpy")
def test_one_call_takes_a_storage_under_two_dtypes():
    def work(device):
        x, mask = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).to(device), torch.eye(2, dtype=torch.bool).to(device)
        bits = x.view(torch.int32)
        results = [x + bits, bits + x, x == bits, x[1] * bits[0], torch.cat([x, bits])]
        return [*results, torch.where(mask, mask.view(torch.uint8), 7), x.copy_(bits)]

    assert_close(work("ocl"), work("cpu"), check_device=False)


@pytest.mark.usefixtures("on_numpy")
def test_equal_compares_shapes_and_values():
    x = torch.ones(3, device="ocl")
    assert [torch.equal(x, other) for other in (x.clone(), x[:1], x + 1)] == [True, False, False]


@pytest.mark.usefixtures("on_numpy")
def test_saving_loading_and_copying():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model.to("ocl:0")(torch.randn(4, 3).to("ocl:0"))
    assert model[2].weight is model[0].weight and model[0].weight.device == torch.device("ocl:0")
    state = model.state_dict() | {"row": model[0].weight.detach()[1]}
    torch.save(state, file := io.BytesIO())
    for place in ("cpu", None, "ocl:0"):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert loaded["row"].device.type == ("cpu" if place == "cpu" else "ocl")
        assert_close({k: (v + 0).cpu() for k, v in loaded.items()}, {k: v.cpu() for k, v in state.items()})
        loaded["row"].zero_()
        assert loaded["0.weight"][1].tolist() == [0, 0, 0]
    assert_close(pickle.loads(pickle.dumps(state["row"])), state["row"])
    twin = copy.deepcopy(state)
    twin["row"].zero_()
    assert twin["0.weight"][1].tolist() == [0, 0, 0] != state["row"].tolist()
    assert repr(torch.ones(2, device="ocl:0")) == "tensor([1., 1.], device='ocl:0')"
    assert model.cpu()[2].weight is model[0].weight and model[0].weight.is_cpu


def test_a_seed_fixes_the_draws_wherever_the_work_is_cut():
    def draws(seed):
        torch.manual_seed(seed)
        ones = torch.ones(4000, device="ocl")
        return [x.cpu() for x in (torch.rand_like(ones), torch.randn_like(ones), nn.functional.dropout(ones, 0.25))]

    uniform, normal, kept = first = draws(1)
    assert_close(draws(1), first)
    assert not torch.equal(draws(2)[0], uniform)
    found = [uniform.mean(), normal.mean(), normal.std(), (kept == 0).float().mean(), kept.max()]
    assert found == pytest.approx([0.5, 0, 1, 0.25, 4 / 3], abs=0.05)
    torch.manual_seed(1)
    assert_close(torch.rand(4000, device="ocl").cpu(), uniform)
    state = torch.ocl.get_rng_state()
    assert_close(torch.randn(4000, device="ocl").cpu(), normal)
    torch.ocl.set_rng_state(state)
    assert_close(torch.randn(4000, device="ocl").cpu(), normal)


@pytest.mark.usefixtures("on_numpy")
def test_discrete_draws():
    torch.manual_seed(0)
    assert torch.randint(-1, 3, (4000,), device="ocl").cpu().add(1).bincount().tolist() == pytest.approx(
        [1000] * 4, 0.1
    )
    order = torch.randperm(50, device="ocl").tolist()
    assert sorted(order) == list(range(50)) != order
    chosen = torch.tensor([1.0, 0, 3], device="ocl").multinomial(4000, True)
    assert chosen.cpu().bincount().tolist() == pytest.approx([1000, 0, 3000], 0.1)
    assert torch.full((4000,), 0.2, device="ocl").bernoulli().mean().item() == pytest.approx(0.2, abs=0.03)


@pytest.mark.usefixtures("on_numpy")
def test_a_missing_operator_is_named_or_reported():
    x = torch.tensor([[2.0, 1], [1, 3]])
    with pytest.raises(NotImplementedError, match=r"aten\.linalg_inv_ex.*host_fallback"):
        x.to("ocl").inverse()
    with symcl.torch.host_fallback() as report, pytest.warns(SymclWarning, match="ran on the CPU"):
        inverse, middle = x.to("ocl").inverse(), x.to("ocl").median()
    assert inverse.is_ocl and report["aten.median.default"] == 1
    assert_close([inverse.cpu(), middle.cpu()], [x.inverse(), x.median()])


@pytest.mark.usefixtures("on_numpy")
def test_bad_calls_are_refused():
    x = torch.ones(2, 3, device="ocl")
    for error, text, call in [
        (RuntimeError, "same device", lambda: x + torch.ones(2, 3)),
        (RuntimeError, "same device", lambda: torch.ones(()).add_(x.sum())),
        (RuntimeError, "one dtype", lambda: x @ x.t().double()),
        (RuntimeError, "cannot write", lambda: x.long().add_(0.5)),
        (RuntimeError, "expanded", lambda: x[:1].expand(4, 3).add_(1)),
        (RuntimeError, "3 channels", lambda: torch.conv1d(x[None], x[..., None])),
        (TypeError, "bfloat16", lambda: x.bfloat16()),
        (DeviceError, "no device ocl:9", lambda: x.to("ocl:9")),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert x.sum().item() == 6


@pytest.mark.parametrize("dim", [0, 2])
@pytest.mark.usefixtures("on_numpy")
def test_weight_norm(dim):
    def gradients(device):
        torch.manual_seed(0)
        layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 4), dim=dim).to(device)
        layer(torch.randn(2, 2, 6).to(device)).square().sum().backward()
        return [parameter.grad.cpu() for parameter in layer.parameters()]

    assert_close(gradients("ocl"), gradients("cpu"))


def test_symcl_alone_does_not_import_torch():
    run_python("import symcl, sys; assert 'torch' not in sys.modules")


@pytest.mark.full
@pytest.mark.pocl
def test_only_the_device_in_use_is_opened(monkeypatch):
    def works(info):
        with contextlib.suppress(DeviceError):
            return symcl.get_device(info.name)

    first = next(info.name for info in driver.list_devices() if info.is_pocl and works(info))
    monkeypatch.setenv("POCL_DEVICES", "pthread pthread")
    monkeypatch.setenv("FIRST_DEVICE", first)
    run_python("""
import os
import torch
torch.ones((), requires_grad=True).exp().backward()
import symcl.torch
from symcl.linker import devices
from symcl.linker.opencl import driver
index = [info.name for info in driver.list_devices()].index(os.environ["FIRST_DEVICE"]) + 1
x = torch.tensor([1.0, 2.0], device=f"ocl:{index}", requires_grad=True)
(x * x).sum().backward()
assert index > 0 and x.grad.device.index == index and x.grad.tolist() == [2, 4]
assert set(devices._open) == {"numpy", driver.list_devices()[index].name}
""")


def dropped(x):
    return nn.functional.dropout(nn.functional.dropout(x).sin().asin(), 0.25) + 0 * torch.rand_like(x) * x


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "route", ["eager", "compiled", "compiled inside", "compiled for cpu", "compiled inside for cpu"]
)
@pytest.mark.usefixtures("on_numpy")
def test_recomputation_draws_the_same_numbers(route, reentrant):
    def run(x):
        return checkpoint(compiled(dropped) if "inside" in route else dropped, x, use_reentrant=reentrant)

    def compiled(function):
        return torch.compile(function, backend="symcl")

    torch.compiler.reset()
    torch.manual_seed(0)
    function, masks = compiled(run) if route in ("compiled", "compiled for cpu") else run, set()
    for _ in range(3):
        x = torch.full((64,), 0.25, device="cpu" if "cpu" in route else "ocl", requires_grad=True)
        y = function(x)
        y.sum().backward()
        assert_close(x.grad / 4, y.detach())
        masks.add(tuple(y.bool().tolist()))
    assert len(masks) == 3


@pytest.mark.usefixtures("on_numpy")
def test_recomputation_leaves_the_later_draws_as_they_were():
    def run(wrap):
        torch.manual_seed(0)
        x = torch.full((64,), 0.25, device="ocl", requires_grad=True)
        wrap(wrap(x)).sum().backward()
        return x.grad, torch.rand_like(x)

    assert_close(run(lambda x: checkpoint(dropped, x, use_reentrant=False)), run(dropped))


def list_changes():
    for name in dir(torch.ops.aten):
        if name.startswith("_foreach_") and name.endswith("_"):
            for operands in (0, 1, 2):
                yield lambda x, name=name, n=operands: getattr(torch, name)([x], *[[x.clone()]] * n)
            yield lambda x, name=name: getattr(torch, name)([x], 2)
            yield lambda x, name=name: getattr(torch, name)([x], [2])
            yield lambda x, name=name: getattr(torch, name)([x], [x.clone()], 0.5)
            yield lambda x, name=name: getattr(torch, name)([x], [x.clone()], [x.clone()], [2])


def optimizer_step(x, **options):
    x.grad = torch.ones_like(x)
    torch.optim.Adam([x], **options).step()


CHANGES = [
    optimizer_step,
    lambda x: optimizer_step(x, foreach=True),
    lambda x: x.copy_(torch.ones(2)),
    lambda x: x[1:].zero_(),
    lambda x: x.uniform_(),
    lambda x: x.exponential_(),
    lambda x: x.__setitem__(x > 0, 3),
    lambda x: x.masked_scatter_(x > 0, x.clone()),
    lambda x: torch.add(x, 1, out=x),
    lambda x: torch.cumsum(x.clone(), 0, out=x),
    lambda x: torch.linspace(0, 1, 2, out=x),
    lambda x: torch.split_copy(x.clone(), 2, out=[x]),
    lambda x: torch.ops.aten._foreach_add.Scalar_out([x.clone()], 1, out=[x]),
    lambda x: torch.compile(lambda y: y.add_(1) * 2, backend="symcl" if x.is_ocl else "eager")(x),
]


@pytest.mark.usefixtures("on_numpy")
def test_backward_notices_every_change_in_place():
    def is_noticed(change, device):
        x = torch.full((2,), 0.5, device=device, requires_grad=True)
        y = (x * x).sum()
        with torch.no_grad():
            change(x)
        try:
            y.backward()
        except RuntimeError as error:
            return "modified by an inplace operation" in str(error)
        return False

    compared = 0
    for number, change in enumerate([*CHANGES, *list_changes()]):
        with contextlib.suppress(*(() if change in CHANGES else (TypeError, NotImplementedError))):
            if is_noticed(change, "cpu"):
                assert [is_noticed(change, "ocl") for _ in range(3)] == [True] * 3, number
                compared += 1
    assert compared > 40


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("is_waiting", [False, True])
@pytest.mark.parametrize(
    "grow",
    [
        lambda x: x.resize_(3, 4)[2].fill_(7),
        lambda x: x[1].resize_(9)[3:].fill_(7),
        lambda x: x.resize_as_(x.new_ones(1, 2, 2, 3), memory_format=torch.channels_last)[:, :, 1].fill_(7),
        lambda x: torch.add(x.new_ones(8), 2, out=x),
        lambda x: torch.cat([x + 1, x + 2], out=x.view(6)),
        lambda x: torch.arange(9.0, out=x.view(6)[:0]),
        lambda x: x.new_empty(0).set_(x.untyped_storage(), 2, (8,), (1,)).fill_(7),
    ],
)
@pytest.mark.usefixtures("on_numpy")
def test_views_follow_a_storage_that_grows(grow, is_waiting):
    def run(device):
        x = torch.arange(6.0).view(2, 3).to(device)
        x = x * 2 if is_waiting else x
        column, flat, before = x[:, 1], x.view(6), x + 0
        grown = grow(x)
        column.add_(100)
        grown.mul_(2)
        return before, column, flat, grown, column.untyped_storage().nbytes()

    for _ in range(3):
        assert_close(run("ocl"), run("cpu"), check_device=False)


@pytest.mark.parametrize("is_read", [False, True])
@pytest.mark.usefixtures("on_numpy")
def test_each_step_runs_under_the_flags_of_its_time(is_read, monkeypatch):
    used, call = [], trace_cache.CompiledTrace.__call__
    monkeypatch.setattr(
        trace_cache.CompiledTrace, "__call__", lambda *args: used.append(args[0].function._flags) or call(*args)
    )
    x, expected = torch.ones(3).to("ocl"), []
    changes = [{"winograd": not symcl.config.winograd}, {"optimizer_excluding": "fusion"}, {"mode": "FAST_COMPILE"}]
    for flags in [{}, changes[0]] * 4 + changes[1:] + [{}]:
        with symcl.change_flags(**flags):
            x += x
            expected.append(compile_flags())
        if is_read:
            x.cpu()
    assert x.tolist() == [2**11] * 3 and used == expected


def test_a_bare_ocl_takes_the_same_device_whatever_floatx_is(monkeypatch):
    asked, choose = [], selection.choose
    monkeypatch.setattr(devices, "_resolved", {})
    monkeypatch.setattr(selection, "choose", lambda spec, float64: asked.append(float64) or choose(spec, float64))
    for dtype in ("float64", "float32"):
        with symcl.change_flags(floatX=dtype):
            assert torch.ones(2).to("ocl").device.index == torch.ocl.current_device()
    assert asked == [False]


@pytest.mark.usefixtures("on_numpy")
def test_code_that_tidies_up_after_any_accelerator_works():
    x = torch.ones(2, device="ocl") * 2
    torch.accelerator.empty_cache()
    getattr(torch.accelerator, "empty_host_cache", torch.accelerator.empty_cache)()
    torch.accelerator.reset_peak_memory_stats()
    torch.accelerator.synchronize()
    assert not device_state.state_for(None).trace.ops
    assert torch.accelerator.memory_allocated() == torch.ocl.memory_allocated()
    assert torch.accelerator.get_memory_info() == torch.ocl.mem_get_info()
    assert torch.accelerator.current_device_index() == torch.ocl.current_device()
    assert x.tolist() == [2, 2]


@pytest.mark.full
@pytest.mark.pretrained
def test_the_trainer_of_transformers_works_on_the_cpu(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=4, **sizes))
    data = [{"input_ids": torch.tensor([n, n]), "labels": torch.tensor(n % 2)} for n in range(4)]
    settings = transformers.TrainingArguments(tmp_path, use_cpu=True, max_steps=3, save_steps=2, report_to=[])
    before = model.classifier.weight.detach().clone()
    assert transformers.Trainer(model, settings, train_dataset=data).train().global_step == 3
    assert model.classifier.weight.is_cpu and not torch.equal(model.classifier.weight, before)


@pytest.mark.parametrize("name", ["sum", "nansum", "prod", "mean", "cumsum", "cumprod"])
@pytest.mark.usefixtures("on_numpy")
def test_a_total_is_computed_in_the_dtype_of_its_out_tensor(name):
    def run(device, values, dtype):
        return getattr(torch, name)(values.to(device), 0, out=torch.empty(0, dtype=dtype, device=device)).cpu()

    cases = [(torch.tensor([60000.0, 50016, 1]).half(), torch.float32), (torch.tensor([1.5, 2.75]), torch.int32)]
    for case in cases[: 1 if name in ("mean", "nansum") else 2]:
        assert_close(run("ocl", *case), run("cpu", *case))


@pytest.mark.usefixtures("on_numpy")
def test_an_out_tensor_that_is_resized_takes_the_memory_format_of_the_result():
    x = torch.ones(2, 3, 4, 5).to("ocl", memory_format=torch.channels_last)
    assert torch.add(x, 1, out=x.new_empty(0)).stride() == x.stride()

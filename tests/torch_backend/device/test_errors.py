"""An error belongs to the step that caused it. That step changes nothing, and the next one works."""

import contextlib
import io
import pickle
import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import symcl
import symcl.torch
from symcl.errors import DeviceMemoryError
from symcl.linker.opencl.device import OpenCLDevice
from symcl.torch._lazy import device_state
from symcl.torch._lazy.compiled_trace import CompiledTrace
from symcl.torch._values import shadows


@contextlib.contextmanager
def never_running():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device_state.DeviceState, "run", lambda *_: pytest.fail("Work was started."))
        patch.setattr(symcl.DeviceArray, "get", lambda *_: pytest.fail("The device was read."))
        yield


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="symcl")


def outcome(function, *args):
    try:
        return function(*args)
    except (IndexError, RuntimeError) as error:
        return type(error)


# Each takes a 4 x 4 matrix and four indices.
INDEXING = {
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i.view(2, 2), x),
    "cross_entropy": lambda x, i: F.cross_entropy(x, i),
    "nll_loss, ignoring -1": lambda x, i: F.nll_loss(x, i, ignore_index=-1),
    "nll_loss of images": lambda x, i: F.nll_loss(x.view(1, 4, 2, 2), i.view(1, 2, 2)),
    "index": lambda x, i: x[i],
    "two indices": lambda x, i: x[i, i.flip(0)],
    "index_put_": lambda x, i: x.index_put_((i,), x.new_ones(()), accumulate=True),
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "scatter_": lambda x, i: x.scatter_(1, i[:, None], 2.0),
    "scatter_add_": lambda x, i: x.scatter_add_(1, i[:, None], x.exp()),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[:, None], x, "amax"),
    "index_select": lambda x, i: x.index_select(0, i),
    "index_select of columns": lambda x, i: x.index_select(1, i),
    "index_add_": lambda x, i: x.index_add_(0, i, x.exp()),
    "index_add_ to a vector": lambda x, i: x[0].index_add_(0, i, x[1].exp()),
    "index_copy": lambda x, i: x.index_copy(0, i[1:2], x[:1]),
    "index_fill_": lambda x, i: x.index_fill_(0, i, 2.0),
    "take": lambda x, i: x[0].take(i),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "division": lambda x, i: 7 // (i - 4),
    "remainder": lambda x, i: torch.full_like(i, 7) % (i + 1),
}
# Ways to get four indices to a device, by which the host sees them.
SEEN = {
    "as they are": lambda i, to: i.to(to),
    "a slice": lambda i, to: F.pad(i, (2, 1), value=99).to(to)[2:6],
    "a column": lambda i, to: torch.stack([i + 50, i], 1).to(to)[:, 1].contiguous(),
    "a cast": lambda i, to: i.to(torch.int8).to(to).long().clone(),
    "floats": lambda i, to: i.float().to(to).long(),
    "joined": lambda i, to: torch.cat([i[:1].to(to), i[1:].to(to)]),
    "shifted": lambda i, to: F.pad(F.pad(i[:3], (1, 0), value=77).to(to), (0, 1), value=int(i[3]))[1:],
    "filled": lambda i, to: (x := torch.tensor([0, 9, 2, 3]).to(to)).masked_fill(x == 9, int(i[1])),
    "assigned": lambda i, to: ((x := torch.arange(4, device=to)).__setitem__(1, int(i[1])), x)[1],
    "counted": lambda i, to: i.diff(prepend=i[:1] * 0).to(to).cumsum(0),
}


def computed(i, to):
    return (i.to(to) * 1.5 / 1.5).round().long()


def attempt(name, make_indices, index, device, wrap=lambda function: function, context=contextlib.nullcontext):
    x = torch.arange(16.0).view(4, 4).to(device) / 8
    with context():
        result = outcome(wrap(INDEXING[name]), x, make_indices(torch.tensor([0, index, 2, 3]), device))
    return (result, x.cpu()) if isinstance(result, type) else (None, x.cpu(), result.cpu())


def assert_like_cpu(name, make_indices, indices=(1, 4, -1, -5, -100), **options):
    for index in indices:
        found, expected = (
            attempt(name, make_indices, index, "ocl", **options),
            attempt(name, make_indices, index, "cpu"),
        )
        assert found[0] is expected[0] or issubclass(found[0], expected[0]), index
        # The CPU writes the elements that come before a bad index.
        assert_close(found[1:], (torch.arange(16.0).view(4, 4) / 8,) if found[0] else expected[1:])


@pytest.mark.parametrize("name", INDEXING)
@pytest.mark.usefixtures("on_numpy")
def test_what_the_host_has_seen_is_checked_at_its_line_without_the_device(name):
    assert_like_cpu(name, SEEN["as they are"], context=never_running)


@pytest.mark.parametrize("route", SEEN)
@pytest.mark.parametrize("name", ["embedding", "cross_entropy"])
@pytest.mark.usefixtures("on_numpy")
def test_the_host_follows_labels_through_what_training_code_does_to_them(name, route):
    assert_like_cpu(name, SEEN[route], context=never_running)


@pytest.mark.parametrize("name", INDEXING)
@pytest.mark.usefixtures("on_numpy")
def test_what_the_device_computes_is_checked_at_its_line_too(name):
    assert_like_cpu(name, computed)


@pytest.mark.parametrize("name", ["embedding", "cross_entropy", "scatter_add_"])
@pytest.mark.usefixtures("on_numpy")
def test_compiled_code_is_checked_at_its_call(name):
    assert_like_cpu(name, SEEN["a slice"], wrap=compiled, context=never_running)


def test_conditions_that_only_the_device_can_settle():
    def pick(table, x):
        rows = (x * 2).long()
        return table.mul_(2).gather(0, table.long()[rows] - 2)

    for function in (pick, compiled(pick)):
        table, x = torch.tensor([1.0, 2, 2]).to("ocl"), torch.tensor([0.0, 0.5, 1.5]).to("ocl")
        with pytest.raises(IndexError):
            function(table.clone(), x)
        with pytest.raises(RuntimeError):
            function(table + 1, x / 2)
        assert function(table, x / 2).tolist() == [2, 2, 4]


@pytest.mark.usefixtures("on_numpy")
def test_a_bad_index_is_named():
    x = torch.ones(3, device="ocl")
    for index in (torch.tensor([1, 7]), computed(torch.tensor([1, 7]), "ocl")):
        with pytest.raises(IndexError, match="3 elements.* 1 to 7"):
            x[index]


@pytest.mark.usefixtures("on_numpy")
def test_indices_too_many_to_copy_are_checked(monkeypatch):
    monkeypatch.setattr(shadows, "_MOST_INTEGERS", 8)
    x, labels = torch.zeros(12, 3, device="ocl"), (torch.arange(12) % 3).view(2, 2, 3)
    with never_running():
        F.cross_entropy(x, labels.to("ocl").flatten())
    labels[0, 0, 0] = -100
    assert F.cross_entropy(x, labels.to("ocl").flatten()).item() == pytest.approx(np.log(3))
    with pytest.raises(IndexError):
        F.cross_entropy(x, labels.add(1).to("ocl").flatten())


@pytest.mark.usefixtures("on_numpy")
def test_a_counter_that_serves_as_an_index_is_checked():
    x, counter = torch.ones(3, device="ocl"), torch.zeros((), dtype=torch.int64, device="ocl")
    for _ in range(3):
        x[counter[None]]
        counter += 1
    with pytest.raises(IndexError):
        x[counter[None]]


@pytest.mark.usefixtures("on_numpy")
def test_the_host_checks_the_values_that_the_device_has():
    x, source = torch.ones(3, device="ocl"), torch.tensor([0, 1])
    index = source.to("ocl")
    source += 5
    assert x[index].tolist() == [1, 1]
    for change in (lambda: index.copy_(source), lambda: index[1:].add_(9), lambda: index.copy_(x[:2] * 9)):
        for runs in range(4):
            x[index.zero_()]
            change()
            for _ in range(runs):
                (x + 1).cpu()
            with pytest.raises(IndexError):
                x[index]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5)

    def forward(self, tokens, labels):
        return F.cross_entropy(self.head(self.norm(self.embed(tokens))), labels)


def train(device, spoil, wrap=lambda model: model, upload=torch.Tensor.to, errors=IndexError):
    """The steps that raised, and all state. No step reads anything."""
    torch.manual_seed(0)
    model, failed = Model().to(device), []
    forward, optimizer = wrap(model), torch.optim.Adam(model.parameters(), 0.1, eps=1e-3)
    for step, batch in enumerate(torch.randint(5, (5, 2, 6))):
        try:
            optimizer.zero_grad()
            with spoil(step, batch):
                forward(*upload(batch, device)).backward()
                optimizer.step()
        except errors:
            failed.append(step)
    return failed, model.state_dict(), optimizer.state_dict()["state"]


def with_bad(row, steps):
    def spoil(step, batch):
        batch[row, 2] += 5 * (step in steps)
        return contextlib.nullcontext()

    return spoil


def assert_same_training(found, expected):
    assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("upload", [torch.Tensor.to, computed])
@pytest.mark.parametrize("row", [0, 1], ids=["token", "label"])
@pytest.mark.parametrize("steps", [[0], [1], [2, 4]], ids=str)
@pytest.mark.usefixtures("on_numpy")
def test_a_bad_batch_costs_only_its_own_step(steps, row, upload):
    found = train("ocl", with_bad(row, steps), upload=upload)
    assert found[0] == steps
    assert_same_training(found, train("cpu", with_bad(row, steps)))


@pytest.mark.parametrize("upload", [torch.Tensor.to, computed])
@pytest.mark.usefixtures("on_numpy")
def test_a_bad_batch_costs_a_compiled_model_only_its_own_step(upload):
    # The whole graph is refused, so even a bad label leaves the statistics alone, as a bad token does on the CPU.
    assert_same_training(train("ocl", with_bad(1, [0, 3]), compiled, upload), train("cpu", with_bad(0, [0, 3])))


def test_a_usual_step_is_one_compiled_trace_and_never_waits(monkeypatch):
    def step(batch):
        batch = batch.to("ocl")
        tokens, labels = batch[:, :-1], batch[:, 1:].masked_fill(batch[:, 1:] == 0, -100)
        optimizer.zero_grad()
        scores = table(tokens) + table(torch.arange(3, device="ocl"))
        (F.cross_entropy(scores.flatten(0, 1), labels.flatten()) + scores.max(-1).values.sum()).backward()
        optimizer.step()

    table, runs, run = nn.Embedding(4, 4).to("ocl"), [], device_state.DeviceState.run
    optimizer = torch.optim.SGD(table.parameters(), 0.1)
    for number, batch in enumerate(torch.randint(4, (9, 2, 4), generator=torch.Generator().manual_seed(0))):
        if number == 4:
            monkeypatch.setattr(device_state.DeviceState, "run", lambda *args: runs.append(None) or run(*args))
            for name in ("download", "download_after", "synchronize"):
                monkeypatch.setattr(OpenCLDevice, name, lambda *_: pytest.fail("The host waited."))
        step(batch)
    assert len(runs) == 5


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.gather(1, x.argsort(1)),
        lambda x: x[x.argmax(0)],
        lambda x: x.topk(2).values + x.sort(0).values[:, :2] + x.min(1, True).values,
        lambda x: F.embedding((x * 9).long().clamp(0, 3), x),
        lambda x: x[(x * 9).long() % 4],
        lambda x: x[torch.randperm(4, device="ocl")] + x[torch.randint(4, (4,), device="ocl")],
        lambda x: F.max_pool2d(x[None], 2, dilation=2),
        lambda x: F.interpolate(x[None, None], scale_factor=1.5, mode="bilinear"),
        lambda x: F.grid_sample(x.detach()[None, None], x.detach().view(1, 2, 4, 2), align_corners=True) * x.sum(),
    ],
)
@pytest.mark.usefixtures("on_numpy")
def test_indices_that_cannot_be_out_of_range_do_not_cut_a_step(function):
    x = torch.randn(4, 4).to("ocl").requires_grad_()
    with never_running():
        function(x.sin()).sum().backward()


@contextlib.contextmanager
def without_memory():
    def fail(*_):
        raise DeviceMemoryError("The device ran out of memory.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CompiledTrace, "__call__", fail)
        yield


@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.usefixtures("on_numpy")
def test_a_step_that_lacks_memory_changes_nothing(bad):
    @contextlib.contextmanager
    def spoil(step, batch):
        with without_memory() if step == bad else contextlib.nullcontext():
            yield
            torch.ocl.synchronize()

    assert_same_training(train("ocl", spoil, errors=DeviceMemoryError), train("cpu", with_bad(0, [bad])))


@pytest.mark.usefixtures("on_numpy")
def test_a_batch_too_large_for_memory_fails_in_its_own_step_with_no_read(monkeypatch):
    run = CompiledTrace.__call__

    def with_little_memory(compiled_trace, leaves, publish):
        if any(len(x.shape) == 2 and x.shape[0] > 100 for x in leaves):
            raise DeviceMemoryError("The device ran out of memory.")
        return run(compiled_trace, leaves, publish)

    def fit(device, sizes):
        torch.manual_seed(0)
        model, failed = torch.nn.Linear(13, 2).to(device), []
        optimizer = torch.optim.Adam(model.parameters())
        for step, rows in enumerate(sizes):
            try:
                optimizer.zero_grad()
                model(torch.arange(rows * 13.0).view(rows, 13).to(device)).square().mean().backward()
                optimizer.step()
            except DeviceMemoryError:
                failed.append(step)
        return failed, model.weight.detach().cpu()

    monkeypatch.setattr(CompiledTrace, "__call__", with_little_memory)
    failed, weight = fit("ocl", [4, 4, 200, 4, 200, 5, 4])
    assert failed == [2, 4]
    torch.testing.assert_close(weight, fit("cpu", [4, 4, 4, 5, 4])[1])


@pytest.mark.usefixtures("on_numpy")
def test_a_lost_tensor_is_refused_where_a_good_one_is_expected():
    x = torch.ones(3).to("ocl")
    lost = x + 1
    with without_memory(), pytest.raises(DeviceMemoryError):
        lost.cpu()
    good = x + 1
    for _ in range(4):
        good.exp().cpu()
    with pytest.raises(RuntimeError, match="has no value"):
        lost.exp()


def _pickle(state, path):
    path.write_bytes(pickle.dumps(state))


SAVING = {
    "torch": (torch.save, torch.load),
    "old format": (partial(torch.save, _use_new_zipfile_serialization=False), partial(torch.load, weights_only=False)),
    "pickle": (_pickle, lambda path: pickle.loads(path.read_bytes())),
    "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
}


@pytest.mark.parametrize("kind", SAVING)
@pytest.mark.usefixtures("on_numpy")
def test_a_checkpoint_after_a_bad_last_step_holds_the_good_ones(kind, tmp_path):
    (save, load), path = SAVING[kind], tmp_path / "checkpoint"
    path.write_bytes(b"the last checkpoint")
    save(train("ocl", with_bad(1, [4]))[1], path)
    assert_same_training(dict(load(path)), dict(train("cpu", with_bad(1, [4]))[1]))


@pytest.mark.parametrize("kind", ["torch", "old format", "safetensors"])
@pytest.mark.usefixtures("on_numpy")
def test_work_that_lacks_memory_leaves_the_last_checkpoint(kind, tmp_path):
    (save, load), path, weights = SAVING[kind], tmp_path / "checkpoint", torch.ones(2).to("ocl")
    save({"weights": weights}, path)
    state = {"weights": weights.mul_(3), "loss": weights.sum()}
    with without_memory(), pytest.raises(DeviceMemoryError):
        save(state, path)
    with pytest.raises(RuntimeError, match="has no value"):
        save(state, path)
    assert {name: x.tolist() for name, x in load(path).items()} == {"weights": [1, 1]}
    save({"weights": weights + 1}, path)
    assert load(path)["weights"].tolist() == [2, 2]


@pytest.mark.parametrize("dump", [torch.save, pickle.dump])
@pytest.mark.usefixtures("on_numpy")
def test_an_open_file_is_finished_before_a_lack_of_memory_is_raised(dump):
    weights, file = [torch.ones(2).to("ocl").mul_(3) for _ in range(2)], io.BytesIO()
    with without_memory():
        dump(weights, file)
    with pytest.raises(DeviceMemoryError):
        weights[0] + 1
    file.seek(0)
    assert [x.tolist() for x in (torch.load if dump is torch.save else pickle.load)(file)] == [[1, 1]] * 2


@pytest.mark.full
def test_an_error_in_a_result_that_nothing_reads_ends_the_process():
    code = "import torch, symcl.torch; torch.ones(2, device='ocl')[torch.ones(1, device='ocl').mul(2).long()]"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert result.returncode == 1 and "IndexError" in result.stderr


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("after_training", [False, True])
@pytest.mark.usefixtures("on_numpy")
def test_recording_holds_only_a_few_uploads(dtype, after_training, monkeypatch):
    monkeypatch.setattr(device_state, "_MOST_HELD_BYTES", 2**21)
    batch, total, sums = torch.ones(2**16, dtype=dtype), torch.zeros((), device="ocl"), []
    if after_training:
        torch.ones(1, device="ocl", requires_grad=True).exp().backward()
    tracemalloc.start()  # which counts NumPy's arrays, and so this device's too
    try:
        for _ in range(150):
            sums.append(batch.to("ocl").sum())
            total += sums[-1] / len(batch)
        assert total.item() == 150
        assert tracemalloc.get_traced_memory()[1] < 45 * batch.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["hook", "node's hook", "after accumulating", "recomputation", "nested hook"])
@pytest.mark.usefixtures("on_numpy")
def test_an_error_in_a_backward_hook_reaches_the_caller(place, error):
    def fail(*_):
        raise error("from the hook")

    def segment(x):
        calls.append(y := x * x)
        if len(calls) == 2:
            fail() if place == "recomputation" else y.register_hook(fail)
        return y.sin()

    x, calls, hook = torch.ones(2, device="ocl", requires_grad=True), [], sys.excepthook
    y = x.exp()
    if place in ("recomputation", "nested hook"):
        y = checkpoint(segment, y, use_reentrant=place == "nested hook")
    else:
        {"hook": y.register_hook, "node's hook": y.grad_fn.register_hook}.get(
            place, x.register_post_accumulate_grad_hook
        )(fail)
    with pytest.raises(error, match="from the hook"):
        y.sum().backward()
    assert sys.excepthook is hook and torch.autograd.grad((x * 3).sum(), x)[0].tolist() == [3, 3]

"""Sizes, offsets and numbers that change become arguments: counts of compiles, and results against the CPU."""

import copy
import logging
import math
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from symcl.torch._lazy import device_state, trace_cache, value_checks

STEPS = [5, 7, 8, 4, 16, 11, 3, 17, 12]  # some equal another size of the programs below


def data(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def written(out, key, value):
    out[key] = value
    return out


def with_gradient(function, x):
    y = function(x.requires_grad_())
    return torch.cat([y.detach().flatten(), torch.autograd.grad(y.square().sum(), x)[0].flatten()])


def attention(x):
    heads = x.view(4, -1, 2, 8).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).transpose(1, 2).flatten(2)[:, -1]


def image_layers(x):
    x = F.max_pool2d(F.conv2d(x, torch.ones(3, 2, 3, 3, device=x.device) / 9, padding=1), 2)
    x = F.interpolate(F.batch_norm(x, None, None, training=True), scale_factor=2, mode="bilinear")
    return F.adaptive_avg_pool2d(F.avg_pool2d(F.interpolate(x, scale_factor=2), 2), 3)


# Each takes the step, and a function that makes a tensor on the device.
PROGRAMS = {
    "a length": lambda n, new: with_gradient(lambda x: F.layer_norm(x @ new(16, 8), [8]).mean(1), new(4, n, 16)),
    "attention": lambda n, new: with_gradient(attention, new(4, n, 16)),
    "a batch of images": lambda n, new: with_gradient(image_layers, new(n, 2, 8, 8)),
    "a growing cache": lambda n, new: torch.cat([new(2, n, 8), new(2, 1, 8)], 1).softmax(1),
    "two lengths": lambda n, new: torch.cat([new(n, 4), new(n * n % 7 + 2, 4)]).cumsum(0),
    "shifted targets": lambda n, new: new(3, n, 4)[:, 1:] - new(3, n, 4)[:, :-1],
    "a write to rows": lambda n, new: written(new(40, 4), slice(n, 2 * n + 1), new(n + 1, 4)),
    "a write to columns": lambda n, new: written(new(4, 40), (..., slice(n, n + 8)), new(4, 8)),
    "a write to one column": lambda n, new: written(new(4, 40), (..., n), new(4)),
    "a window of columns": lambda n, new: new(4, 40)[:, n : n + 8] * 2,
    "one column": lambda n, new: new(4, 40)[:, n] * 2,
    "a prefix": lambda n, new: new(4, 40)[:, :n].sum(1),
    "clamp": lambda n, new: new(50).clamp(-n / 10, n / 7),
    "clamp of integers": lambda n, new: (new(50) * 9).long().clamp(-n, n),
    "pow": lambda n, new: new(50).abs() ** (n / 4),
    "pow in float16": lambda n, new: (new(50).abs().half() ** (n / 7)).float().round(decimals=0),
    "masked_fill": lambda n, new: new(50).masked_fill(new(50) > n / 20, n * 1.5),
    "arange": lambda n, new: torch.arange(n, 3 * n, device=new(1).device) * 2,
    "arange of floats": lambda n, new: torch.arange(0.5, 9, n / 8, device=new(1).device),
    "roll": lambda n, new: new(4, 40).roll(n, 1),
    "pad": lambda n, new: F.pad(new(2, n), (0, 20 - n), value=n / 2),
    "topk": lambda n, new: new(3, 40).topk(n).values,
    "var": lambda n, new: new(3, n).var(1),
    "tril": lambda n, new: new(20, 20).tril(n - 1),
}
ON_THE_DEVICE = ["attention", "a write to columns", "one column", "clamp", "pow in float16", "roll"]


@pytest.fixture
def plans(caplog, monkeypatch):
    """A function that counts the plans that have been made, from empty caches of traces."""
    monkeypatch.setattr(device_state, "_open", {})
    with caplog.at_level(logging.INFO, "symcl.plan"):
        yield lambda: sum(x.name == "symcl.plan" and x.getMessage().startswith("Compiling") for x in caplog.records)


def check_steps(program, steps=STEPS, wrap=lambda function: function):
    run = wrap(program)
    for n in steps:
        found = run(n, lambda *shape: data(*shape).to("ocl"))
        assert_close(found.cpu(), program(n, data), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("name", PROGRAMS)
def test_what_changes_becomes_an_argument(name, compiled_traces):
    check_steps(PROGRAMS[name])
    assert len(compiled_traces) <= (3 if name in ("two lengths", "a write to rows") else 2)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in ON_THE_DEVICE else pytest.mark.full) for name in PROGRAMS]
)
def test_one_plan_serves_all_its_values(name, compiled_traces, plans):
    check_steps(PROGRAMS[name])
    assert plans() == len(compiled_traces)


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("name", ["a length", "attention", "a growing cache", "a write to columns", "a prefix", "roll"])
def test_sizes_at_the_edges(name):
    check_steps(PROGRAMS[name], [5, 6, 1, 2, 32, 1, 9] + [0] * (name not in ("a length", "attention")))


@pytest.mark.usefixtures("on_numpy")
def test_a_coincidence_is_not_kept_as_a_rule(compiled_traces):
    for rows, columns in [(3, 3), (5, 5), (4, 4), (4, 6), (8, 3), (6, 6), (2, 9)]:
        x = data(rows, columns)
        assert_close(x.to("ocl").T.contiguous().sum(0).cpu(), x.sum(1))
    assert len(compiled_traces) == 3


@pytest.mark.usefixtures("on_numpy")
def test_numbers_that_equality_confuses_stay_apart():
    for value in [2.0, 3.0, math.nan, 0.0, -0.0, math.inf, math.nan]:
        found = data(9).to("ocl").masked_fill(data(9).to("ocl") > 0, value).cpu()
        assert found.view(torch.int32).equal(data(9).masked_fill(data(9) > 0, value).view(torch.int32))


@pytest.mark.usefixtures("on_numpy")
def test_errors_come_at_their_own_line_at_a_new_size():
    table = data(10, 4).to("ocl")
    for n in [3, 4, 5]:
        assert_close(table[torch.arange(n, device="ocl") // 2].cpu(), data(10, 4)[torch.arange(n) // 2])
    with pytest.raises(IndexError):
        table[torch.arange(21, device="ocl") // 2]
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        torch.arange(6, device="ocl") // 0
    with pytest.raises(RuntimeError):
        data(6, 4).to("ocl") + data(7, 4).to("ocl")
    torch.addmm(*(data(*shape).to("ocl") for shape in [(4,), (3, 2), (2, 4)]))
    for shapes in [[(5,), (3, 2), (2, 4)], [(4,), (3, 2), (3, 4)]]:
        with pytest.raises(RuntimeError):
            torch.addmm(*(data(*shape).to("ocl") for shape in shapes))


@pytest.mark.usefixtures("on_numpy")
def test_a_check_on_the_device_serves_many_sizes(compiled_traces):
    def loss(n, new):
        return F.binary_cross_entropy(new(n, 3).sigmoid(), new(n, 3).cos().abs())

    check_steps(loss)
    assert len(compiled_traces) <= 7  # the work before the check, the check, and the work after it
    with pytest.raises(RuntimeError, match="elements of input"):
        F.binary_cross_entropy(data(6, 3).to("ocl").exp(), data(6, 3).to("ocl").sigmoid())


@pytest.mark.usefixtures("on_numpy")
def test_a_changing_chance_of_dropout_draws_what_a_fixed_one_does(compiled_traces):
    def dropped(p):
        torch.manual_seed(0)
        return F.dropout(torch.ones(4000).to("ocl"), p).cpu()

    chances = [0.1, 0.2, 0.3, 0.75, 0.002, 0.004]
    changing = list(map(dropped, chances))
    assert len(compiled_traces) == 3  # a chance near 0 takes more random bits
    for p, found in zip(chances, changing):
        device_state.state_for(None).compiled_traces = trace_cache.TraceCache(device_state.state_for(None).device)
        assert found.equal(dropped(p)) and abs(float((found == 0).float().mean()) - p) < 0.03


def is_static(compiled):
    return all(x.variable.ndim for x in compiled.function.maker.inputs)


@pytest.mark.usefixtures("on_numpy")
def test_full_batches_keep_their_static_trace(compiled_traces):
    for rows in [8, 8, 3, 8, 8, 5, 8, 6, 8]:
        data(rows, 4).to("ocl").softmax(1).cpu()
    assert list(map(is_static, compiled_traces)) == [True, False]
    assert device_state.state_for(None).compiled_traces._static.popitem()[1][0].runs == 6


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize(("before", "expected"), [([2] * 5, [True, True]), ([2, 3, 4], [True, False, True])])
def test_sizes_that_settle_are_built_in(before, expected, compiled_traces):
    for rows in before + [8] * 30:
        data(rows, 4).to("ocl").softmax(1).cpu()
    assert list(map(is_static, compiled_traces)) == expected


@pytest.mark.usefixtures("on_numpy")
def test_a_new_length_lowers_no_operation_on_floats(monkeypatch):
    check_steps(PROGRAMS["a length"], [5, 7])
    monkeypatch.setattr(value_checks, "placeholder", None)
    check_steps(PROGRAMS["a length"], [9])


@pytest.mark.usefixtures("on_numpy")
def test_a_predicted_call_keeps_no_argument_alive():
    for _ in range(4):
        x = data(5).to("ocl")
        x[torch.tensor([1, 2]).to("ocl")].cpu()
        seen = weakref.ref(x)
        del x
        assert seen() is None


@pytest.mark.usefixtures("on_numpy")
def test_the_host_answers_a_read_of_its_own_small_integers(compiled_traces):
    mask = torch.tensor([[1, 1, 0], [1, 1, 1]]).to("ocl")
    assert not mask.bool().all() and mask.sum(1).max().item() == 3 and not compiled_traces
    count, x = torch.tensor(0).to("ocl"), data(3).to("ocl")
    while count < 100:
        count, x = count + 1, x / 2
    assert len(device_state.state_for(None).trace.ops) < 64


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_function_with_changing_sizes_and_numbers(dynamic, compiled_traces):
    def function(x, out, n, limit):
        out[:, n : n + 8] = attention(x)[:, :8].clamp(-limit, limit)
        return out.roll(n, 1) + torch.arange(x.shape[1], device=x.device).sum()

    torch.compiler.reset()
    compiled = torch.compile(function, backend="symcl", dynamic=dynamic)
    for n in STEPS:
        found = compiled(data(4, n, 16).to("ocl"), data(4, 40).to("ocl"), n, n)
        assert_close(found.cpu(), function(data(4, n, 16), data(4, 40), n, n))
    assert len(compiled_traces) <= 3


# Models


def tiny(kind):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 97, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    if kind == "llama":
        config = transformers.LlamaConfig(**sizes, intermediate_size=48, num_key_value_heads=2, pad_token_id=0)
        return transformers.LlamaForCausalLM(config).eval()
    if kind == "gpt2":
        config = transformers.GPT2Config(**sizes, pad_token_id=0, bos_token_id=1, eos_token_id=2)
        return transformers.GPT2LMHeadModel(config).eval()
    return transformers.BertForSequenceClassification(transformers.BertConfig(**sizes, intermediate_size=48)).eval()


def padded_batch(rows, length):
    tokens = torch.randint(3, 97, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(tokens)
    mask[0, length // 2 :] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": tokens[:, 0] % 2}


def on_ocl(batch):
    return {name: x.to("ocl") for name, x in batch.items()}


@pytest.fixture(params=["numpy", pytest.param("device", marks=pytest.mark.full)])
def compiles(request, compiled_traces, plans):
    """A function that counts compiles: of traces, or of plans if there are more of those."""
    if request.param == "numpy":
        request.getfixturevalue("on_numpy")
    return lambda: max(len(compiled_traces), plans())


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_generating_text(kind, compiles):
    model = tiny(kind)
    ours = copy.deepcopy(model).to("ocl")
    for length in [5, 9, 8, 4, 32, 17]:
        tokens = padded_batch(2, length)["input_ids"][1:]
        batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        options = {"max_new_tokens": 6, "do_sample": False}
        assert ours.generate(**on_ocl(batch), **options).cpu().equal(model.generate(**batch, **options))
    assert compiles() <= (7 if kind == "gpt2" else 5)  # which also reads its tokens, to warn about padding


@pytest.mark.parametrize("route", ["eager", pytest.param("compiled", marks=pytest.mark.full)])
def test_bert_at_new_lengths(route, compiles):
    model = tiny("bert")
    ours = copy.deepcopy(model).to("ocl")
    torch.compiler.reset()
    ours = torch.compile(ours, backend="symcl") if route == "compiled" else ours
    with torch.no_grad():
        for length in [5, 9, 8, 4, 32, 17, 70]:
            batch = padded_batch(4, length)
            assert_close(ours(**on_ocl(batch)).logits.cpu(), model(**batch).logits)
    assert compiles() <= 3


@pytest.mark.parametrize("reads_loss", [False, True])
def test_fine_tuning_with_padding_to_the_longest(reads_loss, compiles):
    model = tiny("bert")
    ours, choose = copy.deepcopy(model).to("ocl"), random.Random(0)
    optimizers = [torch.optim.AdamW(x.parameters(), 1e-3, eps=1e-3) for x in (model, ours)]
    for _ in range(14):
        batch = padded_batch(4, choose.choice([4, 6, 8, 11, 32]))
        for network, optimizer, given in zip((model, ours), optimizers, (batch, on_ocl(batch))):
            loss = network(**given).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            assert not reads_loss or math.isfinite(loss.item())
    assert compiles() <= 5
    assert_close(ours.state_dict(), model.state_dict(), check_device=False, rtol=1e-4, atol=1e-4)

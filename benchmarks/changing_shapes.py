"""Transformers on `ocl` whose lengths keep changing: generating text, new lengths, and padding to the longest text."""

import copy
import gc
import logging
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import symcl
from benchmarks.harness import Bench, Case, Row, relative_error

if TYPE_CHECKING:
    import torch


class _Scale(NamedTuple):
    """The size of a model and of its work."""

    layers: int
    width: int
    vocabulary: int
    rows: int
    longest: int
    prompts: int
    tokens: int
    steps: int

    @property
    def config(self) -> dict[str, int]:
        """The settings that the models' configurations share."""
        sizes = {"vocab_size": self.vocabulary, "hidden_size": self.width, "intermediate_size": 4 * self.width}
        return sizes | {"num_hidden_layers": self.layers, "num_attention_heads": max(self.width // 64, 2)}


_SCALES = {
    "gpu": _Scale(layers=12, width=768, vocabulary=30522, rows=16, longest=128, prompts=20, tokens=100, steps=200),
    "cpu": _Scale(layers=2, width=256, vocabulary=2048, rows=8, longest=128, prompts=20, tokens=100, steps=200),
    "small": _Scale(layers=1, width=16, vocabulary=50, rows=2, longest=32, prompts=3, tokens=4, steps=5),
}


class _PlanCounter(logging.Handler):
    """A count of the plans that are made, each of which is a compile."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        logging.getLogger("symcl.plan").setLevel(logging.INFO)
        logging.getLogger("symcl.plan").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.count += record.getMessage().startswith("Compiling")


def _timed(call: Callable[[], object]) -> float:
    import torch

    start = time.perf_counter()
    call()
    torch.ocl.synchronize()
    return time.perf_counter() - start


def _batch(scale: _Scale, length: int, device: str) -> dict[str, "torch.Tensor"]:
    import torch

    tokens = torch.randint(3, scale.vocabulary, (scale.rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(tokens)
    mask[0, length // 2 :] = 0
    batch = {"input_ids": tokens * mask, "attention_mask": mask, "labels": tokens[:, 0] % 2}
    return {name: x.to(device) for name, x in batch.items()}


def _bert(scale: _Scale) -> "torch.nn.Module":
    import transformers

    return transformers.BertForSequenceClassification(transformers.BertConfig(**scale.config)).eval()


def _generate(scale: _Scale, plans: _PlanCounter) -> Row:
    """The time of a token, once the first two prompts have compiled what is needed, against PyTorch's on the CPU."""
    import torch
    import transformers

    config = transformers.LlamaConfig(**scale.config, pad_token_id=0, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config).eval()
    ours, times = copy.deepcopy(model).to("ocl"), []

    def generate(network: "torch.nn.Module", prompt: "torch.Tensor") -> "torch.Tensor":
        options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": scale.tokens, "do_sample": False}
        return network.generate(prompt, **options).cpu()

    for length in random.Random(0).sample(range(4, scale.longest), scale.prompts):
        prompt, start = _batch(scale, length, "cpu")["input_ids"][-1:], time.perf_counter()
        text = generate(ours, prompt.to("ocl"))
        times.append((time.perf_counter() - start) / scale.tokens)
    theirs = _timed(partial(generate, model, prompt)) / scale.tokens
    # Rounding may break a tie the other way, so each token is checked by how far its score is below the CPU's best.
    scores = model(text).logits[0, length - 1 : -1].detach()
    error = float((scores.amax(1) - scores.gather(1, text[0, length:, None])[:, 0]).max())
    note = f"{plans.count} compiles for {scale.prompts} prompts of {scale.tokens} new tokens; at most 8 may be needed"
    first = times[0] * scale.tokens
    return Row("", statistics.median(times[2:]), "PyTorch's CPU", theirs, None, error, 1e-3, first, note=note)


def _new_length(compiled: bool, scale: _Scale, plans: _PlanCounter) -> Row:
    """Each new length is timed at its first call, and as a known one at its fourth."""
    import torch

    model = _bert(scale)
    ours = copy.deepcopy(model).to("ocl")
    ours = torch.compile(ours, backend="symcl") if compiled else ours
    lengths = random.Random(0).sample(range(scale.longest // 2, scale.longest), 11)
    with torch.no_grad():
        times = [[_timed(lambda n=n: ours(**_batch(scale, n, "ocl")).logits.cpu()) for _ in range(4)] for n in lengths]
        found, expected = (x(**_batch(scale, 9, place)).logits.cpu() for x, place in ((ours, "ocl"), (model, "cpu")))
    new, known = (statistics.median(each[call] for each in times[4:]) for call in (0, -1))
    error, note = relative_error([found], [expected.double().numpy()]), f"{plans.count} compiles"
    return Row("", new, "a known length", known, 0.5, error, 1e-3, times[0][0], note=note)


def _fine_tune(scale: _Scale, plans: _PlanCounter) -> Row:
    """A step at changing lengths, against one whose length is always their mean."""
    import torch

    def train(network: "torch.nn.Module", device: str, lengths: list[int]) -> list["torch.Tensor"]:
        for length in lengths:
            loss = network(**_batch(scale, length, device)).loss
            loss.backward()
            optimizers[network].step()
            optimizers[network].zero_grad()
        return [loss.detach().cpu()]

    model, choose = _bert(scale), random.Random(0)
    ours, steady = (copy.deepcopy(model).to("ocl") for _ in range(2))
    optimizers = {x: torch.optim.AdamW(x.parameters(), 1e-5) for x in (model, ours, steady)}
    lengths = [choose.randrange(scale.longest // 2, scale.longest) for _ in range(scale.steps)]
    error = relative_error(train(ours, "ocl", lengths[:4]), [train(model, "cpu", lengths[:4])[0].double().numpy()])
    train(ours, "ocl", lengths[:4])
    gc.collect()
    changing = _timed(partial(train, ours, "ocl", lengths)) / scale.steps
    note = f"{plans.count} compiles in {scale.steps + 8} steps; at most 5 may be needed"
    fixed = [round(statistics.mean(lengths))] * min(scale.steps, 25)
    for _ in range(3):  # until the length is built in
        seconds = _timed(partial(train, steady, "ocl", fixed)) / len(fixed)
    return Row("", changing, "one length", seconds, 0.8, error, 1e-3, note=note)


def _on_ocl(measure: Callable[[_Scale, _PlanCounter], Row], scale: _Scale, flags: dict[str, object]) -> Row:
    import torch

    import symcl.torch

    torch.manual_seed(0)
    with symcl.change_flags(**flags):
        return measure(scale, _PlanCounter())


def _rows(name: str, measure: Callable[[_Scale, _PlanCounter], Row], bench: Bench) -> Iterator[Row]:
    bench.require("torch")
    bench.require("torch", "transformers")
    flags = {flag: getattr(symcl.config, flag) for flag in ("device", "floatX", "base_compiledir")}
    # In a process of its own, which has compiled nothing, and where `ocl` may displace CUDA.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        row = pool.submit(_on_ocl, measure, _SCALES["small" if bench.small else bench.kind], flags).result()
    yield replace(row, name=name)


CASES = {
    name: Case(partial(_rows, name, measure), ("gpu",), summary)
    for name, measure, summary in (
        ("shapes-generate", _generate, "a token of a Llama's generate, with prompts of many lengths"),
        ("shapes-bert", partial(_new_length, False), "BERT at a new length, after four others"),
        ("shapes-bert-compiled", partial(_new_length, True), "the same under torch.compile"),
        ("shapes-fine-tune", _fine_tune, "a step of fine-tuning BERT, with each batch padded to its longest text"),
    )
}

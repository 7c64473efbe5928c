"""Outputs, gradients and buffers of four kinds of model against CPU PyTorch, by each route."""

import copy

import pytest
import torch
from torch import nn

import symcl.torch  # noqa: F401


class Recurrent(nn.Module):
    def __init__(self, kind, width=8, **options):
        super().__init__()
        self.cell, self.head = kind(6, width, batch_first=True, **options), nn.Linear(8, 5)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 8), nn.Linear(8, 5)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation="gelu", batch_first=True)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], device=tokens.device)
        return self.head(self.layer(self.embed(tokens), mask, is_causal=True).mean(1))


def conv_net():
    first = nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*first, nn.Conv2d(4, 6, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 5))


MODELS = {
    "mlp": lambda: (nn.Sequential(nn.Linear(7, 9), nn.ReLU(), nn.Linear(9, 5)), torch.randn(4, 7)),
    "conv": lambda: (conv_net(), torch.randn(4, 3, 10, 10)),
    "lstm": lambda: (Recurrent(nn.LSTM), torch.randn(4, 3, 6)),
    "transformer": lambda: (Transformer(), torch.randint(11, (4, 6))),
    "two-way": lambda: (Recurrent(nn.LSTM, 4, bidirectional=True), torch.randn(4, 2, 6)),
    "gru": lambda: (Recurrent(nn.GRU), torch.randn(4, 3, 6)),
}
ROUTES = {"device": ("ocl", False), "compile": ("cpu", True), "compile-on-device": ("ocl", True)}


def cases(is_quick):
    pairs = [(name, route) for name in MODELS for route in ROUTES]
    return [pytest.param(*pair, marks=() if is_quick(*pair) else pytest.mark.full) for pair in pairs]


@pytest.fixture
def prepared(name, route):
    """The reference model and its input, and a copy of the model with the function that runs it by the route."""
    torch.manual_seed(0)
    torch.compiler.reset()
    reference, x = MODELS[name]()
    device, compiled = ROUTES[route]
    model = copy.deepcopy(reference).to(device)
    with torch._dynamo.config.patch(allow_rnn=True):
        yield reference, x, model, torch.compile(model, backend="symcl", fullgraph=True) if compiled else model, device


def trained(model, run, x, labels):
    output = run(x)
    loss = nn.functional.cross_entropy(output, labels)
    loss.backward()
    return {
        "output": output,
        "loss": loss,
        **model.state_dict(),
        **{f"d {n}": p.grad for n, p in model.named_parameters()},
    }


@pytest.mark.parametrize(
    ("name", "route"),
    cases(lambda name, route: name not in ("gru", "two-way") and (route != "compile-on-device" or name == "conv")),
)
def test_training_matches_the_cpu(prepared):
    reference, x, model, run, device = prepared
    labels = torch.tensor([0, 4, 2, 2])
    found = trained(model, run, x.to(device), labels.to(device))
    assert {value.device.type for value in found.values()} == {device}
    expected = trained(reference, reference, x, labels)
    torch.testing.assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "route"), cases(lambda name, route: (name, route) == ("mlp", "compile")))
def test_inference_matches_the_cpu(prepared):
    reference, x, model, run, device = prepared
    model.eval()
    with torch.inference_mode():
        torch.testing.assert_close(run(x.to(device)).cpu(), reference.eval()(x), rtol=1e-4, atol=1e-5)

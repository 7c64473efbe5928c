"""Seeded training loops: small networks, PyTorch's optimisers, and bad batches in the middle."""

import io
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, TOKENS = 4, 6
# Wide margins keep rounding from being magnified.
OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    **{name: {"eps": 0.1} for name in ("AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta")},
    "Adam": {"eps": 0.1, "amsgrad": True},
    "RMSprop": {"eps": 0.1, "momentum": 0.5, "centered": True},
    "ASGD": {},
}
LAYERS = [
    lambda: nn.Conv2d(WIDTH, WIDTH, 3, padding=1),
    lambda: nn.Conv2d(WIDTH, WIDTH, 1, groups=2, bias=False),
    lambda: nn.BatchNorm2d(WIDTH, 0.1),
    lambda: nn.GroupNorm(2, WIDTH, 0.1),
    lambda: nn.LayerNorm(3, 0.1),
    lambda: nn.Linear(3, 3),
    lambda: nn.Sequential(nn.Linear(3, 3), nn.SiLU(inplace=True)),
    lambda: nn.AvgPool2d(3, 1, 1),
    nn.Tanh,
    nn.GELU,
]


class Block(nn.Module):
    def __init__(self, choose, is_compiled):
        super().__init__()
        self.layers = nn.Sequential(*(choose.choice(LAYERS)() for _ in range(choose.randint(1, 2))))
        self.joining, self.reentrant = choose.randrange(3), choose.choice([None, None, False, True])
        if is_compiled and list(self.buffers()):
            self.reentrant = None  # eager checkpointing updates the statistics twice, and compiled code once

    def forward(self, x):
        y = self.layers(x) if self.reentrant is None else checkpoint(self.layers, x, use_reentrant=self.reentrant)
        if self.joining == 2:
            y = y.clone()
            y[:, 1::2] += x[:, ::2].transpose(2, 3)
        return y + x if self.joining == 1 else y


class Network(nn.Module):
    def __init__(self, choose, is_compiled):
        super().__init__()
        self.embed, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        self.blocks = nn.Sequential(*(Block(choose, is_compiled) for _ in range(choose.randint(1, 3))))
        self.memory_format = choose.choice([torch.contiguous_format, torch.channels_last])
        if choose.random() < 0.3:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens).unflatten(1, (3, 3)).permute(0, 3, 1, 2).contiguous(memory_format=self.memory_format)
        return self.head(self.blocks(x).flatten(2).mT)


def _reloaded(thing):
    torch.save(thing.state_dict(), file := io.BytesIO())
    thing.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def train(seed, device, dtype, is_compiled=False, wrap=lambda model: model, steps=6):
    """The errors, with their steps, and then the losses that were read and all state, as float64 on the CPU."""
    choose, errors, losses = random.Random(seed), [], []
    torch.manual_seed(seed)
    model = Network(choose, is_compiled).half()  # so that every dtype starts from the same values
    model = model.to(device, dtype, memory_format=model.memory_format)
    name = choose.choice(list(OPTIMIZERS))
    options = {"lr": 0.02, "weight_decay": choose.choice([0, 0.1]), "foreach": choose.random() < 0.5}
    forward, optimizer = wrap(model), getattr(torch.optim, name)(model.parameters(), **options, **OPTIMIZERS[name])
    parts, clips, to_none, computes_batch = choose.randint(1, 2), *(choose.random() < 0.4 for _ in range(3))
    for step in range(steps):
        batches, (event, fault) = torch.randint(TOKENS, (parts, 3, 10)), (choose.random() for _ in range(2))
        if fault < 0.3:  # the first column holds only tokens, and the last only labels
            batches[choose.randrange(parts), 1, choose.choice([0, -1])] = choose.choice([-1, TOKENS])
        try:
            optimizer.zero_grad(to_none)
            for batch in batches.to(device):
                batch = batch.mul(0.5).mul(2).long() if computes_batch else batch
                labels = batch[:, 1:].masked_fill(batch[:, 1:] == 0, -100)
                loss = F.cross_entropy(forward(batch[:, :-1]).flatten(0, 1), labels.flatten())
                if event < 0.1:
                    losses.append(loss.detach().cpu())
                loss.backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        except (IndexError, RuntimeError) as error:
            if fault >= 0.3:
                raise
            errors.append((step, type(error)))
        if event > 0.85:
            _reloaded(model)
            _reloaded(optimizer)
    state = {f"{n} {key}": x for n, each in optimizer.state_dict()["state"].items() for key, x in each.items()}
    state |= model.state_dict() | {f"loss {n}": x for n, x in enumerate(losses)}
    return errors, {key: x.cpu().double() for key, x in state.items()}

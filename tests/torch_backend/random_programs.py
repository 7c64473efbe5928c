"""Seeded PyTorch programs, as source text, that take tensors through views, in-place writes and memory formats.

Every value is a small multiple of 1/4, which even float16 holds exactly. So no result depends on rounding.
A program takes a shift `s`, which it adds to its offsets and numbers, and by which some axes of its inputs grow.
"""

import contextlib
import copy
import io
import random
import re
import warnings
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

DTYPES = [torch.float32, torch.float32, torch.float16, torch.float16, torch.int64, torch.int32]

# x and y are tensors, d and e are axes of x, n is the extent of d, k is less than n, and i holds indices for d.
VIEWS = """
x.transpose(d, e); x.permute(order); x.narrow(d, k, n - k); x.select(d, k); x[..., ::2]; x[1:]; x.unsqueeze(d)
x.squeeze(); x.flatten(); x.view(-1); x.reshape(n, -1); x.diagonal(0, d, e); x.unfold(d, 2, 1); x.chunk(2, d)[-1]
x.unsqueeze(0).expand(2, *x.shape); x.unbind(d)[k]; x.detach(); x.movedim(d, e); x.view(-1, n); x.unflatten(d, (1, n))
"""
FORMATS = """
x.contiguous(); x.clone(); x.contiguous(memory_format=LAST); x.clone(memory_format=LAST); x.half(); x.float()
x.to(memory_format=LAST); x.long(); x.to(y.dtype); torch.ones_like(x); x.to(torch.int8)
x.to(torch.float16, copy=True)
"""
PURE = """
x + y; x - y; x * y; x * c; c - x; -x; x.abs(); x.relu(); x > y; x == c; torch.where(x > 0, x, y); x.maximum(y)
x.clamp(-1, 2 + s); x.sum(d); x.sum(d, keepdim=True); x.amax(d); x.argmax(d); x.max(d).values; x.cumsum(d); x.flip(d)
x.sort(dim=d, stable=True).values; x.sort(dim=d, stable=True).indices; x.roll(1 + s, d); x.tril(s); x @ x.mT
x / 2; x // 2; torch.cat([x, y], d); torch.stack([x, x], d); F.pad(x, (1, 2 + s)); x.masked_fill(y > 0, c)
x.index_select(d, i); x[i]; x.repeat_interleave(2, d); x.gather(d, x.argsort(dim=d, stable=True)); x.flatten()[y.long()]
x.index_add(d, i, x.index_select(d, i)); F.embedding(y.long().abs(), x); F.max_pool2d(x, 2, 1); F.avg_pool2d(x, 2)
F.conv2d(x, x[:2, :, :2, :2].sign()); F.interpolate(x, scale_factor=2); F.linear(x, y); x % 3
x + torch.arange(x.shape[-1], device=x.device); checkpoint(lambda a, b: (a * b).relu() + a, x, y, use_reentrant=False)
"""
WRITES = """
x.add_(y); x.mul_(y); x.sub_(y, alpha=2); x.add_(c); x.mul_(c); x.neg_(); x.relu_(); x.clamp_(-1, 1); x.zero_()
x.fill_(c); x.copy_(y); x.masked_fill_(y > 0, c); x.index_fill_(d, i, c); x.select(d, k).mul_(2); x.tril_()
x.cumsum_(d); x[..., ::2] = c; x[x > 0] = c; x[i] = c; x.index_add_(d, i, x.index_select(d, i)); x.addcmul_(y, y)
x[0] += y; torch._foreach_add_([x], [y]); torch._foreach_mul_([x, y], 2); torch.add(y, c, out=x)
x.scatter_(d, x.argmax(d, True), c)
"""
# What torch.compile would not take into its graph.
EAGER = """
x.transpose_(d, e); x.unsqueeze_(d); x.squeeze_(); grow(x); torch.cat([y.flatten()] * 2, out=x); x.copy_(y.cpu())
x.set_(y); log.append(x.tolist()); log.append(x.sum().item()); log.append(x[x > 0].tolist()); x.data = y.clone()
x.data.add_(1); x.copy_(reloaded(y)); x.view(torch.uint8)[..., -4:].zero_(); x.resize_(n); torch.sum(y, 0, out=x)
torch.mul(y, y, out=x); torch.cumsum(y, -1, out=x); torch.matmul(y, y.mT, out=x); torch.neg(y, out=x)
x.copy_(deepcopy(y.detach())); x.detach_()
"""
FAILING = """
x.flatten().index_select(0, i * 9); x[i - n - 1]; x.flatten()[y.long() * 3]; x.flatten().gather(0, y.long().flatten())
F.embedding(y.long(), x.reshape(n, -1)); x.long() // y.long(); F.one_hot(x.long(), 3)
F.nll_loss(x.float().flatten().expand(y.numel(), -1), y.long().flatten(), reduction='sum')
"""


def _split(text):
    return text.strip().replace("\n", "; ").split("; ")


def _grow(x):
    size = x.numel()
    x.resize_(size + 9)[size:] = 1


def _reloaded(x):
    torch.save(x.detach(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def _gradients(leaves, tensors):
    roots = [x.float().mul(n % 3 - 0.5).sum() for n, x in enumerate(tensors) if x.requires_grad]
    wanted = [x for x in leaves if x.requires_grad]
    try:
        return [x.cpu() for x in torch.autograd.grad(roots, wanted, materialize_grads=True)] if roots else None
    except RuntimeError as error:
        if "modified by an inplace" not in str(error):
            raise
        return "a saved tensor has changed"


@dataclass
class Program:
    seed: int
    inputs: list  # for each a shape, a dtype, a memory format and whether it needs a gradient
    lines: list
    shift: int = 0

    def shifted(self, shift):
        """The program at other sizes, offsets and numbers, or None if it is not valid or not exact there."""
        choose = random.Random(self.seed)
        growth = [choose.choice([0, shift, shift, 2 * shift, shift * shift % 3]) for _ in range(4)]
        inputs = [
            ([n + more * (n > 1) for n, more in zip(shape, growth[-len(shape) :])], *rest)
            for shape, *rest in self.inputs
        ]
        other = replace(self, inputs=inputs, shift=shift)
        return other if _tensors(other) else None

    def source(self):
        names = [f"t{n}" for n in range(len(self.inputs))]
        made = [line.partition(" = ")[0] for line in self.lines if line.partition(" = ")[0].isidentifier()]
        body = "\n".join([*self.lines, f"return {', '.join(names + made)},"]).replace("\n", "\n    ")
        return f"def program(log, s, {', '.join(names)}):\n    {body}\n"

    def function(self):
        names = {"torch": torch, "F": F, "LAST": torch.channels_last, "checkpoint": checkpoint, "grow": _grow}
        names |= {"ERRORS": (IndexError, RuntimeError), "deepcopy": copy.deepcopy, "reloaded": _reloaded}
        exec(compile(self.source(), f"<program {self.seed}>", "exec"), names | {"__name__": __name__}, names)
        return names["program"]

    def call(self, function, device):
        """The leaves, every tensor of the program, and what it has logged."""
        generator, leaves, log = torch.Generator().manual_seed(self.seed), [], []
        for shape, dtype, memory_format, needs_gradient in self.inputs:
            x = torch.randint(-3, 4, shape, generator=generator).to(dtype, memory_format=memory_format)
            leaves.append(x.to(device).requires_grad_(needs_gradient))
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return leaves, function(log, self.shift, *(x.clone() if x.requires_grad else x for x in leaves)), log

    def run(self, function, device):
        """All that can be observed: values, strides, shared storages, errors and gradients."""
        leaves, tensors, log = self.call(function, device)
        storages = [x.untyped_storage() for x in tensors]
        return {
            "values": [x.detach().cpu() for x in tensors],
            "strides": [[s for s, n in zip(x.stride(), x.shape) if n > 1 and x.numel()] for x in tensors],
            "storages": [[other is storage for other in storages].index(True) for storage in storages],
            "log": log,
            "gradients": _gradients(leaves, tensors),
        }

    def __str__(self):
        return f"seed {self.seed}, shift {self.shift}, inputs {self.inputs}\n{self.source()}"


def _repeats_elements(x):
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return len(places.unique()) < x.numel()


def _is_exact(x, most):
    x = x.detach().double()
    return 0 < x.numel() <= most and x.ndim <= 5 and bool(((x.abs() <= 64) & (x * 4 == (x * 4).round())).all())


def _statement(choose, tensors, is_eager):
    """A line that may or may not be valid, or None."""
    kinds = [VIEWS, FORMATS, PURE, WRITES] + [EAGER, FAILING] * is_eager
    (kind,) = choose.choices(kinds, [4, 2, 5, 6, 1, 1][: len(kinds)])
    text, first, second = choose.choice(_split(kind)), *(choose.randrange(len(tensors)) for _ in range(2))
    x, y = tensors[first], tensors[second]
    d, e = (choose.randrange(max(x.ndim, 1)) for _ in range(2))
    n = x.shape[d] if x.ndim else 1
    names = {"x": f"t{first}", "y": f"t{second}", "d": d, "e": e, "n": f"t{first}.shape[{d}]" if x.ndim else 1}
    names["k"] = f"(({choose.randrange(n)} + s) % {names['n']})"
    names |= {"c": f"({choose.choice([2, -1, 0, 3, 0.5])} + s)", "order": choose.sample(range(x.ndim), x.ndim)}
    names["i"] = f"torch.tensor({[choose.randrange(n) for _ in range(2)]}, device=t0.device)"
    if kind in (WRITES, EAGER):  # the order in which overlapping elements are written is not defined
        if _repeats_elements(x) or ("[x, y]" in text and _repeats_elements(y)):
            return None
        if x.untyped_storage() is y.untyped_storage():
            names["y"] += ".clone()"
    line = re.sub(r"(?<![\w.])(\w+)\b(?![=(])", lambda word: str(names.get(word[1], word[1])), text)
    if kind is FAILING:
        what = "isinstance(error, IndexError), isinstance(error, NotImplementedError)"
        return f"try:\n    log.append(({line}).tolist())\nexcept ERRORS as error:\n    log.append(({what}))"
    return line if kind in (WRITES, EAGER) else f"t{len(tensors)} = {line}"


def _tensors(program):
    """The program's tensors on the CPU, or None if it is not valid or not exact."""
    try:
        leaves, tensors, log = program.call(program.function(), "cpu")
        _gradients(leaves, tensors)
    except (IndexError, RuntimeError, TypeError, ValueError):
        return None
    most = 20_000 if program.shift else 400
    return tensors if all(_is_exact(x, most) for x in tensors) and (False, True) not in log else None


def random_program(seed, is_eager):
    choose = random.Random(seed)
    shape, has_gradients = [choose.randint(1, 4) for _ in range(choose.choice([1, 2, 2, 3, 4, 4]))], seed % 2 == 1
    program = Program(seed, [], [])
    for _ in range(3):
        own, dtype = shape[choose.choice([0, 0, 1]) :], choose.choice(DTYPES)
        memory_format = torch.channels_last if len(own) == 4 and choose.random() < 0.6 else torch.contiguous_format
        program.inputs.append((own, dtype, memory_format, has_gradients and dtype.is_floating_point))
    tensors, length = _tensors(program), choose.randint(4, 16)
    while len(program.lines) < length:
        if line := _statement(choose, tensors, is_eager):
            longer = Program(seed, program.inputs, [*program.lines, line])
            if found := _tensors(longer):
                program, tensors = longer, found
    return program


def shrunk(program, fails):
    """A program with as few of the lines as will do for it to fail."""
    for position in reversed(range(len(program.lines))):
        shorter = replace(program, lines=program.lines[:position] + program.lines[position + 1 :])
        with contextlib.suppress(NameError):
            if _tensors(shorter) and fails(shorter):
                program = shorter
    return program

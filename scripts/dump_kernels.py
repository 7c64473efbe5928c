"""Writes the launch lists and kernel sources of a set of models, for several targets. It needs no device.

`python scripts/dump_kernels.py DIR [--only REGEX]` writes MODEL.TARGET.launches and MODEL.TARGET.cl, which depend on
nothing but this checkout. `diff_kernels.py` compares them between commits.
"""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TypeAlias

# The symcl beside this script, with none of the user's flags.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
os.environ.update(SYMCL_FLAGS="floatX=float32,device=numpy", SYMCLRC=os.devnull)

import numpy as np

import symcl
import symcl.tensor as T
from symcl.codegen.emit.kernel import program_source
from symcl.graph.core import Apply, Constant, SharedVariable, Variable
from symcl.graph.interpreter.evaluation import evaluate_node
from symcl.graph.ops.contractions import Contraction, Convolution
from symcl.graph.ops.control import Loop
from symcl.graph.shapes.integers import Shape, symbol_of
from symcl.graph.traversal import leaves, toposort
from symcl.linker.planning.plan_spec import GeneratedCode, Output
from symcl.opt import passes
from symcl.opt.host_values import bucketed
from symcl.opt.partition import Stage, split_into_stages
from symcl.opt.request import Request, Rows
from symcl.opt.simplify import simplify
from symcl.opt.specialise import specialise
from symcl.opt.target import Target
from symcl.tensor.nnet.bn import batch_normalization_train
from symcl.tensor.shared_randomstreams import RandomStreams
from symcl.tensor.signal.pool import pool_2d

_NVIDIA = Target(max_group_size=1024, local_memory=49152, max_argument_bytes=4352, max_allocation=20 * 2**30)
TARGETS = {
    "cpu": Target(is_cpu=True, compute_units=8, max_group_size=4096, local_memory=2**20, vector_bytes=64),
    "gpu": Target(compute_units=40, local_memory=65536),
    "mma": replace(_NVIDIA, compute_units=108, nvidia_capability=(8, 0), matrix_atom="mma"),
    "wgmma": replace(_NVIDIA, compute_units=132, nvidia_capability=(9, 0), matrix_atom="wgmma"),
    "narrow_cpu": Target(is_cpu=True, compute_units=2, max_group_size=4096, local_memory=2**19, vector_bytes=32),
    "small": Target(compute_units=2, max_group_size=64, local_memory=16384, float64=False),
    "emulation": Target(compute_units=4, max_group_size=512, local_memory=2**18, matrix_atom="emulation"),
}
# Code generation asks its device only how to divide the kernels among programs, which the dump leaves out.


class Inputs:
    """The inputs of one model. Calling it makes one, of the given shape; an extent may be a name in `CHANGING`."""

    def __init__(self) -> None:
        self.shapes: dict[Variable, Shape] = {}

    def __call__(self, *shape: int | str, dtype: str = "float32") -> Variable:
        variable = T.TensorType(dtype, (False,) * len(shape))()
        self.shapes[variable] = tuple(bucketed(n, CHANGING[n]) if isinstance(n, str) else n for n in shape)
        return variable


CHANGING = {"batch": 48, "length": 3000}  # symbolic extents, with their values at the call that asks for the plan
Outputs: TypeAlias = list[Variable]


def with_gradients(y: Variable, *wrt: Variable) -> Outputs:
    """A value, and the gradients of its sum of squares."""
    return [y, *symcl.grad((y * y).sum(), list(wrt))]


def replacing(old: Variable, new: Variable) -> Variable:
    """The new value of an input, which is donated to it as a shared variable is to its update."""
    new.tag.replaces = old
    return new


def descent(loss: Variable, weights: Sequence[Variable], rate: Variable) -> Outputs:
    """The loss, and the weights after a step of gradient descent."""
    gradients = symcl.grad(loss, list(weights))
    return [loss, *(replacing(w, w - rate * gradient) for w, gradient in zip(weights, gradients))]


def normalised(new: Inputs, x: Variable, channels: int, weights: list[Variable]) -> Variable:
    """Batch normalisation, whose parameters are added to the weights."""
    weights += [new(channels), new(channels)]
    return batch_normalization_train(x, *weights[-2:], "spatial")[0]


def residual_block(new: Inputs, channels: int = 64, dtype: str = "float32") -> Outputs:
    """The training step of two 3x3 convolutions with batch normalisation and a shortcut."""
    x, weights = new(32, channels, 28, 28, dtype=dtype), [new(channels, channels, 3, 3) for _ in range(2)]
    y = x
    for filters, shortcut in zip(weights[:2], (0, x)):
        y = T.nnet.conv2d(y.astype(dtype), filters.astype(dtype), border_mode="half").astype("float32")
        y = T.nnet.relu(normalised(new, y, channels, weights) + shortcut)
    return descent(T.sqr(y.mean((2, 3))).mean(), weights, new())


def downsampling(new: Inputs) -> Outputs:
    """The training step of a strided stem, pooling, and depthwise, strided and pointwise convolutions."""
    weights = [new(32, 3, 7, 7), new(32, 1, 3, 3), new(64, 32, 3, 3), new(24, 64, 1, 1)]
    y = T.nnet.conv2d(new(32, 3, 128, 128), weights[0], border_mode=3, subsample=(2, 2))
    y = pool_2d(T.nnet.relu(normalised(new, y, 32, weights)), (3, 3), True, (2, 2), (1, 1))
    y = T.nnet.relu(normalised(new, T.nnet.conv2d(y, weights[1], border_mode=1, num_groups=32), 32, weights))
    y = T.nnet.conv2d(T.tanh(T.nnet.conv2d(y, weights[2], border_mode=1, subsample=(2, 2))), weights[3])
    return descent(T.sqr(pool_2d(y, (2, 2), True, mode="average_exc_pad")).mean(), weights, new())


def ragged_convolutions(new: Inputs) -> Outputs:
    """Grouped, dilated and one-dimensional convolutions of odd sizes."""
    x, grouped, dilated, line, taps = new(3, 6, 17, 13), new(10, 3, 3, 2), new(5, 6, 3, 3), new(4, 5, 99), new(7, 5, 4)
    return [
        *with_gradients(T.nnet.conv2d(x, grouped, border_mode=1, subsample=(2, 2), num_groups=2), x, grouped),
        *with_gradients(T.nnet.conv2d(x, dilated, border_mode="full", filter_dilation=(2, 1)), x, dilated),
        T.nnet.conv1d(line, taps),
    ]


def transformer(new: Inputs) -> Outputs:
    """The training step of an embedding, one layer and a cross-entropy."""
    batch, length, width, heads, words = 8, 256, 256, 4, 5003
    weights = [new(words, width), new(width, 3 * width), new(width, 1024), new(1024), new(1024, width)]
    table, mixing, up, bias, down = weights
    weights += [new(width), new(width)]
    x = table[new(batch, length, dtype="int64")]
    mixed = T.nnet.layer_norm(x, *weights[-2:]) @ mixing
    parts = mixed.reshape((batch, length, 3, heads, width // heads)).dimshuffle(2, 0, 3, 1, 4)
    x += T.nnet.attention(parts[0], parts[1], parts[2], causal=True).dimshuffle(0, 2, 1, 3).reshape(x.shape)
    x += T.nnet.gelu(x @ up + bias) @ down
    probabilities = T.nnet.softmax(x.reshape((-1, width)) @ table.T)
    loss = T.nnet.categorical_crossentropy(probabilities, new(batch * length, dtype="int32")).mean()
    return descent(loss, weights, new())


def matmuls(new: Inputs, dtype: str = "float32") -> Outputs:
    """Large matmuls in each layout, ragged and batched ones, and one with a long K."""
    array = partial(new, dtype=dtype)
    return [
        T.nnet.relu(array(4096, 1024) @ array(1024, 4096) + array(4096)),
        array(2048, 512) @ array(1024, 512).T,
        array(2048, 2048).T @ array(2048, 2048),
        array(333, 515).T @ array(129, 333).T,
        array(24, 128, 64) @ array(24, 64, 128),
        T.tanh(array(64, 65536) @ array(65536, 64)),
    ]


def thin_matmuls(new: Inputs) -> Outputs:
    """Matmuls with a small M, N or K, or of integers."""
    outputs = [new(rows, 1024) @ new(1024, 4096) for rows in (1, 4)] + [new(8, 1024) @ new(4099, 1024).T]
    outputs += [T.dot(new(2048, 512), new(512)), new(5000, 300) @ new(300, 3), new(3, 9001) @ new(9001, 5)]
    return [*outputs, new(500, 3) @ new(3, 700), new(40, 50, dtype="int32") @ new(50, 60, dtype="int32")]


def perceptron(new: Inputs, batch: int | str = 32) -> Outputs:
    """The training step of two small layers, whose kernels share launches on a GPU."""
    weights = [new(784, 100), new(100), new(100, 10), new(10)]
    y = T.nnet.softmax(T.tanh(new(batch, 784) @ weights[0] + weights[1]) @ weights[2] + weights[3])
    return descent(T.nnet.categorical_crossentropy(y, new(batch, dtype="int64")).mean(), weights, new())


def reductions(new: Inputs) -> Outputs:
    """Reductions of rows, columns and whole arrays, from tiny to huge."""
    outputs = []
    for shape in [(5, 3), (4096, 67), (512, 1024), (3, 300001), (100003, 12)]:
        outputs += [new(*shape).sum(), new(*shape).max(0), new(*shape).argmax(1), new(*shape).var(0)]
        outputs += [T.nnet.softmax(new(*shape))]
    x, half = new(64, 50000), new(300, 4096, dtype="float16")
    outputs += [*with_gradients(T.nnet.logsoftmax(x), x), half.var(1), T.nnet.softmax(new(2000, 256), axis=0)]
    outputs += [new(2**16, 2**15 + 1, dtype="int8").sum(), new(16, 30, 49).mean((0, 2)), new(9000, 64).argmin(0)]
    return [*outputs, (new(70, 900) > 0).any(1), new(70, 90, dtype="float64").prod(1), new(0, 5).sum(0)]


def views(new: Inputs) -> Outputs:
    """Maps over transposes, slices, joins and padding."""
    x, rows = new(130, 270), [new(count, 8) for count in range(1, 12)]
    outputs = [new(2048, 1024).T * 2, new(512, 512, 3, 3).dimshuffle(2, 3, 1, 0), x[::-2, 1:5], T.tanh(new(1003))]
    outputs += [T.inc_subtensor(x[1::3], 1), T.concatenate([x, x * x], 1), T.concatenate(rows), T.roll(x, 3, 1)]
    outputs += [T.pad(x, [(1, 2), (3, 0)]), T.tile(rows[2], (2, 3)), T.repeat(x, 2, 0), T.tril(x), T.eye(9)]
    outputs += [new(3, 19, dtype="float16") * 2, new(50, 128) > 0, new(2**31 + 8, dtype="uint8") // 3]
    return [*outputs, new(64, 64, 28, 28).dimshuffle(0, 2, 3, 1) + new(64), x.T.reshape((90, 390)), x.shape[0] * 2]


def library_kernels(new: Inputs) -> Outputs:
    """Sorting, searching, running totals, gathers and scatters."""
    table, indices, short = new(1000, 64), new(5000, dtype="int64"), new(10, 7)
    outputs = [T.sort(new(4, 3001)), T.argsort(new(20, 9, dtype="int32"), 0), T.topk(new(8, 100), 5)]
    outputs += [T.extra_ops.searchsorted(new(1000), new(300), side=side) for side in ("left", "right")]
    outputs += [T.cumsum(new(2, 100000), 1), T.cumsum(new(3000, 512), 0), T.cumprod(short, 1), T.cumsum(indices)]
    outputs += [T.inc_subtensor(table[indices], new(5000, 64)), T.set_subtensor(table[indices], new(5000, 64))]
    outputs += [T.inc_subtensor(new(10)[new(200000, dtype="int32")], 1), table[:, new(7, dtype="int32")]]
    return [*outputs, *with_gradients(T.take_along_axis(short, new(10, 2, dtype="int64"), 1), short)]


def updates(new: Inputs) -> Outputs:
    """Updates in place: rows of a table, a step of descent on two look-ups, a cache, a ragged slice and momentum."""
    table, words, cache, ragged = new(2**20, 512), new(50000, 96), new(8, 4, 1024, 64), new(1000, 301)
    rows = T.inc_subtensor(table[new(4096, dtype="int64")], new(4096, 512))
    loss = (words[new(256, dtype="int32")] * words[new(256, dtype="int32")]).sum()
    written = T.set_subtensor(cache[:, :, new(dtype="int64")], new(8, 4, 64))
    outputs = [replacing(table, rows), *descent(loss, [words], new()), replacing(cache, written), written.sum(2)]
    weight, velocity = new(300, 77), new(300, 77)
    moved = 0.9 * velocity + new(300, 77)
    outputs += [replacing(velocity, moved), replacing(weight, weight - moved)]
    return [*outputs, replacing(ragged, T.set_subtensor(ragged[5:8, 1:], ragged[4:7, :-1] * 2))]


def draws(new: Inputs) -> Outputs:
    """Random numbers of several distributions."""
    stream = RandomStreams(1)
    outputs = [stream.uniform((1000, 33)), stream.normal((4096,)), stream.random_integers((100,), 0, 9)]
    outputs += [new(64, 128) * stream.binomial((64, 128), p=0.9, dtype="float32"), stream.permutation(n=100)]
    return [*outputs, stream.multinomial(pvals=new(16, 10)), stream.poisson((50,), new(50))]


def integers(new: Inputs) -> Outputs:
    """Integer and boolean arithmetic, and casts."""
    outputs = []
    for dtype in ("int8", "uint16", "int32", "int64", "uint64"):
        a, b = new(1024, dtype=dtype), new(1024, dtype=dtype)
        outputs += [a // b + a % b + a // 7, (a << b) ^ (b >> a) | ~b, T.switch(a < b, abs(a), a**b)]
    x = new(1024)
    return [*outputs, x.astype("int32"), T.isnan(x) | (x > 0), T.arange(5, 500, 3), T.iround(x)]


def special_functions(new: Inputs) -> Outputs:
    """Elementary and special functions in single and double precision."""
    unary = [T.exp, T.log, T.log1p, T.expm1, T.tanh, T.sin, T.cos, T.arctan, T.sqrt, T.erf, T.erfc, T.erfinv, T.erfcx]
    unary += [T.gammaln, T.psi, T.tri_gamma, T.i0, T.j1, T.round, T.nnet.sigmoid, T.nnet.softplus]
    outputs = []
    for dtype in ("float32", "float64"):
        x, y = new(4096, dtype=dtype), new(4096, dtype=dtype)
        outputs += [function(x) for function in unary] + [x**y, x % y, T.gammainc(x, y), T.arctan2(x, y)]
    return outputs


def recurrence(new: Inputs) -> Outputs:
    """A recurrent layer and its gradients: two loops, and the stages around them."""
    x, first, entering, weight = new(12, 16, 32), new(16, 128), new(32, 128), new(128, 128)
    history, _ = symcl.scan(lambda row, state: T.tanh(row @ entering + state @ weight), x, first)
    return with_gradients(history, entering, weight)


def changing_extents(new: Inputs) -> Outputs:
    """Each kind of kernel, with extents that are arguments."""
    x, images, filters = new("batch", "length"), new("batch", 16, 14, 14), new(32, 16, 3, 3)
    outputs = [T.nnet.softmax(x), x.var(0), x.sum(), x.T + 1, x[1:, ::2], T.sort(x), T.cumsum(x, 1), x @ x.T]
    outputs += [T.concatenate([x, x], 1), x.reshape((-1, 2)).max(1)]
    return outputs + with_gradients(T.nnet.conv2d(images, filters, border_mode=1), filters) + perceptron(new, "batch")


def corner_cases(new: Inputs) -> Outputs:
    """Shape arithmetic, empty arrays, a very long formula, many operands, and other rare forms."""
    x, chain, row = new("batch", "length"), new(999), new(1, 70)
    for step in range(120):
        chain = T.sin(chain) * (step + 2)
    rows, columns = x.shape[0], x.shape[1]
    outputs = [
        x[: rows // 2 + 1, columns % 7 :] * 2,
        T.zeros((T.maximum(rows, 50), 3)),
        T.stack([rows, -columns]) * new(),
    ]
    outputs += [chain, sum(new(300) for _ in range(140)), new(5, 3)[new(0, dtype="int64")], new(0, 4).T @ new(0, 6)]
    outputs += [*with_gradients(T.cumprod(row, 1), row), (new(9, 70) > 0).max(1), new(7) * T.constant(np.arange(7.0))]
    return [*outputs, T.set_subtensor(new(50, 8)[new(dtype="int32")], 1), T.tanh((new(256, 64) @ new(64, 512)).T)]


def ragged_winograd(new: Inputs) -> Outputs:
    """A convolution with an epilogue, whose images are no whole number of Winograd's tiles."""
    return [T.nnet.relu(T.nnet.conv2d(new(16, 32, 14, 15), new(40, 32, 3, 3), border_mode=1) + new(16, 40, 14, 15))]


@dataclass(frozen=True)
class Model:
    """A graph, with the flags and the targets that it is compiled for."""

    build: Callable[[Inputs], Outputs]
    targets: Sequence[str] = ("cpu", "gpu", "mma", "wgmma")
    precision: str = "float32"
    excluding: frozenset[str] = frozenset({"winograd"})


_PORTABLE, _ATOMS = ("cpu", "gpu"), ("mma", "wgmma")  # matrix instructions change only stages that have matmuls
MODELS = {
    "residual": Model(residual_block),
    "residual_tf32": Model(residual_block, _ATOMS, "tf32"),
    "residual_bfloat16": Model(residual_block, _ATOMS, "bfloat16"),
    "residual_float16": Model(partial(residual_block, dtype="float16"), _ATOMS),
    "residual_winograd": Model(partial(residual_block, channels=128), (*_PORTABLE, "wgmma"), excluding=frozenset()),
    "downsampling": Model(downsampling, (*_PORTABLE, "wgmma")),
    "ragged_convolutions": Model(ragged_convolutions),
    "transformer": Model(transformer),
    "transformer_tf32": Model(transformer, ("wgmma",), "tf32"),
    "matmuls": Model(matmuls, tuple(TARGETS)),
    "matmuls_tf32": Model(matmuls, (*_ATOMS, "emulation"), "tf32"),
    "matmuls_bfloat16": Model(matmuls, (*_ATOMS, "emulation"), "bfloat16"),
    "ragged_bfloat16": Model(ragged_convolutions, _ATOMS, "bfloat16"),
    "matmuls_float16": Model(partial(matmuls, dtype="float16"), (*_PORTABLE, *_ATOMS, "emulation")),
    "matmuls_float64": Model(partial(matmuls, dtype="float64"), (*_PORTABLE, "wgmma")),
    "thin_matmuls": Model(thin_matmuls),
    "perceptron": Model(perceptron, (*_PORTABLE, *_ATOMS, "narrow_cpu", "small")),
    "reductions": Model(reductions, (*_PORTABLE, "wgmma")),
    "views": Model(views, (*_PORTABLE, "small")),
    "library_kernels": Model(library_kernels, _PORTABLE),
    "updates": Model(updates, (*_PORTABLE, "wgmma")),
    "draws": Model(draws, _PORTABLE),
    "integers": Model(integers, _PORTABLE),
    "special_functions": Model(special_functions, (*_PORTABLE, "narrow_cpu")),
    "recurrence": Model(recurrence, (*_PORTABLE, "wgmma")),
    "changing_extents": Model(changing_extents),
    "corner_cases": Model(corner_cases, ("cpu", "small")),
    "ragged_winograd": Model(ragged_winograd, _PORTABLE, excluding=frozenset()),
    "perceptron_unfused": Model(perceptron, _PORTABLE, excluding=frozenset({"fusion", "epilogue_fusion", "layout"})),
}


def _loop_body(node: Apply, shapes: Mapping[Variable, Shape]) -> tuple[Stage, list[Shape], Rows]:
    """The stage that a loop replays, as `LoopRunner` makes it."""
    op = node.op
    assert isinstance(op, Loop)
    sequences, states, fixed = op.split_inputs([shapes[x] for x in node.inputs[1:]])
    replaced = range(op.sequences, op.sequences + op.states)
    rows = Rows(range(op.sequences), range(op.states, op.states + op.collected), replaced)
    stage = Stage(op.body.nodes, list(op.body.inputs), list(op.body.outputs), set())
    return stage, [shape[1:] for shape in sequences] + states + fixed, rows


@cache
def requests(model: Model) -> list[tuple[Stage, Request, Rows | None]]:
    """Each stage of the simplified model, with what a call would tell it of its inputs."""
    new = Inputs()
    built = model.build(new)
    outputs = simplify(built, model.excluding)
    replaced = {y: x.tag.replaces for x, y in zip(built, outputs) if hasattr(x.tag, "replaces")}
    values = {x: np.asarray(x.get_value()) for x in leaves(outputs) if isinstance(x, SharedVariable)}
    parts = split_into_stages([*new.shapes, *values], outputs)
    if len(parts) > 1:  # the interpreter finds the shapes and integers that pass between stages
        values |= {x: np.zeros(shape, x.dtype) for x, shape in new.shapes.items()}
        for node in toposort(outputs):
            values |= {x: x.data for x in node.inputs if isinstance(x, Constant)}
            values.update(zip(node.outputs, evaluate_node(node, [values[x] for x in node.inputs])))
    shapes = {x: value.shape for x, value in values.items()} | new.shapes
    symbols = {symbol_of(bucketed(name, value)): value for name, value in CHANGING.items()}
    found = []
    for part in parts:
        is_stage = isinstance(part, Stage)
        stage, given, rows = (part, [shapes[x] for x in part.inputs], None) if is_stage else _loop_body(part, shapes)
        integers = {x: int(values[x]) for x in stage.inputs if x in stage.needed_on_host}
        arguments = [x for x in stage.inputs if x in new.shapes]
        by_value = {*integers, *(x for x in arguments if x.ndim == 0)}
        donated = {n: stage.inputs.index(replaced[y]) for n, y in enumerate(stage.outputs) if y in replaced}
        donated = dict(enumerate(rows.states)) if rows else donated
        found.append((stage, Request(given, symbols, integers, {}, by_value, arguments, donated), rows))
    return found


def generated_stages(model: Model, target: Target) -> Iterator[GeneratedCode]:
    """The code of each stage's plan, as `CompileState.new_plan` makes it when nothing has been tuned."""
    for stage, request, rows in requests(model):
        has_matmuls = any(isinstance(node.op, Contraction | Convolution) for node in stage.nodes)
        own = replace(target, matmul_precision=model.precision) if has_matmuls else replace(target, matrix_atom="")
        yield GeneratedCode(specialise(stage, request, own, model.excluding, rows))


def launch_list(generated: GeneratedCode) -> Iterator[str]:
    """The lines that describe a plan: its launches, then its outputs, buffers, checks and guards."""
    plan = generated.spec
    slots = {slot: f"temporary{slot}" for buffer in plan.scratch for slot in buffer}
    slots |= {n: f"{'value' if x.by_value else 'input'}{n}" for n, x in enumerate(plan.inputs)}
    slots |= {len(plan.inputs) + n: f"result{n}" for n in range(len(plan.results))}
    slots |= {slot: f"constant{slot}" for slot in plan.constants}
    slots |= {slot: f"{dtype}({integer})" for slot, (integer, dtype) in plan.integers.items()}
    slots |= {slot: f"{dtype}(row)" for slot, dtype in plan.rows.items()} | {plan.status: "status"}
    for number, launch in enumerate(plan.launches):
        sizes = f"global={launch.work_groups * launch.group_size} local={launch.group_size}"
        notes = [*plan.programs[launch.program][1], *["once"] * (number < plan.once)]
        yield f"launch {launch.name} {sizes} ({', '.join(slots[n] for n in launch.arguments)}) {' '.join(notes)}"
    for output, shape in plan.outputs:
        place = f"{slots[output.slot]} {output.dtype}" if isinstance(output, Output) else "on the host"
        yield f"output {place} [{', '.join(map(str, shape))}]"
    yield from (f"result{n} bytes={size}" for n, size in enumerate(plan.results))
    tensors = {slot: x for x, slot in generated.slots.items()}
    for buffer in plan.scratch:
        yield "buffer " + ", ".join(f"{slots[n]} bytes={tensors[n].nbytes} end={end}" for n, end in buffer.items())
    yield from (f"{slots[slot]} {x.dtype} {x.tolist()}" for slot, x in plan.constants.items())
    yield from (f"check axis={x.axis} extent={x.extent} indices={x.indices}" for x in plan.checks)
    yield from (f"guard {left} {test} 0" for left, test in plan.guards)


def dump(folder: Path, only: str = "") -> int:
    """Write the files of each pair whose MODEL/TARGET the pattern finds. Returns the number of pairs."""
    folder.mkdir(parents=True, exist_ok=True)
    pairs = [(name, t) for name, model in MODELS.items() for t in model.targets if re.search(only, f"{name}/{t}")]
    for name, target in pairs:
        stages = list(generated_stages(MODELS[name], TARGETS[target]))
        lines = [
            line for number, generated in enumerate(stages) for line in (f"stage {number}", *launch_list(generated))
        ]
        (folder / f"{name}.{target}.launches").write_text("\n".join(lines) + "\n", encoding="utf-8")
        # One program in launch order: the real division depends on the machine's cores and the kernels' lengths.
        source = program_source([kernel for generated in stages for kernel in generated.kernels], stages[0].setting)
        (folder / f"{name}.{target}.cl").write_text(source, encoding="utf-8")
    return len(pairs)


def main() -> None:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--only", default="", metavar="REGEX", help="the pairs to dump, by a search in MODEL/TARGET")
    arguments = parser.parse_args()
    passes.verifying = True
    if not dump(arguments.folder, arguments.only):
        parser.error(f"no MODEL/TARGET matches {arguments.only!r}")


if __name__ == "__main__":
    main()

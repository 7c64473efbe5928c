"""Binds a stage to shapes, and takes it through lowering, layout and fusion."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from symcl.graph.analysis.needs import value_ancestors
from symcl.graph.core import Apply, Array, Constant, Variable
from symcl.graph.ops.contractions import Contraction
from symcl.graph.shapes.integers import Expression, Integer, Shape, Symbol, product, unknown
from symcl.opt.host_values import HostExpression
from symcl.opt.ir.tensors import Map, Setting, Source, Tensor
from symcl.opt.ir.values import IndexCheck
from symcl.opt.lowering import Lowering
from symcl.opt.lowering.context import define, read
from symcl.opt.partition import Stage, shape_operands
from symcl.opt.scheduling.fusion import fuse
from symcl.opt.scheduling.groups import Group
from symcl.opt.scheduling.layout import choose_layouts
from symcl.opt.target import Target

ROW = unknown("loop_row", 0, 2**62)  # the row of its sequences and histories that a loop's body is working on
_FEW_USES = 4  # of an input by products; more suggest a loop that is written out


@dataclass
class Request:
    """What is known of a stage's inputs at a call."""

    shapes: list[Shape]
    symbols: dict[Symbol, int]  # the value of each changing size at this call
    integers: Mapping[Variable, Integer]  # integer scalars that the host holds
    host_values: Mapping[Variable, Array]  # other inputs that decide shapes
    by_value: Collection[Variable]
    arguments: Collection[Variable]  # the inputs that the function's caller gave


@dataclass(frozen=True)
class Rows:
    """For the body of a loop: the inputs and outputs that are rows of larger arrays, by position."""

    inputs: range
    outputs: range
    states: range  # the inputs that each step replaces


@dataclass
class Specialisation:
    """A stage, ready for code generation. It is valid for the calls under which its guards hold."""

    setting: Setting
    sources: list[Source]
    outputs: list[tuple[Tensor | HostExpression, Shape]]  # a Recipe is for what the host works out itself
    launches: list[list[Group]]
    checks: list[IndexCheck]
    guards: list[tuple[Expression, str]]
    derived: list[tuple[Symbol, HostExpression]] = field(default_factory=list)
    demoted: Apply | None = None
    variables: Mapping[Variable, Tensor] = field(default_factory=dict)  # what each was lowered to
    symbols: Mapping[Symbol, int] = field(default_factory=dict)  # their values at the call that asked for the plan


def specialise(
    stage: Stage, request: Request, target: Target, excluding: frozenset[str], rows: Rows | None = None
) -> Specialisation:
    """Raises the error of the first node that the shapes do not fit."""
    lowering = Lowering(target, excluding, request.host_values)
    lowering.shape_env.values.update(request.symbols)
    lowering.host.from_arguments.update(request.arguments)
    for variable, integer in request.integers.items():
        lowering.host.set_integer(variable, integer)
    sources = []
    for position, (variable, shape) in enumerate(zip(stage.inputs, request.shapes, strict=True)):
        source = Source(shape, lowering.dtype(variable.dtype), by_value=variable in request.by_value)
        if rows and position in rows.inputs:
            source.offset = ROW * source.size
        sources.append(source)
        lowering.tensors[variable] = source
    lowering.states = [sources[position] for position in rows.states] if rows else []
    changing = [*(sources[position] for position in rows.inputs), *lowering.states] if rows else None
    uses = Counter(x for node in stage.nodes if isinstance(node.op, Contraction) for x in node.inputs)
    lowering.much_used.update(source for x, source in zip(stage.inputs, sources, strict=True) if uses[x] > _FEW_USES)
    lowering.much_used.update(set(sources).difference(changing) if changing is not None else ())
    operands = [x for node in stage.nodes for x in shape_operands(node)]
    needed = {x.owner for x in value_ancestors([*stage.outputs, *operands], stage.inputs)}
    for node in stage.nodes:
        lowering.add(node, node in needed)
    lowering.tensors.update({x: lowering.constant(x.data) for x in stage.outputs if isinstance(x, Constant)})

    host = lowering.host
    on_host = [not rows and x in host.computable and x not in host.from_arguments for x in stage.outputs]
    wanted = [lowering.tensors[x] for x, flag in zip(stage.outputs, on_host, strict=True) if not flag]
    copies = [_row_major(tensor) for tensor in wanted]
    holders = iter(choose_layouts(copies, list(lowering.checks.values()), lowering.setting, distinct=rows is not None))
    outputs: list[tuple[Tensor | HostExpression, Shape]] = []
    for position, (variable, flag) in enumerate(zip(stage.outputs, on_host, strict=True)):
        shape = lowering.tensors[variable].shape
        holder = host.recipe(variable) if flag else next(holders)
        if rows and position in rows.outputs and isinstance(holder, Tensor):
            holder.offset = ROW * product(shape)
        outputs.append((holder, shape))
    results = [holder for holder, _ in outputs if isinstance(holder, Tensor)]
    launches = fuse(results, list(lowering.checks.values()), lowering.setting, changing)
    guards = list(lowering.shape_env.guards)
    found = host.derived, lowering.demoted, lowering.tensors, lowering.shape_env.values
    return Specialisation(lowering.setting, sources, outputs, launches, list(lowering.checks), guards, *found)


def _row_major(tensor: Tensor) -> Map:
    return define(tensor.shape, lambda *i: read(tensor, i), order=tuple(range(len(tensor.shape))), node=tensor.node)

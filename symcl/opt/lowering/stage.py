"""The lowering of a whole stage."""

from collections import Counter
from typing import NamedTuple

from symcl.graph.analysis.dependencies import value_ancestors
from symcl.graph.core import Constant, Variable
from symcl.graph.ops.contractions import Contraction
from symcl.opt.ir.tensors import Map, Source, Tensor
from symcl.opt.lowering.context import Lowering, define, read
from symcl.opt.lowering.updates import donated_chains, last_readers
from symcl.opt.partition import Stage, shape_operands
from symcl.opt.request import ROW, Request, Rows
from symcl.opt.target import Target

_FEW_USES = 4  # of an input by matmuls; more suggest an unrolled loop


class LoweredStage(NamedTuple):
    """A stage in the loop IR."""

    lowering: Lowering
    sources: list[Source]  # one for each input
    copies: dict[int, Map]  # by position, a row-major copy of each output that the host does not work out itself
    changing: list[Source] | None  # in a loop's body, the inputs that differ from step to step


def lower_stage(
    stage: Stage, request: Request, target: Target, excluding: frozenset[str], rows: Rows | None
) -> LoweredStage:
    """The stage with its shapes bound. Raises the error of the first node that they do not fit."""
    lowering = Lowering(target, excluding, request.host_values)
    host = lowering.host
    lowering.shape_env.values.update(request.symbols)
    host.from_arguments.update(request.arguments)
    for variable, integer in request.integers.items():
        host.set_integer(variable, integer)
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
    lowering.donated_chains, lowering.last_readers = donated_chains(stage, request.donated), last_readers(stage)
    operands = [x for node in stage.nodes for x in shape_operands(node)]
    needed = {x.owner for x in value_ancestors([*stage.outputs, *operands], stage.inputs)}
    for node in stage.nodes:
        lowering.add(node, node in needed)
    lowering.tensors.update({x: lowering.constant(x.data) for x in stage.outputs if isinstance(x, Constant)})

    def is_on_host(x: Variable) -> bool:
        return not rows and x in host.computable and x not in host.from_arguments

    copies = {n: _row_major(lowering.tensors[x]) for n, x in enumerate(stage.outputs) if not is_on_host(x)}
    return LoweredStage(lowering, sources, copies, changing)


def _row_major(tensor: Tensor) -> Map:
    return define(tensor.shape, lambda *i: read(tensor, i), order=tuple(range(len(tensor.shape))), node=tensor.node)

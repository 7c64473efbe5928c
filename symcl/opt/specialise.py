"""Specialisation: binds a stage to shapes, and takes it through the passes that run once for each plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from symcl.graph.core import Apply, Variable
from symcl.graph.shapes.integers import Expression, Shape, Symbol
from symcl.opt import passes
from symcl.opt.host_values import HostExpression
from symcl.opt.ir.tensors import Setting, Source, Tensor
from symcl.opt.ir.values import IndexCheck
from symcl.opt.partition import Stage
from symcl.opt.request import ROW, Request, Rows
from symcl.opt.scheduling.groups import Group
from symcl.opt.scheduling.state import StageIR
from symcl.opt.target import Target


@dataclass
class Specialisation:
    """A stage that is ready for code generation. It is valid for the calls under which its guards hold."""

    setting: Setting
    sources: list[Source]
    outputs: list[tuple[Tensor | HostExpression, Shape]]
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
    """The stage's launches for one request. Raises the error of the first node that the shapes do not fit."""
    lowering, sources, copies, changing = passes.LOWERING.run(stage, request, target, excluding, rows)
    donated = {n: sources[request.donated[output]] for n, output in enumerate(copies) if output in request.donated}
    ir = StageIR(lowering.setting, list(copies.values()), list(lowering.checks.values()), changing, donated)
    if passes.verifying:
        passes.LOWERING.verify(ir)
    for each in passes.PIPELINE:
        if isinstance(each, passes.SchedulingPass) and excluding.isdisjoint(each.skipped_without):
            each.run(ir)
            if passes.verifying:
                each.verify(ir)
    holders = {position: result.storage for position, result in zip(copies, ir.results, strict=True)}
    histories = {holders[position] for position in rows.outputs} if rows else set()
    for tensor in (*histories, *ir.groups) if histories else ():
        if tensor.storage in histories:
            tensor.offset = ROW * tensor.size
    host, shape_env = lowering.host, lowering.shape_env
    outputs = [(holders.get(n) or host.expression(x), lowering.tensors[x].shape) for n, x in enumerate(stage.outputs)]
    found = host.derived, lowering.demoted, lowering.tensors, shape_env.values
    return Specialisation(ir.setting, sources, outputs, ir.launches, list(lowering.checks), [*shape_env.guards], *found)

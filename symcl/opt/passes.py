"""The pass pipeline: every pass of the optimiser in order, and the names by which users turn them off."""

import logging
import re
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from types import UnionType
from typing import NamedTuple

from symcl.configuration import suggestion
from symcl.errors import ConfigError
from symcl.graph.analysis.verifier import verify_branches_closed, verify_graph, verify_rewrite
from symcl.graph.core import Apply, Constant, Variable
from symcl.graph.ops.collectives import Collective
from symcl.graph.ops.control import Control, IfElse, Loop, Subgraph
from symcl.graph.rewriting.branches import close_branches
from symcl.graph.rewriting.divisions import check_divisions
from symcl.graph.rewriting.engine import Rewriter, Rule, collector_paused
from symcl.graph.rewriting.stabilise import stabilise
from symcl.graph.traversal import replace, toposort
from symcl.opt.lowering.stage import LoweredStage, lower_stage
from symcl.opt.partition import Stage
from symcl.opt.request import Request, Rows
from symcl.opt.rewrites import arithmetic, collectives, folding, gemm, shapes, updates
from symcl.opt.rewrites.loops.accumulators import sink_accumulators
from symcl.opt.rewrites.loops.drivers import rewrite_loops, rewrite_loops_to_fixed_point
from symcl.opt.rewrites.loops.hoisting import hoist_invariants, hoist_sequence_work
from symcl.opt.rewrites.loops.matmuls import merge_matmuls
from symcl.opt.rewrites.loops.merging import merge_loops
from symcl.opt.rewrites.loops.pruning import drop_unused, keep_last_rows, shift_histories
from symcl.opt.rewrites.loops.reuse import reuse_forward_values
from symcl.opt.rewrites.loops.rotation import rotate_matmuls
from symcl.opt.rewrites.loops.splitting import split_loop
from symcl.opt.scheduling.fusion import fuse, fuse_reduction_epilogues
from symcl.opt.scheduling.inlining import inline
from symcl.opt.scheduling.layout import choose_layouts
from symcl.opt.scheduling.liveness import drop_dead_groups, hoist_invariant_groups
from symcl.opt.scheduling.ordering import order_launches
from symcl.opt.scheduling.rematerialisation import rematerialise
from symcl.opt.scheduling.state import StageIR
from symcl.opt.scheduling.verifier import verify_fused, verify_inlined, verify_launches, verify_layouts, verify_tensors
from symcl.opt.target import Target

_logger = logging.getLogger("symcl.passes")


verifying = False  # whether the verifier runs after every pass, as it does throughout the tests


class Pass(NamedTuple):
    """A graph pass: local rules, or a change to the whole graph. One without a name cannot be turned off."""

    name: str | None
    rules: Sequence[Rule] = ()
    transform: Callable[[list[Variable]], list[Variable]] | None = None


class GraphPhase(NamedTuple):
    """Graph passes that run together: their transforms in order, then all their rules in one sweep."""

    passes: Sequence[Pass]
    only_for: type | UnionType = object  # a graph without such an operation skips the phase
    is_repeatable: bool = True  # otherwise it goes into inner graphs itself, and is left out when they are simplified
    verify: Callable[[Sequence[Variable]], None] | None = None  # what holds from here on

    @property
    def names(self) -> list[str]:
        """The names of its passes."""
        return [each.name for each in self.passes if each.name]


class LoweringPass(NamedTuple):
    """The pass from the graph to the loop IR."""

    run: Callable[[Stage, Request, Target, frozenset[str], Rows | None], LoweredStage]
    verify: Callable[[StageIR], None]
    names: Sequence[str]  # of the choices within it that can be turned off


class SchedulingPass(NamedTuple):
    """A pass over the loop IR."""

    run: Callable[[StageIR], None]
    verify: Callable[[StageIR], None]
    names: Sequence[str] = ()  # of the choices within it that can be turned off
    skipped_without: Sequence[str] = ()


MERGE = Pass("merge")  # the engine's own work: equal constants and equal nodes become one
CONSTANT_FOLDING = Pass("constant_folding", [folding.fold_constants])
ALGEBRA = Pass(
    "algebra",
    [
        arithmetic.drop_identity,
        arithmetic.drop_neutral_operand,
        arithmetic.drop_double_negation,
        arithmetic.absorb_negation,
        arithmetic.drop_redundant_cast,
        arithmetic.expand_power,
        arithmetic.choose_known_branch,
        arithmetic.compute_before_broadcasting,
        shapes.compose_dimshuffles,
        shapes.compose_rebroadcasts,
        shapes.lift_extent,
        shapes.drop_idle_resize,
        shapes.drop_passed_check,
        shapes.drop_whole_slice,
    ],
)

INNER_GRAPHS = Pass(None)  # runs all the phases on the graphs inside loops and conditionals
CLEAN_UP = [INNER_GRAPHS, MERGE, CONSTANT_FOLDING, ALGEBRA]
LOWERING = LoweringPass(lower_stage, verify_tensors, ["convolution"])

_MERGE_LOOPS = Pass("loop_merge", transform=merge_loops)
_PRUNE_LOOPS = Pass("loop_prune", transform=partial(rewrite_loops_to_fixed_point, rewrite=drop_unused))
_KEEP_LAST_ROWS = Pass("loop_last_row", transform=partial(rewrite_loops, rewrite=keep_last_rows))

PIPELINE: list[GraphPhase | LoweringPass | SchedulingPass] = [
    # Once for each function.
    GraphPhase([Pass(None, transform=check_divisions)], is_repeatable=False),
    GraphPhase([Pass(None, [collectives.drop_without_peers])], only_for=Collective),
    # Before folding, or log(softmax(constant)) would be folded to -inf.
    GraphPhase([Pass("stabilise", [stabilise])]),
    GraphPhase([Pass(None, transform=close_branches)], only_for=IfElse | Control, verify=verify_branches_closed),
    GraphPhase(CLEAN_UP),
    GraphPhase(
        [
            _MERGE_LOOPS,
            Pass("loop_reuse", transform=reuse_forward_values),
            _MERGE_LOOPS,
            _PRUNE_LOOPS,
            _KEEP_LAST_ROWS,
            _PRUNE_LOOPS,
            Pass("loop_invariants", transform=partial(rewrite_loops, rewrite=hoist_invariants)),
            Pass("loop_split", transform=partial(rewrite_loops_to_fixed_point, rewrite=split_loop)),
            Pass("loop_sums", transform=partial(rewrite_loops, rewrite=sink_accumulators)),
            Pass("loop_sequences", transform=partial(rewrite_loops, rewrite=hoist_sequence_work)),
            Pass("loop_products", transform=partial(rewrite_loops_to_fixed_point, rewrite=merge_matmuls)),
            Pass("loop_rotation", transform=partial(rewrite_loops, rewrite=rotate_matmuls)),
            _PRUNE_LOOPS,
            _KEEP_LAST_ROWS,
            Pass("loop_history", transform=partial(rewrite_loops, rewrite=shift_histories)),
            _PRUNE_LOOPS,
            *CLEAN_UP,
        ],
        only_for=Loop,
    ),
    # These ask how often a value is used, which is known only after merging.
    GraphPhase(
        [
            *CLEAN_UP,
            Pass("algebra", [updates.scale_before_scattering, updates.add_in_place_of_zeros]),
            Pass("gemm", [gemm.sum_of_product, gemm.absorb_operand_transposes, gemm.absorb_result_transpose]),
        ]
    ),
    # The graph is then partitioned into stages. The rest runs once for each plan of a stage, with its shapes bound.
    LOWERING,
    SchedulingPass(choose_layouts, verify_layouts, ["layout"]),
    SchedulingPass(rematerialise, verify_layouts, skipped_without=["fusion"]),
    SchedulingPass(inline, verify_inlined, ["fusion"]),
    SchedulingPass(hoist_invariant_groups, verify_inlined, skipped_without=["loop_invariants"]),
    SchedulingPass(drop_dead_groups, verify_inlined),
    SchedulingPass(fuse, verify_fused, ["fusion", "epilogue_fusion"]),
    SchedulingPass(fuse_reduction_epilogues, verify_fused, skipped_without=["fusion", "epilogue_fusion"]),
    # This one fuses small maps horizontally. Code generation does the same for whole kernels, under the same name.
    SchedulingPass(order_launches, verify_launches, ["launch_packing"]),
]

NAMES = tuple(dict.fromkeys(name for each in PIPELINE for name in each.names))
ALL = frozenset(NAMES)


def excluded_passes(names: str | Iterable[str]) -> frozenset[str]:
    """The passes with these names, which a string separates by colons, commas or spaces."""
    chosen = [name for name in re.split(r"[:,\s]+", names) if name] if isinstance(names, str) else list(names)
    for name in chosen:
        if name not in ALL:
            guess = suggestion(str(name), NAMES)
            raise ConfigError(f"There is no pass named {name!r}.{guess} The passes are: {', '.join(NAMES)}.")
    return frozenset(chosen)


@collector_paused()
def simplify(outputs: list[Variable], excluding: frozenset[str], stop: Collection[Variable] = ()) -> list[Variable]:
    """Equivalent outputs of the same types, from every graph pass that is not excluded.

    The given graph is left as it is, and shares the nodes that need no change. Nothing looks behind `stop` variables.
    """
    stand_ins = {x: x.type(x.name) for x in stop if x.owner is not None or isinstance(x, Constant)}
    if not stand_ins:
        return _Simplifier(excluding).run(outputs)
    simplified = _Simplifier(excluding).run(replace(outputs, stand_ins))
    return replace(simplified, {new: old for old, new in stand_ins.items()})


class _Simplifier:
    """The driver of the graph phases, for a graph and each of its inner graphs."""

    def __init__(self, excluding: frozenset[str]) -> None:
        self._phases = [
            phase._replace(passes=[each for each in phase.passes if each.name not in excluding])
            for phase in PIPELINE
            if isinstance(phase, GraphPhase)
        ]
        self._simplified: dict[Subgraph, Subgraph] = {}

    def run(self, outputs: list[Variable], is_inner: bool = False) -> list[Variable]:
        """The simplified outputs."""
        kinds = {type(node.op) for node in toposort(outputs)}  # no phase brings in a kind that a later one waits for
        for phase in self._phases:
            is_idle = phase.only_for is not object and not any(issubclass(kind, phase.only_for) for kind in kinds)
            if is_idle or (is_inner and not phase.is_repeatable):
                continue
            before, start = outputs, time.perf_counter()
            outputs = self._run_phase(phase, outputs)
            if phase.names and _logger.isEnabledFor(logging.INFO):
                taken, counts = time.perf_counter() - start, (len(toposort(graph)) for graph in (before, outputs))
                names = ", ".join(dict.fromkeys(phase.names))
                _logger.info("%s: from %d to %d nodes in %.1f ms", names, *counts, taken * 1e3)
        return outputs

    def _run_phase(self, phase: GraphPhase, outputs: list[Variable]) -> list[Variable]:
        for each in phase.passes:
            if each.transform:
                outputs = _verified(outputs, each.transform(outputs))
        rules = [rule for each in phase.passes for rule in each.rules]
        if INNER_GRAPHS in phase.passes:
            rules.insert(0, Rule(self._simplify_inside, (Control,)))
        if rules:
            outputs = _verified(outputs, Rewriter(outputs, rules, merge=MERGE in phase.passes).run())
        if verifying and phase.verify:
            phase.verify(outputs)
        return outputs

    def _simplify_inside(self, node: Apply, graph: Rewriter) -> list[Variable] | None:
        op = node.op
        assert isinstance(op, Control)
        for inner in op.subgraphs:
            if inner not in self._simplified:
                result = Subgraph(inner.inputs, tuple(self.run(list(inner.outputs), is_inner=True)))
                result = inner if result.outputs == inner.outputs else result
                self._simplified[inner] = self._simplified[result] = result
        subgraphs = tuple(self._simplified[inner] for inner in op.subgraphs)
        if subgraphs == op.subgraphs:
            return None
        return Apply(op.with_subgraphs(subgraphs), node.inputs, [output.type() for output in node.outputs]).outputs


def _verified(before: list[Variable], after: list[Variable]) -> list[Variable]:
    if verifying and any(old is not new for old, new in zip(before, after, strict=True)):
        verify_graph(after)
        verify_rewrite(before, after)
    return after

"""The pass pipeline: every pass of the optimiser in order, and the names by which users turn them off."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import UnionType
from typing import NamedTuple

from symcl.configuration import suggestion
from symcl.errors import ConfigError
from symcl.graph.analysis.verifier import verify_branches_closed
from symcl.graph.core import Variable
from symcl.graph.ops.collectives import Collective
from symcl.graph.ops.control import Control, IfElse, Loop
from symcl.graph.rewriting.branches import close_branches
from symcl.graph.rewriting.divisions import check_divisions
from symcl.graph.rewriting.engine import Rule
from symcl.graph.rewriting.stabilise import stabilise
from symcl.opt.lowering.stage import LoweredStage, lower_stage
from symcl.opt.partition import Stage
from symcl.opt.request import Request, Rows
from symcl.opt.rewrites import arithmetic, collectives, folding, gemm, shapes, updates
from symcl.opt.rewrites.loops.accumulators import sink_accumulators
from symcl.opt.rewrites.loops.drivers import rewrite_loops, rewrite_loops_to_fixed_point
from symcl.opt.rewrites.loops.hoisting import hoist_invariants, hoist_sequence_work
from symcl.opt.rewrites.loops.matmuls import merge_matmuls
from symcl.opt.rewrites.loops.merging import merge_loops
from symcl.opt.rewrites.loops.pruning import drop_unused, keep_last_rows, shift_histories, start_from_last_row
from symcl.opt.rewrites.loops.reuse import reuse_forward_values
from symcl.opt.rewrites.loops.rotation import rotate_matmuls
from symcl.opt.rewrites.loops.splitting import split_loop
from symcl.opt.scheduling.checkpointing import checkpoint_activations
from symcl.opt.scheduling.donation import donate_inputs, order_for_donation
from symcl.opt.scheduling.fusion import fuse, fuse_reduction_epilogues
from symcl.opt.scheduling.inlining import inline
from symcl.opt.scheduling.layout import choose_layouts
from symcl.opt.scheduling.liveness import drop_dead_groups, hoist_invariant_groups
from symcl.opt.scheduling.ordering import order_launches
from symcl.opt.scheduling.overwriting import overwrite_bases
from symcl.opt.scheduling.rematerialisation import rematerialise
from symcl.opt.scheduling.state import StageIR
from symcl.opt.scheduling.verifier import verify_fused, verify_inlined, verify_launches, verify_layouts, verify_tensors
from symcl.opt.target import Target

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
        shapes.drop_noop_resize,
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
            Pass("loop_last_row", transform=partial(rewrite_loops, rewrite=start_from_last_row)),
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
            Pass("algebra", [updates.scale_before_scattering, updates.fold_add_into_update, updates.fold_scaled_add]),
            Pass("gemm", [gemm.recognise_matmul, gemm.absorb_operand_transposes, gemm.absorb_result_transpose]),
        ]
    ),
    # The graph is then partitioned into stages. The rest runs once for each plan of a stage, with its shapes bound.
    LOWERING,
    SchedulingPass(choose_layouts, verify_layouts, ["layout"]),
    SchedulingPass(rematerialise, verify_layouts, skipped_without=["fusion"]),
    SchedulingPass(inline, verify_inlined, ["fusion"]),
    SchedulingPass(drop_dead_groups, verify_inlined),
    SchedulingPass(checkpoint_activations, verify_inlined, ["checkpointing"], skipped_without=["checkpointing"]),
    SchedulingPass(overwrite_bases, verify_inlined, ["in_place"], skipped_without=["in_place"]),
    SchedulingPass(hoist_invariant_groups, verify_inlined, skipped_without=["loop_invariants"]),
    SchedulingPass(fuse, verify_fused, ["fusion", "epilogue_fusion"]),
    SchedulingPass(fuse_reduction_epilogues, verify_fused, skipped_without=["fusion", "epilogue_fusion"]),
    SchedulingPass(order_for_donation, verify_fused, skipped_without=["in_place"]),
    # This one fuses small maps horizontally. Code generation does the same for whole kernels, under the same name.
    SchedulingPass(order_launches, verify_launches, ["launch_packing"]),
    SchedulingPass(donate_inputs, verify_launches, skipped_without=["in_place"]),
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

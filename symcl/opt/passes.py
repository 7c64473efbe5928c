"""The optimiser's passes by name, and the order in which the graph passes run."""

import logging
import re
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from types import UnionType
from typing import NamedTuple

from symcl.configuration import suggestion
from symcl.errors import ConfigError
from symcl.graph.core import Apply, Constant, Variable
from symcl.graph.ops.collectives import Collective
from symcl.graph.ops.control import Control, IfElse, Loop, Subgraph
from symcl.graph.rewriting.branches import close_branches
from symcl.graph.rewriting.divisions import check_divisions
from symcl.graph.rewriting.engine import Rewriter, Rule, collector_paused
from symcl.graph.rewriting.stabilise import stabilise
from symcl.graph.traversal import replace, toposort
from symcl.opt.rewrites import arithmetic, collectives, folding, gemm, shapes, updates
from symcl.opt.rewrites.loops import LOOP_PASSES

_logger = logging.getLogger("symcl.passes")


class Pass(NamedTuple):
    """Local rules, or a change to the whole graph. A pass without a name cannot be turned off."""

    name: str | None
    rules: Sequence[Rule] = ()
    transform: Callable[[list[Variable]], list[Variable]] | None = None


class Step(NamedTuple):
    """Passes that run together: their transforms in order, then all their rules in one sweep over the graph."""

    passes: Sequence[Pass]
    only_for: type | UnionType = object  # a graph without such an operation skips the step
    is_repeatable: bool = True  # otherwise it goes into inner graphs itself, and is left out when they are simplified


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

INNER_GRAPHS = Pass(None)  # runs all the steps on the graphs inside loops and conditionals
CLEAN_UP = [INNER_GRAPHS, MERGE, CONSTANT_FOLDING, ALGEBRA]

STEPS = [
    Step([Pass(None, transform=check_divisions)], is_repeatable=False),
    Step([Pass(None, [collectives.drop_without_peers])], only_for=Collective),
    # Before folding, or log(softmax(constant)) would be folded to -inf.
    Step([Pass("stabilise", [stabilise])]),
    Step([Pass(None, transform=close_branches)], only_for=IfElse | Control),
    Step(CLEAN_UP),
    Step([*(Pass(name, transform=transform) for name, transform in LOOP_PASSES), *CLEAN_UP], only_for=Loop),
    # These ask how often a value is used, which is known only after merging.
    Step(
        [
            *CLEAN_UP,
            Pass("algebra", [updates.scale_before_scattering, updates.add_in_place_of_zeros]),
            Pass("gemm", [gemm.sum_of_product, gemm.absorb_operand_transposes, gemm.absorb_result_transpose]),
        ]
    ),
]

# These run once shapes are bound, and each looks for its own name.
LATER_PASSES = ["convolution", "layout", "fusion", "epilogue_fusion", "launch_packing"]

NAMES = tuple(dict.fromkeys([*(each.name for step in STEPS for each in step.passes if each.name), *LATER_PASSES]))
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
    """Runs the steps on a graph and on each of its inner graphs."""

    def __init__(self, excluding: frozenset[str]) -> None:
        self._steps = [step._replace(passes=[p for p in step.passes if p.name not in excluding]) for step in STEPS]
        self._simplified: dict[Subgraph, Subgraph] = {}

    def run(self, outputs: list[Variable], is_inner: bool = False) -> list[Variable]:
        """The simplified outputs."""
        kinds = {type(node.op) for node in toposort(outputs)}  # no step brings in a kind that a later one waits for
        for passes, only_for, is_repeatable in self._steps:
            is_idle = only_for is not object and not any(issubclass(kind, only_for) for kind in kinds)
            if is_idle or (is_inner and not is_repeatable):
                continue
            before, start = outputs, time.perf_counter()
            for each in passes:
                outputs = each.transform(outputs) if each.transform else outputs
            rules = [rule for each in passes for rule in each.rules]
            if INNER_GRAPHS in passes:
                rules.insert(0, Rule(self._simplify_inside, (Control,)))
            if rules:
                outputs = Rewriter(outputs, rules, merge=MERGE in passes).run()
            names = ", ".join(dict.fromkeys(each.name for each in passes if each.name))
            if names and _logger.isEnabledFor(logging.INFO):
                taken, counts = time.perf_counter() - start, (len(toposort(graph)) for graph in (before, outputs))
                _logger.info("%s: from %d to %d nodes in %.1f ms", names, *counts, taken * 1e3)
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

"""The driver of the graph passes."""

import logging
import time
from collections.abc import Collection

from symcl.graph.analysis.verifier import verify_graph, verify_rewrite
from symcl.graph.core import Apply, Constant, Variable
from symcl.graph.garbage_collection import deferred_gc
from symcl.graph.ops.control import Control, Subgraph
from symcl.graph.rewriting.engine import Rewriter, Rule
from symcl.graph.traversal import replace, toposort
from symcl.opt import passes
from symcl.opt.passes import INNER_GRAPHS, MERGE, GraphPhase

_logger = logging.getLogger("symcl.passes")


@deferred_gc()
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
            for phase in passes.PIPELINE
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
        if passes.verifying and phase.verify:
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
    if passes.verifying and any(old is not new for old, new in zip(before, after, strict=True)):
        verify_graph(after)
        verify_rewrite(before, after)
    return after

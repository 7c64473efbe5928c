"""A graph as a networkx graph of plain labels, from which the drawings are made."""

from collections.abc import Iterator, Sequence
from typing import Any

import networkx as nx

from symcl.compile.function import Function
from symcl.graph.core import Apply, Constant, SharedVariable, Variable
from symcl.graph.ops.control import Control
from symcl.graph.traversal import toposort
from symcl.inspection.formulas import Names, constant_text, operation_name
from symcl.inspection.kernels import kernel_facts
from symcl.inspection.layout import origin_text
from symcl.inspection.text import outputs_of
from symcl.linker.program import CompiledProgram


def _kernel_numbers(program: CompiledProgram) -> dict[Apply, list[int]]:
    """For each node, the kernels that compute it in the latest plans, counted from 1."""
    numbers: dict[Apply, list[int]] = {}
    kernels = (facts for run in program.stages() if run.plan for facts in kernel_facts(run.stage, run.plan, Names()))
    for number, facts in enumerate(kernels, start=1):
        for node in facts.nodes:
            numbers.setdefault(node, []).append(number)
    return numbers


class _Export:
    def __init__(self, kernels: dict[Apply, list[int]]) -> None:
        self.graph: Any = nx.MultiDiGraph()
        self._kernels = kernels
        self._numbers: dict[Apply | Variable, int] = {}

    def _add(self, label: str, kind: str, x: Variable, kernels: Sequence[int] = ()) -> int:
        number, line = len(self.graph), origin_text(x.origin) if x.origin else ""
        self.graph.add_node(
            number, label=label, kind=kind, type=str(x.type), line=line, kernels=" ".join(map(str, kernels))
        )
        return number

    def source(self, x: Variable) -> int:
        """The node that gives a variable's value."""
        if x in self._numbers or x.owner in self._numbers:
            return self._numbers[x if x in self._numbers or x.owner is None else x.owner]
        if isinstance(x, Constant):  # each use gets its own, or a shared 1 would tie the whole drawing together
            return self._add(constant_text(x), "constant", x)
        self._numbers[x] = self._add(str(x.name or x.type), "shared" if isinstance(x, SharedVariable) else "input", x)
        return self._numbers[x]

    def add_nodes(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Iterator[Apply]:
        """Add the operations, and yield those that have inner graphs."""
        for node in toposort(outputs, inputs):
            if node not in self._numbers:
                sources = list(map(self.source, node.inputs))
                number = self._add(operation_name(node.op), "operation", node.outputs[0], self._kernels.get(node, ()))
                self._numbers[node] = number
                self.graph.add_edges_from((start, number, {"position": n}) for n, start in enumerate(sources))
                if isinstance(node.op, Control):
                    yield node

    def add_graph(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        """Add a graph and all those inside it."""
        pending = list(self.add_nodes(inputs, outputs))
        for position, x in enumerate(outputs):
            start = self.source(x)
            self.graph.add_edge(start, self._add(str(x.name or f"output {position}"), "output", x), position=0)
        for node in pending:  # grows as inner graphs are met
            assert isinstance(node.op, Control)
            for inner in node.op.subgraphs:
                for position, (x, outer) in enumerate(zip(inner.inputs, node.inputs[1:], strict=True), start=1):
                    label = f"{operation_name(node.op)}: {x.name or outer.name or f'input {position}'}"
                    self._numbers[x] = self._numbers[x] if x in self._numbers else self._add(label, "input", x)
                pending += self.add_nodes(inner.inputs, inner.outputs)
                self.graph.add_edges_from((self.source(x), self._numbers[node], {"inner": True}) for x in inner.outputs)


def export(graph: Any) -> Any:
    """The graph that `symcl.printing.to_networkx` describes."""
    if isinstance(graph, Function) and isinstance(program := graph._runner, CompiledProgram):
        built = _Export(_kernel_numbers(program))
        built.add_graph(program.inputs, program.outputs)
    else:
        built = _Export({})
        built.add_graph(graph.maker.fgraph.inputs if isinstance(graph, Function) else [], outputs_of(graph))
    return built.graph

"""The export of a graph to networkx, with plain labels. The drawings are made from it."""

from collections.abc import Iterable, Iterator, Sequence

import networkx as nx

from symcl.graph.analysis.dependencies import value_inputs
from symcl.graph.core import Apply, Constant, SharedVariable, Variable
from symcl.graph.ops.control import Control, Loop
from symcl.graph.traversal import ancestors, postorder
from symcl.inspection.formatting import origin_text
from symcl.inspection.formulas import ValueNames, constant_text, only_broadcasts, operands, operation_name
from symcl.inspection.kernels import summarise_kernels
from symcl.linker.execution.program import CompiledProgram


def _kernel_numbers(program: CompiledProgram) -> dict[Apply, list[int]]:
    """For each node, the kernels that compute it in the latest plans, counted from 1."""
    numbers: dict[Apply, list[int]] = {}
    stages = [(run.stage, run.plan.generated) for run in program.stages() if run.plan]
    kernels = (kernel for stage, generated in stages for kernel in summarise_kernels(stage, generated, ValueNames()))
    for number, kernel in enumerate(kernels, start=1):
        for node in kernel.nodes:
            numbers.setdefault(node, []).append(number)
    return numbers


def _sizes(outputs: Sequence[Variable], inputs: Sequence[Variable]) -> set[Variable]:
    """The integers that come from extents and constants alone."""
    sizes: set[Variable] = set()
    for x in ancestors(outputs, inputs):
        if isinstance(x, Constant) or (x.owner and sizes.issuperset(value_inputs(x.owner)) and not x.ndim):
            sizes.add(x)
    return sizes


class _Exporter:
    """A builder of the networkx graph. `compact` leaves out broadcasts and shape arithmetic, most of a network."""

    def __init__(self, kernels: dict[Apply, list[int]], compact: bool) -> None:
        self.graph = nx.MultiDiGraph()
        self._kernels, self._compact = kernels, compact
        self._numbers: dict[Apply | Variable, int] = {}

    def _add(self, label: str, kind: str, x: Variable, kernels: Sequence[int] = ()) -> int:
        number, line = len(self.graph), origin_text(x.origin) if x.origin else ""
        self.graph.add_node(
            number, label=label, kind=kind, type=str(x.type), line=line, kernels=" ".join(map(str, kernels))
        )
        return number

    def _shown(self, x: Variable) -> Variable:
        """The variable that stands for `x` in the drawing."""
        while self._compact and x.owner and only_broadcasts(x.owner.op) and x.owner not in self._kernels:
            x = x.owner.inputs[0]
        return x

    def source(self, x: Variable) -> int:
        """The node that gives a variable's value."""
        x = self._shown(x)
        if x in self._numbers or x.owner in self._numbers:
            return self._numbers[x if x in self._numbers or x.owner is None else x.owner]
        if isinstance(x, Constant):  # each use gets its own, or a shared 1 would tie the whole drawing together
            return self._add(constant_text(x), "constant", x)
        self._numbers[x] = self._add(str(x.name or x.type), "shared" if isinstance(x, SharedVariable) else "input", x)
        return self._numbers[x]

    def add_nodes(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Iterator[Apply]:
        """Add the operations, and yield those that have inner graphs."""
        sizes, given = _sizes(outputs, inputs), set(inputs)

        def read(node: Apply) -> dict[int, Variable]:
            if not self._compact:
                return dict(enumerate(node.inputs))
            first = len(operands(node))
            pairs = enumerate(value_inputs(node))
            return {n: x for n, x in pairs if x not in sizes or (n < first and (n or not isinstance(node.op, Loop)))}

        def owners(variables: Iterable[Variable]) -> list[Apply]:
            return [x.owner for x in map(self._shown, variables) if x.owner and x not in given]

        for node in postorder(owners(outputs), lambda node: owners(read(node).values())):
            if node not in self._numbers:
                sources = {position: self.source(x) for position, x in read(node).items()}
                number = self._add(operation_name(node.op), "operation", node.outputs[0], self._kernels.get(node, ()))
                self._numbers[node] = number
                self.graph.add_edges_from((start, number, {"position": n}) for n, start in sources.items())
                if isinstance(node.op, Control):
                    yield node

    def add_graph(self, inputs: Sequence[Variable], outputs: Sequence[Variable], updated: Sequence[Variable]) -> None:
        """Add a graph and all those inside it. The last outputs are the next values of the `updated` variables."""
        pending = list(self.add_nodes(inputs, outputs))
        labels = [x.name or f"output {n}" for n, x in enumerate(outputs[: len(outputs) - len(updated)])]
        for x, label in zip(outputs, labels + [f"next {y.name or 'shared value'}" for y in updated], strict=True):
            self.graph.add_edge(self.source(x), self._add(str(label), "output", x), position=0)
        for node in pending:  # grows as inner graphs are met
            assert isinstance(node.op, Control)
            for inner in node.op.subgraphs:
                for position, (x, outer) in enumerate(zip(inner.inputs, node.inputs[1:], strict=True), start=1):
                    label = f"{operation_name(node.op)}: {x.name or outer.name or f'input {position}'}"
                    self._numbers[x] = self._numbers[x] if x in self._numbers else self._add(label, "input", x)
                pending += self.add_nodes(inner.inputs, inner.outputs)
                self.graph.add_edges_from((self.source(x), self._numbers[node], {"inner": True}) for x in inner.outputs)


def export(
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
    updated: Sequence[Variable] = (),
    program: CompiledProgram | None = None,
    compact: bool = False,
) -> nx.MultiDiGraph:
    """The graph that `symcl.printing.to_networkx` describes. `program`, if compiled from it, gives kernel numbers."""
    exporter = _Exporter(_kernel_numbers(program) if program else {}, compact)
    exporter.add_graph(inputs, outputs, updated)
    return exporter.graph

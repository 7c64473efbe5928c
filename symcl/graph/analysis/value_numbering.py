"""Value numbering, which finds the variables that are computed in the same way without changing the graph."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

from symcl.graph.core import Apply, Constant, Primitive, Variable
from symcl.graph.ops.control import Control, Subgraph
from symcl.graph.traversal import toposort


class ValueNumbering:
    """A table of value numbers, equal for variables computed in the same way from inputs with the same labels.

    Two of a user's operations count as one only if they are the same object, unless `trusts_equality` is set.
    """

    def __init__(self, trusts_equality: bool = False) -> None:
        self._trusts_equality = trusts_equality
        self._numbers: dict[Hashable, int] = {}
        self._graphs: dict[Subgraph, tuple[int, ...]] = {}

    def _number(self, *key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of(
        self, outputs: Sequence[Variable], labels: Mapping[Variable, Hashable], known: dict[Variable, int] | None = None
    ) -> dict[Variable, int]:
        """The numbers of the labelled inputs, unless they are `known`, and of all between them and the outputs."""
        numbers = {x: self._number("input", label, x.type) for x, label in labels.items()} | (known or {})

        def number(x: Variable) -> int:
            if x not in numbers:
                content = (x.data.shape, x.data.tobytes()) if isinstance(x, Constant) else x
                numbers[x] = self._number("leaf", content, x.type)
            return numbers[x]

        for node in toposort(outputs, labels):
            whole = self._number(self._operation(node), *map(number, node.inputs))
            for position, x in enumerate(node.outputs):
                numbers.setdefault(x, self._number("output", whole, position, x.type))
        for x in outputs:
            number(x)
        return numbers

    def of_graph(self, graph: Subgraph) -> tuple[int, ...]:
        """The numbers of an inner graph's outputs."""
        if graph not in self._graphs:
            numbers = self.of(graph.outputs, {x: position for position, x in enumerate(graph.inputs)})
            self._graphs[graph] = tuple(numbers[x] for x in graph.outputs)
        return self._graphs[graph]

    def _operation(self, node: Apply) -> Hashable:
        op = node.op
        if isinstance(op, Control) and dataclasses.is_dataclass(op):
            fields = (getattr(op, field.name) for field in dataclasses.fields(op))
            return type(op), *(self.of_graph(value) if isinstance(value, Subgraph) else value for value in fields)
        return op if isinstance(op, Primitive) or self._trusts_equality else id(op)

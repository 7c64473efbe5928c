"""A read-only view of a function's graph, under the names that Theano gives it."""

from functools import cached_property

from symcl.compile.definition import FunctionDefinition
from symcl.compile.io import In
from symcl.compile.mode import Mode
from symcl.graph.core import Apply, Variable
from symcl.graph.traversal import ancestors, toposort
from symcl.linker.base_device import Device
from symcl.linker.link import optimised


class FunctionGraph:
    """A closed graph with its inputs and outputs."""

    def __init__(self, inputs: list[Variable], outputs: list[Variable]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)

    def toposort(self) -> list[Apply]:
        """The nodes, in an order that can be run."""
        return toposort(self.outputs, self.inputs)

    @property
    def apply_nodes(self) -> set[Apply]:
        """The nodes."""
        return set(self.toposort())

    @property
    def variables(self) -> set[Variable]:
        """The inputs, and every variable that the outputs depend on."""
        return {*self.inputs, *ancestors(self.outputs, self.inputs)}


class FunctionMaker:
    """Theano's `function.maker`: a function's `inputs`, `outputs`, `mode` and graph."""

    def __init__(self, definition: FunctionDefinition, mode: Mode, device: Device) -> None:
        self._definition, self._device, self.mode = definition, device, mode
        state = [
            In(x, value=x, update=definition.updates.get(x), implicit=True, shared=True) for x in definition.shared
        ]
        self.inputs, self.outputs = [*definition.inputs, *state], list(definition.outputs)

    @cached_property
    def fgraph(self) -> FunctionGraph:
        """The graph after simplification and before fusion. Its outputs are the results, then the updates."""
        inputs, outputs = self._definition.graph_inputs, self._definition.graph_outputs
        return FunctionGraph(inputs, optimised(inputs, outputs, self._device, self.mode.excluded))

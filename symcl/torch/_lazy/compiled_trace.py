"""A lazy trace compiled to one symcl function."""

from collections.abc import Sequence
from typing import Any

import symcl
from symcl.graph.ops.control import Control
from symcl.graph.traversal import toposort
from symcl.linker.array import DeviceArray
from symcl.linker.base_device import Device
from symcl.linker.execution.program import CompiledProgram
from symcl.linker.launch.plan import Plan
from symcl.torch._lazy.lazy_trace import Leaf
from symcl.torch._lazy.trace_graph import TraceGraph


class _NoPlans(dict[Plan, None]):
    """A dict that stays empty, in the place of a function's set of the plans whose index checks it has to wait for."""

    def __setitem__(self, plan: Plan, value: None) -> None:
        pass


class CompiledTrace:
    """A trace compiled for one choice of results. A call does not wait: each operation was checked when recorded."""

    def __init__(self, graph: TraceGraph, device: Device) -> None:
        inputs, results = list(graph.inputs), graph.results
        given = {inputs[n]: n for n in graph.on_device}  # a copy needs no kernel, because arrays never change
        computed = [x for x in dict.fromkeys(results) if x is not None and x not in given]
        places = given | {x: n for n, x in enumerate(computed, len(inputs))}
        self._places = [-1 if x is None else places[x] for x in results]
        outputs = [symcl.Out(x, on_device=True) for x in computed]
        self.function = symcl.function(inputs, outputs, on_unused_input="ignore", device=device) if outputs else None
        runner = self.function and self.function._runner
        # Nothing has looked into the inner graphs of loops.
        if isinstance(runner, CompiledProgram) and not any(isinstance(x.op, Control) for x in toposort(computed)):
            runner._state.unchecked = _NoPlans()

    def __call__(self, arguments: Sequence[Leaf]) -> list[DeviceArray | None]:
        values: list[Any] = [*arguments, *(self.function(*arguments) if self.function else ()), None]
        return [values[place] for place in self._places]

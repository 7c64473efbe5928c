"""A lazy trace compiled to one symcl function."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

import symcl
from symcl.configuration import config
from symcl.graph.interpreter.test_values import without_test_values
from symcl.graph.ops.control import Control
from symcl.graph.traversal import toposort
from symcl.linker.array import DeviceArray, RuntimeValue, hold
from symcl.linker.base_device import Device
from symcl.linker.execution.program import CompiledProgram
from symcl.linker.launch.plan import Plan
from symcl.torch._lazy.lazy_trace import TraceInput
from symcl.torch._lazy.trace_graph import TraceGraph

# A `Publisher` of the wanted slots' arrays. None is the value of a slot that has never been written.
ResultPublisher: TypeAlias = Callable[[list[DeviceArray | None]], Iterable[object]]


class _NoPlans(dict[Plan, None]):
    """A dict that stays empty, in the place of a function's set of the plans whose index checks it has to wait for."""

    def __setitem__(self, plan: Plan, value: None) -> None:
        pass


class CompiledTrace:
    """A trace compiled for one choice of results. A call does not wait: each operation was checked when recorded."""

    def __init__(self, graph: TraceGraph, device: Device) -> None:
        inputs, results = list(graph.inputs), graph.results
        given = {inputs[n]: n for n in graph.on_device}  # a copy needs no kernel, because it shares the array
        computed = [x for x in dict.fromkeys(results) if x is not None and x not in given]
        places = given | {x: n for n, x in enumerate(computed, len(inputs))}
        self._places = [-1 if x is None else places[x] for x in results]
        uses = Counter(self._places)
        self._aliased = [place for place, count in uses.items() if count > 1 or 0 <= place < len(inputs)]
        outputs = [symcl.Out(x, on_device=True) for x in computed]
        self.function = symcl.function(inputs, outputs, on_unused_input="ignore", device=device) if outputs else None
        if self.function:
            updates = [(new, old) for new, old in zip(self._places, graph.old_values) if old is not None]
            alone = [(new, old) for new, old in updates if new >= len(inputs) and uses[new] == 1 and not uses[old]]
            self.function._donate({new - len(inputs): old for new, old in alone})
        runner = self.function and self.function._runner
        # Nothing has looked into the inner graphs of loops.
        if isinstance(runner, CompiledProgram) and not any(isinstance(x.op, Control) for x in toposort(computed)):
            runner._state.unchecked = _NoPlans()

    def __call__(self, arguments: Sequence[TraceInput], publish: ResultPublisher) -> list[DeviceArray | None]:
        """Start the work. A slot's new array may take the buffer of its old one, and is published in the same step."""
        results: list[DeviceArray | None] = []

        def publish_all(computed: Sequence[RuntimeValue]) -> Iterable[object]:
            values: list[Any] = [*arguments, *computed, None]
            hold(map(values.__getitem__, self._aliased))
            results.extend(map(values.__getitem__, self._places))
            return publish(results)

        if self.function is None:
            deque(publish_all(()), maxlen=0)
        else:
            with without_test_values() if config.compute_test_value != "off" else nullcontext():
                self.function._run(arguments, {}, publish_all)
        return results

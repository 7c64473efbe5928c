"""A lazy trace compiled to one symcl function."""

from collections.abc import Collection, Sequence
from typing import Any

import symcl
from symcl.graph.ops.control import Control
from symcl.graph.traversal import toposort
from symcl.linker.array import DeviceArray
from symcl.linker.base_device import Device
from symcl.linker.execution.program import CompiledProgram
from symcl.linker.launch.plan import Plan
from symcl.torch._lazy.lazy_trace import LazyTrace, Leaf, PredictedTrace, replay
from symcl.torch._lowerings.views import placeholder


class _NoPlans(dict[Plan, None]):
    """A dict that stays empty, in the place of a function's set of the plans whose index checks it has to wait for."""

    def __setitem__(self, plan: Plan, value: None) -> None:
        pass


class CompiledTrace:
    """A trace compiled for one choice of results. A call does not wait: each operation was checked when recorded."""

    def __init__(self, trace: LazyTrace, wanted: Sequence[int], device: Device) -> None:
        leaves = trace.leaves()
        inputs = [placeholder(x.dtype.name, x.shape) for x in leaves.values()]
        results = replay(trace.nodes(), dict(zip(leaves, inputs)), wanted, [])
        self.predicted_next: PredictedTrace = {}  # the prediction for the trace after this one
        # A copy needs no kernel, because arrays never change.
        given = {x: n for n, (x, leaf) in enumerate(zip(inputs, leaves.values())) if type(leaf) is symcl.DeviceArray}
        computed = [x for x in dict.fromkeys(results) if x is not None and x not in given]
        places = given | {x: n for n, x in enumerate(computed, len(inputs))}
        self._places = [-1 if x is None else places[x] for x in results]
        outputs = [symcl.Out(x, on_device=True) for x in computed]
        self.function = symcl.function(inputs, outputs, on_unused_input="ignore", device=device) if outputs else None
        runner = self.function and self.function._runner
        # Nothing has looked into the inner graphs of loops.
        if isinstance(runner, CompiledProgram) and not any(isinstance(x.op, Control) for x in toposort(computed)):
            runner._state.unchecked = _NoPlans()

    def __call__(self, leaves: Collection[Leaf]) -> list[DeviceArray | None]:
        values: list[Any] = [*leaves, *(self.function(*leaves) if self.function else ()), None]
        return [values[place] for place in self._places]

"""The debugging modes, which run the NumPy interpreter beside the device or in its place."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from symcl.compile.mode import Mode
from symcl.configuration import CompileFlags
from symcl.graph.core import Apply, Array, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.interpreter.evaluation import evaluate_node
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.source_info import located
from symcl.linker.array import DeviceArray, Runner
from symcl.linker.base_device import Device
from symcl.linker.devices import get_device
from symcl.linker.interpreter import Interpreter
from symcl.linker.link import link, optimised


@dataclass
class NodeValues:
    """A node's values as Theano's thunks hold them: each in a list of one. An output is None until it is computed."""

    inputs: list[list[Array]]
    outputs: list[list[Any]]


Callback: TypeAlias = Callable[[int, Apply, NodeValues], object]


class DebugMode(Mode):
    """A mode that raises AssertionError at the first kernel on the device that disagrees with the NumPy interpreter."""

    def _link(self, inputs: list[Variable], outputs: list[Variable], device: Device, flags: CompileFlags) -> Runner:
        from symcl.inspection.checking import CheckedPlan  # these bring in the code generator
        from symcl.linker.execution.program import CompiledProgram

        runner = link(inputs, outputs, device, self.excluded, flags)
        if isinstance(runner, CompiledProgram):
            runner._state.make_plan = CheckedPlan
        return runner


class MonitorMode(Mode):
    """A mode that calls `pre_func(i, node, fn)` before each node and `post_func(i, node, fn)` after it.

    `fn.inputs[k][0]` and `fn.outputs[k][0]` are the node's values. The function computes on the host.
    """

    _enters_inner_graphs = False

    def __init__(
        self,
        pre_func: Callback | None = None,
        post_func: Callback | None = None,
        optimizer: str | None = "default",
        linker: str | None = None,
    ) -> None:
        super().__init__("py", optimizer)
        self.pre_func, self.post_func = pre_func, post_func

    def _link(self, inputs: list[Variable], outputs: list[Variable], device: Device, flags: CompileFlags) -> Runner:
        outputs = optimised(inputs, outputs, get_device("numpy"), self.excluded)

        def run(values: list[Array | DeviceArray]) -> list[Array | DeviceArray]:
            numbers = itertools.count()

            def evaluate(node: Apply, arrays: list[Array]) -> list[Array]:
                number = next(numbers)
                cells = NodeValues(inputs=[[x] for x in arrays], outputs=[[None] for _ in node.outputs])
                if self.pre_func:
                    self.pre_func(number, node, cells)
                results = evaluate_node(node, arrays, evaluate if self._enters_inner_graphs else None)
                cells.outputs = [[result] for result in results]
                if self.post_func:
                    self.post_func(number, node, cells)
                return results

            return Interpreter(inputs, outputs, device, evaluate)(values)

        return run


class NanGuardMode(MonitorMode):
    """A mode that raises AssertionError at the first node to read or make a NaN, an infinity or a float beyond 1e10."""

    _enters_inner_graphs = True

    def __init__(
        self,
        nan_is_error: bool = True,
        inf_is_error: bool = True,
        big_is_error: bool = True,
        optimizer: str | None = "default",
        linker: str | None = None,
    ) -> None:
        super().__init__(post_func=self._check, optimizer=optimizer)
        self.nan_is_error, self.inf_is_error, self.big_is_error = nan_is_error, inf_is_error, big_is_error

    def _check(self, number: int, node: Apply, cells: NodeValues) -> None:
        for side, values in (("Input", cells.inputs), ("Output", cells.outputs)):
            for position, (value,) in enumerate(values):
                for fault, mask in self._faults(value) if is_float(value.dtype.name) else ():
                    if mask.any():
                        message = f"{side} {position} of {node.op} holds {fault}, {_location(node, cells, mask)}."
                        raise AssertionError(located(message, node.origin))

    def _faults(self, value: Array) -> Iterator[tuple[str, Array]]:
        if self.nan_is_error:
            yield "NaN", np.isnan(value)
        if self.inf_is_error:
            yield "an infinity", np.isinf(value)
        if self.big_is_error:
            yield "a value beyond 1e10", np.isfinite(value) & (np.abs(value) > np.float64(1e10))


def _location(node: Apply, cells: NodeValues, mask: Array) -> str:
    first = tuple(map(int, np.unravel_index(mask.argmax(), mask.shape)))
    text = f"in {mask.sum()} of {mask.size} elements" + f", first at {first}" * bool(first)
    if not isinstance(node.op, Elemwise):
        return text
    operands = [str(x[tuple(i % n for i, n in zip(first, x.shape))]) for (x,) in cells.inputs if x.size]
    return f"{text}, where it was given {' and '.join(operands)}"

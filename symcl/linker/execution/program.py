"""Runs a whole graph on an OpenCL device: its stages, and the host's steps between them."""

import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from symcl.codegen.emit.kernel import Kernel
from symcl.configuration import CompileFlags
from symcl.errors import DeviceError
from symcl.graph.core import Apply, Constant, Variable
from symcl.graph.interpreter.evaluation import evaluate_node
from symcl.graph.ops.collectives import Collective
from symcl.graph.ops.control import Conditional, Loop, Subgraph
from symcl.linker.array import DeviceArray
from symcl.linker.autotune.search import Tuner
from symcl.linker.devices import Device
from symcl.linker.execution.compile_state import CompileState
from symcl.linker.execution.exchange import Exchange
from symcl.linker.execution.loops import LoopRunner
from symcl.linker.execution.stage import StageRunner
from symcl.linker.opencl.device import OpenCLDevice
from symcl.opt.partition import Stage, split_into_stages

Step = Callable[[list[Any]], list[Any]]


class _HostStep:
    """A user's operation, which gets and gives NumPy arrays."""

    def __init__(self, node: Apply, session: CompileState) -> None:
        self.node, self._state = node, session

    def __call__(self, values: list[Any]) -> list[Any]:
        return evaluate_node(self.node, list(map(self._state.read, values, self.node.inputs)))


class _Choice:
    """Reads the condition, and runs one branch."""

    def __init__(self, node: Apply, op: Conditional, session: CompileState) -> None:
        self.node, self._state = node, session
        self.inner = [GraphRunner(graph, session) for graph in op.subgraphs]

    def __call__(self, values: list[Any]) -> list[Any]:
        return self.inner[0 if self._state.read(values[0], self.node.inputs[0]) else 1](values[1:])


class GraphRunner:
    """Runs the steps of a graph, passing arrays between them and dropping each after its last use."""

    def __init__(self, graph: Subgraph, session: CompileState, arguments: Collection[Variable] = ()) -> None:
        parts = split_into_stages(graph.inputs, graph.outputs)
        self.steps: list[Step] = []
        for part in parts:
            self.steps.append(self._runner(part, session, arguments))
        constants = dict.fromkeys(
            x for part in (*parts, graph) for x in (*part.inputs, *part.outputs) if isinstance(x, Constant)
        )
        made = [x for part in parts for x in part.outputs]
        places = {x: number for number, x in reversed(list(enumerate([*graph.inputs, *constants, *made])))}
        self._rest = [x.data for x in constants] + [None] * len(made)
        self._outputs = [places[x] for x in graph.outputs]
        last_use = {places[x]: part for part in parts for x in (*part.outputs, *part.inputs)}
        kept, start = {*self._outputs, *range(len(graph.inputs))}, len(graph.inputs) + len(constants)
        self._schedule = []
        for part, step in zip(parts, self.steps, strict=True):
            used = [places[x] for x in (*part.inputs, *part.outputs)]
            done = [place for place in used if last_use[place] is part and place not in kept]
            self._schedule.append((step, used[: len(part.inputs)], slice(start, start + len(part.outputs)), done))
            start += len(part.outputs)

    def _runner(self, part: Stage | Apply, session: CompileState, arguments: Collection[Variable]) -> Step:
        if isinstance(part, Stage):
            return StageRunner(part, session, arguments)
        if isinstance(part.op, Loop):
            return LoopRunner(part, part.op, session, GraphRunner)
        if isinstance(part.op, Collective):
            return Exchange(part, part.op, session, self.steps)
        return _Choice(part, part.op, session) if isinstance(part.op, Conditional) else _HostStep(part, session)

    def wrap_steps(self, wrap: Callable[[Step, Step], Step]) -> Callable[[], None]:
        """Call `wrap(step, call)` in place of each step's present call. Returns a function that undoes this."""
        plain = self._schedule
        self._schedule = [(wrap(step, row[0]), *row[1:]) for step, row in zip(self.steps, plain, strict=True)]
        return lambda: setattr(self, "_schedule", plain)

    def __call__(self, inputs: list[Any]) -> list[Any]:
        values = inputs + self._rest
        for step, taken, made, done in self._schedule:
            values[made] = step([values[place] for place in taken])
            for place in done:
                values[place] = None
        return [values[place] for place in self._outputs]


class CompiledProgram:
    """A function's graph on a device. It raises before it returns if anything failed, and otherwise does not wait."""

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        device: Device,
        excluding: frozenset[str],
        flags: CompileFlags,
    ) -> None:
        assert isinstance(device, OpenCLDevice)
        for variable in inputs:
            if variable.dtype == "float64" and not device.target.float64:
                raise DeviceError(
                    f"{variable} is float64, which {device} does not have. Set SYMCL_FLAGS=floatX=float32 and give "
                    "shared variables float32 values, or choose another device: `symcl devices` lists them."
                )
        excluding |= frozenset() if flags.winograd else {"winograd"}
        tuner = Tuner(device, flags.tune_budget if flags.tune else 0)
        self._state = CompileState(device, excluding, flags.matmul_precision, flags.vendor_kernels, tuner)
        self.inputs, self.outputs = inputs, outputs
        self.graph = GraphRunner(Subgraph(tuple(inputs), tuple(outputs)), self._state, set(inputs))
        self._demoted = [(n, x) for n, x in enumerate(outputs) if x.dtype == "float64" and not device.target.float64]
        self._lock = threading.RLock()

    def __call__(self, values: list[Any]) -> list[Any]:
        session = self._state
        session.device.check_process()
        with self._lock:
            try:
                results = self.graph(values)
                session.raise_failed_checks()
            except BaseException:
                while session.unchecked:
                    session.unchecked.popitem()[0].forget_checks()
                raise
        session.device.queue.flush()
        for position, variable in self._demoted:
            if type(results[position]) is DeviceArray:
                results[position] = session.read(results[position], variable)
        return results

    def stages(self) -> Iterator[StageRunner]:
        """Every stage, those inside loops and branches too."""
        pending: list[Any] = [self.graph]
        while pending:
            step = pending.pop()
            if isinstance(step, StageRunner):
                yield step
            pending += reversed(step.steps if isinstance(step, GraphRunner) else getattr(step, "inner", []))

    def kernels(self) -> list[Kernel]:
        """The launches of each stage's latest plan."""
        return [kernel for stage in self.stages() if stage.plan for kernel in stage.plan.draft.kernels]

"""The runner of a whole graph on an OpenCL device: its stages, and the operations of the host between them."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from symcl.codegen.emit.kernel import Kernel
from symcl.configuration import CompileFlags
from symcl.errors import DeviceError
from symcl.graph.core import Apply, Constant, Variable
from symcl.graph.interpreter.evaluation import evaluate_node
from symcl.graph.ops.collectives import Collective
from symcl.graph.ops.control import Conditional, Loop, Subgraph
from symcl.linker.array import DeviceArray, Runner, RuntimeValue, hold
from symcl.linker.autotune.search import Autotuner
from symcl.linker.base_device import Device
from symcl.linker.execution.collectives import CollectiveRunner
from symcl.linker.execution.compile_state import CompileState
from symcl.linker.execution.loops import LoopRunner
from symcl.linker.execution.stage import StageRunner
from symcl.linker.launch.transaction import Publisher, Transaction
from symcl.linker.opencl.device import OpenCLDevice
from symcl.opt.partition import Stage, split_into_stages


class HostOpRunner:
    """The runner of a user's operation, which gets and gives NumPy arrays."""

    def __init__(self, node: Apply, state: CompileState) -> None:
        self.node, self._state = node, state

    def __call__(self, values: list[RuntimeValue]) -> list[RuntimeValue]:
        return [*evaluate_node(self.node, list(map(self._state.read, values, self.node.inputs)))]


class ConditionalRunner:
    """The runner of a lazy conditional, which reads the condition and runs one branch."""

    def __init__(self, node: Apply, op: Conditional, state: CompileState) -> None:
        self.node, self._state = node, state
        self.inner = [GraphRunner(graph, state) for graph in op.subgraphs]

    def __call__(self, values: list[RuntimeValue]) -> list[RuntimeValue]:
        return self.inner[0 if self._state.read(values[0], self.node.inputs[0]) else 1](values[1:])


ControlRunner: TypeAlias = LoopRunner | ConditionalRunner  # each has a `node`, and the runners `inner` to it
NodeRunner: TypeAlias = ControlRunner | CollectiveRunner | HostOpRunner  # any part but a stage; each has a `node`


class GraphRunner:
    """The runner of a graph, which calls the runners of its parts in order and frees each array after its last use."""

    def __init__(self, graph: Subgraph, state: CompileState, arguments: Collection[Variable] = ()) -> None:
        self._graph, parts = graph, split_into_stages(graph.inputs, graph.outputs)
        self.runners: list[Runner] = []
        for part in parts:
            self.runners.append(self._runner(part, state, arguments))
        constants = dict.fromkeys(
            x for part in (*parts, graph) for x in (*part.inputs, *part.outputs) if isinstance(x, Constant)
        )
        made = [x for part in parts for x in part.outputs]
        places = {x: number for number, x in reversed(list(enumerate([*graph.inputs, *constants, *made])))}
        self._rest: list[RuntimeValue | None] = [*(x.data for x in constants), *[None] * len(made)]  # None if not alive
        self._outputs = [places[x] for x in graph.outputs]
        # These outputs have another name too.
        self._aliased = [n for n, count in Counter(self._outputs).items() if count > 1 or n < len(graph.inputs)]
        self._donating: StageRunner | None = None
        last_use = {places[x]: part for part in parts for x in (*part.outputs, *part.inputs)}
        kept, start = {*self._outputs, *range(len(graph.inputs))}, len(graph.inputs) + len(constants)
        self._schedule = []
        for part, runner in zip(parts, self.runners, strict=True):
            used = [places[x] for x in (*part.inputs, *part.outputs)]
            done = [place for place in used if last_use[place] is part and place not in kept]
            self._schedule.append((runner, used[: len(part.inputs)], slice(start, start + len(part.outputs)), done))
            start += len(part.outputs)

    def _runner(self, part: Stage | Apply, state: CompileState, arguments: Collection[Variable]) -> Runner:
        if isinstance(part, Stage):
            return StageRunner(part, state, arguments)
        if isinstance(part.op, Loop):
            return LoopRunner(part, part.op, state, GraphRunner)
        if isinstance(part.op, Collective):
            return CollectiveRunner(part, part.op, state, self.runners)
        return (
            ConditionalRunner(part, part.op, state) if isinstance(part.op, Conditional) else HostOpRunner(part, state)
        )

    def donate(self, pairs: Mapping[int, int]) -> None:
        """Let a transaction put outputs in the buffers of inputs, by their positions. Call this before the first call.

        Only the last stage does so, since any part after it could fail.
        """
        last, graph = self.runners[-1] if self.runners else None, self._graph
        if not isinstance(last, StageRunner):
            return
        returned = Counter(graph.outputs)
        made, taken = ({x: n for n, x in enumerate(side)} for side in (last.stage.outputs, last.stage.inputs))
        updates = [(graph.outputs[output], graph.inputs[input]) for output, input in pairs.items()]
        last.donated = {
            made[new]: taken[old]
            for new, old in updates
            if new in made and old in taken and returned[new] == 1 and old not in returned
        }
        self._donating = last if last.donated else None

    def wrap_runners(self, wrap: Callable[[Runner, Runner], Runner]) -> Callable[[], None]:
        """Call `wrap(runner, call)` in place of each runner's present call. Returns a function that undoes this."""
        plain = self._schedule
        self._schedule = [(wrap(runner, row[0]), *row[1:]) for runner, row in zip(self.runners, plain, strict=True)]
        return lambda: setattr(self, "_schedule", plain)

    def __call__(self, inputs: list[RuntimeValue], transaction: Transaction | None = None) -> list[RuntimeValue]:
        values: list[Any] = [*inputs, *self._rest]
        last = self._donating if transaction else None
        for runner, taken, made, done in self._schedule[:-1] if last else self._schedule:
            values[made] = runner([values[place] for place in taken])
            for place in done:
                values[place] = None
        if last and transaction:
            _, taken, made, _ = self._schedule[-1]
            operands, publish = [values[place] for place in taken], transaction.publish

            def publish_all(outputs: list[RuntimeValue]) -> Iterable[object]:
                values[made] = outputs
                return publish(self._results(values))

            whole = Transaction(transaction.validate, publish_all, transaction.is_local)
            values[made] = last.plan_for(operands).run(operands, whole)
        return self._results(values)

    def _results(self, values: list[Any]) -> list[RuntimeValue]:
        if self._aliased:
            hold(map(values.__getitem__, self._aliased))
        return [values[place] for place in self._outputs]


def _all_runners(root: Runner) -> Iterator[Runner]:
    """A runner and all those inside it, in the order of the program."""
    pending = [root]
    while pending:
        runner = pending.pop()
        yield runner
        if isinstance(runner, GraphRunner):
            pending += reversed(runner.runners)
        elif isinstance(runner, ControlRunner):
            pending += reversed(runner.inner)


def graph_runners(root: GraphRunner) -> Iterator[GraphRunner]:
    """A `GraphRunner`, and those inside its loops and branches."""
    return (runner for runner in _all_runners(root) if isinstance(runner, GraphRunner))


class CompiledProgram:
    """A function's graph, compiled for a device. A call raises if any check failed, and otherwise does not wait."""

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
        tuner = Autotuner(device, flags.tune_budget if flags.tune else 0)
        self._state = CompileState(device, excluding, flags.matmul_precision, flags.vendor_kernels, tuner)
        self.inputs, self.outputs = inputs, outputs
        self._state.sizes.trace(inputs, outputs)
        self.graph = GraphRunner(Subgraph(tuple(inputs), tuple(outputs)), self._state, set(inputs))
        self._demoted = [(n, x) for n, x in enumerate(outputs) if x.dtype == "float64" and not device.target.float64]
        self._lock = threading.RLock()

    def __call__(self, values: list[RuntimeValue], publish: Publisher | None = None) -> list[RuntimeValue]:
        """The results. With `publish`, it may overwrite donated inputs, and only if it does so is that called."""
        state = self._state
        state.device.check_process()
        with self._lock:
            try:
                results = self.graph(values, publish and Transaction(state.raise_failed_checks, publish))
                state.raise_failed_checks()
            except BaseException:
                while state.unchecked:
                    state.unchecked.popitem()[0].forget_checks()
                raise
        state.device.queue.flush()
        for position, variable in self._demoted:
            if type(results[position]) is DeviceArray:
                results[position] = state.read(results[position], variable)
        return results

    def stages(self) -> Iterator[StageRunner]:
        """Every stage, those inside loops and branches too."""
        return (runner for runner in _all_runners(self.graph) if isinstance(runner, StageRunner))

    def kernels(self) -> list[Kernel]:
        """The launches of each stage's latest plan."""
        return [kernel for stage in self.stages() if stage.plan for kernel in stage.plan.generated.kernels]

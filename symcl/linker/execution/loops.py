"""The runner of a loop, whose steps the host launches on the device."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from symcl.graph.core import Apply, Variable
from symcl.graph.dtypes import DTYPES
from symcl.graph.interpreter.evaluation import empty_histories, run_host_loop
from symcl.graph.ops.control import Loop, Subgraph, changed_shape, check_steps
from symcl.graph.source_info import blame
from symcl.linker.array import DeviceArray, Runner, RuntimeValue, hold
from symcl.linker.execution.compile_state import CompileState
from symcl.linker.execution.stage import StageRunner
from symcl.linker.launch.transaction import Transaction
from symcl.opt.partition import Stage, split_into_stages
from symcl.opt.request import Rows

if TYPE_CHECKING:
    from symcl.linker.execution.program import GraphRunner

# A step that fails ends the loop, whose states nothing else has seen. So it has nothing to check or to publish.
_STEP = Transaction(lambda: None, lambda results: (), is_local=True)


class LoopRunner:
    """The runner of one loop.

    A body that is one stage is bound once and replayed, working in place on rows of the sequences and histories.
    Any other body needs the host at each step anyway, and is called like a function on copies of the rows.
    """

    def __init__(
        self,
        node: Apply,
        op: Loop,
        compile_state: CompileState,
        graph_runner: "Callable[[Subgraph, CompileState], GraphRunner]",
    ) -> None:
        self.node, self._op, self._state, self._device = node, op, compile_state, compile_state.device
        body = op.body
        parts = split_into_stages(body.inputs, body.outputs)
        needed = {x for part in parts if isinstance(part, Stage) for x in part.needed_on_host}
        changing = body.inputs[: op.sequences + op.states]
        # Rows of these go to the host at each step, so the whole sequence is fetched once instead.
        self._fetched = [n for n, x in enumerate(body.inputs[: op.sequences]) if x in needed]
        is_one_stage = len(parts) <= 1 and all(isinstance(part, Stage) for part in parts)
        donated = {n: op.sequences + n for n in range(op.states)}
        self.inner: list[Runner]
        if is_one_stage and not op.until and needed.isdisjoint(changing):
            states = range(op.sequences, op.sequences + op.states)
            rows = Rows(range(op.sequences), range(op.states, op.states + op.collected), states)
            stage = Stage(body.nodes, list(body.inputs), list(body.outputs), needed)
            self._replayed: StageRunner | None = StageRunner(stage, compile_state, (), rows)
            self._replayed.donated, self.inner = donated, [self._replayed]
        else:
            self._replayed, self._called = None, graph_runner(body, compile_state)
            self._called.donate(donated)
            self.inner = [self._called]

    def __call__(self, values: list[RuntimeValue]) -> list[RuntimeValue]:
        op, steps = self._op, int(self._state.read(values[0], self.node.inputs[0]))
        sequences, states, fixed = op.split_inputs(values[1:])
        with blame(self.node.origin):
            check_steps(steps, [sequence.shape[0] for sequence in sequences])
            if not steps:
                hold(states)
                return [*states, *empty_histories(op, list(map(self._placeholder, values, self.node.inputs)))]
            order = range(steps - 1, -1, -1) if op.backwards else range(steps)
            if self._replayed:
                return self._replay(self._replayed, order, sequences, states, fixed)
            return self._call(order, sequences, states, fixed)

    def _placeholder(self, value: RuntimeValue, variable: Variable) -> np.ndarray:
        """A host array of the value's shape. Only a scalar can decide a shape, so only that keeps its value."""
        if value.ndim == 0:
            return self._state.read(value, variable)
        return np.broadcast_to(np.zeros((), variable.dtype), value.shape)

    def _on_device(self, value: RuntimeValue) -> DeviceArray:
        if type(value) is DeviceArray:
            return value
        demotes = value.dtype == np.float64 and not self._device.target.float64
        return DeviceArray.from_numpy(value.astype("float32") if demotes else value, self._device)

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        return DeviceArray._wrap(self._device, self._device.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)

    def _replay(
        self,
        body: StageRunner,
        order: range,
        sequences: list[RuntimeValue],
        initial: list[RuntimeValue],
        fixed: list[RuntimeValue],
    ) -> list[RuntimeValue]:
        op, states = self._op, list(map(self._on_device, initial))
        values: list[RuntimeValue] = [*map(self._on_device, sequences), *states, *fixed]
        plan = body.prepare(values, [x.shape[1:] for x in sequences] + [x.shape for x in (*states, *fixed)])
        for state, shape in zip(states, plan.output_shapes, strict=False):
            if state.shape != shape:
                raise changed_shape(state.shape, shape)
        in_place = {n for n in range(op.states) if op.sequences + n in plan.spec.overwritten}
        states = [self._device.copy(state) if n in in_place else state for n, state in enumerate(states)]
        values[op.sequences : op.sequences + op.states] = states
        plan.set_inputs(values)
        histories = []
        for position in range(op.states, op.states + op.collected):
            output = plan.output(position)
            histories.append(self._empty((len(order), *plan.output_shapes[position]), DTYPES[output.dtype].numpy))
            plan.set_buffer(output.slot, histories[-1]._data)
        # Double buffering: each step reads the other states from one set of buffers and writes them to the other.
        moving = [n for n in range(op.states) if n not in in_place]
        ends, current = [(op.sequences + n, plan.output(n).slot) for n in moving], [states[n] for n in moving]
        buffers = [[self._empty(state.shape, state.dtype) for state in current] for _ in range(min(len(order), 2))]
        with self._device.lock:
            for step, row in enumerate(order):
                for (source, result), old, new in zip(ends, current, buffers[step % 2], strict=True):
                    plan.set_buffer(source, old._data)
                    plan.set_buffer(result, new._data)
                plan.set_row(row)
                plan.launch(again=step > 0)
                current = buffers[step % 2]
        for n, state in zip(moving, current, strict=True):
            states[n] = state
        return [*states, *histories]

    def _copy(self, target: DeviceArray, target_offset: int, source: DeviceArray, offset: int, nbytes: int) -> None:
        if nbytes:
            self._device.enqueue_copy(target._data, target_offset, source._data, offset, nbytes)

    def _row(self, sequence: RuntimeValue, row: int) -> RuntimeValue:
        if type(sequence) is not DeviceArray:
            return sequence[row, ...]
        result = self._empty(sequence.shape[1:], sequence.dtype)
        self._copy(result, 0, sequence, row * result.nbytes, result.nbytes)
        return result

    def _stack(self, rows: Sequence[RuntimeValue]) -> RuntimeValue:
        if not any(type(row) is DeviceArray for row in rows):
            return np.stack(rows)
        arrays = list(map(self._on_device, rows))
        result = self._empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
        for number, row in enumerate(arrays):
            self._copy(result, number * row.nbytes, row, 0, row.nbytes)
        return result

    def _call(
        self, order: range, sequences: list[RuntimeValue], states: list[RuntimeValue], fixed: list[RuntimeValue]
    ) -> list[RuntimeValue]:
        op = self._op
        for position in self._fetched:
            sequences[position] = self._state.read(sequences[position], self.node.inputs[1 + position])
        fixed = [self._on_device(value) if value.size > 64 else value for value in fixed]

        def run_body(row: int, states: list[RuntimeValue]) -> list[RuntimeValue]:
            values = [self._row(sequence, row) for sequence in sequences] + states + fixed
            return self._called(values, _STEP if row != order[0] else None)  # the first states are not the loop's own

        def is_true(condition: RuntimeValue) -> bool:
            return bool(self._state.read(condition, op.body.outputs[-1]))

        results = run_host_loop(op, order, states, run_body, is_true, self._stack)
        hold(results)
        return results

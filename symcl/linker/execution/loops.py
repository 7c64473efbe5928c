"""Runs a loop on the device."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from symcl.graph.core import Apply
from symcl.graph.interpreter.evaluation import empty_histories, take_steps
from symcl.graph.ops.control import Loop, Subgraph, changed_shape, check_steps
from symcl.graph.source_info import blame
from symcl.linker.array import DeviceArray
from symcl.linker.execution.compile_state import CompileState
from symcl.linker.execution.stage import StageRunner
from symcl.linker.opencl import driver
from symcl.opt.partition import Stage, split_into_stages
from symcl.opt.specialise import Rows


class LoopRunner:
    """A body that is one stage is bound once and replayed, working in place on rows of the sequences and histories.

    Any other body needs the host at each step anyway, and is called like a function on copies of the rows.
    """

    def __init__(
        self, node: Apply, op: Loop, session: CompileState, graph_runner: Callable[[Subgraph, CompileState], Any]
    ):
        self.node, self._op, self._state, self._device = node, op, session, session.device
        body = op.body
        parts = split_into_stages(body.inputs, body.outputs)
        needed = {x for part in parts if isinstance(part, Stage) for x in part.needed_on_host}
        changing = body.inputs[: op.sequences + op.states]
        # Rows of these go to the host at each step, so the whole sequence is fetched once instead.
        self._fetched = [n for n, x in enumerate(body.inputs[: op.sequences]) if x in needed]
        self._replays = not op.until and needed.isdisjoint(changing) and len(parts) <= 1
        self._replays = self._replays and all(isinstance(part, Stage) for part in parts)
        if self._replays:
            states = range(op.sequences, op.sequences + op.states)
            rows = Rows(range(op.sequences), range(op.states, op.states + op.collected), states)
            self.inner = [
                StageRunner(Stage(body.nodes, list(body.inputs), list(body.outputs), needed), session, (), rows)
            ]
        else:
            self.inner = [graph_runner(body, session)]

    def __call__(self, values: list[Any]) -> list[Any]:
        op, steps = self._op, int(self._state.read(values[0], self.node.inputs[0]))
        sequences, states, fixed = op.split_inputs(values[1:])
        with blame(self.node.origin):
            check_steps(steps, [sequence.shape[0] for sequence in sequences])
            if not steps:
                return states + empty_histories(op, list(map(self._stand_in, values, self.node.inputs)))
            order = range(steps - 1, -1, -1) if op.backwards else range(steps)
            return (self._replay if self._replays else self._call)(order, sequences, states, fixed)

    def _stand_in(self, value: Any, variable: Any) -> Any:
        """Only scalars can decide a shape, so larger arrays need not come to the host."""
        if value.ndim == 0:
            return self._state.read(value, variable)
        return np.broadcast_to(np.zeros((), variable.dtype), value.shape)

    def _on_device(self, value: Any) -> DeviceArray:
        if type(value) is DeviceArray:
            return value
        demotes = value.dtype == np.float64 and not self._device.target.float64
        return DeviceArray.from_numpy(value.astype("float32") if demotes else value, self._device)

    def _empty(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        dtype = np.dtype(dtype)
        return DeviceArray._wrap(self._device, self._device.allocate(math.prod(shape) * dtype.itemsize), shape, dtype)

    def _replay(self, order: range, sequences: list[Any], states: list[Any], fixed: list[Any]) -> list[Any]:
        op, states = self._op, list(map(self._on_device, states))
        values = [*map(self._on_device, sequences), *states, *fixed]
        plan = self.inner[0].prepare(values, [x.shape[1:] for x in sequences] + [x.shape for x in states + fixed])
        for state, shape in zip(states, plan.output_shapes, strict=False):
            if state.shape != shape:
                raise changed_shape(state.shape, shape)
        plan.set_inputs(values)
        histories = []
        for position in range(op.states, op.states + op.collected):
            histories.append(self._empty((len(order), *plan.output_shapes[position]), plan.output(position).dtype))
            plan.set_buffer(plan.output(position).slot, histories[-1]._data)
        ends = [(op.sequences + n, plan.output(n).slot) for n in range(op.states)]
        # Each step reads the states from one set of buffers and writes them to the other.
        turns = [[self._empty(state.shape, state.dtype) for state in states] for _ in range(min(len(order), 2))]
        for step, row in enumerate(order):
            for (source, result), old, new in zip(ends, states, turns[step % 2], strict=True):
                plan.set_buffer(source, old._data)
                plan.set_buffer(result, new._data)
            plan.set_row(row)
            plan.launch(again=step > 0)
            states = turns[step % 2]
        return states + histories

    def _copy(self, target: DeviceArray, target_offset: int, source: DeviceArray, offset: int, count: int) -> None:
        cl = driver.pyopencl()
        try:
            if count:
                place = {"byte_count": count, "src_offset": offset, "dst_offset": target_offset}
                cl.enqueue_copy(self._device.queue, target._data, source._data, **place)
        except cl.Error as error:
            raise self._device.failure(error) from None

    def _row(self, sequence: Any, row: int) -> Any:
        if type(sequence) is not DeviceArray:
            return sequence[row, ...]
        result = self._empty(sequence.shape[1:], sequence.dtype)
        self._copy(result, 0, sequence, row * result.nbytes, result.nbytes)
        return result

    def _stack(self, rows: list[Any]) -> Any:
        if not any(type(row) is DeviceArray for row in rows):
            return np.stack(rows)
        rows = list(map(self._on_device, rows))
        result = self._empty((len(rows), *rows[0].shape), rows[0].dtype)
        for number, row in enumerate(rows):
            self._copy(result, number * row.nbytes, row, 0, row.nbytes)
        return result

    def _call(self, order: range, sequences: list[Any], states: list[Any], fixed: list[Any]) -> list[Any]:
        op = self._op
        for position in self._fetched:
            sequences[position] = self._state.read(sequences[position], self.node.inputs[1 + position])
        fixed = [self._on_device(value) if value.size > 64 else value for value in fixed]

        def run_body(row: int, states: list[Any]) -> list[Any]:
            return self.inner[0]([self._row(sequence, row) for sequence in sequences] + states + fixed)

        def is_true(condition: Any) -> bool:
            return bool(self._state.read(condition, op.body.outputs[-1]))

        return take_steps(op, order, states, run_body, is_true, self._stack)

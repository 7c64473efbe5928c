"""The runner of a collective, which overlaps communication with the kernels that compute its later inputs.

The stage before it is queued whole. A second queue reads each input as soon as the kernel that writes it has ended,
and the host combines one bucket after the other. Cutting the stage instead would cost fusion and changes of layout.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from symcl.graph.core import Apply, Array
from symcl.graph.dtypes import DTYPES
from symcl.graph.ops.collectives import ArraySpecs, BucketReducer, Collective, buckets_of, parts_of
from symcl.graph.source_info import CALL_ERRORS
from symcl.linker.array import DeviceArray, Runner, RuntimeValue
from symcl.linker.execution.compile_state import CompileState
from symcl.linker.execution.stage import StageRunner
from symcl.linker.opencl.bindings.handles import DeviceBuffer, DeviceEvent
from symcl.linker.opencl.transfers import pinned_memory


@dataclass
class _GradientBucket:
    """Pinned host memory, and the part of it for each input's position."""

    buffer: DeviceBuffer
    memory: Array
    parts: dict[int, Array]


class CollectiveRunner:
    """The runner of one collective. `earlier` holds the runners before it."""

    def __init__(self, node: Apply, op: Collective, state: CompileState, earlier: Sequence[Runner]) -> None:
        self.node, self._op, self._state = node, op, state
        stages = [runner for runner in earlier if isinstance(runner, StageRunner)]
        producers = {x: (stage, position) for stage in stages for position, x in enumerate(stage.stage.outputs)}
        self._producers = [producers.get(x) for x in node.inputs]
        for stage, _ in filter(None, self._producers):
            stage.excluding |= {"late_packing"}  # which would hold every result back until the last launch
        self._queue = state.device.new_queue()
        self._layout: ArraySpecs = []
        self._buckets: list[_GradientBucket] = []
        self._uploads: list[DeviceEvent] = []  # the latest call's, which may still be reading the buckets

    def __call__(self, values: list[RuntimeValue]) -> list[RuntimeValue]:
        device = self._state.device
        layout = [(value.shape, value.dtype.name) for value in values]
        combine, processes = self._op.start(self.node, layout)
        try:
            if self._uploads:
                device.wait(self._uploads[-1])
                self._uploads = []
            if layout != self._layout:
                self._buckets = [self._new_bucket(layout, positions) for positions in buckets_of(layout)]
                self._layout = layout
            self._combine(combine, [self._download(bucket, values) for bucket in self._buckets])
            results = {n: self._result(part, values[n]) for bucket in self._buckets for n, part in bucket.parts.items()}
        except device.errors as error:
            raise device.failure(error) from None
        return [*(results[position] for position in range(len(values))), np.array(processes, "int32")]

    def _new_bucket(self, layout: ArraySpecs, positions: list[int]) -> _GradientBucket:
        count = sum(math.prod(layout[position][0]) for position in positions)
        buffer, memory = pinned_memory(self._queue, count or 1, DTYPES[layout[positions[0]][1]].numpy)
        memory = memory[:count]
        return _GradientBucket(buffer, memory, dict(zip(positions, parts_of(memory, layout, positions), strict=True)))

    def _download(self, bucket: _GradientBucket, values: list[RuntimeValue]) -> list[DeviceEvent]:
        """Start filling a bucket, and return the events of that."""
        events, device = [], self._state.device
        for position, part in bucket.parts.items():
            value, producer = values[position], self._producers[position]
            if type(value) is not DeviceArray:
                part[...] = value
            elif part.size:
                plan = producer[0].plan if producer else None
                ready = (producer and plan and plan.event_of(producer[1])) or device.enqueue_marker()
                events.append(device.enqueue_read(self._queue, value._data, part, ready))
        device.queue.flush()
        self._queue.flush()
        return events

    def _combine(self, combine: BucketReducer, downloads: list[list[DeviceEvent]]) -> None:
        state = self._state
        for bucket, events in zip(self._buckets, downloads, strict=True):
            for event in reversed(events):
                state.device.wait(event)
            if bucket is self._buckets[-1]:  # the checks may be anywhere in the stage
                try:
                    state.raise_failed_checks()
                except CALL_ERRORS:
                    combine(bucket.memory, True)
                    raise
            combine(bucket.memory, False)

    def _result(self, part: Array, value: RuntimeValue) -> RuntimeValue:
        """Only the main queue may write to a pooled buffer, since kernels that are queued may still be using it."""
        if type(value) is not DeviceArray:
            return part.copy()
        device = self._state.device
        buffer = device.allocate(part.nbytes)
        if part.size:
            self._uploads.append(device.enqueue_write(buffer, part))
        return DeviceArray._wrap(device, buffer, part.shape, part.dtype)

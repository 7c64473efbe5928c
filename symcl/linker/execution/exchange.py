"""Runs a collective while the device is still computing its later inputs.

The stage before it is queued whole. A second queue reads each input as soon as the kernel that writes it has ended,
and the host combines one bucket after the other. Cutting the stage instead would cost fusion and changes of layout.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symcl.graph.core import Apply, Array
from symcl.graph.ops.collectives import Collective, Combine, Layout, buckets_of, parts_of
from symcl.graph.source_info import CALL_ERRORS
from symcl.linker.array import DeviceArray
from symcl.linker.execution.compile_state import CompileState
from symcl.linker.execution.stage import StageRunner
from symcl.linker.opencl import driver


@dataclass
class _Bucket:
    """Pinned host memory, and the part of it for each input's position."""

    buffer: Any
    memory: Array
    parts: dict[int, Array]


class Exchange:
    """The step for one collective. `earlier` holds the steps before it."""

    def __init__(self, node: Apply, op: Collective, session: CompileState, earlier: Sequence[Any]) -> None:
        self.node, self._op, self._state, self._cl = node, op, session, driver.pyopencl()
        stages = [step for step in earlier if isinstance(step, StageRunner)]
        makers = {x: (stage, position) for stage in stages for position, x in enumerate(stage.stage.outputs)}
        self._makers = [makers.get(x) for x in node.inputs]
        for stage, _ in filter(None, self._makers):
            stage.excluding |= {"late_packing"}  # which would hold every result back until the last launch
        self._queue = self._cl.CommandQueue(session.device.context)
        self._layout: Layout = []
        self._buckets: list[_Bucket] = []
        self._uploads: list[Any] = []  # the latest call's, which may still be reading the buckets

    def __call__(self, values: list[Any]) -> list[Any]:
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
        except self._cl.Error as error:
            raise device.failure(error) from None
        return [*(results[position] for position in range(len(values))), np.array(processes, "int32")]

    def _new_bucket(self, layout: Layout, positions: list[int]) -> _Bucket:
        cl, dtype = self._cl, np.dtype(layout[positions[0]][1])
        count = sum(math.prod(layout[position][0]) for position in positions)
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        buffer = cl.Buffer(self._queue.context, flags, (count or 1) * dtype.itemsize)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        memory = cl.enqueue_map_buffer(self._queue, buffer, access, 0, (count or 1,), dtype)[0][:count]
        return _Bucket(buffer, memory, dict(zip(positions, parts_of(memory, layout, positions), strict=True)))

    def _download(self, bucket: _Bucket, values: list[Any]) -> list[Any]:
        """Start filling a bucket, and return the events of that."""
        events, main = [], self._state.device.queue
        for position, part in bucket.parts.items():
            value, maker = values[position], self._makers[position]
            if type(value) is not DeviceArray:
                part[...] = value
            elif part.size:
                plan = maker[0].plan if maker else None
                ready = (maker and plan and plan.event_of(maker[1])) or self._cl.enqueue_marker(main)
                events.append(self._cl._enqueue_read_buffer(self._queue, value._data, part, 0, [ready], False))
        main.flush()
        self._queue.flush()
        return events

    def _combine(self, combine: Combine, downloads: list[list[Any]]) -> None:
        session = self._state
        for bucket, events in zip(self._buckets, downloads, strict=True):
            for event in reversed(events):
                session.device.wait(event)
            if bucket is self._buckets[-1]:  # the checks may be anywhere in the stage
                try:
                    session.raise_failed_checks()
                except CALL_ERRORS:
                    combine(bucket.memory, True)
                    raise
            combine(bucket.memory, False)

    def _result(self, part: Array, value: Any) -> Any:
        """Only the main queue may write to a pooled buffer, since kernels that are queued may still be using it."""
        if type(value) is not DeviceArray:
            return part.copy()
        device = self._state.device
        buffer = device.allocate(part.nbytes)
        if part.size:
            self._uploads.append(self._cl._enqueue_write_buffer(device.queue, buffer, part, 0, None, False))
        return DeviceArray._wrap(device, buffer, part.shape, part.dtype)

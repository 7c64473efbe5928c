"""Instrumented plans, for profiling and debugging. A plan that is not instrumented pays nothing for them."""

from collections.abc import Callable, Mapping
from functools import cache, partial

from symcl.codegen.emit.kernel import Kernel
from symcl.graph.core import Array, Variable
from symcl.linker.launch.plan import Plan
from symcl.linker.opencl.bindings.handles import DeviceEvent, DeviceQueue
from symcl.linker.opencl.device import OpenCLDevice


class InstrumentedPlan(Plan):
    """A plan whose every launch goes through `launch_one`."""

    needs_events, may_commit = True, False

    def bind(self, values: dict[str, int], host_values: Mapping[Variable, Array]) -> None:
        """Set the sizes, as any plan does."""
        super().bind(values, host_values)
        pairs = zip(self.generated.kernels, self._launches, strict=True)
        self._launches = [partial(self.launch_one, *pair) for pair in pairs]

    def launch_one(self, kernel: Kernel, launch: "partial[DeviceEvent]") -> DeviceEvent:
        """Queue one kernel, and return its event."""
        return launch()


@cache
def timing_queue(device: OpenCLDevice) -> DeviceQueue:
    """A profiling queue. The device's own is not one, since timestamps slow down every launch."""
    return device.new_queue(profiling=True)


class TimedPlan(InstrumentedPlan):
    """A plan that runs on the timing queue, in order with the device's own, and hands each event to `record`."""

    record: Callable[[Plan, Kernel, DeviceEvent], None]
    _last: DeviceEvent | None  # of the latest launch
    _earlier: list[DeviceEvent] | None  # what the next launch must wait for

    def launch_one(self, kernel: Kernel, launch: "partial[DeviceEvent]") -> DeviceEvent:
        """Queue one kernel on the timing queue."""
        event = self._last = launch.func(timing_queue(self.device), *launch.args[1:], wait_for=self._earlier)
        self._earlier = None
        self.record(self, kernel, event)
        if self._loaded.is_first_launch:  # the launch will be waited for at once
            timing_queue(self.device).flush()
        return event

    def launch(self, again: bool = False) -> None:
        """Queue the kernels after all earlier work, and before all later work."""
        self._last, self._earlier = None, [self.device.enqueue_marker()]
        self.device.queue.flush()
        try:
            super().launch(again)
        finally:
            timing_queue(self.device).flush()
            if self._last is not None:
                self.device.enqueue_barrier(self._last)

"""Ways to look on while a compiled program runs. A program that nobody watches pays nothing for them."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

from symcl.codegen.emit.kernel import Kernel
from symcl.graph.core import Array, Variable
from symcl.linker.launch.plan import Plan
from symcl.linker.opencl import driver
from symcl.linker.opencl.device import OpenCLDevice


class WatchedPlan(Plan):
    """A plan whose every launch goes through `launch_one`."""

    needs_events = True

    def bind(self, values: dict[str, int], host_values: Mapping[Variable, Array]) -> None:
        """Set the sizes, as any plan does."""
        super().bind(values, host_values)
        pairs = zip(self.draft.kernels, self._launches, strict=True)
        self._launches = [partial(self.launch_one, *pair) for pair in pairs]

    def launch_one(self, kernel: Kernel, launch: "partial[Any]") -> Any:
        """Queue one kernel, and return its event."""
        return launch()


@cache
def timing_queue(device: OpenCLDevice) -> Any:
    """A second queue, whose events have times. The device's own has none, since they slow down every launch."""
    cl = driver.pyopencl()
    return cl.CommandQueue(device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)


class TimedPlan(WatchedPlan):
    """Runs on the timing queue, in step with the device's own, and hands each kernel's event to `record`."""

    record: Callable[[Plan, Kernel, Any], None]

    def launch_one(self, kernel: Kernel, launch: "partial[Any]") -> Any:
        """Queue one kernel on the timing queue."""
        self._last = launch.func(timing_queue(self.device), *launch.args[1:], wait_for=self._earlier)
        self._earlier: list[Any] | None = None
        self.record(self, kernel, self._last)
        if self._unproven:  # the launch will be waited for at once
            timing_queue(self.device).flush()
        return self._last

    def launch(self, again: bool = False) -> None:
        """Queue the kernels after all earlier work, and before all later work."""
        cl, queue = self._cl, self.device.queue
        self._last, self._earlier = None, [cl.enqueue_marker(queue)]
        queue.flush()
        try:
            super().launch(again)
        finally:
            timing_queue(self.device).flush()
            if self._last is not None:
                cl.enqueue_barrier(queue, wait_for=[self._last])


def graph_runners(root: Any) -> Iterator[Any]:
    """A `GraphRunner`, and those inside its loops and branches."""
    pending = [root]
    while pending:
        step = pending.pop()
        if hasattr(step, "steps"):
            yield step
        pending += getattr(step, "steps", None) or getattr(step, "inner", [])

"""Command lists: all the launches of a plan as one call into the C extension."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from symcl.linker.opencl.bindings.handles import DeviceKernel, DeviceQueue
from symcl.linker.planning.plan_spec import PlanSpec

if TYPE_CHECKING:
    from symcl.linker.opencl.bindings._native import CommandList


def record(
    spec: PlanSpec, kernels: Sequence[DeviceKernel], queue: DeviceQueue, slots: Sequence[int], event_launch: int | None
) -> "CommandList":
    """The command list whose `run` takes a buffer for each of the `slots`. The kernels must be native ones."""
    from symcl.linker.opencl.bindings._native import CommandList

    buffer_of = {slot: number for number, slot in enumerate(slots)}
    bindings = tuple(
        (number, position, buffer_of[slot])
        for number, launch in enumerate(spec.launches)
        for position, slot in enumerate(launch.arguments)
        if slot in buffer_of
    )
    return CommandList(queue, tuple(kernels), bindings, len(slots), -1 if event_launch is None else event_launch)

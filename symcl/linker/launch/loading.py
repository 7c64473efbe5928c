"""The kernel objects of a plan."""

from collections.abc import Sequence

from symcl.linker.opencl.bindings.handles import DeviceEvent
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.opencl.parallel_builds import build_all
from symcl.linker.planning.plan_spec import PlanSpec


class LoadedKernels:
    """A kernel object for each launch of a plan spec, from programs that are built or found in a cache."""

    def __init__(self, spec: PlanSpec, device: OpenCLDevice) -> None:
        self._launches = spec.launches
        self._unlaunched = dict(enumerate(build_all(device, spec.programs)))  # the programs that have not run yet
        self.kernels = [self._unlaunched[launch.program].new_kernel(launch.name) for launch in spec.launches]

    @property
    def is_first_launch(self) -> bool:
        """Whether `launched` still wants to be called."""
        return bool(self._unlaunched)

    def launched(self, events: Sequence[DeviceEvent]) -> None:
        """Note that all the kernels have been queued, with these events."""
        for number in list(self._unlaunched):
            launches = zip(self._launches, events, strict=True)
            self._unlaunched[number].launched([event for launch, event in launches if launch.program == number])
            del self._unlaunched[number]

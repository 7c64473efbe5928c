"""The kernel objects of a plan."""

from collections.abc import Sequence

from symcl.linker.opencl.bindings.handles import DeviceEvent
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.opencl.kernel_cache import programs_for
from symcl.linker.opencl.programs import keep_loaded
from symcl.linker.planning.plan_spec import PlanSpec


class LoadedKernels:
    """A kernel object for each launch of a plan spec, from programs that are built or found in a cache."""

    def __init__(self, spec: PlanSpec, device: OpenCLDevice) -> None:
        programs = programs_for(device, spec.programs)
        keep_loaded([(program, source.name) for program, source in zip(programs, spec.programs, strict=True)])
        self._unlaunched = [programs[launch.program] for launch in spec.launches]  # until the first launch
        self.kernels = [x.new_kernel(launch.name) for x, launch in zip(self._unlaunched, spec.launches, strict=True)]

    @property
    def is_first_launch(self) -> bool:
        """Whether `launched` still wants to be called."""
        return bool(self._unlaunched)

    def launched(self, events: Sequence[DeviceEvent]) -> None:
        """Note that all the kernels have been queued, with these events."""
        if self._unlaunched:
            for program, event in zip(self._unlaunched, events, strict=True):
                program.launched([event])
            self._unlaunched = []

"""The autotuner's benchmark: one matmul, without its epilogue, on random data under different schedules."""

import math
import time

import numpy as np

from symcl.codegen.matmul.schedules import MatmulSchedule
from symcl.graph.core import Array
from symcl.graph.dtypes import DTYPES, is_narrow_float
from symcl.graph.shapes.integers import Integer, product, value_of
from symcl.linker.launch.instrumentation import TimedPlan
from symcl.linker.opencl.bindings.handles import DeviceEvent
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.planning.plan_spec import GeneratedCode
from symcl.opt.ir.matmul import Matmul
from symcl.opt.scheduling.groups import Group
from symcl.opt.specialise import Specialisation

_DISTINCT_NUMBERS = 1_000_003  # a prime, so that no stride of a larger array meets the same numbers again
_TIMING_SECONDS, _MOST_RUNS = 0.02, 30


def without_epilogue(group: Group) -> Group:
    """The matmul of a group, stored as it is."""
    assert group.anchor is not None
    return Group(group.shape, (), group.members[:1], group.anchor, {group.anchor})


def _random(size: int, dtype: str, seed: int) -> Array:
    numbers = np.random.default_rng(seed).standard_normal(min(size, _DISTINCT_NUMBERS))
    row = DTYPES[dtype]
    return np.resize((numbers if row.kind == "f" else np.abs(numbers)).astype(dtype), size).view(row.numpy)


class Benchmark:
    """A matmul's operands on the device, in the sizes of the call that is being compiled."""

    def __init__(self, group: Group, specialisation: Specialisation, device: OpenCLDevice) -> None:
        assert isinstance(group.anchor, Matmul)
        self._matmul, self._device, self._symbols = group.anchor, device, specialisation.symbols
        launches = [[without_epilogue(group)]]
        self._alone = Specialisation(
            specialisation.setting, [], [(group.anchor.storage, group.shape)], launches, [], []
        )
        self._operands = {
            tensor: device.upload(_random(self._value(tensor.size), tensor.dtype, seed))
            for seed, tensor in enumerate(group.anchor.sources)
        }
        self._result = device.upload(np.zeros(self._value(group.anchor.size), group.anchor.dtype))
        self._events: list[DeviceEvent] = []

    def _value(self, integer: Integer) -> int:
        return value_of(integer, self._symbols)

    def plan(self, schedule: MatmulSchedule) -> TimedPlan:
        """The schedule's kernels, built and ready to launch. Raises DeviceError if the driver refuses them."""
        generated = GeneratedCode(self._alone, lambda writer, ranked: schedule)
        plan, events = TimedPlan.of(generated, self._device), self._events
        plan.record = lambda plan, kernel, event: events.append(event)
        plan.bind({symbol.name: value for symbol, value in self._symbols.items()}, {})
        plan.set_row(0)
        for tensor, array in self._operands.items():
            plan.set_buffer(generated.slots[tensor.storage], array._data)
        return plan

    def _run(self, plan: TimedPlan) -> float:
        self._events.clear()
        plan.set_buffer(plan.output(0).slot, self._result._data)
        plan.launch()
        for event in self._events:
            self._device.wait(event)
        return (self._events[-1].profile.end - self._events[0].profile.start) * 1e-9

    def seconds(self, plan: TimedPlan) -> float:
        """The shortest of several runs."""
        times, start = [self._run(plan)], time.perf_counter()
        while len(times) < 3 or (len(times) < _MOST_RUNS and time.perf_counter() - start < _TIMING_SECONDS):
            times.append(self._run(plan))
        return min(times)

    def result(self, plan: TimedPlan) -> Array:
        """What the plan computes, with NaN wherever it writes nothing."""
        self._result = self._device.upload(np.full(self._result.shape, np.nan, self._result.dtype))
        self._run(plan)
        return self._result.get()

    def agrees(self, result: Array, reference: Array) -> bool:
        """Whether each element differs by no more than another order of summing explains."""
        target, k = self._alone.setting.target, self._value(product(self._matmul.reduction_shape))
        tolerance = DTYPES[self._matmul.dtype].eps * (32 + 4 * math.sqrt(k))
        may_round = target.matmul_precision != "float32" or any(is_narrow_float(x.dtype) for x in self._operands)
        if target.matrix_atom and self._matmul.dtype == "float32" and may_round:
            tolerance = max(tolerance, 0.03)  # some schedules round the operands, and others do not
        scale = math.sqrt(float(np.mean(np.square(reference), dtype="float64")))
        return bool(np.abs(result - reference).max() <= tolerance * scale)

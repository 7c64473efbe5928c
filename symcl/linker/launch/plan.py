"""A plan: prepared launches for one stage, replayed for every call whose sizes it accepts."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from symcl.graph.core import Array, Variable
from symcl.graph.dtypes import DTYPES
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.indexing import out_of_range
from symcl.graph.shapes.integers import Integer, symbols_of, value_of
from symcl.graph.source_info import CALL_ERRORS, blame
from symcl.linker.array import DeviceArray, integer_range
from symcl.linker.launch import command_list
from symcl.linker.opencl import driver
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.opencl.parallel_builds import build_all
from symcl.linker.planning.plan_spec import Draft, Output, PlanSpec
from symcl.linker.planning.sizes import calculator, tester
from symcl.opt.host_values import HostExpression

_MOST_INDICES_TO_SCAN = 2**16  # on the host at each call; more take longer than a wait for the device


class Plan:
    """Each launch has a kernel object of its own, so a call sets only the arguments that change.

    `accepts` and `bind` fit it to a call's sizes; `run` then makes the call. It is for one thread at a time.
    The first call launches through pyopencl, and later ones as a `Batch` where that is possible.
    """

    needs_events = False  # for each launch, which a batch does not give

    def __init__(self, spec: PlanSpec, device: OpenCLDevice, draw: Callable[[], Draft]) -> None:
        self.spec, self.device, self._draw, self._cl = spec, device, draw, driver.pyopencl()
        self.checks, self._guards_hold = spec.checks, tester(spec.guards)
        self._unproven = dict(enumerate(build_all(device, spec.programs)))  # the programs that have not run yet
        self._objects = [self._unproven[launch.program].kernel(launch.name) for launch in spec.launches]

        # For each slot, the functions that set it in the kernels that take it.
        self._setters: dict[int | None, list[Any]] = defaultdict(list)
        numbers = {*spec.integers, *spec.rows, *(n for n, x in enumerate(spec.inputs) if x.by_value)}
        for launch, target in zip(spec.launches, self._objects, strict=True):
            for position, slot in enumerate(launch.arguments):
                # Given bytes, set_arg first tries them as a buffer object, which takes longer than a launch.
                setter = getattr(target, "_set_arg_buf", target.set_arg) if slot in numbers else target.set_arg
                self._setters[slot].append(partial(setter, position))
        used = [(n, x) for n, x in enumerate(spec.inputs) if n in self._setters]
        self._number_inputs = [(n, DTYPES[x.dtype].compute) for n, x in used if x.by_value]
        self._array_inputs = [n for n, x in used if not x.by_value]
        self._result_slots = [n for n, _ in enumerate(spec.results, len(spec.inputs))]

        self._constants = {slot: device.upload(data) for slot, data in spec.constants.items()}
        for slot, array in self._constants.items():
            self.set_buffer(slot, array._data)
        self._status: DeviceArray | None = None
        checking = (n for n, launch in enumerate(spec.launches) if spec.status in launch.arguments)
        self._last_check = max(checking, default=0)
        self._calculate = calculator(self._quantities())
        self._buffers: list[Any] = []
        self._capacities: list[int] = []
        self._events: list[Any] = []  # of the latest launch
        self._batch: command_list.CommandList | None = None
        self._may_batch = command_list.is_available(device)

    @classmethod
    def of(cls, draft: Draft, device: OpenCLDevice) -> Self:
        """The plan for a draft's blueprint."""
        return cls(draft.spec, device, lambda: draft)

    @cached_property
    def draft(self) -> Draft:
        """Its kernels and tensors. For a blueprint from the cache, they are worked out again now."""
        return self._draw()

    def _quantities(self) -> list[Integer]:
        """Every size that `bind` needs, in the order that it takes them."""
        spec = self.spec
        return [
            *(nbytes for sizes in spec.scratch for nbytes in sizes.values()),
            *(integer for integer, _ in spec.integers.values()),
            *(launch.work_groups for launch in spec.launches),
            *spec.results,
            *(extent for _, shape in spec.outputs for extent in shape),
            *(check.extent for check in self.checks),
        ]

    def accepts(self, values: dict[str, int], host_values: Mapping[Variable, Array]) -> bool:
        """Whether the plan is valid for these values of its symbols. It adds those of the symbols that it derives."""
        try:
            for symbol, recipe in self.spec.derived:
                values[symbol.name] = int(recipe.run(partial(_value, values), host_values))
                if not symbol.low <= values[symbol.name] <= symbol.high:
                    return False
        except CALL_ERRORS:
            return False  # making a new plan raises the error with its context
        return self._guards_hold(values)

    def bind(self, values: dict[str, int], host_values: Mapping[Variable, Array]) -> None:
        """Set the sizes, and take enough scratch memory."""
        self.symbols, spec = values, self.spec
        numbers = iter(self._calculate(values))
        needed = [max(next(numbers) for _ in slots) for slots in spec.scratch]
        if len(self._buffers) < len(needed) or any(map(int.__gt__, needed, self._capacities)):
            self.release()
            self._buffers, self._capacities = [self.device.allocate(size) for size in needed], needed
            for slots, buffer in zip(spec.scratch, self._buffers, strict=True):
                for slot in slots:
                    self.set_buffer(slot, buffer)
        for slot, (_, dtype) in spec.integers.items():
            # A 32-bit kernel uses a larger number only in sums whose true value fits, so wrapping is harmless.
            packed = np.array(next(numbers) % 2**64, "uint64").astype(dtype).tobytes()
            for setter in self._setters[slot]:
                setter(packed)
        self._sizes = [(next(numbers) * launch.group_size, launch.group_size) for launch in spec.launches]
        if self._batch:
            self._batch.resize(self._sizes)
        else:
            queue, enqueue = self.device.queue, self._cl.enqueue_nd_range_kernel
            pairs = zip(self._objects, self._sizes, strict=True)
            self._launches = [partial(enqueue, queue, target, (total,), (group,)) for target, (total, group) in pairs]
        self._result_bytes = [next(numbers) or 1 for _ in spec.results]
        self.output_shapes = [tuple(next(numbers) for _ in shape) for _, shape in spec.outputs]
        self._check_extents = list(numbers)
        self._returns: list[Any] = []
        for (output, _), shape in zip(spec.outputs, self.output_shapes, strict=True):
            if isinstance(output, HostExpression):
                self._returns.append((None, output.run(partial(_value, values), host_values), None))
            elif output.slot in self._constants:
                array = DeviceArray._wrap(
                    self.device, self._constants[output.slot]._data, shape, np.dtype(output.dtype)
                )
                self._returns.append((None, array, None))
            else:
                self._returns.append((output.slot, shape, np.dtype(output.dtype)))

    @property
    def held_bytes(self) -> int:
        """The size of the scratch memory and the constants."""
        return sum(self._capacities) + sum(array.nbytes for array in self._constants.values())

    def release(self) -> None:
        """Give back the scratch memory until the next `bind`."""
        self._buffers, self._capacities = [], []

    def output(self, position: int) -> Output:
        """Where an output of a loop's body is held."""
        output = self.spec.outputs[position][0]
        assert isinstance(output, Output)
        return output

    def event_of(self, position: int) -> Any:
        """The event after which an output of the latest `run` is complete, or None if that is not known."""
        self.needs_events = True
        output = self.spec.outputs[position][0]
        number = output.writer if isinstance(output, Output) else None
        return self._events[number] if number is not None and self._events else None

    def set_buffer(self, slot: int, buffer: Any) -> None:
        """Pass a buffer to each kernel that takes the slot. The caller keeps it alive until they are launched."""
        for setter in self._setters[slot]:
            setter(buffer)

    def set_row(self, row: int) -> None:
        """Move a loop's body to another row of its sequences and histories."""
        for slot, dtype in self.spec.rows.items():
            packed = np.dtype(dtype).type(row).tobytes()
            for setter in self._setters[slot]:
                setter(packed)

    def set_inputs(self, values: list[Any]) -> None:
        """Pass the inputs to the kernels. An array that is uploaded takes its place in `values`."""
        for slot, buffer in zip(self._array_inputs, self._input_buffers(values)):
            for setter in self._setters[slot]:
                setter(buffer)

    def _input_buffers(self, values: list[Any]) -> list[Any]:
        """Pass on all that a call gives but its buffers, and return those."""
        for slot, dtype in self._number_inputs:
            packed = values[slot].astype(dtype).tobytes()
            for setter in self._setters[slot]:
                setter(packed)
        if self.checks and self._status is None:
            self._status = self.device.upload(np.zeros(len(self.checks), "int32"))
            for setter in self._setters[self.spec.status]:
                setter(self._status._data)
        for slot in self._array_inputs:
            if type(values[slot]) is not DeviceArray:
                values[slot] = self.device.upload(values[slot].astype(self.spec.inputs[slot].dtype, copy=False))
        return [values[slot]._data for slot in self._array_inputs]

    def _ready_batch(self) -> command_list.CommandList | None:
        """The batch, if this launch is to use one."""
        if self._batch is None and self._may_batch and not (self._unproven or self.needs_events):
            slots, watched = self._array_inputs + self._result_slots, self._last_check if self.checks else None
            made = command_list.CommandList(self.spec, self._objects, self.device, slots, watched)
            made.resize(self._sizes)
            self._batch, self._events = made, []
        return self._batch

    def launch(self, again: bool = False) -> None:
        """Queue the kernels. A loop's later steps run it `again`, without those whose results would be the same."""
        if ready := self._batch if again else self._ready_batch():
            ready.launch(self.spec.once if again else 0)
            return
        kept = self._events[: self.spec.once] if again else []
        try:
            events = self._events = kept + [launch() for launch in self._launches[len(kept) :]]
        except self._cl.Error as error:
            raise self.device.failure(error) from None
        for number in list(self._unproven):
            launches = zip(self.spec.launches, events, strict=True)
            self._unproven[number].launched([event for launch, event in launches if launch.program == number])
            del self._unproven[number]

    def run(self, values: list[Any]) -> list[Any]:
        """The stage's outputs, without waiting for them."""
        device, ready = self.device, self._ready_batch()
        held = device.pool.allocate_each(self._result_bytes)
        if ready:
            ready.run(self._input_buffers(values) + held)
        else:
            for slot, buffer in zip(self._result_slots, held):
                self.set_buffer(slot, buffer)
            self.set_inputs(values)
            self.launch()
        outputs, count, wrap = [], len(values), DeviceArray._wrap
        for slot, shape, dtype in self._returns:
            if slot is None:
                outputs.append(shape)  # the value itself
            elif slot >= count:
                outputs.append(wrap(device, held[slot - count], shape, dtype))
            elif type(value := values[slot]) is DeviceArray:
                outputs.append(wrap(device, value._data, shape, dtype))
            else:
                outputs.append(value.reshape(shape))
        return outputs

    def has_valid_indices(self, values: list[Any]) -> bool:
        """Whether the host knows that every check will pass on these inputs, so that it need not wait for them."""
        for check, extent in zip(self.checks, self._check_extents):
            known = _input_range(values[check.indices]) if isinstance(check.indices, int) else check.indices
            if known is None or known[0] < -extent or known[1] >= extent:
                return False
        return True

    def raise_failed_check(self) -> None:
        """Wait for the launches that check indices and assertions, and raise the error of the first that failed."""
        status, self._status = self._status, None  # it is trusted again only once it is seen to be clear
        if status is not None and self._objects:
            event = self._batch.event if self._batch else self._events[self._last_check]
            words = self.device.download_after(event, status)
            for check, extent, word in zip(self.checks, self._check_extents, words.tolist(), strict=True):
                if word:
                    with blame(check.node.origin):
                        if isinstance(check.node.op, Assert):
                            raise check.node.op.failure()
                        position = word if -(2**31) < word < 2**31 - 1 else None
                        raise IndexError(out_of_range(check.axis, extent, position))
            self._status = status

    def forget_checks(self) -> None:
        """Drop what the checks found, for a call that has failed anyway."""
        self._status = None


def _input_range(value: Any) -> tuple[int, int] | None:
    if type(value) is DeviceArray:
        return value._range
    return integer_range(value) if value.size <= _MOST_INDICES_TO_SCAN else None


def _value(values: Mapping[str, int], integer: Integer) -> int:
    return value_of(integer, {symbol: values[symbol.name] for symbol in symbols_of(integer)})

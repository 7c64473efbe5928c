"""A plan: prepared launches for one stage, replayed for every call whose sizes it accepts."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from symcl.codegen.generate import Chooser, generate
from symcl.codegen.kernel import Status, program_source, register_dtype
from symcl.graph.core import Array, Variable
from symcl.graph.integers import Integer, symbols_of, value_of
from symcl.graph.ops.indexing import out_of_range
from symcl.graph.origin import located
from symcl.graph.rewriting import collector_paused
from symcl.linker import driver
from symcl.linker.array import DeviceArray, integer_range
from symcl.linker.memory import assign_buffers
from symcl.linker.opencl import OpenCLDevice, Program
from symcl.linker.parallel_builds import build_all, into_programs
from symcl.linker.sizes import calculator, tester
from symcl.opt.host_values import Recipe
from symcl.opt.specialise import ROW, Specialisation
from symcl.opt.tensors import Source, Tensor

_MOST_INDICES_TO_SCAN = 2**16  # on the host at each call; more take longer than a wait for the device


class Plan:
    """Each launch has a kernel object of its own, so a call sets only the arguments that change.

    `accepts` and `bind` fit it to a call's sizes; `run` then makes the call. It is for one thread at a time.
    """

    def __init__(self, specialisation: Specialisation, device: OpenCLDevice, choose: Chooser | None = None) -> None:
        self.device, self._cl = device, driver.pyopencl()
        with collector_paused():
            self.kernels = generate(specialisation.launches, specialisation.setting, choose)
        self.checks, self.setting = specialisation.checks, specialisation.setting
        self._derived, self._guards_hold = specialisation.derived, tester(specialisation.guards)
        self._unproven: list[tuple[Program, list[int]]] = []  # programs that have not run yet, and their launches
        self._objects = self._build(specialisation)

        # For each argument, a function that sets it in each kernel that takes it.
        self._setters: dict[Any, list[Any]] = {}
        for kernel, target in zip(self.kernels, self._objects, strict=True):
            for position, argument in enumerate(kernel.arguments):
                key = argument if isinstance(argument, Tensor | Status) else (argument, kernel.index_dtype)
                is_number = isinstance(key, tuple) or (isinstance(key, Source) and key.by_value)
                # Given bytes, set_arg first tries them as a buffer object, which takes longer than a launch.
                setter = getattr(target, "_set_arg_buf", target.set_arg) if is_number else target.set_arg
                self._setters.setdefault(key, []).append(partial(setter, position))
        self._row_setters = [(d, self._setters.pop((ROW, d))) for d in ("int32", "int64") if (ROW, d) in self._setters]
        self._integers = [key for key in self._setters if isinstance(key, tuple)]

        self.sources, self._outputs = specialisation.sources, specialisation.outputs
        self._inputs = [
            (n, source, self._setters[source]) for n, source in enumerate(self.sources) if source in self._setters
        ]
        holders = dict.fromkeys(holder for holder, _ in self._outputs if isinstance(holder, Tensor))
        self._results = [holder for holder in holders if not isinstance(holder, Source)]
        self._result_setters = [self._setters.get(result, []) for result in self._results]
        self._scratch = assign_buffers(self.kernels, holders, specialisation.setting)
        self._constants = {
            x: device.upload(x.data) for x in (*self._setters, *holders) if isinstance(x, Source) and x.data is not None
        }
        for constant, array in self._constants.items():
            self.set_buffer(constant, array._data)
        self._once = sum(kernel.runs_once for kernel in self.kernels)  # these come first
        self._status: DeviceArray | None = None
        self._last_check = max((n for n, k in enumerate(self.kernels) if Status() in k.arguments), default=0)
        # For each check, the position of the input that its indices come from, or else their range if that is known.
        positions: dict[Source | None, int] = {source: position for position, source in enumerate(self.sources)}
        self._index_sources = [positions.get(check.source, _constant_range(check.source)) for check in self.checks]
        self._calculate = calculator(self._quantities())
        self._buffers: list[Any] = []
        self._capacities: list[int] = []
        self._events: list[Any] = []  # of the latest launch
        self._writers = {tensor: number for number, kernel in enumerate(self.kernels) for tensor in kernel.written}

    def _build(self, specialisation: Specialisation) -> list[Any]:
        batches = into_programs(self.device, self.kernels)
        kernels = [[self.kernels[number] for number in numbers] for numbers in batches]
        # Without -w, drivers print warnings to stderr.
        builds = [(program_source(batch, specialisation.setting), ("-w", *batch[0].options)) for batch in kernels]
        programs = build_all(self.device, builds)
        self._unproven = list(zip(programs, batches, strict=True))
        objects: list[Any] = [None] * len(self.kernels)
        for program, numbers in self._unproven:
            for number in numbers:
                objects[number] = program.kernel(self.kernels[number].name)
        return objects

    def _quantities(self) -> list[Integer]:
        """Every size that `bind` needs, in the order that it takes them."""
        return [
            *(tensor.nbytes for tensors in self._scratch for tensor in tensors),
            *(integer for integer, _ in self._integers),
            *(kernel.work_groups for kernel in self.kernels),
            *(result.nbytes for result in self._results),
            *(extent for _, shape in self._outputs for extent in shape),
            *(check.extent for check in self.checks),
        ]

    def accepts(self, values: dict[str, int], host_values: Mapping[Variable, Array]) -> bool:
        """Whether the plan is valid for these values of its symbols. It adds those of the symbols that it derives."""
        try:
            for symbol, recipe in self._derived:
                values[symbol.name] = int(recipe.run(partial(_value, values), host_values))
                if not symbol.low <= values[symbol.name] <= symbol.high:
                    return False
        except (ValueError, IndexError, ZeroDivisionError):
            return False  # making a new plan raises the error with its context
        return self._guards_hold(values)

    def bind(self, values: dict[str, int], host_values: Mapping[Variable, Array]) -> None:
        """Set the sizes, and take enough scratch memory."""
        self.symbols = values
        numbers = iter(self._calculate(values))
        needed = [max(next(numbers) for _ in tensors) for tensors in self._scratch]
        if len(self._buffers) < len(needed) or any(map(int.__gt__, needed, self._capacities)):
            self.release()
            self._buffers, self._capacities = [self.device.allocate(size) for size in needed], needed
            for tensors, buffer in zip(self._scratch, self._buffers, strict=True):
                for tensor in tensors:
                    self.set_buffer(tensor, buffer)
        for key in self._integers:
            # A 32-bit kernel uses a larger number only in sums whose true value fits, so wrapping is harmless.
            packed = np.array(next(numbers) % 2**64, "uint64").astype(key[1]).tobytes()
            for setter in self._setters[key]:
                setter(packed)
        queue, enqueue = self.device.queue, self._cl.enqueue_nd_range_kernel
        self._launches = [
            partial(enqueue, queue, target, (next(numbers) * kernel.group_size,), (kernel.group_size,))
            for kernel, target in zip(self.kernels, self._objects, strict=True)
        ]
        self._result_bytes = [next(numbers) or 1 for _ in self._results]
        self.output_shapes = [tuple(next(numbers) for _ in shape) for _, shape in self._outputs]
        self._check_extents = list(numbers)
        places = {tensor: number for number, tensor in enumerate((*self._results, *self.sources))}
        self._returns: list[Any] = []
        for (holder, _), shape in zip(self._outputs, self.output_shapes, strict=True):
            if isinstance(holder, Recipe):
                self._returns.append((None, holder.run(partial(_value, values), host_values), None))
            elif holder in self._constants:
                array = DeviceArray._wrap(self.device, self._constants[holder]._data, shape, np.dtype(holder.dtype))
                self._returns.append((None, array, None))
            else:
                self._returns.append((places[holder], shape, np.dtype(holder.dtype)))

    @property
    def held_bytes(self) -> int:
        """The size of the scratch memory and the constants."""
        return sum(self._capacities) + sum(array.nbytes for array in self._constants.values())

    def release(self) -> None:
        """Give back the scratch memory until the next `bind`."""
        self._buffers, self._capacities = [], []

    def output(self, position: int) -> Tensor:
        """The tensor that holds an output of a loop's body."""
        holder = self._outputs[position][0]
        assert isinstance(holder, Tensor)
        return holder

    def event_of(self, position: int) -> Any:
        """The event after which an output of the latest `run` is complete, or None if that is not known."""
        holder = self._outputs[position][0]
        number = self._writers.get(holder) if isinstance(holder, Tensor) else None
        return self._events[number] if number is not None and self._events else None

    def set_buffer(self, tensor: Tensor, buffer: Any) -> None:
        """Pass a buffer to each kernel that takes the tensor. The caller keeps it alive until they are launched."""
        for setter in self._setters.get(tensor, ()):
            setter(buffer)

    def set_row(self, row: int) -> None:
        """Move a loop's body to another row of its sequences and histories."""
        for dtype, setters in self._row_setters:
            packed = np.dtype(dtype).type(row).tobytes()
            for setter in setters:
                setter(packed)

    def set_inputs(self, values: list[Any]) -> None:
        """Pass the inputs to the kernels. An array that is uploaded takes its place in `values`."""
        for position, source, setters in self._inputs:
            value = values[position]
            if type(value) is not DeviceArray:
                if source.by_value:
                    packed = value.astype(register_dtype(source.dtype)).tobytes()
                    for setter in setters:
                        setter(packed)
                    continue
                value = values[position] = self.device.upload(value.astype(source.dtype, copy=False))
            data = value._data
            for setter in setters:
                setter(data)
        if self.checks and self._status is None:
            self._status = self.device.upload(np.zeros(len(self.checks), "int32"))
            for setter in self._setters[Status()]:
                setter(self._status._data)

    def launch(self, again: bool = False) -> None:
        """Queue the kernels. A loop's later steps run it `again`, without those whose results would be the same."""
        kept = self._events[: self._once] if again else []
        try:
            events = self._events = kept + [launch() for launch in self._launches[len(kept) :]]
        except self._cl.Error as error:
            raise self.device.failure(error) from None
        while self._unproven:
            program, numbers = self._unproven[-1]
            program.launched([events[number] for number in numbers])
            self._unproven.pop()

    def run(self, values: list[Any]) -> list[Any]:
        """The stage's outputs, without waiting for them."""
        device = self.device
        held = device.pool.allocate_each(self._result_bytes)
        for buffer, setters in zip(held, self._result_setters):
            for setter in setters:
                setter(buffer)
        self.set_inputs(values)
        self.launch()
        outputs, count, wrap = [], len(held), DeviceArray._wrap
        for place, shape, dtype in self._returns:
            if place is None:
                outputs.append(shape)  # the value itself
            elif place < count:
                outputs.append(wrap(device, held[place], shape, dtype))
            elif type(value := values[place - count]) is DeviceArray:
                outputs.append(wrap(device, value._data, shape, dtype))
            else:
                outputs.append(value.reshape(shape))
        return outputs

    def has_valid_indices(self, values: list[Any]) -> bool:
        """Whether the host knows that every check will pass on these inputs, so that it need not wait for them."""
        for source, extent in zip(self._index_sources, self._check_extents):
            known = _input_range(values[source]) if isinstance(source, int) else source
            if known is None or known[0] < -extent or known[1] >= extent:
                return False
        return True

    def raise_failed_check(self) -> None:
        """Wait for the launches that check indices, and raise IndexError if a kernel met an index out of range."""
        status, self._status = self._status, None  # it is trusted again only once it is seen to be clear
        if status is not None and self._events:
            words = self.device.download_after(self._events[self._last_check], status)
            for check, extent, word in zip(self.checks, self._check_extents, words.tolist(), strict=True):
                if word:
                    position = word if -(2**31) < word < 2**31 - 1 else None
                    raise IndexError(located(out_of_range(check.axis, extent, position), check.origin))
            self._status = status

    def forget_checks(self) -> None:
        """Drop what the checks found, for a call that has failed anyway."""
        self._status = None


def _constant_range(source: Source | None) -> tuple[int, int] | None:
    return None if source is None or source.data is None else integer_range(source.data)


def _input_range(value: Any) -> tuple[int, int] | None:
    if type(value) is DeviceArray:
        return value._range
    return integer_range(value) if value.size <= _MOST_INDICES_TO_SCAN else None


def _value(values: Mapping[str, int], integer: Integer) -> int:
    return value_of(integer, {symbol: values[symbol.name] for symbol in symbols_of(integer)})

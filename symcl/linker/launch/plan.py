"""Plans: the prepared launches of one stage, replayed for every call whose sizes they accept."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain, repeat
from operator import call
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np

from symcl.errors import DeviceMemoryError
from symcl.graph.core import Array, Variable
from symcl.graph.dtypes import DTYPES
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.indexing import out_of_range
from symcl.graph.shapes.integers import Integer, symbols_of, value_of
from symcl.graph.source_info import CALL_ERRORS, blame
from symcl.linker.array import DeviceArray, RuntimeValue, integer_range
from symcl.linker.launch import command_list
from symcl.linker.launch.loading import LoadedKernels
from symcl.linker.launch.transaction import Transaction
from symcl.linker.opencl.bindings.handles import DeviceBuffer, DeviceEvent
from symcl.linker.opencl.bindings.kernels import launcher
from symcl.linker.opencl.device import OpenCLDevice
from symcl.linker.opencl.workspace import ScratchBuffer
from symcl.linker.planning.plan_spec import GeneratedCode, Output, PlanSpec
from symcl.linker.planning.sizes import table_calculator, tester
from symcl.opt.host_values import HostExpression

if TYPE_CHECKING:
    from symcl.linker.opencl.bindings._native import CommandList

_MAX_INDICES_TO_SCAN = 2**16  # on the host at each call; more take longer than a wait for the device


class _SlotOutput(NamedTuple):
    """An output that is the contents of an input's or a result's slot."""

    slot: int
    shape: tuple[int, ...]
    dtype: np.dtype
    holds: int  # 0 if nothing else refers to its buffer


class Plan:
    """A plan spec with its kernels built. It is for one thread at a time, and its temporaries lie in the workspace.

    `accepts` and `bind` fit it to a call's sizes; `run` then makes the call. Each launch has a kernel object of its
    own, so a call sets only the arguments that change. The first call launches the kernels one by one, and later ones
    through a command list, if the C extension is built.
    """

    needs_events = False  # for each launch, which a command list does not give
    may_commit = True  # whether its launches run no Python, so that it can overwrite arrays that it has not copied

    def __init__(self, spec: PlanSpec, device: OpenCLDevice, compile_stage: Callable[[], GeneratedCode]) -> None:
        self.spec, self.device, self._compile_stage = spec, device, compile_stage
        self.checks, self._guards_hold = spec.checks, tester(spec.guards)
        self._loaded = LoadedKernels(spec, device)
        self._kernels = self._loaded.kernels

        # For each slot, the functions that set it in the kernels that take it: to bytes or to a buffer.
        self._setters: dict[int | None, list[Callable[[Any], None]]] = defaultdict(list)
        scalars = {*spec.integers, *spec.rows, *(n for n, x in enumerate(spec.inputs) if x.by_value)}
        for launch, kernel in zip(spec.launches, self._kernels, strict=True):
            for position, slot in enumerate(launch.arguments):
                self._setters[slot].append(
                    partial(kernel.set_bytes if slot in scalars else kernel.set_buffer, position)
                )
        used = [(n, x) for n, x in enumerate(spec.inputs) if n in self._setters]
        self._number_inputs = [(n, DTYPES[x.dtype].compute) for n, x in used if x.by_value]
        self._array_inputs = [n for n, x in used if not x.by_value]
        self._result_slots = [n for n, _ in enumerate(spec.results, len(spec.inputs))]
        uses = Counter(output.slot for output, _ in spec.outputs if isinstance(output, Output))
        self._exclusive = {slot for slot in (*self._result_slots, *spec.overwritten) if uses[slot] == 1}

        self._constants = {slot: device.upload(data) for slot, data in spec.constants.items()}
        for slot, array in self._constants.items():
            self.set_buffer(slot, array._data)
        self._status: DeviceArray | None = None
        checking = (n for n, launch in enumerate(spec.launches) if spec.status in launch.arguments)
        self._last_check = max(checking, default=0)
        self._calculate = table_calculator(
            [dict.fromkeys([1, *sizes.values()]) for sizes in spec.scratch],
            [(launch.work_groups * launch.group_size, launch.group_size) for launch in spec.launches],
            [shape for _, shape in spec.outputs],
            [[integer for integer, _ in spec.integers.values()], spec.results, [check.extent for check in self.checks]],
        )
        self._scratch_bytes: list[int] = []
        self._scratch: dict[int, tuple[ScratchBuffer, int]] = {}  # what the kernels were last given, with its version
        self._workspace_version: int | None = None  # at which `_scratch` was right for the present sizes
        self._events: list[DeviceEvent] = []  # of the latest launch
        self._command_list: CommandList | None = None
        self._may_record = device.has_native_kernels

    @classmethod
    def of(cls, generated: GeneratedCode, device: OpenCLDevice) -> Self:
        """The plan for newly generated code."""
        return cls(generated.spec, device, lambda: generated)

    @cached_property
    def generated(self) -> GeneratedCode:
        """Its kernels and tensors. For a spec from the cache, they are worked out again now."""
        return self._compile_stage()

    def accepts(self, values: dict[str, int], host_values: Mapping[Variable, Array]) -> bool:
        """Whether the plan is valid for these values of its symbols. It adds those of the symbols that it derives."""
        try:
            for symbol, expression in self.spec.derived:
                values[symbol.name] = int(expression.run(partial(_value, values), host_values))
                if not symbol.low <= values[symbol.name] <= symbol.high:
                    return False
        except CALL_ERRORS:
            return False  # making a new plan raises the error with its context
        return self._guards_hold(values)

    def bind(self, values: dict[str, int], host_values: Mapping[Variable, Array]) -> None:
        """Set the sizes."""
        self.symbols, spec = values, self.spec
        scratch, grids, self.output_shapes, (integers, results, self._check_extents) = self._calculate(values)
        self._sizes = cast("list[tuple[int, int]]", grids)
        self._scratch_bytes = list(map(max, scratch))
        self._workspace_version = None
        for (slot, (_, dtype)), number in zip(spec.integers.items(), integers, strict=True):
            # A 32-bit kernel uses a larger number only in sums whose true value fits, so wrapping is harmless.
            row = DTYPES[dtype]
            packed = (number % 2**row.bits).to_bytes(row.itemsize, sys.byteorder)
            for setter in self._setters[slot]:
                setter(packed)
        if self._command_list:
            self._command_list.resize(self._sizes)
        else:
            pairs = zip(self._kernels, self._sizes, strict=True)
            self._launches = [partial(k.enqueue, self.device.queue, *n) for k, n in pairs]
        self._result_bytes = [nbytes or 1 for nbytes in results]
        self._returns: list[RuntimeValue | _SlotOutput] = []
        for (output, _), shape in zip(spec.outputs, self.output_shapes, strict=True):
            if isinstance(output, HostExpression):
                self._returns.append(output.run(partial(_value, values), host_values))
            elif output.slot in self._constants:
                buffer = self._constants[output.slot]._data
                self._returns.append(DeviceArray._wrap(self.device, buffer, shape, DTYPES[output.dtype].numpy))
            else:
                holds = int(output.slot not in self._exclusive)
                self._returns.append(_SlotOutput(output.slot, shape, DTYPES[output.dtype].numpy, holds))

    @property
    def scratch_bytes(self) -> int:
        """What it needs of the workspace."""
        return sum(self._scratch_bytes)

    @property
    def constant_bytes(self) -> int:
        """The size of its constants."""
        return sum(array.nbytes for array in self._constants.values())

    def _attach_workspace(self) -> None:
        """Pass its share of the workspace to the kernels. Any allocation after this may take that away again."""
        workspace, sizes = self.device.workspace, self._scratch_bytes
        if self._workspace_version == workspace.version:
            return
        order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
        for number, scratch in zip(order, workspace.reserve([sizes[n] for n in order]), strict=True):
            if self._scratch.get(number) != (scratch, scratch.version):
                assert scratch.buffer is not None
                self._scratch.pop(number, None)  # in case Ctrl-C comes between its slots
                for slot in self.spec.scratch[number]:
                    self.set_buffer(slot, scratch.buffer)
                self._scratch[number] = scratch, scratch.version
        self._workspace_version = workspace.version

    def output(self, position: int) -> Output:
        """Where an output of a loop's body is held."""
        output = self.spec.outputs[position][0]
        assert isinstance(output, Output)
        return output

    def event_of(self, position: int) -> DeviceEvent | None:
        """The event after which an output of the latest `run` is complete, or None if that is not known."""
        self.needs_events = True
        output = self.spec.outputs[position][0]
        number = output.writer if isinstance(output, Output) else None
        return self._events[number] if number is not None and self._events else None

    def set_buffer(self, slot: int, buffer: DeviceBuffer) -> None:
        """Pass a buffer to each kernel that takes the slot. The caller keeps it alive until they are launched."""
        for setter in self._setters[slot]:
            setter(buffer)

    def set_row(self, row: int) -> None:
        """Move a loop's body to another row of its sequences and histories."""
        for slot, dtype in self.spec.rows.items():
            packed = DTYPES[dtype].numpy.type(row).tobytes()
            for setter in self._setters[slot]:
                setter(packed)

    def set_inputs(self, values: list[RuntimeValue]) -> None:
        """Pass the inputs to the kernels. An array that is uploaded takes its place in `values`."""
        for slot, buffer in zip(self._array_inputs, self._input_buffers(values)):
            for setter in self._setters[slot]:
                setter(buffer)

    def _input_buffers(self, values: list[RuntimeValue]) -> list[DeviceBuffer]:
        """Pass on all that a call gives but its buffers, and return those."""
        for slot, dtype in self._number_inputs:
            packed = np.asarray(values[slot]).astype(dtype).tobytes()
            for setter in self._setters[slot]:
                setter(packed)
        if self.checks and self._status is None:
            self._status = self.device.upload(np.zeros(len(self.checks), "int32"))
            for setter in self._setters[self.spec.status]:
                setter(self._status._data)
        buffers = []
        for slot in self._array_inputs:
            value = values[slot]
            if type(value) is not DeviceArray:
                value = values[slot] = self.device.upload(value.astype(self.spec.inputs[slot].dtype, copy=False))
            buffers.append(value._data)
        return buffers

    def _ready_command_list(self) -> "CommandList | None":
        """The command list, if this launch is to use one."""
        if self._command_list is None and self._may_record and not (self._loaded.is_first_launch or self.needs_events):
            slots, event_launch = self._array_inputs + self._result_slots, self._last_check if self.checks else None
            recorded = command_list.record(self.spec, self._kernels, self.device.queue, slots, event_launch)
            recorded.resize(self._sizes)
            self._command_list, self._events = recorded, []
        return self._command_list

    def launch(self, again: bool = False) -> None:
        """Queue the kernels. A loop's later steps run it `again`, without the loop-invariant ones.

        Those leave their results in the workspace, so a loop holds the device's lock through all its steps.
        """
        first = self.spec.once if again else 0
        with self.device.lock:
            self._attach_workspace()
            try:
                if commands := self._command_list if again else self._ready_command_list():
                    commands.launch(first)
                    return
                self._events = self._events[:first] + [launch() for launch in self._launches[first:]]
            except self.device.errors as error:
                raise self.device.failure(error) from None
        self._loaded.launched(self._events)

    def run(self, values: list[RuntimeValue], transaction: Transaction | None = None) -> list[RuntimeValue]:
        """The stage's outputs, without waiting for them.

        Within a transaction it overwrites each donated input on which there is no hold. It copies any other first.
        """
        device, commands = self.device, self._ready_command_list()
        results = device.pool.allocate_each(self._result_bytes)
        with device.lock:
            if self.spec.overwritten and self._copy_unowned(values, transaction):
                assert transaction
                return self._run_and_commit(values, results, transaction)
            if commands:
                buffers = self._input_buffers(values) + results
                self._attach_workspace()
                try:
                    commands.run(buffers)
                except device.errors as error:
                    raise device.failure(error) from None
            else:
                self._set_buffers(values, results)
                self.launch()
        return self._outputs(values, results)

    def _set_buffers(self, values: list[RuntimeValue], results: list[DeviceBuffer]) -> None:
        for slot, buffer in zip(self._result_slots, results):
            self.set_buffer(slot, buffer)
        self.set_inputs(values)

    def _copy_unowned(self, values: list[RuntimeValue], transaction: Transaction | None) -> bool:
        """Put a copy in place of each input that the kernels write and may not. Gives whether any is left as it is."""
        device = self.device
        arrays = {slot: x for slot in self.spec.overwritten if type(x := values[slot]) is DeviceArray}
        is_alone = transaction is not None and (transaction.is_local or len(device.calls or ()) <= 1)
        owned = [slot for slot, array in arrays.items() if is_alone and self.may_commit and not array._holds]
        for slot in arrays.keys() - owned if len(owned) < len(arrays) else ():
            values[slot] = device.copy(arrays[slot])
        if owned and self._loaded.is_first_launch:
            # A kernel that cannot run at all shows it at its first launch, so that gets copies if they fit.
            with suppress(DeviceMemoryError):
                values[:] = self._with_copies(values, set(owned))
                return False
        return bool(owned)

    def _with_copies(self, values: list[RuntimeValue], slots: Collection[int]) -> list[RuntimeValue]:
        self._input_buffers(values)  # so that nothing is left to allocate afterwards
        copied = [self.device.copy(x) if n in slots and type(x) is DeviceArray else x for n, x in enumerate(values)]
        self._attach_workspace()
        return copied

    def _run_and_commit(
        self, values: list[RuntimeValue], results: list[DeviceBuffer], transaction: Transaction
    ) -> list[RuntimeValue]:
        device, commands, commit = self.device, self._command_list, self.spec.commit
        buffers = self._input_buffers(values) + results
        outputs = self._outputs(values, results)
        effects = transaction.publish(outputs)
        self._attach_workspace()
        rest: list[Callable[[], Any]]
        try:
            if commands:
                commands.run(buffers, commit)
                rest = [partial(commands.launch, commit)]
            else:
                self._set_buffers(values, results)
                self._events = [launch() for launch in self._launches[:commit]]
                pairs = zip(self._kernels[commit:], self._sizes[commit:], strict=True)
                rest = [launcher(kernel, device.queue, *sizes) for kernel, sizes in pairs]
        except device.errors as error:
            raise device.failure(error) from None
        transaction.validate()
        # The old arrays lose their buffers, so that a stray use fails rather than reads the new values.
        ends = map(setattr, [values[slot] for slot in self.spec.overwritten], repeat("_data"), repeat(None))
        try:
            done: list[Any] = list(chain(map(call, rest), effects, ends))
        except device.errors as error:
            failure = device.failure(error)
            failure.add_note("The call had begun to write in place, so the values that it updates are now undefined.")
            raise failure from None
        if not commands:
            self._events += done[: len(rest)]
            self._loaded.launched(self._events)
        return outputs

    def _outputs(self, values: list[RuntimeValue], results: list[DeviceBuffer]) -> list[RuntimeValue]:
        outputs: list[RuntimeValue] = []
        device, count, wrap = self.device, len(values), DeviceArray._wrap
        for output in self._returns:
            if not isinstance(output, _SlotOutput):
                outputs.append(output)
                continue
            slot, shape, dtype, holds = output
            if slot >= count:
                outputs.append(wrap(device, results[slot - count], shape, dtype, holds))
            elif type(value := values[slot]) is DeviceArray:
                outputs.append(wrap(device, value._data, shape, dtype, holds))
                value._holds += holds
            else:
                outputs.append(value.reshape(shape))
        return outputs

    def has_valid_indices(self, values: list[RuntimeValue]) -> bool:
        """Whether the host knows that every check will pass on these inputs, so that it need not wait for them."""
        for check, extent in zip(self.checks, self._check_extents):
            known = _input_range(values[check.indices]) if isinstance(check.indices, int) else check.indices
            if known is None or known[0] < -extent or known[1] >= extent:
                return False
        return True

    def raise_failed_check(self) -> None:
        """Wait for the launches that check indices and assertions, and raise the error of the first that failed."""
        status, self._status = self._status, None  # it is trusted again only once it is seen to be clear
        if status is not None and self._kernels:
            event = self._command_list.event if self._command_list else self._events[self._last_check]
            assert event is not None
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


def _input_range(value: RuntimeValue) -> tuple[int, int] | None:
    if type(value) is DeviceArray:
        return value._range
    return integer_range(value) if value.size <= _MAX_INDICES_TO_SCAN else None


def _value(values: Mapping[str, int], integer: Integer) -> int:
    return value_of(integer, {symbol: values[symbol.name] for symbol in symbols_of(integer)})

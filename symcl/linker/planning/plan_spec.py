"""Plan specs: the programs, launches and buffers of a specialised stage, as plain data that can be stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from symcl.codegen.emit.kernel import Kernel, Status
from symcl.codegen.emit.sources import KernelSource, source_of
from symcl.codegen.generate import generate
from symcl.codegen.matmul.kernels import ScheduleChooser
from symcl.codegen.narrowing import with_narrow_indices
from symcl.graph.core import Apply, Array
from symcl.graph.garbage_collection import deferred_gc
from symcl.graph.shapes.integers import Expression, Integer, Shape, Symbol
from symcl.linker.array import integer_range
from symcl.linker.planning.memory import assign_buffers, at_offsets
from symcl.opt.host_values import HostExpression
from symcl.opt.ir.tensors import Source, Tensor
from symcl.opt.ir.values import IndexCheck
from symcl.opt.request import ROW
from symcl.opt.specialise import Specialisation


class Launch(NamedTuple):
    """One run of a kernel."""

    program: int
    name: str
    arguments: list[int]  # the slot of each
    work_groups: Integer
    group_size: int


class Input(NamedTuple):
    """An input of the stage."""

    dtype: str
    by_value: bool  # a scalar that kernels get as an argument


class Output(NamedTuple):
    """An output of the stage that is held in a slot."""

    slot: int
    dtype: str
    writer: int | None  # the launch that completes it


class StatusCheck(NamedTuple):
    """A test of indices that a kernel makes."""

    node: Apply
    axis: int
    extent: Integer
    indices: int | tuple[int, int] | None  # the position of the input that they come from, or else their known range


@dataclass
class PlanSpec:
    """A plan as plain data. Each thing that kernels take has a numbered slot: first the inputs, then the results."""

    programs: list[KernelSource]  # one for each distinct kernel; they are built several at a time
    launches: list[Launch]
    once: int  # how many launches, at the start, only a loop's first step needs
    overwritten: list[int]  # the inputs that kernels write, each of which is then the slot of just one output
    commit: int  # the first launch that writes an input. Every check comes before it.
    inputs: list[Input]
    results: list[Integer]  # the bytes of each buffer that a call fills and gives away
    outputs: list[tuple[Output | HostExpression, Shape]]
    constants: dict[int, Array]
    scratch: list[dict[int, Integer]]  # for each buffer, the bytes that each of its slots reaches to
    integers: dict[int, tuple[Integer, str]]  # with their dtypes
    rows: dict[int, str]  # the dtype of each slot that holds the row of a loop
    status: int | None  # the slot for failed checks
    checks: list[StatusCheck]
    guards: list[tuple[Expression, str]]
    derived: list[tuple[Symbol, HostExpression]]
    demoted: Apply | None


def _arguments(kernel: Kernel) -> Iterable[Tensor | Status | tuple[Integer, str]]:
    return (x if isinstance(x, Tensor | Status) else (x, kernel.index_dtype) for x in kernel.arguments)


class GeneratedCode:
    """A plan spec with the kernels and tensors behind it. Running needs none of those, but explaining does."""

    def __init__(self, specialisation: Specialisation, choose: ScheduleChooser | None = None) -> None:
        with deferred_gc():
            kernels = generate(specialisation.launches, specialisation.setting, choose)
        kernels, index_guards = with_narrow_indices(kernels, specialisation.symbols)
        self.specialisation, self.setting, self.sources = specialisation, specialisation.setting, specialisation.sources
        holders = dict.fromkeys(holder for holder, _ in specialisation.outputs if isinstance(holder, Tensor))
        results = [holder for holder in holders if not isinstance(holder, Source)]
        buffers = assign_buffers(kernels, holders, self.setting)
        self.offsets = {tensor: offset for buffer in buffers for tensor, offset in buffer.items()}  # in bytes
        self.kernels = at_offsets(kernels, self.offsets)
        taken = [x for kernel in self.kernels for x in _arguments(kernel)]
        slots = self.slots = {x: n for n, x in enumerate(dict.fromkeys([*self.sources, *results, *holders, *taken]))}
        writers = {tensor: number for number, kernel in enumerate(self.kernels) for tensor in kernel.written}
        integers = {slot: x for x, slot in slots.items() if isinstance(x, tuple)}
        self.spec = PlanSpec(
            *self._programs_and_launches(),
            once=sum(kernel.runs_once for kernel in self.kernels),
            overwritten=[slot for slot, source in enumerate(self.sources) if source in writers],
            commit=next((n for n, k in enumerate(self.kernels) if any(isinstance(x, Source) for x in k.written)), 0),
            inputs=[Input(source.dtype, source.by_value) for source in self.sources],
            results=[result.nbytes for result in results],
            outputs=[
                (Output(slots[x], x.dtype, writers.get(x)) if isinstance(x, Tensor) else x, shape)
                for x, shape in specialisation.outputs
            ],
            constants={slot: x.data for x, slot in slots.items() if isinstance(x, Source) and x.data is not None},
            scratch=[{slots[x]: offset + x.nbytes for x, offset in buffer.items()} for buffer in buffers],
            integers={slot: pair for slot, pair in integers.items() if pair[0] != ROW},
            rows={slot: dtype for slot, (integer, dtype) in integers.items() if integer == ROW},
            status=slots.get(Status()),
            checks=list(map(self._check, specialisation.checks)),
            guards=specialisation.guards + index_guards,
            derived=specialisation.derived,
            demoted=specialisation.demoted,
        )

    def _programs_and_launches(self) -> tuple[list[KernelSource], list[Launch]]:
        distinct = {kernel.name: kernel for kernel in self.kernels}
        places = {name: number for number, name in enumerate(distinct)}
        return [source_of(kernel, self.setting.target) for kernel in distinct.values()], [
            Launch(places[k.name], k.name, [self.slots[x] for x in _arguments(k)], k.work_groups, k.group_size)
            for k in self.kernels
        ]

    def _check(self, check: IndexCheck) -> StatusCheck:
        source = check.source
        if source is None:
            return StatusCheck(check.node, check.axis, check.extent, None)
        indices = self.slots[source] if source.data is None else integer_range(source.data)
        return StatusCheck(check.node, check.axis, check.extent, indices)

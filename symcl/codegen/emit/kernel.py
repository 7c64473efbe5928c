"""A generated kernel as records: its parameters, local arrays, helper functions and statements."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

from symcl.codegen.emit.c_types import register_bytes, register_type
from symcl.codegen.emit.rendering import macros, render
from symcl.codegen.emit.statements import Assign, Statement
from symcl.graph.dtypes import DTYPES
from symcl.graph.scalar.c_source import Helper
from symcl.graph.shapes.integers import Integer, ceiling_divide
from symcl.graph.traversal import postorder
from symcl.opt.ir.tensors import Setting, Source, Tensor
from symcl.opt.scheduling.groups import Group

INT_LIMIT = 2**31 - 2**24  # for 32-bit indices; it leaves room for the rounding up of a grid


@dataclass(frozen=True)
class Status:
    """The plan's buffer of failed index checks, as a kernel's argument."""


class Zeros(Source):
    """A buffer of zeros, which a masked load reads in place of its element."""


Argument: TypeAlias = Tensor | Integer | Status


class Parameter(NamedTuple):
    """One parameter of a kernel, with what the launch passes for it."""

    name: str
    argument: Argument
    dtype: str
    is_buffer: bool = False
    is_written: bool = False

    @property
    def type(self) -> str:
        """Its C type."""
        if not self.is_buffer:
            return f"const {register_type(self.dtype)}"
        qualifier = "" if isinstance(self.argument, Status) else "restrict"
        return f"global {'' if self.is_written else 'const '}{DTYPES[self.dtype].c_type} *{qualifier}"


class LocalArray(NamedTuple):
    """An array in a work-group's local memory."""

    dtype: str
    lanes: int
    name: str
    length: int

    @property
    def type(self) -> str:
        """The C type of an element."""
        return register_type(self.dtype, self.lanes)

    @property
    def nbytes(self) -> int:
        """Its size, rounded up so that any array may follow it."""
        return ceiling_divide(register_bytes(self.dtype) * self.lanes * self.length, 32) * 32


@dataclass(eq=False)
class Kernel:
    """A kernel with the arguments and the grid of one launch. Kernels with equal text have the same name."""

    kind: str  # how its name starts
    parameters: Sequence[Parameter]
    local_arrays: Sequence[LocalArray]
    body: Sequence[Statement]
    helpers: Sequence[Helper]
    index_dtype: str  # `index_t`, and that of its integer arguments
    work_groups: Integer
    group_size: int
    groups: Sequence[Group]  # what it computes
    is_serial: bool = False  # a work-group is one work-item
    is_fusible: bool = False  # horizontally; the body must then declare no local memory itself
    flops: Integer = 0
    options: tuple[str, ...] = ()  # for the driver's compiler
    large_integers: frozenset[Integer] = frozenset()  # those for whose sake `index_t` has 64 bits

    @property
    def index_type(self) -> str:
        """The C type of `index_t`."""
        return register_type(self.index_dtype)

    @cached_property
    def _definition(self) -> str:
        return str(macros("emit/kernel").definition(self))

    @cached_property
    def name(self) -> str:
        """Its kind and a hash of its text."""
        digest = hashlib.sha256(f"{self.group_size}{self._definition}".encode()).hexdigest()
        return f"{self.kind}_{digest[:10]}"

    @cached_property
    def text(self) -> str:
        """Its OpenCL C, without its helpers."""
        return f"{macros('emit/kernel').head(self)}{self._definition}"

    @cached_property
    def arguments(self) -> list[Argument]:
        """What the launch passes, in order."""
        return [parameter.argument for parameter in self.parameters]

    @cached_property
    def written(self) -> list[Tensor]:
        """The tensors that it stores."""
        return [p.argument for p in self.parameters if p.is_written and isinstance(p.argument, Tensor)]

    @property
    def runs_once(self) -> bool:
        """Whether it is in a loop's body, and only the first step needs to run it."""
        return self.groups[0].runs_once

    def shifted(self, shifts: Mapping[int, int], unit: int) -> "Kernel":
        """The kernel with the arrays at these positions further into their buffers, by so many units of bytes.

        The numbers are arguments, so that its text still serves many launches.
        """
        parameters, moves = list(self.parameters), []
        for position, shift in shifts.items():
            array = self.parameters[position]
            parameters.append(Parameter(f"{array.name}_shift", shift, self.index_dtype))
            moves.append(
                Assign(array.name, f"(size_t){array.name}_shift * {unit // DTYPES[array.dtype].itemsize}", "+")
            )
        return replace(self, parameters=parameters, body=[*moves, *self.body])


def program_source(kernels: Iterable[Kernel], setting: Setting) -> str:
    """The source of one program that holds the kernels."""
    distinct = {kernel.name: kernel for kernel in kernels}.values()
    helpers = postorder((helper for kernel in distinct for helper in kernel.helpers), lambda helper: helper.calls)
    return render(
        "emit/program",
        float64=setting.target.float64,
        is_serial=setting.target.heuristics.serial_work_groups,
        helpers={helper.source: helper for helper in helpers}.values(),
        kernels=distinct,
    )

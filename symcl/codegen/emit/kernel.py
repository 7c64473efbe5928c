"""A generated kernel, and what is collected while it is written."""

import hashlib
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jinja2
import numpy as np

from symcl.graph.shapes.integers import Integer, Symbol, bounds, from_factor
from symcl.opt.ir.tensors import Setting, Source, Tensor
from symcl.opt.ir.values import Literal
from symcl.opt.scheduling.groups import Group

_C_TYPES = {
    "int8": "char",
    "int16": "short",
    "int32": "int",
    "int64": "long",
    "uint8": "uchar",
    "uint16": "ushort",
    "uint32": "uint",
    "uint64": "ulong",
    "float32": "float",
    "float64": "double",
}
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("symcl.codegen", "."),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_INT_LIMIT = 2**31 - 2**24  # leaves room for the rounding up of a grid


def register_dtype(dtype: str) -> str:
    """The dtype that holds a value inside a kernel, or as a by-value argument."""
    return {"bool": "int32", "float16": "float32"}.get(dtype, dtype)


def register_type(dtype: str, lanes: int = 1) -> str:
    """The C type that holds a value inside a kernel."""
    return _C_TYPES[register_dtype(dtype)] + (str(lanes) if lanes > 1 else "")


def memory_type(dtype: str) -> str:
    """The C type of an element in a buffer."""
    return {"bool": "uchar", "float16": "half"}.get(dtype) or _C_TYPES[dtype]


def literal_text(value: Literal) -> str:
    """A constant in C, exactly."""
    name, number = register_type(value.dtype), value.number.item()
    if isinstance(number, float):
        if not math.isfinite(number):
            return f"(({name}){'NAN' if math.isnan(number) else '-INFINITY' if number < 0 else 'INFINITY'})"
        # Not str(), which NumPy's print options can make inexact.
        text = repr(number) if name == "double" else f"{float(np.format_float_scientific(np.float32(number)))!r}f"
    elif number == np.iinfo("int64").min:
        text = "LONG_MIN"
    else:
        text = {"int": "{}", "uint": "{}u", "long": "{}L", "ulong": "{}UL"}.get(name, f"(({name}){{}})").format(
            int(number)
        )
        text = "INT_MIN" if text == "-2147483648" else text
    return f"({text})" if text.startswith("-") else text


@dataclass(frozen=True)
class Status:
    """Stands for the plan's buffer of failed index checks among a kernel's arguments."""


class Zeros(Source):
    """What a masked load reads in place of its element."""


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
        return -(-np.dtype(register_dtype(self.dtype)).itemsize * self.lanes * self.length // 32) * 32


@dataclass(frozen=True)
class Body:
    """A kernel's parts, from which a launch can be made that it shares with others."""

    parameters: list[str]
    local_arrays: Sequence[LocalArray]
    statements: Callable[[], str]


@dataclass(eq=False)
class Kernel:
    """One launch. Launches with equal text have the same name and share a function."""

    template: str
    context: Mapping[str, Any]  # of the template
    support: tuple[str, ...]  # definitions that must come before it
    arguments: list[Tensor | Integer | Status]
    written: list[Tensor]
    index_dtype: str  # of its integer arguments
    work_groups: Integer
    group_size: int
    groups: Sequence[Group]
    flops: Integer = 0
    options: tuple[str, ...] = ()
    body: Body | None = None  # None if it cannot share a launch

    def __post_init__(self) -> None:
        text = _render(self.template, self.index_dtype, self.context)
        stem = self.template.replace("matmul/", "matmul_").rpartition("/")[2]
        self.name = f"{stem}_{hashlib.sha256(text.encode()).hexdigest()[:10]}"
        self.text = text.replace("KERNEL_NAME", self.name)

    def shifted(self, shifts: Mapping[int, int], unit: int) -> "Kernel":
        """The kernel with the arrays at these positions further into their buffers, by so many units of bytes.

        The numbers are arguments, so that its text still serves many launches.
        """
        parameters, offsets = list(self.context["parameters"]), list(self.context["offsets"])
        for position in shifts:
            name, tensor = parameters[position].rsplit(" ", 1)[1], self.arguments[position]
            assert isinstance(tensor, Tensor)
            parameters.append(f"const index_t {name}_shift")
            offsets.append(f"{name} += (size_t){name}_shift * {unit // np.dtype(tensor.dtype).itemsize};")
        context = {**self.context, "parameters": parameters, "offsets": offsets}
        return replace(self, context=context, arguments=[*self.arguments, *shifts.values()], body=None)

    @property
    def runs_once(self) -> bool:
        """Whether it is in a loop's body, and only the first step needs to run it."""
        return self.groups[0].runs_once


@dataclass(eq=False)
class KernelWriter:
    """Hands out names, and collects the parameters and definitions that the code written so far needs."""

    setting: Setting
    _buffers: dict[Tensor, str] = field(default_factory=dict)
    _written: dict[Tensor, None] = field(default_factory=dict)
    _sizes: dict[str, Integer] = field(default_factory=dict)
    _support: dict[str, None] = field(default_factory=dict)
    _zeros: dict[str, Source] = field(default_factory=dict)
    _checks: bool = False
    _largest: int = 0
    _numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    @property
    def lanes(self) -> int:
        """How many elements a work-item takes at once, where their addresses allow."""
        target = self.setting.target
        return max(min(target.vector_bytes // 4, 16), 4) if target.is_cpu else 4

    def fresh(self, prefix: str = "v") -> str:
        """An unused variable name."""
        return f"{prefix}{next(self._numbers)}"

    def buffer(self, tensor: Tensor, writes: bool = False) -> str:
        """The parameter for a tensor."""
        self.covers(tensor.size)
        if writes:
            self._written[tensor] = None
        return self._buffers.setdefault(tensor, f"b{len(self._buffers)}")

    def zeros(self, dtype: str) -> str:
        """The parameter for a buffer with one vector of zeros."""
        if dtype not in self._zeros:
            self._zeros[dtype] = Zeros((16,), dtype, np.zeros(16, dtype))
        return self.buffer(self._zeros[dtype])

    def size(self, name: str, value: Integer) -> str:
        """A parameter for an integer that the host works out."""
        self._sizes[name] = value
        return name

    def symbol(self, symbol: Symbol) -> str:
        """A loop index is a variable of the template; any other symbol is a parameter."""
        return symbol.name if symbol.extent is not None else self.size(symbol.name, from_factor(symbol))

    def status(self) -> str:
        """The parameter for failed index checks."""
        self._checks = True
        return "status"

    def require(self, definition: str) -> None:
        """Ask for a definition at file level."""
        self._support[definition.strip()] = None

    def covers(self, integer: Integer) -> None:
        """Make sure that the index type holds the integer."""
        self._largest = max(self._largest, *map(abs, bounds(integer)))

    def finish(
        self,
        template: str,
        groups: Sequence[Group],
        work_groups: Integer,
        group_size: int,
        /,
        local_arrays: Sequence[LocalArray] | None = None,
        **context: Any,
    ) -> Kernel:
        """Render a template, whose pieces of code are all written.

        A kernel that lists its `local_arrays`, rather than declaring them itself, can share a launch.
        """
        from symcl.codegen.emit.indices import Indices  # it names symbols through a writer

        offsets = [
            f"{name} += (size_t){Indices(self).text(t.offset).replace(' * ', ' * (size_t)')};"
            for t, name in self._buffers.items()
            if t.offset != 0
        ]
        self.covers(work_groups * group_size)
        index_dtype = "int32" if self._largest < _INT_LIMIT else "int64"
        parameters = [self._parameter(tensor, name) for tensor, name in self._buffers.items()]
        parameters += [f"const index_t {name}" for name in self._sizes] + ["global int *status"] * self._checks
        context |= {"parameters": parameters, "offsets": offsets, "local_arrays": local_arrays or ()}
        context |= {"group_size": group_size, "is_cpu": self.setting.target.is_cpu}
        statements = partial(_render, template, index_dtype, context | {"only_statements": True})
        return Kernel(
            template,
            context,
            tuple(self._support),
            [*self._buffers, *self._sizes.values(), *[Status()] * self._checks],
            list(self._written),
            index_dtype,
            work_groups,
            group_size,
            groups,
            body=None if local_arrays is None else Body(parameters, local_arrays, statements),
        )

    def _parameter(self, tensor: Tensor, name: str) -> str:
        if isinstance(tensor, Source) and tensor.by_value:
            return f"const {register_type(tensor.dtype)} {name}"
        return f"global {'' if tensor in self._written else 'const '}{memory_type(tensor.dtype)} *restrict {name}"


def _render(template: str, index_dtype: str, context: Mapping[str, Any]) -> str:
    text = _TEMPLATES.get_template(f"{template}.cl.j2").render(context)
    return _indented(re.sub(r"index_t\b", _C_TYPES[index_dtype], text))  # uindex_t too


def _indented(text: str) -> str:
    """Indent by braces, so that templates and inserted code need not agree on it."""
    lines, depth = [], 0
    for line in filter(None, map(str.strip, text.splitlines())):
        lines.append("    " * (depth - line.startswith("}")) + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines)


def program_source(kernels: Iterable[Kernel], setting: Setting) -> str:
    """The source of one program that holds the kernels."""
    distinct = {kernel.name: kernel for kernel in kernels}.values()
    return _TEMPLATES.get_template("emit/program.cl.j2").render(
        float64=setting.target.float64,
        is_cpu=setting.target.is_cpu,
        support=dict.fromkeys(definition for kernel in distinct for definition in kernel.support),
        kernels=[kernel.text for kernel in distinct],
    )


def power_of_two_above(number: int) -> int:
    """The smallest power of two that is at least the number."""
    return 1 << max(number - 1, 0).bit_length()


def largest_group(setting: Setting, wanted: int = 256) -> int:
    """The largest power of two up to `wanted` that the device allows as a work-group size."""
    return min(wanted, power_of_two_above(setting.target.max_group_size + 1) // 2)

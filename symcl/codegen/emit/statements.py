"""The statement IR, from which kernels are composed. `statements.cl.j2` renders it as OpenCL C.

Expressions are C text, which `Block` and `Indices` write from the loop IR. `index_t` is the kernel's integer type for
positions, and `uindex_t` its unsigned twin. `group` is the number of the work-group, and `item` that of the work-item
in it, unless work-groups are serial.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from symcl.codegen.emit.rendering import indented, macros, render


class Statement:
    """One statement of a kernel. Its `tag` selects its case in the template."""

    __slots__ = ()
    tag: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.tag = cls.__name__


class Body(list[Statement]):
    """A sequence of statements. A template that prints one gets its C."""

    def __str__(self) -> str:
        return str(macros("emit/statements").statements(self, ""))


@dataclass(slots=True)
class Let(Statement):
    """The definition of a constant."""

    name: str
    value: str
    type: str = "index_t"


@dataclass(slots=True)
class Declare(Statement):
    """The declaration of a variable, or of a pointer."""

    name: str
    value: str | None = None
    type: str = "index_t"


@dataclass(slots=True)
class Assign(Statement):
    """An assignment to a variable or to an element, or with an `operator` such as "+", an update of it."""

    target: str
    value: str
    operator: str = ""


@dataclass(slots=True)
class Evaluate(Statement):
    """An expression that is evaluated for its effect, such as a vector store or an atomic operation."""

    expression: str


@dataclass(slots=True)
class For(Statement):
    """A counted loop, from `start` to before `stop`."""

    counter: str
    start: str
    stop: str
    body: Sequence[Statement]
    step: int = 1
    unroll: int = 0  # 0 leaves it to the compiler


@dataclass(slots=True)
class While(Statement):
    """A loop that tests its condition first."""

    condition: str
    body: Sequence[Statement]


@dataclass(slots=True)
class If(Statement):
    """A branch."""

    condition: str
    body: Sequence[Statement]
    otherwise: Sequence[Statement] = ()


@dataclass(slots=True)
class Scope(Statement):
    """A block whose names end with it."""

    body: Sequence[Statement]


class Barrier(Statement):
    """A work-group barrier that orders local memory. Every work-item of the group must reach it."""


class Return(Statement):
    """The end of a work-item."""


@dataclass(slots=True)
class Comment(Statement):
    """One line for those who read the generated C."""

    text: str


@dataclass
class Template(Statement):
    """Statements that a template writes, such as the whole body of a matmul's kernel. It may print `Body`s."""

    name: str
    context: Mapping[str, object]

    @classmethod
    def of(cls, name: str, /, **context: object) -> Template:
        """The template with this path under `symcl/codegen`, without ".cl.j2", and these variables."""
        return cls(name, context)

    @cached_property
    def text(self) -> str:
        """Its C."""
        return indented(render(self.name, **self.context))

"""The table of generators: one for each kind of anchor."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from symcl.codegen.emit.kernel import Kernel
from symcl.opt.ir.anchors import Anchor
from symcl.opt.ir.tensors import Setting
from symcl.opt.scheduling.groups import Group

A = TypeVar("A", bound=Anchor)
Generator: TypeAlias = Callable[[A, Group, Setting], list[Kernel]]

GENERATORS: dict[type[Anchor], Generator[Any]] = {}


def generates(kind: type[A]) -> Callable[[Generator[A]], Generator[A]]:
    """Register the function that gives the kernels, in order, of each group whose anchor has this class."""

    def register(generator: Generator[A]) -> Generator[A]:
        GENERATORS[kind] = generator
        return generator

    return register

"""The table of generators: one for each kind of anchor."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from symcl.codegen.emit.kernel import Kernel
from symcl.opt.ir.anchors import Anchor
from symcl.opt.ir.tensors import Setting
from symcl.opt.scheduling.groups import Group

A = TypeVar("A", bound=Anchor)
KernelGenerator: TypeAlias = Callable[[A, Group, Setting], list[Kernel]]

GENERATORS: dict[type[Anchor], KernelGenerator[Any]] = {}


def generates(kind: type[A]) -> Callable[[KernelGenerator[A]], KernelGenerator[A]]:
    """Register the function that gives the kernels, in order, of each group whose anchor has this class."""

    def register(generator: KernelGenerator[A]) -> KernelGenerator[A]:
        GENERATORS[kind] = generator
        return generator

    return register

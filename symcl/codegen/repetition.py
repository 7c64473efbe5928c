"""Kernels for repeated layers: each structure is generated and rendered once, and then bound to other tensors."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.statements import Body, Statement
from symcl.codegen.structure import Structure, structure_of
from symcl.opt import passes
from symcl.opt.ir.tensors import Tensor
from symcl.opt.scheduling.groups import Group


@dataclass(slots=True)
class Rendered(Statement):
    """Statements that are C already."""

    text: str


def _rendered(kernel: Kernel) -> Kernel:
    text = str(Body(kernel.body)).removesuffix("\n")
    return replace(kernel, body=[Rendered(text)] if text else [])


def _is_portable(kernels: Sequence[Kernel], structure: Structure) -> bool:
    """Whether the kernels refer to nothing but what the structure numbers, and to temporaries that stand alone."""
    own = {x for kernel in kernels for x in kernel.arguments if isinstance(x, Tensor)}.difference(structure.tensors)
    is_linked = any(x.sources or any(isinstance(part, Tensor) for part in vars(x).values()) for x in own)
    return not is_linked and all(group in structure.groups for kernel in kernels for group in kernel.groups)


def _rebound(kernels: Sequence[Kernel], old: Structure, new: Structure) -> list[Kernel]:
    tensors, groups = dict(zip(old.tensors, new.tensors, strict=True)), dict(zip(old.groups, new.groups, strict=True))
    for kernel in kernels:
        tensors |= {x: copy.copy(x) for x in kernel.arguments if isinstance(x, Tensor) and x not in tensors}
    return [
        replace(
            kernel,
            parameters=[
                p._replace(argument=tensors[p.argument]) if isinstance(p.argument, Tensor) else p
                for p in kernel.parameters
            ],
            groups=[groups[group] for group in kernel.groups],
        )
        for kernel in kernels
    ]


def _verify(rebound: Sequence[Kernel], fresh: Sequence[Kernel], structure: Structure) -> None:
    def summary(kernel: Kernel) -> object:
        own = {x for x in kernel.arguments if isinstance(x, Tensor)}.difference(structure.tensors)
        arguments = [(x.shape, x.dtype) if isinstance(x, Tensor) and x in own else x for x in kernel.arguments]
        return kernel.text, arguments, kernel.work_groups, list(kernel.helpers), list(kernel.groups), kernel.options

    assert list(map(summary, rebound)) == list(map(summary, fresh)), "groups of one structure need the same kernels"


def memoised(generator: Callable[[Sequence[Group]], list[Kernel]]) -> Callable[[Sequence[Group]], list[Kernel]]:
    """The generator, called only once for each structure. It is for the groups of one plan."""
    firsts: dict[Hashable, tuple[list[Kernel], Structure]] = {}

    def kernels_of(groups: Sequence[Group]) -> list[Kernel]:
        structure = structure_of(groups)
        if structure is None:
            return generator(groups)
        if first := firsts.get(structure.key):
            kernels = _rebound(*first, structure)
            if passes.verifying:
                _verify(kernels, generator(groups), structure)
            return kernels
        kernels = list(map(_rendered, generator(groups)))
        if _is_portable(kernels, structure):
            firsts[structure.key] = kernels, structure
        return kernels

    return kernels_of

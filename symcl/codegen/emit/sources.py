"""The source of single kernels as plain data, from which programs are put together when it is known which are new."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.rendering import render
from symcl.graph.traversal import postorder
from symcl.opt.target import Target


class HelperSource(NamedTuple):
    """A helper function, without those that it calls."""

    source: str
    inline: bool


class KernelSource(NamedTuple):
    """All that a driver needs to compile one kernel."""

    name: str
    options: tuple[str, ...]
    text: str
    helpers: tuple[HelperSource, ...]  # each after those that it calls
    float64: bool
    is_serial: bool
    digest: str = ""  # of the program that holds it alone, so of its helpers and the preamble too


def joined(kernels: Sequence[KernelSource]) -> str:
    """The source of one program that holds distinct kernels for one target."""
    helpers = {helper.source: helper for kernel in kernels for helper in kernel.helpers}.values()
    first = kernels[0]
    return render("emit/program", float64=first.float64, is_serial=first.is_serial, helpers=helpers, kernels=kernels)


def source_of(kernel: Kernel, target: Target) -> KernelSource:
    """The kernel's source."""
    helpers = tuple(HelperSource(x.source, x.inline) for x in postorder(kernel.helpers, lambda helper: helper.calls))
    options = ("-w", *kernel.options)  # or drivers print warnings to stderr
    source = KernelSource(
        kernel.name, options, kernel.text, helpers, target.float64, target.heuristics.serial_work_groups
    )
    return source._replace(digest=hashlib.sha256(joined([source]).encode()).hexdigest())

"""Adapters for the few Theano names whose arguments differ from those of the symcl object."""

import copyreg
import inspect
import os
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike, DTypeLike

import symcl
from symcl import compile
from symcl.compat.flags import config
from symcl.graph import dtypes as dtype_table
from symcl.graph import traversal
from symcl.opt.passes import ALL


class Mode(symcl.Mode):
    """A mode that skips the names of Theano's own optimisations."""

    def excluding(self, *passes: str) -> Self:
        return super().excluding(*ALL.intersection(passes))

    def including(self, *passes: str) -> Self:
        return super().including(*ALL.intersection(passes))

    def requiring(self, *tags: str) -> Self:
        """This mode: symcl's passes have no tags to select by."""
        return self

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __reduce__(self) -> str | tuple[object, ...]:
        return copyreg.dispatch_table[symcl.Mode](self)  # stored as symcl's own mode, whose format is versioned


class MonitorMode(Mode, compile.MonitorMode):
    """`MonitorMode` that skips the names of Theano's own optimisations."""


class NanGuardMode(Mode, compile.NanGuardMode):
    """`NanGuardMode` that skips the names of Theano's own optimisations."""


class DebugMode(Mode, compile.DebugMode):
    """`DebugMode` with Theano's arguments, of which only `optimizer` has an effect."""

    def __init__(
        self,
        optimizer: str | None = "fast_run",
        stability_patience: object = None,
        check_c_code: object = None,
        check_py_code: object = None,
        check_isfinite: object = None,
        check_preallocated_output: object = None,
        require_matching_strides: object = None,
        linker: object = None,
    ) -> None:
        super().__init__(optimizer=optimizer)


FAST_RUN, FAST_COMPILE = Mode(optimizer="fast_run"), Mode(optimizer="fast_compile")


def get_mode(orig_string: symcl.Mode | str | None) -> symcl.Mode:
    """The mode that a string names."""
    mode = symcl.compile.get_mode(orig_string)
    kinds = {symcl.Mode: Mode, compile.DebugMode: DebugMode, compile.NanGuardMode: NanGuardMode}
    return mode if mode is orig_string else kinds[type(mode)](optimizer=mode.optimizer)


def get_default_mode() -> symcl.Mode:
    """The mode of functions that name none."""
    return get_mode(None)


def Param(
    variable: symcl.Variable,
    default: ArrayLike | symcl.SharedVariable | None = None,
    name: str | None = None,
    mutable: bool = False,
    strict: bool = False,
    allow_downcast: bool | None = None,
    implicit: bool | None = None,
    borrow: bool | None = None,
) -> symcl.In:
    """Theano's older spelling of `In`."""
    return symcl.In(variable, name, default, strict=strict, allow_downcast=allow_downcast, implicit=implicit)


def function_dump(
    filename: str | os.PathLike[str], *arguments: object, extra_tag_to_remove: object = None, **options: object
) -> None:
    """Pickle a dict of the arguments of `function`, so that the same call can be made elsewhere."""
    Path(filename).write_bytes(pickle.dumps(inspect.signature(symcl.function).bind(*arguments, **options).arguments))


def ancestors(
    variable_list: Iterable[symcl.Variable], blockers: Iterable[symcl.Variable] | None = None
) -> list[symcl.Variable]:
    """The variables and all that they depend on, up to `blockers`.

    The order is Theano's, on which that of Lasagne's parameters depends: depth first, from the last variable.
    """
    blocked, pending = set(blockers or ()), list(variable_list)
    found: dict[symcl.Variable, None] = {}
    while pending:
        x = pending.pop()
        if x not in found:
            found[x] = None
            pending += reversed(x.owner.inputs) if x.owner and x not in blocked else ()
    return list(found)


def inputs(
    variable_list: Iterable[symcl.Variable], blockers: Iterable[symcl.Variable] | None = None
) -> list[symcl.Variable]:
    """The variables without an owner that the given ones depend on, in the order of `ancestors`."""
    return [x for x in ancestors(variable_list, blockers) if x.owner is None]


def io_toposort(inputs: Iterable[symcl.Variable], outputs: Iterable[symcl.Variable]) -> list[symcl.Apply]:
    """The nodes between the inputs and the outputs, in an order that can be run."""
    return traversal.toposort(outputs, set(inputs))


def upcast(dtype: DTypeLike, *dtypes: DTypeLike) -> str:
    """The name of the smallest dtype that holds values of all the given ones."""
    return dtype_table.upcast(*map(dtype_table.dtype_name, (dtype, *dtypes)))


def use(device: str, force: bool = False, *unused: object, **options: object) -> None:
    """Choose the device, by a name of Theano's or of symcl's."""
    config.force_device = force
    config.device = device


def no_cudnn(*arguments: object) -> bool:
    """False: programs that ask then take their portable path."""
    return False


no_cudnn.msg = "symcl runs on OpenCL, and does not use cuDNN."  # type: ignore[attr-defined]

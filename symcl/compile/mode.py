"""Modes: which passes optimise a function."""

import copy
from typing import Any, Self

from symcl.configuration import MODE_NAMES, CompileFlags, config, suggestion
from symcl.graph.core import Variable
from symcl.linker.devices import Device
from symcl.linker.link import Runner, link
from symcl.opt.passes import ALL, excluded_passes

# What each optimiser leaves out.
_OPTIMIZERS = {"fast_run": frozenset[str](), "fast_compile": frozenset({"algebra", "gemm", "layout"}), "none": ALL}
_LINKERS = ("py", "c", "c|py", "c|py_nogc", "vm", "cvm", "vm_nogc", "cvm_nogc")


class Mode:
    """A choice of passes, as in `Mode().excluding("fusion")`.

    `optimizer` is "fast_run", "fast_compile" (without the passes algebra, gemm and layout) or None (no passes).
    `linker="py"` runs on the NumPy interpreter unless the function names a device; other linkers change nothing.
    """

    def __init__(self, linker: str | None = None, optimizer: str | None = "default") -> None:
        if linker is not None and linker not in _LINKERS:
            raise ValueError(f"Unknown linker {linker!r}. Expected None or one of: {', '.join(_LINKERS)}.")
        default = "fast_compile" if config.mode == "FAST_COMPILE" else "fast_run"
        name = default if optimizer == "default" else str(optimizer).lower()
        if name not in _OPTIMIZERS:
            raise ValueError(f"Unknown optimizer {optimizer!r}. Expected 'fast_run', 'fast_compile' or None.")
        self.linker, self.optimizer = linker, name
        self.excluded = excluded_passes(_OPTIMIZERS[name])

    def excluding(self, *passes: str) -> Self:
        """This mode with the named passes turned off."""
        mode = copy.copy(self)
        mode.excluded = self.excluded | excluded_passes(passes)
        return mode

    def including(self, *passes: str) -> Self:
        """This mode with the named passes turned back on."""
        mode = copy.copy(self)
        mode.excluded = self.excluded - excluded_passes(passes)
        return mode

    def _link(self, inputs: list[Variable], outputs: list[Variable], device: Device, flags: CompileFlags) -> Runner:
        return link(inputs, outputs, device, self.excluded, flags)

    def __repr__(self) -> str:
        text = f"{type(self).__name__}(linker={self.linker!r}, optimizer={self.optimizer!r})"
        return text + (f".excluding({', '.join(map(repr, sorted(self.excluded)))})" if self.excluded else "")


def get_mode(mode: Any = None) -> Mode:
    """The mode that a string names. None stands for `config.mode`."""
    if isinstance(mode, Mode):
        return mode
    if mode == "Mode":
        return Mode()
    mode = config.mode if mode is None else mode
    if not isinstance(mode, str):
        raise TypeError(f"Expected a Mode or the name of one, but got {mode!r}.")
    from symcl.compile.monitoring import DebugMode, NanGuardMode  # which derive from Mode

    if kind := {"debugmode": DebugMode, "debug_mode": DebugMode, "nanguardmode": NanGuardMode}.get(mode.lower()):
        return kind()
    if mode.upper() not in MODE_NAMES:
        expected = f"Expected {', '.join(MODE_NAMES)}, or a Mode."
        raise ValueError(f"Unknown mode {mode!r}.{suggestion(mode, MODE_NAMES)} {expected}")
    return Mode(optimizer=mode)


def get_default_mode() -> Mode:
    """The mode of functions that name none."""
    return get_mode()

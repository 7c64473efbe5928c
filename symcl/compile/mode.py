"""`Mode`: the choice of passes that optimise a function."""

import copy
from typing import Self

from symcl.configuration import CompileFlags, config
from symcl.graph.core import Variable
from symcl.linker.array import Runner
from symcl.linker.base_device import Device
from symcl.linker.link import link
from symcl.opt.passes import ALL, excluded_passes

# The passes that each optimiser excludes.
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

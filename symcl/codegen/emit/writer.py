"""The builder of a kernel, which collects the parameters and helpers that its code comes to need."""

import itertools
from collections.abc import Sequence

import numpy as np

from symcl.codegen.emit.indices import Indices
from symcl.codegen.emit.kernel import INT_LIMIT, Kernel, LocalArray, Parameter, Status, Zeros
from symcl.codegen.emit.statements import Assign, Statement
from symcl.graph.dtypes import DTYPES
from symcl.graph.scalar.c_source import Helper
from symcl.graph.shapes.integers import Integer, Symbol, bounds, from_factor
from symcl.opt.ir.tensors import Setting, Source, Tensor
from symcl.opt.scheduling.groups import Group


class KernelWriter:
    """A kernel under construction. It hands out names, and `finish` gives the `Kernel`."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self.heuristics = setting, setting.target.heuristics
        self._buffers: dict[Tensor, str] = {}
        self._written: set[Tensor] = set()
        self._sizes: dict[str, Integer] = {}
        self._helpers: dict[Helper, None] = {}
        self._zeros: dict[str, Source] = {}
        self._has_checks = False
        self._large: set[Integer] = set()  # the integers that may not fit 32 bits
        self._numbers = itertools.count()

    @property
    def lanes(self) -> int:
        """How many elements a work-item takes at once, where their addresses allow."""
        return max(min(self.setting.target.vector_bytes // 4, 16), 4) if self.heuristics.explicit_vectors else 4

    def fresh(self, prefix: str = "v") -> str:
        """An unused variable name."""
        return f"{prefix}{next(self._numbers)}"

    def buffer(self, tensor: Tensor, writes: bool = False) -> str:
        """The parameter for a tensor. Tensors in one memory share it, so that `restrict` holds."""
        tensor = tensor.storage
        self.covers(tensor.size)
        if writes:
            self._written.add(tensor)
        return self._buffers.setdefault(tensor, f"b{len(self._buffers)}")

    def zeros(self, dtype: str) -> str:
        """The parameter for a buffer with one vector of zeros."""
        if dtype not in self._zeros:
            self._zeros[dtype] = Zeros((16,), dtype, np.zeros(16, DTYPES[dtype].numpy))
        return self.buffer(self._zeros[dtype])

    def size(self, name: str, value: Integer) -> str:
        """A parameter for an integer that the host works out."""
        self._sizes[name] = value
        return name

    def symbol(self, symbol: Symbol) -> str:
        """A symbol's name. A loop index is a variable of the body, and any other symbol becomes a parameter."""
        return symbol.name if symbol.extent is not None else self.size(symbol.name, from_factor(symbol))

    def status(self) -> str:
        """The parameter for failed index checks."""
        self._has_checks = True
        return "status"

    def require(self, helper: Helper) -> None:
        """Ask for a helper function, with those that it calls."""
        self._helpers[helper] = None

    def covers(self, integer: Integer) -> None:
        """Make sure that the index type holds the integer."""
        if max(map(abs, bounds(integer))) >= INT_LIMIT:
            self._large.add(integer)

    def finish(
        self,
        kind: str,
        groups: Sequence[Group],
        body: Sequence[Statement],
        work_groups: Integer,
        group_size: int,
        local_arrays: Sequence[LocalArray] = (),
        is_fusible: bool = True,
    ) -> Kernel:
        """The kernel, once all its code is written."""
        wide = Indices(self, factor_cast="(size_t)")  # a row of a loop's history may start past what `index_t` holds
        offsets = [Assign(b, f"(size_t){wide.text(t.offset)}", "+") for t, b in self._buffers.items() if t.offset != 0]
        self.covers(work_groups * group_size)
        index_dtype = "int64" if self._large else "int32"
        parameters = [
            Parameter(name, x, x.dtype, not (isinstance(x, Source) and x.by_value), x in self._written)
            for x, name in self._buffers.items()
        ]
        parameters += [Parameter(name, value, index_dtype) for name, value in self._sizes.items()]
        if self._has_checks:
            parameters.append(Parameter("status", Status(), "int32", is_buffer=True, is_written=True))
        return Kernel(
            kind,
            parameters,
            local_arrays,
            [*offsets, *body],
            list(self._helpers),
            index_dtype,
            work_groups,
            group_size,
            groups,
            self.heuristics.serial_work_groups,
            is_fusible,
            large_integers=frozenset(self._large),
        )

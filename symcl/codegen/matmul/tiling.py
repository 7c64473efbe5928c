"""The base classes of the tilings, which are the kinds of matmul kernel for GPUs with their block sizes.

A new kind is a subclass of `Tiling` with a template beside it, listed in `schedules.TILING_KINDS`. The autotuner stores
it under the names that `linker/autotune/descriptions.py` gives it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

from symcl.codegen.emit.block import Lanes
from symcl.codegen.emit.kernel import Kernel, LocalArray
from symcl.codegen.emit.statements import Body, Template
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.graph.dtypes import is_narrow_float
from symcl.graph.shapes.integers import ceiling_divide, index
from symcl.opt.atoms import ATOMS, WARPGROUP_M, Atom
from symcl.opt.target import Target

BLOCK_K_BYTES = 128  # a row of a local tile, for matrix instructions
UNFUSED_CLOCKS = 2000  # held against a kernel that cannot be fused horizontally with maps


class TileCost(NamedTuple):
    """A tiling's terms in the cost model, in clocks of a compute unit. A step is `block_k` of K."""

    step: float  # what one step of one work-group takes from the unit
    latency: float  # the least time for a step, however idle the unit is
    overhead: float  # of each wave: filling the pipeline and storing the results
    startup: float  # of the whole launch
    occupancy: int  # the work-groups that a unit runs at once


class TileGrid(NamedTuple):
    """The division of a matmul into tiles, for the templates. The strings are C expressions."""

    m: str
    n: str
    batches: str
    k_steps: str
    m_tiles: str
    n_tiles: str
    split_steps: str  # the steps in one split of K
    work_tiles: str  # over all batches and splits
    persistent_groups: int  # of a persistent kernel; 0 if each tile has a work-group of its own
    is_ragged: bool  # the last tiles may stick out


class TileEpilogue(NamedTuple):
    """The code that finishes `width` results, for the templates. It reads the variables `row` and `column`."""

    body: Body
    width: int  # `column` counts in these
    has_large_loads: bool

    @classmethod
    def of(cls, writer: MatmulWriter, results: Lanes, width: int) -> Self:
        """The epilogue of the results that these C expressions give."""
        column = index("column", writer.n // width) * width
        body = writer.epilogue_code(index("row", writer.m), column, results, width)
        return cls(body, width, writer.epilogue_has_large_loads())


@dataclass(frozen=True)
class Tiling(ABC):
    """A kernel in which a work-group computes `block_m` x `block_n` results, in steps of `block_k`."""

    block_m: int
    block_n: int
    block_k: int

    template: ClassVar[str]  # its name in this folder

    @classmethod
    @abstractmethod
    def candidates(cls, writer: MatmulWriter) -> Sequence["Tiling"]:
        """The tilings of this kind that can run the matmul on its target."""

    @abstractmethod
    def cost(self, writer: MatmulWriter) -> TileCost:
        """Its terms in the cost model."""

    @abstractmethod
    def kernels(self, writer: MatmulWriter) -> list[Kernel]:
        """The kernels of the matmul with its epilogue."""

    @property
    @abstractmethod
    def group_size(self) -> int:
        """The work-items in a work-group."""

    @property
    @abstractmethod
    def items_per_column(self) -> int:
        """The work-items that each hold a state of the same column, in a reduction epilogue."""

    @abstractmethod
    def fits_reduction(self, state_words: int, target: Target) -> bool:
        """Whether local memory has room for a reduction epilogue whose state is so many floats."""

    def _kernels_from_template(
        self,
        writer: MatmulWriter,
        mainloop: object,
        epilogue: TileEpilogue,
        options: tuple[str, ...],
        persistent_groups: int = 0,
        local_arrays: Sequence[LocalArray] = (),
    ) -> list[Kernel]:
        """The kernels, given the template's own record, `mainloop`.

        The kernel is persistent if there are more tiles than `persistent_groups`. It can be fused horizontally only if
        its local memory is all in `local_arrays`.
        """
        k_steps, text = ceiling_divide(writer.k, self.block_k), writer.indices.text
        m_tiles, n_tiles = ceiling_divide(writer.m, self.block_m), ceiling_divide(writer.n, self.block_n)
        work_tiles = m_tiles * n_tiles * writer.batches * writer.split_k
        if writer.split_k > 1 or writer.setting.estimate(work_tiles) <= persistent_groups:
            persistent_groups = 0
        writer.kernel.covers((work_tiles + persistent_groups) * self.group_size)
        grid = TileGrid(
            m=text(writer.m),
            n=text(writer.n),
            batches=text(writer.batches),
            k_steps=text(k_steps),
            m_tiles=text(m_tiles),
            n_tiles=text(n_tiles),
            split_steps=text(ceiling_divide(k_steps, writer.split_k)),
            work_tiles=text(work_tiles),
            persistent_groups=persistent_groups,
            is_ragged=writer.m % self.block_m != 0 or writer.n % self.block_n != 0,
        )
        body = Template.of(
            f"matmul/{self.template}",
            tiling=self,
            grid=grid,
            mainloop=mainloop,
            epilogue=epilogue,
            reduction=writer.column_reduction(self.block_n, epilogue.width, self.group_size, self.items_per_column),
        )
        kernel = writer.kernel.finish(
            f"matmul_{self.template}",
            [writer.group],
            [body],
            persistent_groups or work_tiles,
            self.group_size,
            local_arrays,
            is_fusible=bool(local_arrays),
        )
        kernel.options = options
        return writer.finish(kernel)


@dataclass(frozen=True)
class AtomTiling(Tiling):
    """A tiling whose warpgroups multiply with matrix instructions."""

    atom: Atom

    startup_clocks: ClassVar[int] = 2 * UNFUSED_CLOCKS  # twice, for its long code

    @property
    def atom_name(self) -> str:
        """The name of its instructions."""
        return self.atom.name

    @property
    def warpgroups(self) -> int:
        """How many divide up the tile. Each takes `WARPGROUP_M` x `atom_n` of it."""
        return self.block_m // WARPGROUP_M

    @property
    def atom_n(self) -> int:
        """The N of a warpgroup's instructions."""
        return self.block_n

    @property
    def accumulators(self) -> int:
        """The results that each work-item holds."""
        return self.block_m * self.block_n // self.group_size

    @property
    def group_size(self) -> int:
        return self.warpgroups * self.atom.layout.warpgroup_size

    @property
    def items_per_column(self) -> int:
        return self.group_size * 4 // self.block_n

    @property
    @abstractmethod
    def local_memory(self) -> int:
        """The bytes that the pipeline stages take, with room to align them."""

    def fits(self, target: Target) -> bool:
        """Whether the device has the local memory and the work-items."""
        return self.local_memory <= self.atom.local_memory_limit(target) and self.group_size <= target.max_group_size


def usable_atom(writer: MatmulWriter) -> Atom | None:
    """The target's matrix instructions, if they can serve the matmul. They all accumulate in float32."""
    name = writer.setting.target.matrix_atom
    return ATOMS[name] if name and writer.matmul.dtype == "float32" else None


def needs_3xtf32(writer: MatmulWriter) -> bool:
    """Whether rounding the operands to TF32 would lose accuracy that was asked for. It holds narrow floats exactly."""
    dtypes = writer.operand_dtypes
    return writer.setting.target.matmul_precision == "float32" and not (dtypes and all(map(is_narrow_float, dtypes)))

"""The async-copy MMA matmul, whose operands go from global to local memory as they are, in a multistage pipeline.

The operands must have the instruction's format and come in aligned pieces of 16 bytes. The instructions read only
K-major TF32 tiles from local memory, so the lanes load any other TF32 operand from its tile into registers. Only the
instruction's A can come from registers; where the matmul's B must, the operands are swapped.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from symcl.codegen.emit.block import Block, Lanes, lane_index
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.statements import Body
from symcl.codegen.matmul.tiling import BLOCK_K_BYTES, AtomTiling, TileCost, TileEpilogue, needs_3xtf32, usable_atom
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.graph.dtypes import DTYPES
from symcl.graph.shapes.integers import ceiling_divide, exact_quotient, index
from symcl.opt.atoms import WARPGROUP_M
from symcl.opt.ir.values import literal, reads
from symcl.opt.target import Target

# The instructions' M and N over a whole work-group, and the pipeline stages.
_SHAPES = ((128, 256, 4), (128, 128, 3), (128, 64, 4), (64, 64, 4), (64, 64, 2))
_ALIGNMENT = 1024  # of a swizzled tile, in bytes


class _PieceCopy(NamedTuple):
    """A work-item's copy of 16 bytes: its code, its source and mask, and its offset in the tile."""

    code: Body
    buffer: str
    address: str
    is_valid: str
    offset: str


class _OperandCopies(NamedTuple):
    """A work-item's copies for one step's tile of the instruction's A or B."""

    is_k_major: bool
    via_registers: bool
    offset: int  # of the tile in its stage, in bytes
    copies: list[_PieceCopy]


class _Mainloop(NamedTuple):
    """The variables of `async_copy.cl.j2`."""

    a: _OperandCopies
    b: _OperandCopies
    result_row: str  # in the tile, of accumulator `n`
    result_column: str


@dataclass(frozen=True)
class AsyncCopyTiling(AtomTiling):
    """An async-copy MMA tiling, with its warpgroups stacked along M."""

    stages: int
    dtype: str  # of the operands in memory

    template = "async_copy"
    swaps_operands: ClassVar[bool] = False

    @classmethod
    def candidates(cls, writer: MatmulWriter) -> list["AsyncCopyTiling"]:
        if not (atom := usable_atom(writer)) or needs_3xtf32(writer) or len(writer.operand_dtypes) != 1:
            return []
        (dtype,) = writer.operand_dtypes
        if dtype not in atom.formats or cls.swaps_operands != _needs_registers(writer, dtype, is_left=False):
            return []
        block_k = BLOCK_K_BYTES // DTYPES[dtype].itemsize
        shapes = [(n, m, stages) if cls.swaps_operands else (m, n, stages) for m, n, stages in _SHAPES]
        tilings = [cls(block_m, block_n, block_k, atom, stages, dtype) for block_m, block_n, stages in shapes]
        # Writing the copies adds parameters to a kernel, so this test has a writer of its own.
        if tilings[-1]._mainloop(MatmulWriter(writer.group, writer.setting)) is None:
            return []
        return [tiling for tiling in tilings if tiling.fits(writer.setting.target)]

    @property
    def format(self) -> str:
        """The operands' type in the instruction's name."""
        return self.atom.formats[self.dtype]

    @property
    def local_memory(self) -> int:
        return self.stages * (self.block_m + self.block_n) * BLOCK_K_BYTES + _ALIGNMENT

    def fits_reduction(self, state_words: int, target: Target) -> bool:
        """Whether a state for each work-item's four columns fits where the stages were."""
        return self.group_size * 4 * state_words * 4 <= self.local_memory - _ALIGNMENT

    def cost(self, writer: MatmulWriter) -> TileCost:
        mma = self.block_m * self.block_n * 32 / self.atom.fmas_per_clock * 1.15
        step = max(mma, (self.block_m + self.block_n) * 3.4)
        if writer.setting.estimate(writer.matmul.reduction_shape[-1]) <= self.block_k // 8:
            step *= 2  # no two pieces are neighbours in memory
        occupancy = self.atom.occupancy(self.group_size, self.accumulators + 56, self.local_memory)
        alone = 1.18 * step if occupancy > 1 else 0  # one work-group does not fill the unit
        latency = 1000 if _needs_registers(writer, self.dtype, is_left=not self.swaps_operands) else 400
        return TileCost(
            step,
            latency=max(latency, alone),
            overhead=2500 + 12 * self.atom_n,
            startup=self.startup_clocks,
            occupancy=occupancy,
        )

    def kernels(self, writer: MatmulWriter) -> list[Kernel]:
        mainloop, width = self._mainloop(writer), next(n for n in (4, 2, 1) if exact_quotient(writer.n, n) is not None)
        assert mainloop
        epilogue = TileEpilogue.of(writer, Lanes("float32", ("total",), packed=width > 1), width)
        return self._kernels_from_template(writer, mainloop, epilogue, self.atom.options)

    def _mainloop(self, writer: MatmulWriter) -> _Mainloop | None:
        """The template's variables, if both operands can be copied."""
        a = self._copies(writer, is_atom_a=True)
        b = self._copies(writer, is_atom_a=False) if a else None
        if not (a and b):
            return None
        position = self.atom.layout.position_in_tile(index("item", self.group_size), index("n", self.accumulators))
        return _Mainloop(a, b, *map(writer.indices.text, position))

    def _copies(self, writer: MatmulWriter, is_atom_a: bool) -> _OperandCopies | None:
        is_left = is_atom_a != self.swaps_operands
        name, block_mn, extent = ("a", self.block_m, writer.m) if is_left else ("b", self.block_n, writer.n)
        is_k_major, via_registers = writer.is_k_major(is_left), _needs_registers(writer, self.dtype, is_left)
        if via_registers and not is_atom_a:
            return None
        block_k, width = self.block_k, self.block_k // 8
        first_mn = index(f"{name}_tile", ceiling_divide(extent, block_mn)) * block_mn
        first_k = index("step", ceiling_divide(writer.k, block_k)) * block_k
        block, copies, text = Block(writer.kernel, {}, width), [], writer.indices.text
        for start in range(0, block_mn * 8, self.group_size):
            piece = start + index("item", self.group_size)
            row, within = piece // 8, piece % 8 * width + lane_index(width)
            # A tile that is not K-major is made of square blocks, each with one row for each k.
            mn, k = (row, within) if is_k_major else (row // block_k * block_k + within, row % block_k)
            value = writer.operand(is_left, first_mn + mn, first_k + k)
            found = list(reads([value]))
            source = block.piece(found[0]) if len(found) == 1 else None
            if value is literal(0, value.dtype):  # the piece lies wholly past an edge
                source = writer.kernel.zeros(self.dtype), "0", "0"
            if source is None:
                return None
            swizzle = row % 4 * 2 if via_registers else row % 8
            offset = f"{text(row * BLOCK_K_BYTES)} + (({text(piece % 8)} ^ {text(swizzle)}) << 4)"
            copies.append(_PieceCopy(block.take(), *source, offset))
        tile_offset = 0 if is_atom_a else self.warpgroups * WARPGROUP_M * BLOCK_K_BYTES
        return _OperandCopies(is_k_major, via_registers, tile_offset, copies)


@dataclass(frozen=True)
class SwappedAsyncCopyTiling(AsyncCopyTiling):
    """An async-copy MMA tiling whose instructions compute the transpose, B'A', with its warpgroups along N."""

    swaps_operands = True

    @property
    def warpgroups(self) -> int:
        return self.block_n // WARPGROUP_M

    @property
    def atom_n(self) -> int:
        return self.block_m


def _needs_registers(writer: MatmulWriter, dtype: str, is_left: bool) -> bool:
    """Whether the instructions cannot read the operand's tile from local memory."""
    return dtype == "float32" and not writer.is_k_major(is_left)

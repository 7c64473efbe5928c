"""The portable matmul for GPUs: double-buffered tiles in local memory, and a register tile for each work-item."""

from dataclasses import dataclass
from typing import NamedTuple

from symcl.codegen.emit.block import Lanes, PrefetchBlock, lane_index
from symcl.codegen.emit.c_types import register_type
from symcl.codegen.emit.kernel import Kernel, LocalArray
from symcl.codegen.emit.statements import Body
from symcl.codegen.matmul.tiling import UNFUSED_CLOCKS, TileCost, TileEpilogue, Tiling
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.graph.dtypes import DTYPES
from symcl.graph.shapes.integers import ceiling_divide, exact_quotient, index
from symcl.opt.ir.values import reads
from symcl.opt.target import Target

_PIECE = 4  # the elements in a piece, which is what one vector load fetches
_FMAS_PER_CLOCK = 95  # of a compute unit, with the best tiling
_GATHER_CLOCKS = 0.05  # for each element of a padded operand


class _PieceLoad(NamedTuple):
    """A work-item's load of one piece: its code, its value, and its position in the local tile."""

    code: Body
    vector: str
    mn: str
    k: str


class _OperandLoads(NamedTuple):
    """A work-item's loads for one step's tile of A or B."""

    name: str
    block_mn: int
    is_k_major: bool
    pieces: int  # in the tile
    loads: list[_PieceLoad]


class _Mainloop(NamedTuple):
    """The variables of `portable.cl.j2`."""

    type: str
    operands: list[_OperandLoads]
    flush_steps: int


@dataclass(frozen=True)
class PortableTiling(Tiling):
    """A tiling in plain OpenCL C, where a work-item accumulates `item_m` x `item_n` results.

    With several `k_slices` (sliced-K), that many work-items hold the same results and share out each step, which keeps
    a device busy on a small matmul.
    """

    item_m: int
    item_n: int
    k_slices: int
    efficiency: float  # measured share of the best tiling's speed, when the device is full
    gather_efficiency: float  # the same for a convolution, where each step first works out addresses and masks

    template = "portable"

    @classmethod
    def candidates(cls, writer: MatmulWriter) -> list["PortableTiling"]:
        itemsize = DTYPES[writer.matmul.dtype].itemsize
        return [tiling for tiling in PORTABLE_TILINGS if tiling.fits(writer.setting.target, itemsize)]

    @property
    def slice_items(self) -> int:
        """The work-items that cover the tile once."""
        return self.block_m // self.item_m * self.block_n // self.item_n

    @property
    def group_size(self) -> int:
        return self.slice_items * self.k_slices

    @property
    def padding(self) -> int:
        """The spare elements in a local tile's row: as many as the rows or columns that a sub-group transposes."""
        return min(max(32 * _PIECE // self.block_k, _PIECE), 16)

    @property
    def items_per_column(self) -> int:
        return self.group_size * (_PIECE if self.k_slices > 1 else self.item_n) // self.block_n

    def local_elements(self, state_words: int = 0) -> int:
        """Room for two stages of each operand, reused for the slices' sums and for a reduction epilogue's states."""
        exchange = self.k_slices * self.block_m * self.block_n if self.k_slices > 1 else 0
        states = self.items_per_column * self.block_n * state_words
        return max(2 * self.block_k * (self.block_m + self.block_n + 2 * self.padding), exchange, states)

    def fits_reduction(self, state_words: int, target: Target) -> bool:
        return self.local_elements(state_words) * 4 < target.local_memory

    def fits(self, target: Target, itemsize: int) -> bool:
        """Whether the device has the work-items, local memory and registers."""
        within = self.local_elements() * itemsize < target.local_memory and self.group_size <= target.max_group_size
        return within and self.item_m * self.item_n * itemsize <= 256

    def cost(self, writer: MatmulWriter) -> TileCost:
        sides = zip((self.block_m, self.block_n), writer.matmul.bodies, strict=True)
        gathered = sum(block_mn for block_mn, operand in sides if any(read.mask for read in reads([operand])))
        speed = _FMAS_PER_CLOCK * (self.gather_efficiency if gathered else self.efficiency)
        step = self.block_m * self.block_n * self.block_k / speed + _GATHER_CLOCKS * gathered * self.block_k
        return TileCost(
            step,
            latency=max(900, 250 + step),
            overhead=2000,
            startup=0 if self.group_size == 256 else UNFUSED_CLOCKS,
            occupancy=max(512 // self.group_size, 1),
        )

    def kernels(self, writer: MatmulWriter) -> list[Kernel]:
        dtype, width = writer.matmul.dtype, _PIECE if exact_quotient(writer.n, _PIECE) is not None else 1
        mainloop = _Mainloop(
            register_type(dtype),
            [self._loads(writer, is_left) for is_left in (True, False)],
            writer.flush_steps(self.block_k, self.block_k // self.k_slices),
        )
        results = Lanes(dtype, tuple(f"acc[i][j + {lane}]" for lane in range(width)))
        options = writer.setting.target.heuristics.portable_matmul_options
        scratch = LocalArray(dtype, 4, "scratch", self.local_elements(writer.state_words) // 4)
        epilogue = TileEpilogue.of(writer, results, width)
        return self._kernels_from_template(writer, mainloop, epilogue, options, local_arrays=[scratch])

    def _loads(self, writer: MatmulWriter, is_left: bool) -> _OperandLoads:
        name, block_mn, extent = ("a", self.block_m, writer.m) if is_left else ("b", self.block_n, writer.n)
        is_k_major, pieces = writer.is_k_major(is_left), block_mn * self.block_k // _PIECE
        first_mn = index(f"{name}_tile", ceiling_divide(extent, block_mn)) * block_mn
        first_k = index("step", ceiling_divide(writer.k, self.block_k)) * self.block_k
        mn_lane, k_lane = (0, lane_index(_PIECE)) if is_k_major else (lane_index(_PIECE), 0)
        row_pieces = (self.block_k if is_k_major else block_mn) // _PIECE
        block, loads, text = PrefetchBlock(writer.kernel, {}, _PIECE), [], writer.indices.text
        for start in range(0, pieces, self.group_size):
            piece = start + (index("piece", pieces) if pieces < self.group_size else index("item", self.group_size))
            slow, fast = piece // row_pieces, piece % row_pieces * _PIECE
            mn, k = (slow, fast) if is_k_major else (fast, slow)
            value = block.evaluate(writer.operand(is_left, first_mn + mn + mn_lane, first_k + k + k_lane))
            # Four consecutive k lie far apart in the local tile, so that neighbouring pieces lie in neighbouring rows.
            local_k = k % _PIECE * (self.block_k // _PIECE) + k // _PIECE
            loads.append(_PieceLoad(block.take(), value.vector(_PIECE), text(mn), text(local_k)))
        return _OperandLoads(name, block_mn, is_k_major, pieces, loads)


# block_m, block_n, block_k, item_m, item_n, k_slices, efficiency, gather_efficiency
PORTABLE_TILINGS = (
    PortableTiling(128, 128, 8, 8, 8, 1, 1.0, 0.76),
    PortableTiling(128, 128, 16, 8, 8, 1, 0.9, 0.8),
    PortableTiling(128, 64, 16, 8, 8, 1, 0.95, 0.95),
    PortableTiling(64, 128, 16, 8, 8, 1, 0.95, 0.95),
    PortableTiling(128, 64, 8, 8, 8, 1, 0.9, 0.8),
    PortableTiling(64, 128, 8, 8, 8, 1, 0.9, 0.8),
    PortableTiling(64, 64, 16, 8, 4, 1, 0.85, 0.85),
    PortableTiling(64, 64, 32, 8, 8, 4, 0.8, 0.8),
    PortableTiling(128, 32, 16, 8, 4, 1, 0.7, 0.79),
    PortableTiling(32, 32, 64, 8, 4, 8, 0.6, 0.6),
    PortableTiling(32, 32, 32, 4, 4, 4, 0.5, 0.58),
    PortableTiling(16, 32, 64, 4, 4, 8, 0.42, 0.42),
    PortableTiling(16, 16, 128, 4, 4, 16, 0.35, 0.35),
    PortableTiling(32, 32, 8, 4, 4, 1, 0.35, 0.35),
    PortableTiling(16, 16, 8, 4, 4, 1, 0.1, 0.1),
    PortableTiling(4, 4, 4, 4, 4, 1, 0.01, 0.01),
)

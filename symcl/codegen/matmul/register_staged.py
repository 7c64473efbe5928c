"""The register-staged MMA matmul, whose operands pass through registers and so may have any layout or formula.

A goes straight from memory to the lanes that multiply it, and B to a tile in local memory. On the way each number is
rounded to TF32. For float32 accuracy (3xTF32) it is split in two, `high + low`, and three of the four partial products
are added up, with only `low * low` left out.

The order of K within a step and of N within a tile is ours to choose. It is chosen so that loads and stores are
vectors, and so that stores have no bank conflicts. That order is worked out for NVIDIA's layout, which every atom
with TF32 has.
"""

from dataclasses import dataclass
from typing import NamedTuple

from symcl.codegen.emit.block import Block, Lanes, PrefetchBlock, lane_index
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.statements import Assign, Body
from symcl.codegen.matmul.tiling import BLOCK_K_BYTES, AtomTiling, TileCost, TileEpilogue, needs_3xtf32, usable_atom
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.graph.shapes.integers import Integer, ceiling_divide, exact_quotient, index
from symcl.opt.atoms import WARPGROUP_M
from symcl.opt.target import Target

_BLOCKS = ((128, 128), (192, 64), (128, 64), (64, 128), (64, 64), (128, 32), (64, 32))  # block_m, block_n
_LEAST_K_FOR_3XTF32 = 64  # below it a float32 loop is so accurate that 3xTF32 would not match it
_SPARE_BYTES = 1280  # of local memory, for alignment, barriers and flags


class _PieceLoad(NamedTuple):
    """A work-item's load of four elements of B: its code, its value, and each element's index in the local tile."""

    items: int  # the work-items that take part
    code: Body
    vector: str
    offsets: list[str]


class _ScalarLoads(NamedTuple):
    """The code that loads one element of each operand, for the plain loop that redoes what 3xTF32 cannot do."""

    code: Body
    a: str
    b: str


class _Mainloop(NamedTuple):
    """The variables of `register_staged.cl.j2`."""

    load_a: Body
    b_loads: list[_PieceLoad]
    fallback: _ScalarLoads
    k: str
    flush_steps: int


@dataclass(frozen=True)
class RegisterStagedTiling(AtomTiling):
    """A register-staged MMA tiling, with its warpgroups stacked along M."""

    is_3xtf32: bool

    template = "register_staged"

    @classmethod
    def candidates(cls, writer: MatmulWriter) -> list["RegisterStagedTiling"]:
        if not (atom := usable_atom(writer)) or not atom.has_tf32:
            return []
        target, is_3xtf32 = writer.setting.target, needs_3xtf32(writer)
        if is_3xtf32 and not (atom.gains_from_3xtf32(target) and writer.estimated_size().k >= _LEAST_K_FOR_3XTF32):
            return []
        tilings = (cls(block_m, block_n, BLOCK_K_BYTES // 4, atom, is_3xtf32) for block_m, block_n in _BLOCKS)
        return [tiling for tiling in tilings if tiling.fits(target)]

    @property
    def stages(self) -> int:
        """The pipeline stages, each with a tile of B."""
        return 4 if self.atom.is_asynchronous else 2

    @property
    def leading_dimension(self) -> int:
        """That of the results in local memory, padded against bank conflicts."""
        return self.block_n + 8

    def local_words(self, state_words: int) -> int:
        """Room for the stages, which a reduction epilogue reuses for the results and then for its states."""
        epilogue = max(self.block_m * self.leading_dimension, self.group_size * 4 * state_words) if state_words else 0
        return max(self.stages * (1 + self.is_3xtf32) * self.block_n * self.block_k, epilogue)

    @property
    def local_memory(self) -> int:
        return self.local_words(0) * 4 + _SPARE_BYTES

    def fits_reduction(self, state_words: int, target: Target) -> bool:
        return self.local_words(state_words) * 4 + _SPARE_BYTES <= self.atom.local_memory_limit(target)

    @property
    def occupancy(self) -> int:
        """How many work-groups a compute unit runs at once."""
        registers = 100 + self.block_n // (1 if self.is_3xtf32 else 2)
        return self.atom.occupancy(self.group_size, registers, self.local_memory)

    def cost(self, writer: MatmulWriter) -> TileCost:
        mma = (3 if self.is_3xtf32 else 1) * WARPGROUP_M * self.block_n * self.block_k / self.atom.fmas_per_clock
        staging = (210 * self.warpgroups + 3.6 * self.block_n) * (1 if self.is_3xtf32 else 0.6)
        return TileCost(
            mma * self.warpgroups + staging,
            latency=1000 + 5 * self.block_n,
            overhead=5000,
            startup=self.startup_clocks,
            occupancy=self.occupancy,
        )

    def kernels(self, writer: MatmulWriter) -> list[Kernel]:
        width = 4 if exact_quotient(writer.n, 4) is not None else 1
        if writer.state_words:  # the results then come from local memory
            results = Lanes("float32", ("total",), packed=True)
        else:
            results = Lanes("float32", tuple(f"acc[j * 16 + (e + {lane}) * 4 + i * 2 + c]" for lane in range(width)))
        fallback, load_a, b_loads = _scalar_loads(writer), self._load_a(writer), self._b_loads(writer)
        epilogue = TileEpilogue.of(writer, results, width)
        flush_steps = writer.flush_steps(self.block_k, 1) if self.is_3xtf32 else 0
        mainloop = _Mainloop(load_a, b_loads, fallback, writer.indices.text(writer.k), flush_steps)
        persistent_groups = self._persistent_groups(writer.setting.target)
        return self._kernels_from_template(writer, mainloop, epilogue, self.atom.options, persistent_groups)

    def _persistent_groups(self, target: Target) -> int:
        """Work-groups that share a unit hide each other's prologue and epilogue. A lone one must overlap its own."""
        return target.compute_units if self.atom.is_unit_exact and self.occupancy == 1 else 0

    def _first_k(self, writer: MatmulWriter) -> Integer:
        return index("step", ceiling_divide(writer.k, self.block_k)) * self.block_k

    def _load_a(self, writer: MatmulWriter) -> Body:
        """The code that fills `a_next` with the lane's fragments: four elements for each of a step's instructions."""
        item, is_k_major = index("item", self.group_size), writer.is_k_major(is_left=True)
        first_m = index("a_tile", ceiling_divide(writer.m, self.block_m)) * self.block_m
        first_row = first_m + item // 32 * 16 + item % 32 // 4 * 2
        width = 4 if is_k_major else 2
        block, lane, elements = PrefetchBlock(writer.kernel, {}, width), lane_index(width), {}
        for half in range(2):
            for load in range(2 if is_k_major else 4):
                row, k = (load, lane) if is_k_major else (lane, load)
                first_k = self._first_k(writer) + 16 * half + item % 4 * 4
                value = block.evaluate(writer.operand(True, first_row + row, first_k + k))
                for n in range(width):
                    i, j = (load, n) if is_k_major else (n, load)
                    elements[8 * half + 2 * j + i] = value.lane(n)
        return Body([*block.take(), *(Assign(f"a_next[{n}]", elements[n]) for n in range(16))])

    def _b_loads(self, writer: MatmulWriter) -> list[_PieceLoad]:
        is_k_major, lane, pieces = writer.is_k_major(is_left=False), lane_index(4), self.block_n * self.block_k // 4
        first_n = index("b_tile", ceiling_divide(writer.n, self.block_n)) * self.block_n
        block, loads, text = PrefetchBlock(writer.kernel, {}, 4), [], writer.indices.text
        for start in range(0, pieces, self.group_size):
            items = min(self.group_size, pieces - start)
            if items < self.group_size:  # guarded code cannot share names with the rest
                block = PrefetchBlock(writer.kernel, {}, 4)
            piece = start + index("item", items)
            # An element goes to `word` of the piece `4 * half + quarter`, in the local tile's row `local_row`.
            if is_k_major:
                local_row, half, word, quarter = piece // 8, piece % 8 // 4, piece % 4, lane
                column = local_row // 32 * 32 + local_row % 2 * 16 + local_row % 8 // 2 * 4 + local_row % 32 // 8
            else:
                word, quarter, half, n_block = piece // 8 % 4, piece // 32 % 4, piece // 128 % 2, piece // 256
                local_row = n_block * 32 + lane * 8 + piece % 4 * 2 + piece % 8 // 4
                column = n_block * 32 + piece % 8 * 4 + lane
            k = self._first_k(writer) + 16 * half + 4 * word + quarter
            value = block.evaluate(writer.operand(False, first_n + column, k))
            offsets = [
                f"{text(block.at(local_row * self.block_k + word, n))} + "
                f"(({text(block.at(4 * half + quarter, n))} ^ {text(block.at(local_row % 8, n))}) << 2)"
                for n in range(4)
            ]
            loads.append(_PieceLoad(items, block.take(), value.vector(4), offsets))
        return loads


def _scalar_loads(writer: MatmulWriter) -> _ScalarLoads:
    block, k = Block(writer.kernel, {}), index("k", writer.k)
    a = block.evaluate(writer.operand(True, index("row", writer.m), k))
    b = block.evaluate(writer.operand(False, index("column", writer.n), k))
    return _ScalarLoads(block.take(), a.lane(0), b.lane(0))

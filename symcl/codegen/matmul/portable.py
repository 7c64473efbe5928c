"""The portable matrix product for GPUs: tiles in local memory, and a block of sums in each work-item's registers."""

from dataclasses import dataclass
from typing import Any

from symcl.codegen.emit.block import Lanes, PrefetchBlock, lane_index
from symcl.codegen.emit.c_types import register_type
from symcl.codegen.emit.kernel import Kernel, LocalArray
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.graph.shapes.integers import Integer, ceiling_divide, exact_quotient, index
from symcl.opt.target import Target

_PIECE = 4  # elements in one load


@dataclass(frozen=True)
class Tiling:
    """A work-group computes `rows` x `columns` results, `depth` steps at a time.

    A work-item holds `item_rows` x `item_columns` of them. With several `slices`, that many work-items hold the same
    results and share out the depth, which keeps a device busy on a small product.
    """

    rows: int
    columns: int
    depth: int
    item_rows: int
    item_columns: int
    slices: int
    efficiency: float  # measured share of the best tiling's speed, when the device is full
    gather_efficiency: float  # the same for a convolution, where each step first works out addresses and masks

    @property
    def slice_items(self) -> int:
        """The work-items that cover the tile once."""
        return self.rows // self.item_rows * self.columns // self.item_columns

    @property
    def items(self) -> int:
        """The work-group's size."""
        return self.slice_items * self.slices

    @property
    def padding(self) -> int:
        """Spare elements in each row of a tile: as many as the lines that 32 neighbouring work-items transpose."""
        return min(max(32 * _PIECE // self.depth, _PIECE), 16)

    @property
    def sharers(self) -> int:
        """The work-items that finish the results of one column."""
        return self.items * (_PIECE if self.slices > 1 else self.item_columns) // self.columns

    def local_elements(self, folded_words: int = 0) -> int:
        """Room for two tiles of each operand, then for the slices' sums, and then for the states of folded columns."""
        exchange = self.slices * self.rows * self.columns if self.slices > 1 else 0
        states = self.sharers * self.columns * folded_words
        return max(2 * self.depth * (self.rows + self.columns + 2 * self.padding), exchange, states)

    def can_fold(self, words: int, target: Target) -> bool:
        """Whether the device has room for states of so many numbers."""
        return self.local_elements(words) * 4 < target.local_memory

    def fits(self, target: Target, itemsize: int) -> bool:
        """Whether the device has the work-items, local memory and registers."""
        within = self.local_elements() * itemsize < target.local_memory and self.items <= target.max_group_size
        return within and self.item_rows * self.item_columns * itemsize <= 256

    def kernels(self, hooks: MatmulWriter) -> list[Kernel]:
        """The kernels of a product with its epilogue."""
        dtype, steps = hooks.product.dtype, ceiling_divide(hooks.depth, self.depth)
        width = _PIECE if exact_quotient(hooks.columns, _PIECE) is not None else 1
        sums = Lanes(dtype, tuple(f"sums[i][j + {lane}]" for lane in range(width)))
        row, column = index("row", hooks.rows), index("column", hooks.columns // width) * width
        # With this many registers each, two of the largest work-groups fit a compute unit.
        options = ("-cl-nv-maxrregcount=128",) if hooks.setting.target.nvidia_capability else ()
        return hooks.tiled_kernels(
            "portable",
            self,
            options,
            local_arrays=[LocalArray(dtype, 4, "space", self.local_elements(hooks.folded_words) // 4)],
            type=register_type(dtype),
            operands=[_loads(hooks, self, is_left, steps) for is_left in (True, False)],
            epilogue=hooks.epilogue(index("batch", hooks.batches), row, column, sums, width),
            width=width,
            block_steps=hooks.block_steps(self.depth, self.depth // self.slices),
        )


TILINGS = (
    Tiling(128, 128, 8, 8, 8, 1, 1.0, 0.76),
    Tiling(128, 128, 16, 8, 8, 1, 0.9, 0.8),
    Tiling(128, 64, 16, 8, 8, 1, 0.95, 0.95),
    Tiling(64, 128, 16, 8, 8, 1, 0.95, 0.95),
    Tiling(128, 64, 8, 8, 8, 1, 0.9, 0.8),
    Tiling(64, 128, 8, 8, 8, 1, 0.9, 0.8),
    Tiling(64, 64, 16, 8, 4, 1, 0.85, 0.85),
    Tiling(64, 64, 32, 8, 8, 4, 0.8, 0.8),
    Tiling(128, 32, 16, 8, 4, 1, 0.7, 0.79),
    Tiling(32, 32, 64, 8, 4, 8, 0.6, 0.6),
    Tiling(32, 32, 32, 4, 4, 4, 0.5, 0.58),
    Tiling(16, 32, 64, 4, 4, 8, 0.42, 0.42),
    Tiling(16, 16, 128, 4, 4, 16, 0.35, 0.35),
    Tiling(32, 32, 8, 4, 4, 1, 0.35, 0.35),
    Tiling(16, 16, 8, 4, 4, 1, 0.1, 0.1),
    Tiling(4, 4, 4, 4, 4, 1, 0.01, 0.01),
)


def _loads(hooks: MatmulWriter, tiling: Tiling, is_left: bool, steps: Integer) -> dict[str, Any]:
    """How each work-item fetches its pieces of one operand's tile."""
    name, lines, extent = ("a", tiling.rows, hooks.rows) if is_left else ("b", tiling.columns, hooks.columns)
    along_depth, pieces = hooks.runs_along_depth(is_left), lines * tiling.depth // _PIECE
    first, lane = index(f"{name}_tile", ceiling_divide(extent, lines)) * lines, lane_index(_PIECE)
    block, fetches = PrefetchBlock(hooks.writer, {}, _PIECE), []
    for turn in range(-(-pieces // tiling.items)):
        piece = index("piece", min(pieces, tiling.items)) if pieces < tiling.items else index("item", tiling.items)
        piece += turn * tiling.items
        across = (tiling.depth if along_depth else lines) // _PIECE
        slow, fast = piece // across, piece % across * _PIECE
        line, depth = (slow, fast) if along_depth else (fast, slow)
        place = (
            first + line + (0 if along_depth else lane),
            index("step", steps) * tiling.depth + depth + (lane if along_depth else 0),
        )
        code = block.evaluate(hooks.operand(is_left, index("batch", hooks.batches), *place))
        # A piece's four steps of depth lie far apart in the tile, so that neighbouring pieces lie in neighbouring rows.
        tile_row = depth % _PIECE * (tiling.depth // _PIECE) + depth // _PIECE
        where = {"line": hooks.indices.text(line), "depth": hooks.indices.text(tile_row)}
        fetches.append({"code": block.take(), "vector": code.vector(_PIECE), **where})
    return {"name": name, "lines": lines, "along_depth": along_depth, "pieces": pieces, "fetches": fetches}

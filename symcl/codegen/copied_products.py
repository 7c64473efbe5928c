"""Products on matrix instructions, with both operands copied from memory to local tiles as they are.

Nothing passes through registers, so several steps are in flight. The operands must have the instruction's format and
come in aligned pieces of 16 bytes, which for TF32 must run along the depth.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from symcl.codegen.atoms import ROW_BYTES, TEAM, TEAM_ROWS, Atom
from symcl.codegen.block import Block, Code, lane_index
from symcl.codegen.kernel import Kernel, register_type
from symcl.codegen.products import ProductWriter
from symcl.graph.integers import ceiling_divide, exact_quotient, index
from symcl.opt.values import literal, reads

FORMATS = {"float32": "tf32", "float16": "f16", "uint16": "bf16"}  # by the dtype that the operands are stored in


@dataclass(frozen=True)
class CopiedTiling:
    """`teams` teams, one above the other, each with `columns` columns of results."""

    atom: Atom
    teams: int
    columns: int
    buffers: int
    dtype: str

    @property
    def rows(self) -> int:
        """The rows of a work-group's tile."""
        return self.teams * TEAM_ROWS

    @property
    def depth(self) -> int:
        """The elements of depth in one step."""
        return ROW_BYTES // np.dtype(self.dtype).itemsize

    @property
    def items(self) -> int:
        """The work-group's size."""
        return self.teams * TEAM

    @property
    def local_memory(self) -> int:
        """The bytes that the tiles take, with room to align them."""
        return self.buffers * (self.rows + self.columns) * ROW_BYTES + 1024

    def copies(self, hooks: ProductWriter, is_left: bool) -> dict[str, Any] | None:
        """How a work-item copies its pieces of an operand's tile, or None if the operand does not come in pieces."""
        name, lines, extent = ("a", self.rows, hooks.rows) if is_left else ("b", self.columns, hooks.columns)
        along_depth, width = hooks.runs_along_depth(is_left), self.depth // 8
        if not along_depth and self.dtype == "float32":
            return None
        first, lane = index(f"{name}_tile", ceiling_divide(extent, lines)) * lines, lane_index(width)
        step = index("step", ceiling_divide(hooks.depth, self.depth)) * self.depth
        block, pieces, text = Block(hooks.writer, {}, width), [], hooks.indices.text
        for start in range(0, lines * 8, self.items):
            piece = start + index("item", self.items)
            row, within = piece // 8, piece % 8 * width + lane
            # Across the depth, a tile is blocks of 64 lines, each with one row for each place in depth.
            line, depth = (row, within) if along_depth else (row // 64 * 64 + within, row % 64)
            value = hooks.operand(is_left, index("batch", hooks.batches), first + line, step + depth)
            found = list(reads([value]))
            source = block.piece(found[0]) if len(found) == 1 else None
            if value is literal(0, value.dtype):  # the piece lies wholly past an edge
                source = hooks.writer.zeros(self.dtype), "0", "0"
            if source is None:
                return None
            place = f"{text(row * ROW_BYTES)} + (({text(piece % 8)} ^ {text(row % 8)}) << 4)"
            pieces.append({"code": block.take(), "source": source, "place": place})
        return {"along_depth": along_depth, "pieces": pieces, "offset": 0 if is_left else self.rows * ROW_BYTES}

    def kernels(self, hooks: ProductWriter) -> list[Kernel]:
        """The kernels of a product with its epilogue."""
        width = next(n for n in (4, 2, 1) if exact_quotient(hooks.columns, n) is not None)
        sums = Code("float32", ("total",), packed=width > 1)
        row, column = index("row", hooks.rows), index("column", hooks.columns // width) * width
        return hooks.tiled_kernels(
            "copied_product",
            self,
            self.atom.options,
            format=FORMATS[self.dtype],
            operands=[self.copies(hooks, is_left) for is_left in (True, False)],
            epilogue=hooks.epilogue(index("batch", hooks.batches), row, column, sums, width),
            width=width,
            piece_type=register_type("float32", width),
        )

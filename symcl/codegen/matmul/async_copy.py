"""Products on matrix instructions, with both operands copied from memory to local tiles as they are.

Nothing waits in registers, so several steps are in flight. The operands must have the instruction's format and come
in aligned pieces of 16 bytes. The instructions read TF32 tiles only along the depth, so the lanes load their own
numbers from the tile of an operand that runs across it. That operand must be the one that the teams divide up.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from symcl.codegen.emit.block import Block, Lanes, lane_index
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.matmul.atoms.table import ROW_BYTES, TEAM, TEAM_ROWS, Atom
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.graph.shapes.integers import ceiling_divide, exact_quotient, index
from symcl.opt.ir.values import literal, reads
from symcl.opt.target import Target

FORMATS = {"float32": "tf32", "float16": "f16", "uint16": "bf16"}  # by the dtype that the operands are stored in


class Copying:
    """Each team takes 64 lines of one operand, and all share the `width` lines of the other."""

    atom: Atom
    teams: int
    buffers: int
    dtype: str
    divides_left: ClassVar[bool]

    @property
    def width(self) -> int:
        """The lines of the operand that the teams share."""
        raise NotImplementedError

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
        return self.buffers * (self.teams * TEAM_ROWS + self.width) * ROW_BYTES + 1024

    @property
    def resident(self) -> int:
        """How many work-groups a compute unit runs at once."""
        return self.atom.resident(self.items, self.width // 2 + 56, self.local_memory)

    @property
    def sharers(self) -> int:
        """The work-items that fold one column."""
        return self.items * 4 // (self.width if self.divides_left else self.teams * TEAM_ROWS)

    def can_fold(self, words: int, target: Target) -> bool:
        """Whether a state of so many numbers for each work-item's four columns fits where the tiles were."""
        return self.items * 4 * words * 4 <= self.local_memory - 1024

    def _copies(self, hooks: MatmulWriter, is_divided: bool) -> dict[str, Any] | None:
        """How a work-item copies its pieces of an operand's tile, or None if the operand does not come in pieces."""
        is_left, lines = is_divided == self.divides_left, self.teams * TEAM_ROWS if is_divided else self.width
        name, extent = ("a", hooks.rows) if is_left else ("b", hooks.columns)
        along_depth, width = hooks.runs_along_depth(is_left), self.depth // 8
        is_gathered = not along_depth and self.dtype == "float32"
        if is_gathered and not is_divided:
            return None
        first, lane = index(f"{name}_tile", ceiling_divide(extent, lines)) * lines, lane_index(width)
        step = index("step", ceiling_divide(hooks.depth, self.depth)) * self.depth
        block, pieces, text = Block(hooks.writer, {}, width), [], hooks.indices.text
        for start in range(0, lines * 8, self.items):
            piece = start + index("item", self.items)
            row, within = piece // 8, piece % 8 * width + lane
            # Across the depth, a tile is square blocks, each with one row for each place in depth.
            line, depth = (row, within) if along_depth else (row // self.depth * self.depth + within, row % self.depth)
            value = hooks.operand(is_left, index("batch", hooks.batches), first + line, step + depth)
            found = list(reads([value]))
            source = block.piece(found[0]) if len(found) == 1 else None
            if value is literal(0, value.dtype):  # the piece lies wholly past an edge
                source = hooks.writer.zeros(self.dtype), "0", "0"
            if source is None:
                return None
            swizzle = row % 4 * 2 if is_gathered else row % 8
            place = f"{text(row * ROW_BYTES)} + (({text(piece % 8)} ^ {text(swizzle)}) << 4)"
            pieces.append({"code": block.take(), "source": source, "place": place})
        offset = 0 if is_divided else self.teams * TEAM_ROWS * ROW_BYTES
        return {"along_depth": along_depth, "is_gathered": is_gathered, "pieces": pieces, "offset": offset}

    def gathers(self, hooks: MatmulWriter) -> bool:
        """Whether the lanes load the divided operand from its tile themselves."""
        return self.dtype == "float32" and not hooks.runs_along_depth(self.divides_left)

    def suits(self, hooks: MatmulWriter) -> bool:
        """Whether both operands can be copied."""
        trial = MatmulWriter(hooks.group, hooks.setting)
        return bool(self._copies(trial, True) and self._copies(trial, False))

    def kernels(self, hooks: MatmulWriter) -> list[Kernel]:
        """The kernels of a product with its epilogue."""
        width = next(n for n in (4, 2, 1) if exact_quotient(hooks.columns, n) is not None)
        sums = Lanes("float32", ("total",), packed=width > 1)
        row, column = index("row", hooks.rows), index("column", hooks.columns // width) * width
        return hooks.tiled_kernels(
            "async_copy",
            self,
            self.atom.options,
            format=FORMATS[self.dtype],
            operands=[self._copies(hooks, is_divided) for is_divided in (True, False)],
            epilogue=hooks.epilogue(index("batch", hooks.batches), row, column, sums, width),
            width=width,
        )


@dataclass(frozen=True)
class CopiedTiling(Copying):
    """`teams` teams, one above the other, each with `columns` columns of results."""

    atom: Atom
    teams: int
    columns: int
    buffers: int
    dtype: str

    divides_left = True

    @property
    def rows(self) -> int:
        """The rows of a work-group's tile."""
        return self.teams * TEAM_ROWS

    @property
    def width(self) -> int:
        return self.columns


@dataclass(frozen=True)
class TurnedTiling(Copying):
    """`teams` teams side by side, each with `rows` rows of results. The instructions compute the transpose."""

    atom: Atom
    teams: int
    rows: int
    buffers: int
    dtype: str

    divides_left = False

    @property
    def columns(self) -> int:
        """The columns of a work-group's tile."""
        return self.teams * TEAM_ROWS

    @property
    def width(self) -> int:
        return self.rows

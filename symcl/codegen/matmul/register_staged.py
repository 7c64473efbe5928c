"""Products on matrix instructions, with operands that pass through registers and so may have any layout.

The left operand goes straight from memory to the lanes that multiply it, and the right one to a tile in local memory.
On the way each number is rounded to TF32. For float32 accuracy it is split in two, `high + low`, and the product is
three TF32 products, with only `low * low` left out.

The order of the depth within a step and of the columns within a tile is ours to choose. It is chosen so that loads and
stores are vectors, and so that no two lanes of a store meet in a bank.
"""

from dataclasses import dataclass
from typing import Any

from symcl.codegen.emit.block import Block, Lanes, PrefetchBlock, lane_index
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.statements import Assign, Body
from symcl.codegen.matmul.atoms.table import ROW_BYTES, TEAM, TEAM_ROWS, Atom
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.graph.shapes.integers import Integer, ceiling_divide, exact_quotient, index
from symcl.opt.target import Target

DEPTH = ROW_BYTES // 4
_SPARE_BYTES = 1280


@dataclass(frozen=True)
class FragmentTiling:
    """`teams` teams, one above the other, each with `columns` columns of results."""

    atom: Atom
    teams: int
    columns: int
    splits: bool

    depth = DEPTH

    @property
    def rows(self) -> int:
        """The rows of a work-group's tile."""
        return self.teams * TEAM_ROWS

    @property
    def width(self) -> int:
        """The columns of one instruction."""
        return self.columns

    @property
    def items(self) -> int:
        """The work-group's size."""
        return self.teams * TEAM

    @property
    def buffers(self) -> int:
        """How many tiles of the right operand take turns."""
        return 4 if self.atom.is_asynchronous else 2

    @property
    def pitch(self) -> int:
        """From row to row of the results in local memory, so that no two lanes of a store meet in a bank."""
        return self.columns + 8

    @property
    def sharers(self) -> int:
        """The work-items that fold one column."""
        return self.items * 4 // self.columns

    def local_words(self, folded_words: int) -> int:
        """Room for the tiles, and where columns are folded, for the results and then their states."""
        folding = max(self.rows * self.pitch, self.items * 4 * folded_words) if folded_words else 0
        return max(self.buffers * (1 + self.splits) * self.columns * DEPTH, folding)

    @property
    def local_memory(self) -> int:
        """The bytes that the tiles take, with room to align them."""
        return self.local_words(0) * 4 + _SPARE_BYTES

    def can_fold(self, words: int, target: Target) -> bool:
        """Whether the device has room for states of so many numbers."""
        return self.local_words(words) * 4 + _SPARE_BYTES <= self.atom.room(target)

    @property
    def resident(self) -> int:
        """How many work-groups a compute unit runs at once."""
        return self.atom.resident(self.items, 100 + self.columns // (1 if self.splits else 2), self.local_memory)

    def kernels(self, hooks: MatmulWriter) -> list[Kernel]:
        """The kernels of a product with its epilogue."""
        text, batch = hooks.indices.text, index("batch", hooks.batches)
        width = 4 if exact_quotient(hooks.columns, 4) is not None else 1
        sums = Lanes("float32", tuple(f"sums[j * 16 + (e + {lane}) * 4 + i * 2 + c]" for lane in range(width)))
        sums = Lanes("float32", ("total",), packed=True) if hooks.folded_words else sums
        row, column = index("row", hooks.rows), index("column", hooks.columns // width) * width
        exact = Block(hooks.writer, {})
        places = ((True, row), (False, index("column", hooks.columns)))
        factors = [exact.evaluate(hooks.operand(side, batch, line, index("k", hooks.depth))) for side, line in places]
        return hooks.tiled_kernels(
            "register_staged",
            self,
            self.atom.options,
            self._lasting_groups(hooks),
            left=self._left(hooks),
            right=self._right(hooks),
            epilogue=hooks.epilogue(batch, row, column, sums, width),
            width=width,
            depth=text(hooks.depth),
            block_steps=hooks.block_steps(DEPTH, 1) if self.splits else 0,
            exact={"code": exact.take(), "left": factors[0].lane(0), "right": factors[1].lane(0)},
        )

    def _lasting_groups(self, hooks: MatmulWriter) -> int:
        """Work-groups that run side by side hide each other's start and end. A lone one must overlap them itself."""
        is_known = self.atom.local_memory is not None or self.atom.capabilities is None
        return hooks.setting.target.compute_units if is_known and self.resident == 1 else 0

    def _step(self, hooks: MatmulWriter) -> Integer:
        return index("step", ceiling_divide(hooks.depth, DEPTH)) * DEPTH

    def _left(self, hooks: MatmulWriter) -> Body:
        """Fills `a_next`: for each of the four instructions of a step, the lane's four elements."""
        item, along_depth = index("item", self.items), hooks.runs_along_depth(is_left=True)
        top = index("a_tile", ceiling_divide(hooks.rows, self.rows)) * self.rows + item // 32 * 16 + item % 32 // 4 * 2
        width = 4 if along_depth else 2
        block, lane, found = PrefetchBlock(hooks.writer, {}, width), lane_index(width), {}
        for half in range(2):
            for other in range(2 if along_depth else 4):
                row, place = (other, lane) if along_depth else (lane, other)
                depth = self._step(hooks) + 16 * half + item % 4 * 4 + place
                code = block.evaluate(hooks.operand(True, index("batch", hooks.batches), top + row, depth))
                for n in range(width):
                    i, k = (other, n) if along_depth else (n, other)
                    found[8 * half + 2 * k + i] = code.lane(n)
        return Body([*block.take(), *(Assign(f"a_next[{n}]", found[n]) for n in range(16))])

    def _right(self, hooks: MatmulWriter) -> list[dict[str, Any]]:
        """For each piece that a work-item moves: its code, and where in the tile each of its elements goes."""
        along_depth, lane, pieces = hooks.runs_along_depth(is_left=False), lane_index(4), self.columns * DEPTH // 4
        first = index("b_tile", ceiling_divide(hooks.columns, self.columns)) * self.columns
        block, turns, text = PrefetchBlock(hooks.writer, {}, 4), [], hooks.indices.text
        for start in range(0, pieces, self.items):
            count = min(self.items, pieces - start)
            if count < self.items:  # guarded code cannot share names with the rest
                block = PrefetchBlock(hooks.writer, {}, 4)
            piece = start + index("item", count)
            if along_depth:
                line, half, word, spot = piece // 8, piece % 8 // 4, piece % 4, lane
                column = line // 32 * 32 + line % 2 * 16 + line % 8 // 2 * 4 + line % 32 // 8
            else:
                word, spot, half, block_number = piece // 8 % 4, piece // 32 % 4, piece // 128 % 2, piece // 256
                line = block_number * 32 + lane * 8 + piece % 4 * 2 + piece % 8 // 4
                column = block_number * 32 + piece % 8 * 4 + lane
            depth = self._step(hooks) + 16 * half + 4 * word + spot
            code = block.evaluate(hooks.operand(False, index("batch", hooks.batches), first + column, depth))
            places = [
                f"{text(block.at(line * DEPTH + word, n))} + "
                f"(({text(block.at(4 * half + spot, n))} ^ {text(block.at(line % 8, n))}) << 2)"
                for n in range(4)
            ]
            turns.append({"count": count, "code": block.take(), "vector": code.vector(4), "places": places})
        return turns

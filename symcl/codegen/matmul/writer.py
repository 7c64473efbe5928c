"""What all matrix-product kernels share: operands by row, column and depth, the epilogue, and cutting the depth."""

from collections.abc import Sequence
from typing import Any, Protocol

from symcl.codegen.emit.block import Block, Lanes, lane_index
from symcl.codegen.emit.indices import Indices
from symcl.codegen.emit.kernel import Kernel, LocalArray
from symcl.codegen.emit.statements import Body, Template
from symcl.codegen.emit.writer import KernelWriter
from symcl.codegen.reduction.epilogues import Epilogue, FoldingEpilogue
from symcl.codegen.reduction.kernels import reduction_kernels
from symcl.codegen.reduction.states import partial_results
from symcl.graph.shapes.integers import (
    Integer,
    Symbol,
    bounds,
    ceiling_divide,
    exact_quotient,
    index,
    product,
    unflatten,
)
from symcl.opt.ir.expansion import bind, moved
from symcl.opt.ir.matmul import Matmul
from symcl.opt.ir.reducers import Fold
from symcl.opt.ir.strides import stride_estimate
from symcl.opt.ir.tensors import Setting, address_of, reduction_axes
from symcl.opt.ir.values import Value, choose, convert, reads
from symcl.opt.scheduling.groups import Group, Member
from symcl.opt.target import Target

_LEAST_ROWS_FOR_WORD = 8  # of a tile, for its states to be less work than its results
# A float32 sum is added in blocks of this many terms, or a quarter more, which keeps its error within 1e-4 of the sum
# of the terms' sizes.
BLOCK_TERMS = 1024


class Folding(Protocol):
    """What a tiling says about folding the columns of its tile."""

    @property
    def rows(self) -> int: ...

    def can_fold(self, words: int, target: Target) -> bool: ...


class MatmulWriter:
    """The hooks that a product's template calls. Rows, columns, depth and batch are each one flat index here."""

    def __init__(self, group: Group, setting: Setting) -> None:
        assert isinstance(group.anchor, Matmul)
        self.group, self.product, self.setting = group, group.anchor, setting
        self.writer = KernelWriter(setting)
        self.indices = Indices(self.writer)
        anchor = group.anchor
        self.batches, self.rows, self.columns = (
            product(anchor.extents(axes)) for axes in (anchor.batch_axes, anchor.m_axes, anchor.n_axes)
        )
        self.depth = product(anchor.reduction_shape)
        for size in (self.rows, self.columns, self.depth):
            self.writer.covers(size)
        self.parts = 1
        self.folded_words = 0  # the numbers that it keeps for each column of a follower
        self._epilogue = Epilogue(group.members, group.stored)
        self._second: Group | None = None

    def estimates(self) -> tuple[int, ...]:
        """Typical numbers of batches, rows, columns and steps of depth."""
        return tuple(map(self.setting.estimate, (self.batches, self.rows, self.columns, self.depth)))

    def cut_depth(self, parts: int) -> None:
        """Store a partial product for each part of the depth. A second kernel adds those and does the epilogue."""
        if parts > 1:
            anchor, (own, *epilogue) = self.product, self.group.members
            partial, address, read = partial_results(self.group, parts, anchor.dtype, anchor.order or ())
            total = Member(anchor, own.address, read, Fold(anchor.dtype, "add"))
            self._second = Group(self.group.shape, (parts,), [total, *epilogue], stored=self.group.stored)
            self.parts, self._epilogue = parts, Epilogue([Member(partial, address)], {partial})

    def block_steps(self, step_depth: int, terms_in_step: int) -> int:
        """After how many steps a work-item moves its sums to their totals, or 0 if they are too short to need it."""
        terms = ceiling_divide(self.depth, step_depth * self.parts) * terms_in_step
        is_long = self.product.dtype == "float32" and 4 * bounds(terms)[1] > 5 * BLOCK_TERMS
        return BLOCK_TERMS // terms_in_step if is_long else 0

    def fold_columns(self, tiling: Folding) -> None:
        """Start on the group's follower, if the tiling can. Otherwise that gets kernels of its own."""
        is_whole = self.parts == 1 and self.product.dtype == "float32" and exact_quotient(self.columns, 4) is not None
        words = len(self.group.reduction_epilogue.group.state) if self.group.reduction_epilogue and is_whole else 0
        if words and _LEAST_ROWS_FOR_WORD * words <= tiling.rows and tiling.can_fold(words, self.setting.target):
            self.folded_words = words
            self._epilogue = FoldingEpilogue(self.group, ceiling_divide(self.rows, tiling.rows), self.setting)

    def place(self, axes: Sequence[int], flat: Integer) -> dict[Symbol, Integer]:
        """The product's indices for a flat batch, row or column."""
        return bind([self.product.axes[axis] for axis in axes], unflatten(flat, self.product.extents(axes)))

    def operand(self, is_left: bool, batch: Integer, line: Integer, depth: Integer) -> Value:
        """An element in row or column `line`, and zero past the edges."""
        anchor = self.product
        axes, extent = (anchor.m_axes, self.rows) if is_left else (anchor.n_axes, self.columns)
        binding = self.place(anchor.batch_axes, batch) | self.place(axes, line)
        binding |= bind(reduction_axes(anchor.reduction_shape), unflatten(depth, anchor.reduction_shape))
        value = convert(moved(anchor.left if is_left else anchor.right, binding), anchor.dtype)
        # Expanding once more hands the edge conditions down to the reads as masks.
        return moved(choose([extent - 1 - line, self.depth - 1 - depth], value), None)

    def runs_along_depth(self, is_left: bool) -> bool:
        """Whether the operand's neighbours in memory are neighbours in depth, rather than in rows or columns."""
        anchor = self.product
        line = [anchor.axes[axis] for axis in (anchor.m_axes if is_left else anchor.n_axes) if anchor.axes[axis] != 0][
            -1
        ]
        depth = [axis for axis in reduction_axes(anchor.reduction_shape) if axis != 0][-1]
        for read in reads([anchor.left if is_left else anchor.right]):
            along, across = (stride_estimate(address_of(read), axis, self.setting) or 2**62 for axis in (depth, line))
            return along <= across
        return False

    def epilogue(self, batch: Integer, row: Integer, column: Integer, sums: Lanes, width: int) -> Body:
        """Statements that finish and store `width` results of a row, from `column` on."""
        anchor = self.product
        binding = self.place(anchor.batch_axes, batch) | self.place(anchor.m_axes, row)
        binding |= self.place(anchor.n_axes, column + lane_index(width))
        block = Block(self.writer, binding, width, self._epilogue.members)
        self._epilogue.write(block, sums)
        return block.take()

    def epilogue_loads(self) -> bool:
        """Whether the epilogue reads arrays as large as the result, rather than a bias that stays in the cache."""
        members, least = self._epilogue.members, self.setting.estimate(self.product.size) // 2
        sources = {read.tensor for member in members for read in member.reads} - {member.tensor for member in members}
        return any(self.setting.estimate(tensor.size) >= least for tensor in sources)

    def tiled_kernels(
        self,
        template: str,
        tiling: Any,
        options: tuple[str, ...],
        most_groups: int = 0,
        local_arrays: Sequence[LocalArray] = (),
        **context: Any,
    ) -> list[Kernel]:
        """The kernels for a template that works tile by tile.

        Each tile has a work-group of its own, unless there are more than `most_groups`, which then share them out.
        """
        steps, text = ceiling_divide(self.depth, tiling.depth), self.indices.text
        row_tiles, column_tiles = ceiling_divide(self.rows, tiling.rows), ceiling_divide(self.columns, tiling.columns)
        sizes = {"rows": self.rows, "columns": self.columns, "batches": self.batches, "steps": steps}
        sizes |= {"row_tiles": row_tiles, "column_tiles": column_tiles, "part_steps": ceiling_divide(steps, self.parts)}
        context |= {name: text(size) for name, size in sizes.items()}
        work_groups = row_tiles * column_tiles * self.batches * self.parts
        stride = most_groups if 0 < most_groups < self.setting.estimate(work_groups) and self.parts == 1 else 0
        self.writer.covers((work_groups + stride) * tiling.items)
        context |= {"works": text(work_groups), "stride": stride, "epilogue_loads": self.epilogue_loads()}
        column = self.place(self.product.batch_axes, index("batch", self.batches))
        column |= self.place(self.product.n_axes, index("column", self.columns))
        context["folding"] = self._epilogue.folding(self.writer, column, tiling.sharers)
        context["is_ragged"] = self.rows % tiling.rows != 0 or self.columns % tiling.columns != 0
        work_groups = stride or work_groups
        body = [Template.of(f"matmul/{template}", tiling=tiling, group_size=tiling.items, **context)]
        kernel = self.writer.finish(
            f"matmul_{template}", [self.group], body, work_groups, tiling.items, local_arrays, bool(local_arrays)
        )
        kernel.options = options
        return self.kernels(kernel)

    def kernels(self, first: Kernel) -> list[Kernel]:
        """The product's kernel, the one that adds up its parts, and those of its follower."""
        first.flops = 2 * self.batches * self.rows * self.columns * self.depth
        adding = reduction_kernels(self._second, self.setting, self.group, may_split=False) if self._second else []
        return [first, *adding, *self._epilogue.follow(first, self.group, self.setting)]

"""The part of a matmul kernel that all templates share: operand loads, the epilogue and split-K."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from symcl.codegen.emit.block import Block, Lanes, lane_index
from symcl.codegen.emit.indices import Indices
from symcl.codegen.emit.kernel import Kernel
from symcl.codegen.emit.statements import Body
from symcl.codegen.emit.writer import KernelWriter
from symcl.codegen.reduction.epilogues import ColumnReduction, Epilogue, ReducingEpilogue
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

_LEAST_ROWS_PER_STATE_WORD = 8  # of a tile, for a reduction epilogue's states to be less work than its results
# Blocked summation: a float32 sum is added in blocks of this many terms, or a quarter more, which keeps its error
# within 1e-4 of the sum of the terms' sizes.
BLOCK_TERMS = 1024


class MatmulSize(NamedTuple):
    """The extents of a batched matmul."""

    batches: int
    m: int
    n: int
    k: int


class MatmulWriter:
    """A matmul kernel under construction, which gives a template the code of its operands and its epilogue.

    The batch, M, N and K are each one flat index here, however many axes they span.
    """

    def __init__(self, group: Group, setting: Setting) -> None:
        assert isinstance(group.anchor, Matmul)
        self.group, self.setting = group, setting
        self.matmul = matmul = group.anchor
        self.kernel = KernelWriter(setting)
        self.indices = Indices(self.kernel)
        self.batches, self.m, self.n = (
            product(matmul.extents(axes)) for axes in (matmul.batch_axes, matmul.m_axes, matmul.n_axes)
        )
        self.k = product(matmul.reduction_shape)
        for extent in (self.m, self.n, self.k):
            self.kernel.covers(extent)
        self.batch = index("batch", self.batches)  # every template declares this variable
        self.split_k = 1
        self.state_words = 0  # the floats in a column's state, if a reduction epilogue is fused
        self._epilogue = Epilogue(group.members, group.stored)
        self._split_k_sum: Group | None = None

    def estimated_size(self) -> MatmulSize:
        """Its extents, with typical values for those that are symbolic."""
        return MatmulSize(*map(self.setting.estimate, (self.batches, self.m, self.n, self.k)))

    @cached_property
    def operand_dtypes(self) -> set[str]:
        """The dtypes of the arrays that the operands read."""
        return {read.dtype for read in reads(self.matmul.bodies)}

    def set_split_k(self, splits: int) -> None:
        """Store a partial result for each split of K. A second kernel adds those and does the epilogue."""
        if splits > 1:
            matmul, (own, *epilogue) = self.matmul, self.group.members
            partial, address, read = partial_results(self.group, splits, matmul.dtype, matmul.order or ())
            total = Member(matmul, own.address, read, Fold(matmul.dtype, "add"))
            self._split_k_sum = Group(self.group.shape, (splits,), [total, *epilogue], stored=self.group.stored)
            self.split_k, self._epilogue = splits, Epilogue([Member(partial, address)], {partial})

    def flush_steps(self, block_k: int, terms_per_step: int) -> int:
        """After how many steps blocked summation adds the accumulators to their totals, or 0 if K is too short."""
        terms = ceiling_divide(self.k, block_k * self.split_k) * terms_per_step
        is_long = self.matmul.dtype == "float32" and 4 * bounds(terms)[1] > 5 * BLOCK_TERMS
        return BLOCK_TERMS // terms_per_step if is_long else 0

    def fusible_state_words(self, block_m: int) -> int:
        """The floats in the state of the group's reduction epilogue, or 0 unless tiles this high can fuse one."""
        epilogue = self.group.reduction_epilogue
        if not epilogue or self.split_k > 1 or self.matmul.dtype != "float32" or exact_quotient(self.n, 4) is None:
            return 0
        words = len(epilogue.group.state)
        return words if _LEAST_ROWS_PER_STATE_WORD * words <= block_m else 0

    def fuse_reduction_epilogue(self, block_m: int) -> None:
        """Reduce each tile's columns in this kernel. Otherwise a reduction epilogue gets kernels of its own."""
        self.state_words = self.fusible_state_words(block_m)
        self._epilogue = ReducingEpilogue(self.group, ceiling_divide(self.m, block_m), self.setting)

    def binding(self, axes: Sequence[int], flat: Integer) -> dict[Symbol, Integer]:
        """The matmul's indices along the batch, M or N axes, for a flat index."""
        return bind([self.matmul.axes[axis] for axis in axes], unflatten(flat, self.matmul.extents(axes)))

    def operand(self, is_left: bool, mn: Integer, k: Integer) -> Value:
        """An element of A in row `mn`, or of B in column `mn`. It is zero past the edges."""
        matmul = self.matmul
        axes, extent = (matmul.m_axes, self.m) if is_left else (matmul.n_axes, self.n)
        binding = self.binding(matmul.batch_axes, self.batch) | self.binding(axes, mn)
        binding |= bind(reduction_axes(matmul.reduction_shape), unflatten(k, matmul.reduction_shape))
        value = convert(moved(matmul.left if is_left else matmul.right, binding), matmul.dtype)
        # Expanding once more hands the edge conditions down to the reads as masks.
        return moved(choose([extent - 1 - mn, self.k - 1 - k], value), None)

    def is_k_major(self, is_left: bool) -> bool:
        """Whether the operand's smaller stride is along K, rather than along M or N."""
        matmul = self.matmul
        mn = [matmul.axes[axis] for axis in (matmul.m_axes if is_left else matmul.n_axes) if matmul.axes[axis] != 0][-1]
        k = [axis for axis in reduction_axes(matmul.reduction_shape) if axis != 0][-1]
        for read in reads([matmul.left if is_left else matmul.right]):
            k_stride, mn_stride = (stride_estimate(address_of(read), axis, self.setting) or 2**62 for axis in (k, mn))
            return k_stride <= mn_stride
        return False

    def epilogue_code(self, row: Integer, column: Integer, results: Lanes, width: int) -> Body:
        """Statements that finish and store `width` results of a row, from `column` on."""
        matmul = self.matmul
        binding = self.binding(matmul.batch_axes, self.batch) | self.binding(matmul.m_axes, row)
        binding |= self.binding(matmul.n_axes, column + lane_index(width))
        block = Block(self.kernel, binding, width, self._epilogue.members)
        self._epilogue.write(block, results)
        return block.take()

    def epilogue_has_large_loads(self) -> bool:
        """Whether the epilogue reads arrays as large as the result, rather than a bias that stays in the cache."""
        members, least = self._epilogue.members, self.setting.estimate(self.matmul.size) // 2
        sources = {read.tensor for member in members for read in member.reads} - {member.tensor for member in members}
        return any(self.setting.estimate(tensor.size) >= least for tensor in sources)

    def column_reduction(
        self, block_n: int, width: int, group_size: int, items_per_column: int
    ) -> ColumnReduction | None:
        """The code of the reduction epilogue, if one is fused."""
        if not isinstance(self._epilogue, ReducingEpilogue):
            return None
        column = self.binding(self.matmul.batch_axes, self.batch)
        column |= self.binding(self.matmul.n_axes, index("column", self.n))
        words, store = self._epilogue.state_code(self.kernel, column, items_per_column)
        return ColumnReduction(words, store, self.indices.text(self.n), block_n, width, group_size)

    def finish(self, main: Kernel) -> list[Kernel]:
        """The main kernel, then the one that sums the splits of K, then those of the reduction epilogue."""
        main.flops = 2 * self.batches * self.m * self.n * self.k
        group = self._split_k_sum
        summing = reduction_kernels(group, self.setting, self.group, may_split=False) if group else []
        return [main, *summing, *self._epilogue.later_kernels(main, self.group, self.setting)]

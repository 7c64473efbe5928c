"""Operand packing for a CPU's matmul, which multiplies a few rows at a time by a panel of columns.

The right operand is usually copied into panels. With few rows that copy would take longer than the matmul.
"""

from dataclasses import replace

from symcl.graph.dtypes import DTYPES
from symcl.graph.shapes.integers import (
    Integer,
    ceiling_divide,
    coefficient_of,
    from_factor,
    product,
    surely_nonnegative,
    symbols_of,
    unflatten,
)
from symcl.opt.ir.expansion import bind, moved
from symcl.opt.ir.matmul import Matmul, panel_axes
from symcl.opt.ir.tensors import Source, Tensor, address_of, reduction_axes
from symcl.opt.ir.values import ALWAYS, Read, Value, choose, reads
from symcl.opt.lowering.context import Lowering, define

_FEW_ROWS = 64
_LEAST_TO_SWAP = 2**16  # elements of the right operand, for its copy to cost more than an epilogue's own launch


def _panel_width(lowering: Lowering, tensor: Matmul) -> int:
    """Up to three vectors, or four with AVX-512's 32 registers, whichever wastes the least."""
    lanes = max(lowering.target.vector_bytes // DTYPES[tensor.dtype].itemsize, 2)
    vectors = ceiling_divide(lowering.estimate(product(tensor.extents(tensor.n_axes))), lanes)
    counts = (4, 2, 3) if lowering.target.has_wide_vectors else (2, 3)
    return lanes * min(counts if vectors > 1 else (1,), key=lambda count: -vectors % count)


def _packed(lowering: Lowering, tensor: Matmul) -> Matmul:
    width, extents = _panel_width(lowering, tensor), tensor.extents(tensor.n_axes)
    others = (*(tensor.axes[axis] for axis in tensor.batch_axes), *reduction_axes(tensor.reduction_shape))

    def body(panel: Integer, *rest: Integer) -> Value:
        column = panel * width + rest[-1]
        binding = bind(others, rest[:-1]) | bind([tensor.axes[n] for n in tensor.n_axes], unflatten(column, extents))
        return choose([product(extents) - 1 - column], moved(tensor.right, binding))

    shape = (
        ceiling_divide(product(extents), width),
        *tensor.extents(tensor.batch_axes),
        *tensor.reduction_shape,
        width,
    )
    copy: Tensor = define(shape, body, order=tuple(range(len(shape))), materialised=True)
    copy = lowering.shared.setdefault((_packed, copy.bodies, shape), copy)  # as for each step of an unrolled loop
    panel, column = panel_axes(shape)
    right = Read(tensor.dtype, copy, (panel, *others, column), ALWAYS, ())
    return replace(tensor, right=right, panel_width=width, is_packed=True)


def _unit_step(operand: Value) -> Integer | None:
    """The loop index that goes from neighbour to neighbour, if the operand is a plain view of an input."""
    if not isinstance(operand, Read) or not isinstance(operand.tensor, Source) or operand.mask or operand.lookups:
        return None
    address = address_of(operand)
    strides = {s: coefficient_of(address, s) for s in symbols_of(address) if s.extent is not None}
    units = [from_factor(symbol) for symbol, stride in strides.items() if stride == 1]
    return units[0] if len(units) == 1 and None not in strides.values() else None


def with_packed_operand(lowering: Lowering, tensor: Matmul) -> Matmul:
    """The matmul as a CPU's kernel takes it."""
    m, n = (product(tensor.extents(axes)) for axes in (tensor.m_axes, tensor.n_axes))
    is_little_used = lowering.estimate(m) <= _FEW_ROWS and lowering.much_used.isdisjoint(
        read.tensor for read in reads([tensor.right])
    )
    if is_little_used and (step := _unit_step(tensor.right)) is not None:
        width = _panel_width(lowering, tensor)
        n_indices = [tensor.axes[axis] for axis in tensor.n_axes if tensor.axes[axis] != 0]
        if n_indices == [step] and surely_nonnegative(n - width):
            return replace(tensor, panel_width=width)
        is_large = lowering.estimate(n * product(tensor.reduction_shape)) >= _LEAST_TO_SWAP
        is_wide = lowering.estimate(n) >= 2 * lowering.estimate(m)
        if [axis for axis in reduction_axes(tensor.reduction_shape) if axis != 0][-1] == step and is_large and is_wide:
            # As the left operand it needs no copy, and the few rows are quickly packed.
            tensor = replace(tensor, left=tensor.right, right=tensor.left, m_axes=tensor.n_axes, n_axes=tensor.m_axes)
    return _packed(lowering, tensor)

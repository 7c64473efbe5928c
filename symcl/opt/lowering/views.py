"""Rules for elementwise functions and for the operations that only move elements."""

from collections.abc import Sequence

from symcl.graph.core import Apply, Primitive
from symcl.graph.dtypes import widened_dtype
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.modifiers import GradientModifier
from symcl.graph.ops.slicing import SetSlice, Slice
from symcl.graph.ops.views import (
    Broadcast,
    Concatenate,
    DimShuffle,
    Extent,
    Iota,
    MakeVector,
    Rebroadcast,
    Reshape,
    ShapeCheck,
)
from symcl.graph.ops.windows import Windows
from symcl.graph.shapes.integers import Integer, Shape, product, total
from symcl.opt.ir.tensors import Tensor
from symcl.opt.ir.updates import written
from symcl.opt.ir.values import Value, apply, call, choose, convert, index_value, literal, within
from symcl.opt.lowering.context import Lowering, define, lowers, read, read_broadcast, reshaped
from symcl.opt.lowering.updates import pays_in_place, updated
from symcl.opt.rewrites.updates import adds_zero_or_nan

_MOST_PIECES = 8  # joined by one formula; more are joined in rounds, which keeps kernels within the argument limit


@lowers(Elemwise)
def _elementwise(lowering: Lowering, op: Elemwise, node: Apply, shape: Shape) -> Tensor:
    if adds_zero_or_nan(node) and pays_in_place(lowering, node, 0):
        x, term = lowering.operands(node)
        nan = read(term, term.axes)
        is_nan = call("isnan", convert(nan, widened_dtype(nan.dtype)))
        return updated(x, shape, lambda *i: i, lambda *i: nan, add=False, condition=is_nan)
    dtypes = [lowering.dtype(dtype) for dtype in op.operand_dtypes(node)]
    result = lowering.dtype(node.outputs[0].dtype)

    def body(*i: Integer) -> Value:
        operands = [
            convert(convert(read_broadcast(tensor, i), dtype), widened_dtype(dtype))
            for tensor, dtype in zip(lowering.operands(node), dtypes, strict=True)
        ]
        return convert(apply(op.scalar_op, widened_dtype(result), operands), result)

    return define(shape, body)


@lowers(Extent)
def _extent(lowering: Lowering, op: Extent, node: Apply, shape: Shape) -> Tensor:
    return define((), lambda: index_value(lowering.operands(node)[0].shape[op.axis]))


@lowers(Iota)
def _iota(lowering: Lowering, op: Iota, node: Apply, shape: Shape) -> Tensor:
    return define(shape, index_value)


@lowers(ShapeCheck, GradientModifier)
def _identity(lowering: Lowering, op: Primitive, node: Apply, shape: Shape) -> Tensor:
    return lowering.tensors[node.inputs[0]]


@lowers(Broadcast, Rebroadcast)
def _broadcast(lowering: Lowering, op: Primitive, node: Apply, shape: Shape) -> Tensor:
    (x,) = lowering.operands(node)
    return x if x.shape == shape else define(shape, lambda *i: read_broadcast(x, i))


@lowers(DimShuffle)
def _dimshuffle(lowering: Lowering, op: DimShuffle, node: Apply, shape: Shape) -> Tensor:
    (x,) = lowering.operands(node)
    axes = range(len(x.shape))
    return define(shape, lambda *i: read(x, [i[op.new_order.index(a)] if a in op.new_order else 0 for a in axes]))


@lowers(Reshape)
def _reshape(lowering: Lowering, op: Reshape, node: Apply, shape: Shape) -> Tensor:
    return reshaped(lowering.operands(node)[0], shape)


@lowers(Slice)
def _slice(lowering: Lowering, op: Slice, node: Apply, shape: Shape) -> Tensor:
    (x,), ranges = lowering.operands(node), op.ranges(node, lowering.shape_env)
    return define(shape, lambda *i: read(x, [r.start + j * r.step for j, r in zip(i, ranges, strict=True)]))


def neutral(old: Value) -> Value:
    """What to add where nothing is written. That reads `old` once, so a chain of increments stays linear."""
    return old if old is literal(0, old.dtype) else literal(-0.0, old.dtype)  # adding 0.0 would lose a zero's sign


def with_unit_axes(lowering: Lowering, tensor: Tensor, region: Shape) -> Tensor:
    """The tensor with a plain 1 for each dynamic extent that broadcasts to the region at this call."""
    shape = [n if lowering.shape_env.equal(n, length) else 1 for n, length in zip(tensor.shape, region, strict=True)]
    return tensor if tuple(shape) == tensor.shape else define(shape, lambda *i: read(tensor, i))


@lowers(SetSlice)
def _set_slice(lowering: Lowering, op: SetSlice, node: Apply, shape: Shape) -> Tensor:
    (x, values), ranges = lowering.operands(node), op.ranges(node, lowering.shape_env)
    if any(taken.length == 0 for taken in ranges):
        return x
    region = tuple(taken.length for taken in ranges)
    values = with_unit_axes(lowering, values, region)

    def target(*i: Integer) -> list[Integer]:
        return [taken.start + j * taken.step for j, taken in zip(i, ranges, strict=True)]

    if pays_in_place(lowering, node, product(region)):
        return updated(x, region, target, lambda *i: read_broadcast(values, i), op.add)

    def body(*i: Integer) -> Value:
        inside, position = [], []
        for j, (start, step, length) in zip(i, ranges, strict=True):
            distance = j - start if step > 0 else start - j
            inside += [*within(distance, (length - 1) * abs(step) + 1), -(distance % abs(step))]
            position.append(distance // abs(step))
        old, new = read(x, i), read_broadcast(values, position)
        return written(old, choose(inside, new, neutral(old)), True) if op.add else choose(inside, new, old)

    return define(shape, body)


def _joined(pieces: Sequence[Tensor], axis: int, shape: Shape) -> Tensor:
    def body(*i: Integer) -> Value:
        result: Value = literal(0, pieces[0].dtype)
        start: Integer = 0
        for piece in pieces:
            place = i[axis] - start
            result = choose(within(place, piece.shape[axis]), read(piece, (*i[:axis], place, *i[axis + 1 :])), result)
            start = start + piece.shape[axis]
        return result

    return define((*shape[:axis], total(piece.shape[axis] for piece in pieces), *shape[axis + 1 :]), body)


def _concatenated(pieces: list[Tensor], axis: int, shape: Shape) -> Tensor:
    pieces = [piece for piece in pieces if piece.shape[axis] != 0]
    while len(pieces) > _MOST_PIECES:
        pieces = [_joined(pieces[i : i + _MOST_PIECES], axis, shape) for i in range(0, len(pieces), _MOST_PIECES)]
        for piece in pieces:
            piece.materialised = True
    return _joined(pieces, axis, shape)


@lowers(Concatenate)
def _concatenate(lowering: Lowering, op: Concatenate, node: Apply, shape: Shape) -> Tensor:
    return _concatenated(lowering.operands(node), op.axis, shape)


@lowers(MakeVector)
def _make_vector(lowering: Lowering, op: MakeVector, node: Apply, shape: Shape) -> Tensor:
    return _concatenated([reshaped(x, (1,)) for x in lowering.operands(node)], 0, shape)


@lowers(Windows)
def _windows(lowering: Lowering, op: Windows, node: Apply, shape: Shape) -> Tensor:
    (x,), window_dimensions, rank = lowering.operands(node), op.window_dimensions(node, lowering.shape_env), op.rank

    def body(*i: Integer) -> Value:
        parts = zip(i[-2 * rank : -rank], i[-rank:], window_dimensions, strict=True)
        position = [window * sliding.stride + place - sliding.before for window, place, sliding in parts]
        inside = [c for j, extent in zip(position, x.shape[-rank:], strict=True) for c in within(j, extent)]
        return choose(inside, read(x, (*i[: -2 * rank], *position)), op.fill)

    return define(shape, body)

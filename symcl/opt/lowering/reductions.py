"""Rules for the operations along axes."""

from collections.abc import Callable, Sequence

from symcl.graph.core import Apply, Variable
from symcl.graph.dtypes import widened_dtype
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.reductions import ArgReduce, Moments, Reduce
from symcl.graph.ops.slicing import SumToShape
from symcl.graph.ops.softmax import Softmax
from symcl.graph.ops.windows import OverlapAdd, Windows
from symcl.graph.shapes.integers import Integer, Shape, ceiling_divide, product
from symcl.opt.ir.reducers import Extremum, Fold, MeanAndVariance, PairSum, Reducer
from symcl.opt.ir.tensors import Reduction, Tensor, axes_of, reduction_axes
from symcl.opt.ir.values import Value, call, choose, convert, fits, within
from symcl.opt.lowering.context import Lowering, converted, define, lowers, read, reshaped

_FUNCTIONS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
_LONGEST_UNROLLED = 32


def reduction(
    shape: Shape,
    reduction_shape: Shape,
    body: Callable[[Sequence[Integer], Sequence[Integer]], Value],
    reducer: Reducer,
    result: int = 0,
    is_window: bool = False,
) -> Tensor:
    """A tensor that reduces `body(position, reduced position)`. A small window is written out."""
    empty = reducer.finish(reducer.start())[result]
    if 0 in reduction_shape:
        return define(shape, lambda *i: empty)
    count = product(reduction_shape)
    unrolled = isinstance(count, int) and count <= (_LONGEST_UNROLLED if is_window else 1)
    value = convert(body(axes_of(shape), reduction_axes(reduction_shape)), reducer.dtype)
    return Reduction(shape, empty.dtype, reduction_shape, value, reducer, result, unrolled)


def _reduce_axes(x: Tensor, axes: Sequence[int], reducer: Reducer, result: int = 0, is_window: bool = False) -> Tensor:
    def body(outer: Sequence[Integer], inner: Sequence[Integer]) -> Value:
        kept, removed = iter(outer), iter(inner)
        return read(x, [next(removed if axis in axes else kept) for axis in range(len(x.shape))])

    shape = tuple(extent for axis, extent in enumerate(x.shape) if axis not in axes)
    return reduction(shape, tuple(x.shape[axis] for axis in axes), body, reducer, result, is_window)


def _is_windows(x: Variable) -> bool:
    """Whether the variable is sliding windows, or an elementwise function of them."""
    sources = x.owner.inputs if x.owner and isinstance(x.owner.op, Elemwise) else [x]
    return any(source.owner and isinstance(source.owner.op, Windows) for source in sources)


@lowers(Reduce)
def _reduce(lowering: Lowering, op: Reduce, node: Apply, shape: Shape) -> Tensor:
    (x,), target = lowering.operands(node), lowering.target
    reducer: Reducer = Fold(widened_dtype(lowering.dtype(op.accumulator)), _FUNCTIONS[op.kind])
    wants_accuracy = (op.kind, op.accumulator) == ("sum", "float64") and widened_dtype(x.dtype) == "float32"
    if wants_accuracy and not (target.float64 and (target.heuristics.has_fast_float64 or op.dtype == "float64")):
        reducer = PairSum("float32")
    return _reduce_axes(x, op.axes, reducer, is_window=_is_windows(node.inputs[0]))


@lowers(ArgReduce)
def _arg_reduce(lowering: Lowering, op: ArgReduce, node: Apply, shape: Shape) -> Tensor:
    (x,) = lowering.operands(node)
    position_dtype = "int32" if fits(product(x.shape[axis] for axis in op.axes), "int32") else "int64"
    reducer = Extremum(widened_dtype(x.dtype), op.kind == "max", position_dtype)
    return _reduce_axes(x, op.axes, reducer, is_window=_is_windows(node.inputs[0]))


@lowers(Moments)
def _moments(lowering: Lowering, op: Moments, node: Apply, shape: Shape) -> list[Tensor]:
    (x,) = lowering.operands(node)
    return [_reduce_axes(x, op.axes, MeanAndVariance(widened_dtype(x.dtype)), result) for result in (0, 1)]


@lowers(SumToShape)
def _sum_to_shape(lowering: Lowering, op: SumToShape, node: Apply, shape: Shape) -> Tensor:
    x = lowering.operands(node)[0]
    axes = [axis for axis, extent in enumerate(shape) if not lowering.shape_env.equal(extent, x.shape[axis])]
    return reshaped(_reduce_axes(x, axes, Fold(widened_dtype(x.dtype), "add")), shape) if axes else x


@lowers(Softmax)
def _softmax(lowering: Lowering, op: Softmax, node: Apply, shape: Shape) -> Tensor:
    (x,), axis = lowering.operands(node), op.axis
    x = converted(x, widened_dtype(x.dtype))

    def with_row(name: str, full: Tensor, row: Tensor) -> Tensor:
        return define(shape, lambda *i: call(name, read(full, i), read(row, i[:axis] + i[axis + 1 :])))

    def mapped(name: str, tensor: Tensor) -> Tensor:
        return define(tensor.shape, lambda *i: call(name, read(tensor, i)))

    # Softmax and log-softmax of one array share everything up to here.
    if (Softmax, x, axis, 0) not in lowering.shared:
        shifted = with_row("sub", x, _reduce_axes(x, [axis], Fold(x.dtype, "maximum")))
        powers = mapped("exp", shifted)
        for part, tensor in enumerate((shifted, powers, _reduce_axes(powers, [axis], Fold(x.dtype, "add")))):
            lowering.shared[Softmax, x, axis, part] = tensor
    shifted, powers, total = (lowering.shared[Softmax, x, axis, part] for part in range(3))
    return with_row("sub", shifted, mapped("log", total)) if op.logarithm else with_row("true_div", powers, total)


@lowers(OverlapAdd)
def _overlap_add(lowering: Lowering, op: OverlapAdd, node: Apply, shape: Shape) -> Tensor:
    """Each position gathers from the windows that show it, so nothing is added to memory concurrently."""
    (x,), window_dimensions, rank = lowering.operands(node), op.window_dimensions(node, lowering.shape_env), op.rank

    def body(outer: Sequence[Integer], steps_back: Sequence[Integer]) -> Value:
        windows, places, inside = [], [], []
        for i, back, (size, stride, before, count) in zip(outer[-rank:], steps_back, window_dimensions, strict=True):
            windows.append((i + before) // stride - back)
            places.append((i + before) % stride + back * stride)
            inside += [*within(windows[-1], count), size - 1 - places[-1]]
        return choose(inside, read(x, (*outer[:-rank], *windows, *places)))

    reduction_shape = tuple(ceiling_divide(sliding.size, sliding.stride) for sliding in window_dimensions)
    return reduction(shape, reduction_shape, body, Fold(widened_dtype(x.dtype), "add"), is_window=True)

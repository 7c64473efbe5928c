"""The rule for contractions, and the choice between a tiled matmul and a plain reduction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from symcl.graph.core import Apply
from symcl.graph.dtypes import is_float, widened_dtype
from symcl.graph.ops.contractions import Contraction
from symcl.graph.scalar.function import ScalarFunction
from symcl.graph.shapes.integers import Integer, Shape, product
from symcl.opt.atoms import has_format
from symcl.opt.ir.matmul import Matmul
from symcl.opt.ir.reducers import Fold
from symcl.opt.ir.tensors import Map, Tensor, axes_of, reduction_axes
from symcl.opt.ir.values import Convert, Read, Value, apply, call, convert
from symcl.opt.lowering.context import Lowering, define, lowers, read
from symcl.opt.lowering.packing import with_packed_operand
from symcl.opt.lowering.reductions import reduction

Operand = Callable[[Sequence[Integer], Sequence[Integer]], Value]  # of the positions in the result and along K

_REUSE_THAT_PAYS_FOR_A_COPY = 1024


def _device_only(name: str, dtype: str, code: str) -> ScalarFunction:
    return ScalarFunction(name, 1, lambda operand: ((operand,), dtype), np.asarray, code)


_TO_BFLOAT16 = _device_only(
    "to_bfloat16", "bfloat16", "{0} != {0} ? 0x7fc0 : (as_uint({0}) + 0x7fff + (as_uint({0}) >> 16 & 1)) >> 16"
)
_TO_TF32 = _device_only("to_tf32", "float32", "{0} != {0} ? {0} : as_float((as_uint({0}) + 0x1000) & 0xffffe000)")
_FROM_BFLOAT16 = _device_only("from_bfloat16", "float32", "as_float((uint){0} << 16)")


@dataclass(frozen=True)
class Problem:
    """A matmul before its method is chosen. Its batch, M and N axes each run from outermost in memory."""

    shape: Shape
    reduction_shape: Shape
    left: Operand
    right: Operand
    batch_axes: tuple[int, ...]
    m_axes: tuple[int, ...]
    n_axes: tuple[int, ...]
    order: tuple[int, ...]


def relayout(lowering: Lowering, x: Tensor, order: Sequence[int], unless: Tensor | None = None) -> Tensor:
    """The tensor in memory with `order`'s last axis innermost. Layout decides whether that takes a copy.

    `unless` is another such relayout. If that would take no copy, this one is left as it is.
    """
    key = (relayout, read(x, x.axes), x.shape, tuple(order), unless)
    if key not in lowering.shared:
        lowering.shared[key] = define(x.shape, lambda *i: read(x, i), wanted_order=tuple(order), spared_by=unless)
    return lowering.shared[key]


def in_mma_format(lowering: Lowering, x: Tensor) -> Tensor:
    """The operand as the matrix instructions take it.

    The instructions would cut TF32 off rather than round it, and in a deep network that bias adds up.
    """
    target = lowering.target
    function, dtype = (_TO_TF32, "float32") if target.matmul_precision == "tf32" else (_TO_BFLOAT16, "bfloat16")
    if target.matmul_precision == "float32" or x.dtype != "float32" or not has_format(target, dtype):
        return x
    key = (in_mma_format, read(x, x.axes), x.shape)
    if key not in lowering.shared:
        lowering.shared[key] = define(x.shape, lambda *i: apply(function, dtype, [read(x, i)]))
    return lowering.shared[key]


def _before_widening(x: Tensor) -> Tensor | None:
    """The narrow float tensor of which this one is a widened copy, perhaps through views."""
    element = read(x, x.axes)
    if not isinstance(element, Read) or not isinstance(copy := element.tensor, Map):
        return None
    if not isinstance(cast := copy.body, Convert) or cast.dtype != widened_dtype(cast.operand.dtype):
        return None
    narrow = Map(copy.shape, cast.operand.dtype, cast.operand)
    return define(x.shape, lambda *i: read(narrow, element.position))


def matmul_operands(lowering: Lowering, node: Apply) -> list[Tensor]:
    """A matmul's two operands. On a GPU, narrow floats that were only widened are multiplied as they are."""
    operands = lowering.operands(node)
    if not lowering.heuristics.multiplies_narrow_floats:
        return operands
    narrow = list(filter(None, map(_before_widening, operands)))
    return narrow if len(narrow) == len(operands) else operands


def _is_computed(x: Tensor) -> bool:
    """Whether it is the result of a map, whose kernel can then round it too."""
    element = read(x, x.axes)
    return not isinstance(element, Read) or isinstance(element.tensor, Map)


def wants_k_innermost(lowering: Lowering, x: Tensor) -> bool:
    """Whether the operand could be copied straight to the matrix instructions if it ran along K."""
    return lowering.target.matmul_precision == "tf32" and x.dtype == "float32" and has_format(lowering.target, x.dtype)


def _is_worth_transposing(lowering: Lowering, left: Tensor, n: Integer) -> bool:
    """Whether a 3xTF32 matmul gains from a copy of its left operand that runs along K."""
    is_3xtf32 = lowering.target.matmul_precision == left.dtype == "float32"
    is_large = lowering.estimate(left.size) >= 2**20 and lowering.estimate(n) >= 2 * _REUSE_THAT_PAYS_FOR_A_COPY
    return lowering.heuristics.transposes_for_3xtf32 and is_3xtf32 and is_large


def _decoded(value: Value, dtype: str) -> Value:
    return apply(_FROM_BFLOAT16, dtype, [value]) if value.dtype == "bfloat16" else convert(value, dtype)


def is_tiled(dtype: str, m: Integer, n: Integer, k: Integer) -> bool:
    """Whether operands are reused enough for tiles to pay. Otherwise memory sets the speed, as for any reduction."""
    return is_float(dtype) and m != 1 and n != 1 and k not in (0, 1)


def contract(lowering: Lowering, problem: Problem, dtype: str, tiled: bool = True, is_window: bool = False) -> Tensor:
    """The tensor of a matmul: an anchor if it is worth tiling, and otherwise a reduction."""
    shape, k_shape, dtype = problem.shape, problem.reduction_shape, widened_dtype(dtype)
    m, n = (product(shape[axis] for axis in axes) for axes in (problem.m_axes, problem.n_axes))
    if not (tiled and is_tiled(dtype, m, n, product(k_shape))):

        def term(i: Sequence[Integer], k: Sequence[Integer]) -> Value:
            return call("mul", _decoded(problem.left(i, k), dtype), _decoded(problem.right(i, k), dtype))

        result = reduction(shape, k_shape, term, Fold(dtype, "add"), is_window=is_window)
        result.order = problem.order
        return result
    i, k = axes_of(shape), reduction_axes(k_shape)
    operands = _decoded(problem.left(i, k), dtype), _decoded(problem.right(i, k), dtype)
    tensor = Matmul(
        shape, dtype, k_shape, *operands, problem.batch_axes, problem.m_axes, problem.n_axes, order=problem.order
    )
    return with_packed_operand(lowering, tensor) if lowering.heuristics.packs_matmuls else tensor


@lowers(Contraction)
def _contraction(lowering: Lowering, op: Contraction, node: Apply, shape: Shape) -> Tensor:
    extents = op.label_extents(node, lowering.shape_env)
    (a, b), left, right = matmul_operands(lowering, node), op.left, op.right
    unshared = [label for label in op.result if (label in left) != (label in right) and extents[label] != 1]
    if unshared and unshared[-1] in left:  # the result's innermost axis should run along N
        a, b, left, right = b, a, right, left
    summed = [label for label in left if label not in op.result]
    batch_axes, m_axes, n_axes = (
        tuple(axis for axis, label in enumerate(op.result) if (label in left, label in right) == membership)
        for membership in ((True, True), (True, False), (False, True))
    )
    k_shape = tuple(extents[label] for label in summed)
    m, n = (product(shape[axis] for axis in axes) for axes in (m_axes, n_axes))
    dtype = a.dtype

    def along_k(x: Tensor, labels: Sequence[int], unless: Tensor | None = None) -> Tensor:
        places = [summed.index(label) if label in summed else -1 for label in labels]
        return relayout(lowering, x, sorted(range(len(labels)), key=places.__getitem__), unless)

    if is_tiled(dtype, m, n, product(k_shape)):
        reuse = min(lowering.estimate(m), lowering.estimate(n))
        if lowering.heuristics.packs_matmuls:
            a = along_k(a, left)
        elif wants_k_innermost(lowering, a):
            a, b = (in_mma_format(lowering, x) if _is_computed(x) else x for x in (a, b))
            if reuse >= _REUSE_THAT_PAYS_FOR_A_COPY:
                b = along_k(b, right, unless=along_k(a, left))  # one of the two is enough
        elif _is_worth_transposing(lowering, a, n):
            a = along_k(a, left)
        elif reuse >= _REUSE_THAT_PAYS_FOR_A_COPY // 4:
            a, b = in_mma_format(lowering, a), in_mma_format(lowering, b)

    def operand(x: Tensor, labels: Sequence[int]) -> Operand:
        return lambda i, k: read(x, [k[summed.index(j)] if j in summed else i[op.result.index(j)] for j in labels])

    problem = Problem(
        shape, k_shape, operand(a, left), operand(b, right), batch_axes, m_axes, n_axes, tuple(range(len(shape)))
    )
    return contract(lowering, problem, dtype)

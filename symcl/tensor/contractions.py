"""`dot`, `matmul` and their kin. Each is one contraction, with no reshapes around it."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from symcl.graph.core import Array, Variable
from symcl.graph.ops.contractions import Contraction
from symcl.graph.ops.views import dimshuffle
from symcl.tensor.conversion import as_axis_list, as_static_int, as_tensor_variable, in_common_dtype
from symcl.tensor.shapes import flatten, shape_padright
from symcl.tensor.typing import Axes, IntLike, TensorLike

# The number of axes that are summed over, or those of each operand.
ContractedAxes: TypeAlias = IntLike | Sequence[Axes] | Array


def contract(a: Variable, left: Sequence[int], b: Variable, right: Sequence[int], result: Sequence[int]) -> Variable:
    """The contraction of two arrays whose axes carry integer labels."""
    # Numbering the labels by first use lets equal contractions merge, however they were written.
    number = {label: n for n, label in enumerate(dict.fromkeys([*left, *right]))}
    lists = [tuple(number[label] for label in labels) for labels in (left, right, result)]
    return Contraction(*lists)(*in_common_dtype([a, b]))


def _contract_axes(a: Variable, b: Variable, axes: ContractedAxes, batched: bool) -> Variable:
    if isinstance(axes, list | tuple) or (isinstance(axes, np.ndarray) and axes.ndim):
        if len(axes) != 2:
            raise ValueError(f"axes must be a number, or a pair that lists each operand's axes, but got {axes}.")
        of_a, of_b = as_axis_list(axes[0], a.ndim), as_axis_list(axes[1], b.ndim)
    else:
        count = as_static_int(axes, "axes")
        if not 0 <= count <= min(a.ndim, b.ndim) - batched:
            raise ValueError(f"Cannot sum over {count} axes of operands with ranks {a.ndim} and {b.ndim}.")
        of_a, of_b = list(range(a.ndim - count, a.ndim)), list(range(batched, batched + count))
    if len(of_a) != len(of_b):
        raise ValueError(f"Both operands must have equally many summed axes, but got {of_a} and {of_b}.")
    if batched and (0 in of_a + of_b or not a.ndim or not b.ndim):
        raise ValueError(f"Axis 0 of each operand is the batch, and cannot be summed over or missing: got {axes}.")
    shared = dict(zip(of_b, of_a)) | ({0: 0} if batched else {})
    right = [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    result = [axis for axis in range(a.ndim) if axis not in of_a] + [label for label in right if label >= a.ndim]
    return contract(a, range(a.ndim), b, right, result)


def tensordot(a: TensorLike, b: TensorLike, axes: ContractedAxes = 2) -> Variable:
    """The sum of products over the last `axes` axes of `a` and the first of `b`, or over a pair of lists of axes."""
    return _contract_axes(as_tensor_variable(a), as_tensor_variable(b), axes, batched=False)


def batched_tensordot(x: TensorLike, y: TensorLike, axes: ContractedAxes = 2) -> Variable:
    """`tensordot` for each position along the first axis. Listed axes count that axis too."""
    return _contract_axes(as_tensor_variable(x), as_tensor_variable(y), axes, batched=True)


def dot(a: TensorLike, b: TensorLike) -> Variable:
    """NumPy's `dot`: the sum of products over the last axis of `a` and the last but one (or only) axis of `b`."""
    a, b = as_tensor_variable(a), as_tensor_variable(b)
    return tensordot(a, b, [a.ndim - 1, max(b.ndim - 2, 0)]) if a.ndim and b.ndim else a * b


def batched_dot(a: TensorLike, b: TensorLike) -> Variable:
    """`dot` for each position along the first axis."""
    a, b = as_tensor_variable(a), as_tensor_variable(b)
    if not a.ndim or not b.ndim:
        raise TypeError(f"batched_dot needs a batch axis on both operands, but got ranks {a.ndim} and {b.ndim}.")
    if a.ndim == 1 or b.ndim == 1:
        return shape_padright(a, max(b.ndim - a.ndim, 0)) * shape_padright(b, max(a.ndim - b.ndim, 0))
    return batched_tensordot(a, b, [a.ndim - 1, max(b.ndim - 2, 1)])


def outer(x: TensorLike, y: TensorLike) -> Variable:
    """The matrix of all products of an element of `x` and one of `y`."""
    return dimshuffle(flatten(x), [0, "x"]) * dimshuffle(flatten(y), ["x", 0])


def matmul(x1: TensorLike, x2: TensorLike) -> Variable:
    """`x1 @ x2`: matrix multiplication over the last two axes. The leading axes broadcast where they are marked so."""
    a, b = as_tensor_variable(x1), as_tensor_variable(x2)
    if not a.ndim or not b.ndim:
        raise ValueError(f"matmul needs at least one axis on each operand, but got ranks {a.ndim} and {b.ndim}. Use *.")
    if min(a.ndim, b.ndim) == 1 or b.ndim == 2:
        return dot(a, b)
    rank = max(a.ndim, b.ndim) - 2
    row, inner, column = rank, rank + 1, rank + 2
    operands = [
        (a, [*range(rank + 2 - a.ndim, rank), row, inner]),
        (b, [*range(rank + 2 - b.ndim, rank), inner, column]),
    ]
    (a, left), (b, right) = without_broadcast_axes(operands, range(rank))
    return contract(a, left, b, right, [*range(rank), row, column])


Labelled: TypeAlias = tuple[Variable, list[int]]


def without_broadcast_axes(operands: Sequence[Labelled], labels: Sequence[int]) -> list[Labelled]:
    """Drop each broadcastable axis that has one of these labels, if another operand gives the label its extent."""
    full = {label for x, own in operands for label, flag in zip(own, x.broadcastable) if not flag} & set(labels)
    results = []
    for x, own in operands:
        kept = [axis for axis, label in enumerate(own) if not (x.broadcastable[axis] and label in full)]
        results.append((dimshuffle(x, kept), [own[axis] for axis in kept]))
    return results

"""Conversions from what users pass (numbers, arrays, lists of variables, axes, shapes) to what primitives take."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import numpy as np

from symcl.errors import SymclError
from symcl.graph import constants
from symcl.graph.analysis.provenance import derived_from
from symcl.graph.constants import as_size
from symcl.graph.core import Apply, Array, Constant, Variable
from symcl.graph.dtypes import is_float, upcast, widened_dtype
from symcl.graph.ops.elementwise import Elemwise, cast, elementwise
from symcl.graph.ops.indexing import Gather
from symcl.graph.ops.views import (
    Broadcast,
    Concatenate,
    DimShuffle,
    Extent,
    MakeVector,
    Rebroadcast,
    Reshape,
    ShapeCheck,
    dimshuffle,
    pad_left,
)
from symcl.tensor.static_values import known_value, made_by_op, vector_elements
from symcl.tensor.typing import Axes, DTypeLike, IntLike, ShapeLike, TensorLike


class NotScalarConstantError(SymclError, ValueError):
    """A variable is not one constant value."""


def as_tensor_variable(x: TensorLike | Apply, name: str | None = None, ndim: int | None = None) -> Variable:
    """`x` as a variable: itself, a constant for a number or an array, or a stack for a list that holds variables.

    With `ndim`, broadcastable axes are added or dropped in front to reach that rank.
    """
    if isinstance(x, Variable):
        variable = x
    elif isinstance(x, Apply):
        if len(x.outputs) != 1:
            raise TypeError(f"Expected a variable, but got a node with {len(x.outputs)} outputs. Choose one of them.")
        variable = x.outputs[0]
    elif holds_variables(x):
        variable = stack_rows([as_tensor_variable(item) for item in x], 0)
    else:
        return constant(x, name, ndim)
    if ndim is None or ndim >= variable.ndim:
        return pad_left(variable, ndim or 0)
    if not all(variable.broadcastable[: variable.ndim - ndim]):
        raise ValueError(f"Cannot give a {variable.type} the rank {ndim}: its leading axes are not broadcastable.")
    return dimshuffle(variable, range(variable.ndim - ndim, variable.ndim))


def constant(
    x: TensorLike, name: str | None = None, ndim: int | None = None, dtype: DTypeLike | None = None
) -> Constant:
    """A constant with a copy of `x`. A Python number takes the smallest dtype that holds it."""
    if isinstance(x, Constant):
        x = x.data
    if isinstance(x, Variable) or holds_variables(x):
        raise TypeError(f"constant takes numbers, but got the symbolic {x!r:.80}. Use as_tensor_variable.")
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError("symcl has no masked arrays. Pass array.filled(value) instead.")
    if x is None or isinstance(x, str | bytes):
        raise TypeError(f"Expected a symbolic variable, a number or an array of real numbers, but got {x!r:.80}.")
    result = constants.constant(x, dtype, name)
    if ndim is None or ndim == result.ndim:
        return result
    shape = (1,) * ndim + result.data.shape
    if any(extent != 1 for extent in shape[: len(shape) - ndim]):
        raise ValueError(f"Cannot give an array of shape {result.data.shape} the rank {ndim}.")
    return constants.constant(result.data.reshape(shape[len(shape) - ndim :]), name=name)


def holds_variables(value: object) -> TypeGuard[Iterable[TensorLike]]:
    """Whether a list, tuple or object array has a variable at any depth."""
    pending = [value] if isinstance(value, list | tuple | np.ndarray) else []
    while pending:
        item = pending.pop()
        if isinstance(item, Variable):
            return True
        if isinstance(item, list | tuple):
            pending.extend(item)
        elif isinstance(item, np.ndarray) and item.dtype == object:
            pending.extend(item.flat)
    return False


def in_common_dtype(values: Iterable[TensorLike]) -> list[Variable]:
    """The values as variables of the one dtype that holds them all."""
    variables = [as_tensor_variable(value) for value in values]
    dtype = upcast(*sorted({x.dtype for x in variables}))
    return [cast(x, dtype) for x in variables]


def widened(x: Variable) -> Variable:
    """`x` in the dtype for several steps of arithmetic, so that a narrow float neither overflows nor rounds early."""
    return cast(x, widened_dtype(x.dtype))


def stack_rows(rows: Sequence[Variable], axis: int) -> Variable:
    """Arrays of one rank, joined along a new axis."""
    if len({x.ndim for x in rows}) > 1:
        raise TypeError(f"Stacked arrays must have the same rank, but have ranks {[x.ndim for x in rows]}.")
    rows = in_common_dtype(rows)
    if rows[0].ndim == 0:
        return MakeVector(rows[0].dtype)(*rows)
    order: list[int | str] = [*range(axis), "x", *range(axis, rows[0].ndim)]
    expanded = [dimshuffle(x, order) for x in rows]
    return Concatenate(axis)(*expanded) if len(rows) > 1 else expanded[0]


def get_scalar_constant_value(
    orig_v: TensorLike, elemwise: bool = True, only_process_constants: bool = False, max_recur: int = 10
) -> Array:
    """The one value that every element of a variable is known to have. Raises NotScalarConstantError otherwise."""
    x = as_tensor_variable(orig_v)
    while x.owner and not only_process_constants:
        op, source = x.owner.op, x.owner.inputs[0] if x.owner.inputs else x
        if isinstance(op, Broadcast | DimShuffle | Rebroadcast | Reshape):
            x = source
        elif isinstance(op, Extent) and isinstance(source, Constant):
            return np.asarray(source.data.shape[op.axis])
        else:
            break
    refused = x.owner and (only_process_constants or (not elemwise and made_by_op(x, Elemwise)))
    value = None if refused else known_value(x)
    if value is None or len(np.unique(value)) != 1:
        raise NotScalarConstantError(f"{orig_v} is not a constant with one value.")
    return np.asarray(value.flat[0])


def as_static_int(value: object, what: str) -> int:
    """An integer that must be known while the graph is built, such as an axis."""
    known: Any = known_value(value) if isinstance(value, Variable) else value
    try:
        return operator.index(known)
    except TypeError:
        raise TypeError(f"{what} must be a constant integer, but got {value!r:.80}.") from None


def as_axis(axis: object, ndim: int) -> int:
    """One axis, counted from the front."""
    position = as_static_int(axis, "An axis")
    if not -ndim <= position < ndim:
        raise np.exceptions.AxisError(f"The axis {position} is out of range for an array with {ndim} axes.")
    return position % ndim


def as_axis_list(axes: Axes, ndim: int) -> list[int]:
    """One axis or several distinct ones, counted from the front, in the order given."""
    if isinstance(axes, Variable) and (known := known_value(axes)) is not None:
        axes = known
    if isinstance(axes, list | tuple | range | set) or (isinstance(axes, np.ndarray) and axes.ndim):
        found = [as_axis(axis, ndim) for axis in axes]
    else:
        found = [as_axis(axes, ndim)]
    if len(set(found)) < len(found):
        raise ValueError(f"Each axis may be named once, but got {axes}.")
    return found


def as_axes(axes: Axes | None, ndim: int) -> tuple[int, ...]:
    """The sorted axes of a reduction, where None means all."""
    return tuple(range(ndim) if axes is None else sorted(as_axis_list(axes, ndim)))


def as_integer(value: TensorLike, what: str = "A size") -> Variable:
    """An int64 scalar, which is a constant if its value is known."""
    if isinstance(value, int):
        return as_size(value)
    x = as_tensor_variable(value)
    if x.ndim or is_float(x.dtype):
        remedy = " Divide with // or cast with .astype('int64')." if is_float(x.dtype) else ""
        raise TypeError(f"{what} must be an integer scalar, but got {value!r:.80}, a {x.type}.{remedy}")
    known = known_value(x)
    return cast(x, "int64") if known is None else derived_from(as_size(int(known)), x)


def _shape_vector_entries(shape: Variable, ndim: int | None) -> list[Variable]:
    if (items := vector_elements(shape)) is not None:
        return items
    if ndim is None:
        raise ValueError(
            f"The length of the shape vector {shape} is not known, so neither is the result's rank. "
            "Pass a tuple of scalars, or give ndim."
        )
    shape = checked(shape, f"A shape vector must have {ndim} entries.", sizes_equal(Extent(0)(shape), ndim))
    return [Gather((0,))(shape, as_size(i)) for i in range(ndim)]


def as_shape(shape: ShapeLike, ndim: int | None = None) -> list[Variable]:
    """The extents in an integer, a sequence of integers or an integer vector. `ndim` is their number, if known."""
    if isinstance(shape, Variable) and shape.ndim == 1:
        items: Sequence[TensorLike] = _shape_vector_entries(shape, ndim)
    else:
        items = list(shape) if np.iterable(shape) and not isinstance(shape, Variable) else [shape]
    if ndim is not None and len(items) != ndim:
        raise ValueError(f"Expected a shape with {ndim} entries, but got {len(items)}.")
    return [as_integer(item, "An extent") for item in items]


def sizes_equal(left: IntLike, right: IntLike) -> Variable:
    """Whether two sizes are equal."""
    return elementwise("eq", as_size(left), as_size(right))


def checked(x: Variable, message: str, *conditions: Variable, index_error: bool = False) -> Variable:
    """`x`, behind a check at each call that all the scalar conditions hold."""
    undecided = [cast(condition, "int8") for condition in conditions if not known_value(condition)]
    return ShapeCheck(message, index_error)(x, *undecided) if undecided else x


def get_vector_length(v: TensorLike) -> int:
    """The length of a vector, if it is known while the graph is built. Raises ValueError otherwise."""
    x = as_tensor_variable(v)
    if x.ndim != 1:
        raise TypeError(f"Expected a vector, but got a {x.type}.")
    items = x.data if isinstance(x, Constant) else vector_elements(x)
    if items is None:
        raise ValueError(f"The length of {x} is not known until the function is called. Index it, or loop with scan.")
    return len(items)

"""The registry of lowerings, and the helpers that they share.

A lowering takes a `LoweringContext` and then every argument in the order of the operator's schema, with symcl variables
for tensors. Its results are cast and broadcast to what PyTorch's meta kernel says, and its in-place form comes with it.
Extents and Python numbers may be symbolic. A size reaches symcl through `operand_of`, and a number through
`typed`.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

import symcl
import symcl.tensor as T
from symcl.graph.core import Array
from symcl.graph.dtypes import widened_dtype
from symcl.tensor import TensorVariable
from symcl.torch._aten.arguments import Scalar
from symcl.torch._aten.dtypes import SYMCL_DTYPES
from symcl.torch._aten.layouts import Layout
from symcl.torch._aten.operators import overloads
from symcl.torch._aten.private import Operator
from symcl.torch._aten.validation import Validator
from symcl.torch._lowerings.symbols import Symbolic, as_array, operand_of
from symcl.torch._lowerings.views import shape_of, shaped

Operand: TypeAlias = TensorVariable | Scalar
LoweringFunction: TypeAlias = Callable[..., TensorVariable | Sequence[TensorVariable | None] | None]
_Function = TypeVar("_Function", bound=LoweringFunction)


class ValueCheck(NamedTuple):
    """A condition on a call's values that must hold in every element, and the error to raise if it does not."""

    holds: TensorVariable
    error: type[Exception]
    message: str
    details: Sequence[TensorVariable] = ()  # scalars for the message's braces


@dataclass
class LoweringContext:
    """The context of a lowering's call: the results' layouts, and a random key if it draws."""

    layout: Layout | None  # of the first result
    key: TensorVariable | None
    checks: list[ValueCheck]
    operand_layouts: Sequence[Layout]  # of the tensors among the arguments

    @property
    def shape(self) -> tuple[int, ...]:
        """The first result's shape."""
        assert self.layout is not None
        return self.layout.shape

    @property
    def dtype(self) -> str:
        """The first result's dtype."""
        assert self.layout is not None
        return SYMCL_DTYPES[self.layout.dtype]

    def operand(self, value: Operand | Array) -> TensorVariable:
        """A tensor or number in the dtype in which the first result is computed."""
        return typed(value, widened_dtype(self.dtype))

    def require(self, condition: TensorVariable, message: str, error: type[Exception] = IndexError) -> None:
        """Make the call fail with the error, unless the condition holds everywhere."""
        self.checks.append(ValueCheck(condition, error, message))


@dataclass(frozen=True)
class OperatorLowering:
    """The lowering of one overload, with what the recorder must know of it."""

    operator: Operator
    lower: LoweringFunction
    passes_numbers: bool  # Python numbers may come as scalar variables
    takes_host_indices: bool  # its indices may be CPU tensors
    draws: int  # how many random keys it uses
    fills: bool  # in place, it may write to an expanded tensor
    validate: Validator | None  # refuses what the meta kernel lets through
    sizes: Collection[str]  # the integer arguments that count elements, and so may come as symbolic sizes
    static_axes: int  # so many last axes of its tensors are never symbolic, and then nor are its numbers


LOWERINGS: dict[Operator, OperatorLowering] = {}


def lowering(
    names: str,
    *,
    passes_numbers: bool = False,
    takes_host_indices: bool = False,
    draws: int = 0,
    fills: bool = False,
    validate: Validator | None = None,
    sizes: str = "",
    static_axes: int = 0,
) -> Callable[[_Function], _Function]:
    """Register a function as the lowering of each of the operators. The options are those of `OperatorLowering`."""

    names_of_sizes = tuple(sizes.split())

    def add(lower: _Function) -> _Function:
        for operator in overloads(names):
            LOWERINGS[operator] = OperatorLowering(
                operator, lower, passes_numbers, takes_host_indices, draws, fills, validate, names_of_sizes, static_axes
            )
        return lower

    return add


def converted(value: Scalar | Array, dtype: str) -> Array:
    """A number as an array of this dtype, in which it may overflow."""
    return as_array(value.fix() if isinstance(value, Symbolic) else value, dtype)


def typed(value: Operand | Array, dtype: str) -> TensorVariable:
    """A variable or number as a variable of this dtype."""
    if isinstance(value, Symbolic):
        return shaped(value.variable(dtype), ())
    if not isinstance(value, symcl.Variable):
        return shaped(T.constant(converted(value, dtype)), np.shape(value))
    if value.dtype == dtype:
        return value
    result = T.neq(value, 0) if dtype == "bool" else T.cast(value, dtype)
    return shaped(result, shape_of(value)) if hasattr(value.tag, "extents") else result


def wide(x: TensorVariable) -> TensorVariable:
    """A variable in the dtype that PyTorch computes with. Only an operator's results are rounded to a narrow float."""
    return typed(x, widened_dtype(x.dtype))


def along(x: TensorVariable, axis: int, ndim: int) -> TensorVariable:
    """A vector laid along one of `ndim` axes."""
    return x.dimshuffle(*[0 if a == axis else "x" for a in range(ndim)])


def positions(extent: int, axis: int, ndim: int) -> TensorVariable:
    """0, 1, ... along one of `ndim` axes."""
    return along(shaped(T.arange(operand_of(extent), dtype="int64"), [extent]), axis, ndim)


def index_last(x: TensorVariable, indices: Iterable[TensorVariable | slice]) -> TensorVariable:
    """`x` with an index for each of its last axes."""
    key: list[TensorVariable | slice | EllipsisType] = [..., *indices]
    return x[tuple(key)]


def per_axis(values: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """A setting that may be given once for all axes."""
    values = [values] if isinstance(values, int) else values
    return tuple(values) * (rank if len(values) == 1 else 1)


def vjp(
    function: Callable[[TensorVariable], TensorVariable], x: TensorVariable, grad_output: TensorVariable
) -> TensorVariable:
    """The vector-Jacobian product of `function` at `x`. Stand-ins keep `grad` out of the rest of the graph."""
    point, given = shaped(x.type(), shape_of(x)), grad_output.type()
    output = shaped(typed(function(point), grad_output.dtype), shape_of(grad_output))
    result = symcl.grad(None, point, known_grads={output: given})
    return symcl.clone(result, replace={point: x, given: grad_output})

"""What a row of the table is, and the helpers that rows share.

A rule takes a `Call` and then every argument in the order of the operator's schema, with symcl variables for tensors.
Its results are cast and broadcast to what PyTorch's meta kernel says, and its in-place form comes with it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import symcl
import symcl.tensor as T
from symcl.torch._layouts import DTYPES, Symbolic, shape_of, shaped
from symcl.torch._private import Operator
from symcl.torch._tape import Check

Lowering = Callable[..., Any]


@dataclass
class Call:
    """The layouts of the results, and for a random operator its key."""

    results: Sequence[Any]
    key: Symbolic
    checks: list[Check]
    examples: Sequence[Any] = ()  # the arguments, with meta tensors of the same strides for the tensors

    @property
    def shape(self) -> tuple[int, ...]:
        """The first result's shape."""
        return self.results[0].shape

    @property
    def dtype(self) -> str:
        """The first result's dtype."""
        return DTYPES[self.results[0].dtype]

    def operand(self, value: Any) -> Symbolic:
        """A tensor or number in the dtype in which the first result is computed."""
        return typed(value, widened(self.dtype))

    def require(self, condition: Symbolic, message: str, error: type[Exception] = IndexError) -> None:
        """Make the call fail with the error, unless the condition holds everywhere."""
        self.checks.append(Check(condition, error, message))


@dataclass(frozen=True)
class Rule:
    """How to lower one overload."""

    operator: Operator
    lower: Lowering
    passes_numbers: bool = False  # Python numbers may come as scalar variables
    takes_host_indices: bool = False
    draws: int = 0  # how many random keys it uses
    fills: bool = False  # in place, it may write to an expanded tensor
    check: Callable[..., None] | None = None  # refuses what the meta kernel lets through


RULES: dict[Operator, Rule] = {}


def overloads(names: str) -> list[Operator]:
    """The operators in a text such as "relu add.Tensor"."""
    parts = [name.partition(".") for name in names.split()]
    return [getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts]


def rule(names: str, **options: Any) -> Callable[[Lowering], Lowering]:
    """Add a row for each of the operators."""

    def add(lower: Lowering) -> Lowering:
        RULES.update({operator: Rule(operator, lower, **options) for operator in overloads(names)})
        return lower

    return add


def widened(dtype: str) -> str:
    """PyTorch computes float16 results in float32."""
    return "float32" if dtype == "float16" else dtype


def is_float(dtype: str) -> bool:
    """Whether the dtype is a floating-point one."""
    return dtype.startswith("float")


def typed(value: Any, dtype: str) -> Symbolic:
    """A variable or number as a variable of this dtype."""
    if not isinstance(value, symcl.Variable):
        with np.errstate(all="ignore"):
            return shaped(T.constant(np.asarray(value).astype(dtype)), np.shape(value))
    if value.dtype == dtype:
        return value
    result = T.neq(value, 0) if dtype == "bool" else T.cast(value, dtype)
    return shaped(result, shape_of(value)) if hasattr(value.tag, "extents") else result


def wide(x: Symbolic) -> Symbolic:
    """A variable in the dtype that PyTorch computes with. Only an operator's results are rounded to float16."""
    return typed(x, widened(x.dtype))


def same_dtypes(*args: Any) -> None:
    """The check for operators that do not promote."""
    if len(dtypes := {x.dtype for x in args if isinstance(x, torch.Tensor)}) > 1:
        raise RuntimeError(f"Expected tensors of one dtype, but got {' and '.join(sorted(map(str, dtypes)))}.")


def along(x: Symbolic, axis: int, ndim: int) -> Symbolic:
    """A vector laid along one of `ndim` axes."""
    return x.dimshuffle(*[0 if a == axis else "x" for a in range(ndim)])


def positions(extent: int, axis: int, ndim: int) -> Symbolic:
    """0, 1, ... along one of `ndim` axes."""
    return along(shaped(T.arange(extent, dtype="int64"), [extent]), axis, ndim)


def per_axis(values: Any, rank: int) -> tuple[int, ...]:
    """A setting that may be given once for all axes."""
    values = [values] if isinstance(values, int) else values
    return tuple(values) * (rank if len(values) == 1 else 1)


def pulled_back(function: Callable[[Symbolic], Symbolic], x: Symbolic, gradient: Symbolic) -> Symbolic:
    """The gradient for `x`, given that for `function(x)`. Stand-ins keep `grad` out of the rest of the graph."""
    point, given = shaped(x.type(), shape_of(x)), gradient.type()
    output = shaped(typed(function(point), gradient.dtype), shape_of(gradient))
    result = symcl.grad(None, point, known_grads={output: given})
    return symcl.clone(result, replace={point: x, given: gradient})

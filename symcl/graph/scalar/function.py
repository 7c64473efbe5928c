"""A scalar function: one record of its type rule, NumPy meaning, OpenCL C and derivative.

In a C snippet `{0}`, `{1}`, ... are the operands (always names or literals), `{T}` is their type, `{W}` the
unsigned type of at least 32 bits in which integers wrap, and `{BITS}` their width. In a vector snippet `{N}` is
the number of lanes and `{M}` the signed integer vector type that `select` wants. A bool is an `int` that is 0 or 1.
A snippet is a string, a `CExpression` if it calls helpers, or one of those for each group of dtype kinds, as in
`{"f": ..., "iu": ...}`.

A derivative takes an `Ops`, the result's gradient `g`, the result `z` and the operands. It returns one gradient for
each operand: a variable, None for zero, or `Undefined`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from symcl.graph.dtypes import DTYPES
from symcl.graph.scalar.c_source import CExpression
from symcl.graph.scalar.type_rules import Signature

if TYPE_CHECKING:
    from symcl.graph.core import Variable


class Ops:
    """The rows of the table as functions of variables and numbers, such as `ops.exp(x)`, for derivatives to use."""

    def __init__(self, apply: Callable[..., Variable]) -> None:
        self._apply = apply  # takes a row's name and its operands

    def __getattr__(self, name: str) -> Callable[..., Variable]:
        return partial(self._apply, name)

    def scale(self, x: Variable, factor: float) -> Variable:
        """`x * factor`, without the constant widening the dtype."""
        return self.mul(x, np.asarray(factor, x.dtype))


class Undefined(NamedTuple):
    """A gradient that does not exist or is not implemented. Asking for it raises an error with this message."""

    message: str


Snippet: TypeAlias = str | CExpression | Mapping[str, str | CExpression]
OperandGradients: TypeAlias = Sequence["Variable | Undefined | None"]


@dataclass(frozen=True, eq=False)
class ScalarFunction:
    """A function of scalars, which `Elemwise` applies to each element. Those of the table are called its rows."""

    name: str
    arity: int
    signature: Callable[..., Signature]
    numpy: Callable[..., ArrayLike]
    c: Snippet
    derivative: Callable[..., OperandGradients] | None = None  # None: zero everywhere
    vector: Snippet | None = None  # without one, a CPU computes lane by lane
    costly: bool = False  # slow or not correctly rounded, so computed once and never again in another kernel

    @property
    def is_identity(self) -> bool:
        """Whether the function gives its operand unchanged, once that has been cast as the signature says."""
        return self.c == "{0}"

    def expression(self, dtype: str, vector: bool = False) -> CExpression | None:
        """The C for scalars or for vectors of the dtype, if the row has any."""
        snippet = self.vector if vector else self.c
        if isinstance(snippet, Mapping):
            snippet = next((each for kinds, each in snippet.items() if DTYPES[dtype].kind in kinds), None)
        return CExpression(snippet) if isinstance(snippet, str) else snippet

    def __repr__(self) -> str:
        return self.name

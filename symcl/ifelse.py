"""`ifelse`: a lazy conditional, which computes only the branch that it takes."""

from collections.abc import Sequence
from typing import Any, TypeVar, overload

import numpy as np

from symcl.graph.core import Array, Variable
from symcl.graph.ops.control import IfElse
from symcl.graph.ops.views import rebroadcast
from symcl.graph.typing import TensorLike
from symcl.tensor.conversion import as_tensor_variable

__all__ = ["ifelse"]

_Item = TypeVar("_Item", bound=TensorLike)


@overload
def ifelse(
    condition: TensorLike, then_branch: list[_Item], else_branch: Sequence[TensorLike], name: str | None = ...
) -> list[Variable]: ...
@overload
def ifelse(
    condition: TensorLike,
    then_branch: tuple[TensorLike, ...],
    else_branch: Sequence[TensorLike],
    name: str | None = ...,
) -> tuple[Variable, ...]: ...
@overload
def ifelse(
    condition: TensorLike,
    then_branch: Variable | Array | np.generic | float,
    else_branch: TensorLike,
    name: str | None = ...,
) -> Variable: ...
def ifelse(
    condition: TensorLike,
    then_branch: TensorLike | Sequence[TensorLike],
    else_branch: TensorLike | Sequence[TensorLike],
    name: str | None = None,
) -> Variable | Sequence[Variable]:
    """`then_branch` if the scalar `condition` is not zero, and `else_branch` if it is.

    What only the other branch needs is not computed, nor is its gradient. The branches are two variables, or two lists
    or tuples of them, with equal dtypes and ranks; their shapes may differ. The host waits for the condition, so
    `T.switch`, which computes both sides, is faster when they are cheap. `name` has no effect.
    """
    condition = as_tensor_variable(condition)
    if condition.ndim:
        raise TypeError(
            f"The condition of ifelse must be a scalar, but is a {condition.type}. "
            "Use T.switch to choose element by element."
        )
    if_true, if_false = _variables(then_branch), _variables(else_branch)
    if len(if_true) != len(if_false):
        raise ValueError(f"The branches of ifelse must be equally long, but have {len(if_true)} and {len(if_false)}.")
    results = []
    for a, b in zip(if_true, if_false, strict=True):
        if (a.dtype, a.ndim) != (b.dtype, b.ndim):
            raise TypeError(
                f"The branches of ifelse must have the same dtype and rank, but are {a.type} and {b.type}. "
                "Cast or reshape one of them."
            )
        pattern = [left and right for left, right in zip(a.broadcastable, b.broadcastable, strict=True)]
        results.append(IfElse()(condition, rebroadcast(a, pattern), rebroadcast(b, pattern)))
    if isinstance(then_branch, list | tuple):
        return results if isinstance(then_branch, list) else tuple(results)
    return results[0]


def _variables(branch: object) -> list[Variable]:
    items: Sequence[Any] = branch if isinstance(branch, list | tuple) else [branch]
    return [as_tensor_variable(item) for item in items]

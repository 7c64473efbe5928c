"""The shape environment: the extents of one call, and the guards under which a plan made from them stays valid."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from symcl.errors import ShapeError
from symcl.graph.shapes.integers import Expression, Integer, Shape, Symbol, surely_nonnegative, value_of

if TYPE_CHECKING:
    from symcl.graph.core import Variable


class ShapeEnv:
    """The shapes and integer values that a shape rule queries, as in PyTorch's `ShapeEnv`.

    Where an extent is symbolic, the answer is the one for this call's `values`. It is recorded in `guards`,
    and a plan is reused only for calls under which every guard still holds.
    """

    def __init__(self, shape: Callable[[Variable], Shape], integer: Callable[[Variable], Integer]) -> None:
        self.shape = shape
        self.integer = integer  # the value of a shape operand
        self.values: dict[Symbol, int] = {}
        self.guards: dict[tuple[Expression, str], None] = {}  # an ordered set of (left side, comparison with 0)

    def value(self, integer: Integer) -> int:
        """The integer's value at this call. Nothing is recorded, so it may guide speed but not results."""
        return value_of(integer, self.values)

    def at_least(self, left: Integer, right: Integer) -> bool:
        """Whether `left >= right`."""
        holds = self.value(left - right) >= 0
        margin = left - right if holds else right - left - 1
        if isinstance(margin, Expression) and not surely_nonnegative(margin):
            self.guards[margin, ">="] = None
        return holds

    def equal(self, left: Integer, right: Integer) -> bool:
        """Whether `left == right`."""
        difference = left - right
        holds = self.value(difference) == 0
        if isinstance(difference, Expression):
            self.guards[difference, "==" if holds else "!="] = None
        return holds

    def fix(self, integer: Integer) -> int:
        """The integer's value, which every call that reuses the plan must share."""
        value = self.value(integer)
        self.equal(integer, value)
        return value

    def minimum(self, left: Integer, right: Integer) -> Integer:
        """The smaller of the two."""
        return left if self.at_least(right, left) else right

    def maximum(self, left: Integer, right: Integer) -> Integer:
        """The larger of the two."""
        return left if self.at_least(left, right) else right

    def match(self, left: Integer, right: Integer, message: Callable[[], str]) -> Integer:
        """The simpler of two extents that must be equal."""
        if not self.equal(left, right):
            raise ShapeError(message())
        return right if isinstance(right, int) else left

    def shown(self, variable: Variable) -> tuple[int, ...]:
        """The variable's shape at this call, for a message."""
        return tuple(self.value(extent) for extent in self.shape(variable))

"""Dynamic sizes as users declare them: named unknowns with bounds, and polynomials of those."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeAlias

from symcl.graph.shapes.integers import Expression, Integer, Symbol, unknown

if TYPE_CHECKING:
    from symcl.graph.core import Variable

LARGEST_SIZE = 2**31 - 1  # of an axis that has no `max`
TYPICAL_SIZE = 64  # large enough for whole tiles and work-groups, whatever the first call's size is
UNNAMED = ""  # each use of a symbol with this name is a size of its own


class Dim:
    """A size that changes from call to call, for `In(x, dynamic=...)` and `mark_dynamic`.

    Within a function, sizes of one `name` are equal. One set of kernels serves all values from `min` to `max`. It is
    tuned for `typical`, by default 64, or for the first call's value if that is larger. Sums, differences and products
    of Dims and ints declare how sizes depend on each other, as in `Dim("past") + 1`.
    """

    def __init__(self, name: str, min: int = 1, max: int | None = None, typical: int | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f"The name of a Dim must be a string, but got {name!r:.80}.")
        low, high = operator.index(min), LARGEST_SIZE if max is None else operator.index(max)
        if low >= high:
            raise ValueError(f"Dim({name!r}) needs min < max, but got {low} and {high}. A fixed size needs no Dim.")
        usual = sorted([low, TYPICAL_SIZE, high])[1] if typical is None else operator.index(typical)
        if not low <= usual <= high:
            raise ValueError(f"The typical value of Dim({name!r}) must be from {low} to {high}, but is {usual}.")
        self._size = unknown(name, low, high, usual)

    @classmethod
    def _of(cls, size: Integer) -> Dim:
        if isinstance(size, int):
            raise ValueError(f"This combination of Dims is always {size}. A fixed size needs no Dim.")
        dim = object.__new__(cls)
        dim._size = size
        return dim

    def _combined(self, function: Callable[[Expression, Integer], Integer], other: Dim | int) -> Dim:
        return self._of(function(self._size, other._size if isinstance(other, Dim) else operator.index(other)))

    def __add__(self, other: Dim | int) -> Dim:
        return self._combined(operator.add, other)

    def __sub__(self, other: Dim | int) -> Dim:
        return self._combined(operator.sub, other)

    def __rsub__(self, other: int) -> Dim:
        return self._combined(Expression.__rsub__, other)

    def __mul__(self, other: Dim | int) -> Dim:
        return self._combined(operator.mul, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Dim) and self._size == other._size

    def __hash__(self) -> int:
        return hash(self._size)

    def __repr__(self) -> str:
        terms = [
            " * ".join([str(c)] * (c != 1 or not monomial) + [x.name for x in monomial if isinstance(x, Symbol)])
            for monomial, c in reversed(self._size.terms.items())
        ]
        return f"Dim({' + '.join(terms).replace('+ -', '- ')})"


# The Dim of some axes of a variable. The key None stands for the value of an integer scalar.
Declaration: TypeAlias = Mapping[int | None, Dim]


def declaration_of(variable: Variable) -> Declaration:
    """What has been declared of a variable's sizes."""
    return getattr(vars(variable).get("tag"), "dynamic", {})

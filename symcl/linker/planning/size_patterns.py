"""Size patterns: the extents and integers that a plan accepts, each a constant or a polynomial in its symbols."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from symcl.graph.shapes.integers import (
    Expression,
    Integer,
    Symbol,
    bounds,
    coefficient_of,
    from_factor,
    substitute,
    symbols_of,
    value_of,
)
from symcl.linker.planning.sizes import calculator


class _Equation(NamedTuple):
    """How a symbol follows from one size: that is `slope * symbol + rest`, both in symbols that are found earlier."""

    symbol: Symbol
    position: int
    slope: Integer
    rest: Integer


def _equations(pattern: Sequence[Integer | None]) -> list[_Equation]:
    """One for each symbol that the sizes determine. Those that appear alone come first."""
    positions = {size: n for n, size in reversed(list(enumerate(pattern))) if isinstance(size, Expression)}
    sizes = sorted(positions, key=lambda size: (len(size.symbols), len(size.terms), positions[size]))
    found: dict[Symbol, _Equation] = {}
    while True:
        count = len(found)
        for size in sizes:
            if len(missing := size.symbols - found.keys()) == 1:
                (symbol,) = missing
                slope = coefficient_of(size, symbol)
                if slope is not None and not bounds(slope)[0] <= 0 <= bounds(slope)[1]:
                    found[symbol] = _Equation(symbol, positions[size], slope, size - slope * from_factor(symbol))
        if len(found) == count:
            return list(found.values())


class SizePattern:
    """The sizes that a plan accepts. The first `extents` of them are extents, which are never both symbolic and 0."""

    def __init__(self, sizes: Sequence[Integer], extents: int) -> None:
        self.sizes, self.extents = list(sizes), extents
        equations = _equations(sizes)
        self.symbols = [equation.symbol for equation in equations]
        self.is_determined = set(self.symbols) == {symbol for size in sizes for symbol in symbols_of(size)}
        self._steps = [
            (symbol, position, None if (slope, rest) == (1, 0) else calculator([slope, rest]))
            for symbol, position, slope, rest in equations
        ]
        self._expected = calculator(sizes) if equations else lambda values: self.sizes
        self._may_be_empty = [n for n, x in enumerate(sizes[:extents]) if isinstance(x, Expression) and x.low < 1]

    def match(self, sizes: list[int]) -> dict[str, int] | None:
        """The values of the symbols by name, or None if the sizes do not fit."""
        values: dict[str, int] = {}
        for symbol, position, line in self._steps:
            value = sizes[position]
            if line:
                slope, rest = line(values)
                value = (value - rest) // slope
            if not symbol.low <= value <= symbol.high:
                return None
            values[symbol.name] = value
        try:
            fits = self._expected(values) == sizes
        except ZeroDivisionError:  # an earlier stage's guard kept the divisor positive, in another of its plans
            return None
        return values if fits and all(sizes[n] for n in self._may_be_empty) else None

    def unified(self, equalities: Iterable[Expression], kept: frozenset[Symbol]) -> "SizePattern":
        """The pattern with fewer symbols, given polynomials that must be zero. Those in `kept` take no part.

        Extents that are written alike fuse, and their indices simplify; ones that a guard holds equal do neither.
        """
        pattern, replaced = self, dict[Symbol, Integer]()
        for equality in equalities:
            zero = substitute(equality, replaced)
            symbols = symbols_of(zero)
            if len(symbols) < 2 or not symbols <= set(pattern.symbols) - kept:
                continue
            for symbol in sorted(symbols, key=lambda symbol: (symbol.high, symbol.key)):  # the widest range survives
                slope = coefficient_of(zero, symbol)
                if slope not in (1, -1) or bounds(value := from_factor(symbol) - slope * zero)[0] < min(symbol.low, 1):
                    continue
                simpler = SizePattern([substitute(size, {symbol: value}) for size in pattern.sizes], self.extents)
                if simpler.is_determined:
                    pattern = simpler
                    replaced = {old: substitute(new, {symbol: value}) for old, new in replaced.items()}
                    replaced[symbol] = value
                    break
        return pattern


def fitted(
    proposed: Sequence[Expression | None], sizes: Sequence[int], opaque: Callable[[Expression], Integer]
) -> list[Integer | None]:
    """The proposed polynomials that the sizes bear out. `opaque` replaces one whose symbols they do not determine."""
    pattern: list[Integer | None] = list(proposed)
    while True:
        values: dict[Symbol, int] = {}
        for symbol, position, slope, rest in _equations(pattern):
            value, excess = divmod(sizes[position] - value_of(rest, values), value_of(slope, values))
            if excess or not symbol.low <= value <= symbol.high:
                pattern[position] = None
                break
            values[symbol] = value
        else:
            unsolved = [x for x in pattern if isinstance(x, Expression) and not x.symbols <= values.keys()]
            if not unsolved:
                return [
                    x if x and value_of(x, values) == size else None for x, size in zip(pattern, sizes, strict=True)
                ]
            simplest = min(unsolved, key=lambda x: len(x.key))
            pattern = [opaque(simplest) if x == simplest else x for x in pattern]

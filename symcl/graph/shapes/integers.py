"""Symbolic integers for extents and indices, with interval bounds.

An `Integer` is a Python int or an `Expression`: a polynomial over symbols, floor quotients and remainders.
Expressions are kept in a normal form, so equal ones compare equal and constants are always plain ints.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias, overload

# A network repeats its layers, and a kernel its loads, so most results have been worked out before.
_memoised = lru_cache(maxsize=65536, typed=True)
_TYPICAL_GROWTH = 4  # a size is taken to be at least this many times the start of its range, unless more is known


class Factor:
    """An indeterminate of the polynomials: a symbol or a division, which their arithmetic treats as opaque."""

    __slots__ = ("high", "key", "low", "nesting", "symbols")
    key: str
    nesting: int
    low: int
    high: int
    symbols: frozenset[Symbol]

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Factor) and self.key == other.key

    def __lt__(self, other: Factor) -> bool:
        return self.key < other.key


class Symbol(Factor):
    """An unknown between `low` and `high`. A loop index also knows the `extent` that it stays below.

    Kernels are tuned for a size of at least its `typical` value.
    """

    __slots__ = ("extent", "name", "typical")

    def __init__(self, name: str, low: int, high: int, extent: Integer | None = None, typical: int = 0) -> None:
        self.name, self.low, self.high, self.extent, self.typical = name, low, high, extent, typical
        self.key = f"{name}<{low},{high},{typical}>" if extent is None else f"{name}<{key_of(extent)}>"
        self.symbols, self.nesting = frozenset([self]), 0

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # Its own set cannot hash it while it is half made.
        return Symbol, (self.name, self.low, self.high, self.extent, self.typical)


class Division(Factor):
    """The floor quotient or the remainder of a division by a positive divisor."""

    __slots__ = ("dividend", "divisor", "is_remainder")

    def __init__(self, dividend: Integer, divisor: Integer, is_remainder: bool) -> None:
        self.dividend, self.divisor, self.is_remainder = dividend, divisor, is_remainder
        self.key = f"({key_of(dividend)}){'%' if is_remainder else '/'}({key_of(divisor)})"
        self.symbols = symbols_of(dividend) | symbols_of(divisor)
        is_size = all(symbol.extent is None for symbol in self.symbols)
        self.nesting = 0 if is_size else 1 + nesting(dividend)
        (low, high), (least, most) = bounds(dividend), bounds(divisor)
        least, most = max(least, 1), max(most, 1)
        if is_remainder:
            self.low, self.high = 0, min(most - 1, high) if low >= 0 else most - 1
        else:
            self.low, self.high = min(low // least, low // most), max(high // least, high // most)


Monomial: TypeAlias = tuple[Factor, ...]
Terms: TypeAlias = dict[Monomial, int]


class Expression:
    """A polynomial that is not a constant. `==` is structural; ask a `ShapeEnv` about values."""

    __slots__ = ("high", "key", "low", "symbols", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items())) if len(terms) > 1 else terms
        self.key = "+".join(["*".join([str(c), *[factor.key for factor in m]]) for m, c in self.terms.items()])
        self.symbols: frozenset[Symbol] = frozenset().union(*[factor.symbols for m in terms for factor in m])
        self.low = self.high = 0
        for monomial, coefficient in terms.items():
            low = high = coefficient
            for factor in monomial:
                corners = (low * factor.low, low * factor.high, high * factor.low, high * factor.high)
                low, high = min(corners), max(corners)
            self.low += low
            self.high += high

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.key == other.key

    def __repr__(self) -> str:
        return self.key

    def __add__(self, other: Integer) -> Integer:
        return self if other == 0 else _add(self, other)

    def __mul__(self, other: Integer) -> Integer:
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Integer:
        return self * -1

    def __sub__(self, other: Integer) -> Integer:
        return self + -other

    def __rsub__(self, other: Integer) -> Integer:
        return -self + other

    def __floordiv__(self, other: Integer) -> Integer:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Integer) -> Integer:
        return _divide(other, self)[0]

    def __mod__(self, other: Integer) -> Integer:
        return _divide(self, other)[1]

    def __rmod__(self, other: Integer) -> Integer:
        return _divide(other, self)[1]


Integer: TypeAlias = int | Expression
Shape: TypeAlias = tuple[Integer, ...]


def key_of(value: Integer) -> str:
    """Text that identifies the value, for a deterministic order."""
    return value.key if isinstance(value, Expression) else str(value)


def terms_of(value: Integer) -> Terms:
    """The coefficient of each monomial; the constant term has the empty monomial."""
    return value.terms if isinstance(value, Expression) else {(): value} if value else {}


def symbols_of(value: Integer) -> frozenset[Symbol]:
    """The unknowns that the value depends on."""
    return value.symbols if isinstance(value, Expression) else frozenset()


def bounds(value: Integer) -> tuple[int, int]:
    """An interval that surely holds the value."""
    return (value.low, value.high) if isinstance(value, Expression) else (value, value)


def nesting(value: Integer) -> int:
    """The depth of nested divisions around the value's loop indices. Its generated code can double with each."""
    return max((factor.nesting for monomial in terms_of(value) for factor in monomial), default=0)


def _from_terms(terms: Terms) -> Integer:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Expression(terms) if any(terms) else terms.get((), 0)


@_memoised
def _add(first: Expression, second: Integer) -> Integer:
    return total((first, second))


@_memoised
def _multiply(first: Expression, second: Integer) -> Integer:
    terms: Terms = {}
    for left, a in first.terms.items():
        for right, b in terms_of(second).items():
            monomial = tuple(sorted(left + right)) if right else left
            terms[monomial] = terms.get(monomial, 0) + a * b
    return _from_terms(terms)


@_memoised
def from_factor(factor: Factor) -> Integer:
    """The factor as an integer."""
    return factor.low if factor.low == factor.high else Expression({(factor,): 1})


def unknown(name: str, low: int, high: int, typical: int | None = None) -> Expression:
    """A size or an argument that is only known at the call."""
    return Expression({(Symbol(name, low, high, None, low * _TYPICAL_GROWTH if typical is None else typical),): 1})


@_memoised
def index(name: str, extent: Integer) -> Integer:
    """A loop index that runs from 0 to `extent - 1`."""
    return from_factor(Symbol(name, 0, max(bounds(extent)[1] - 1, 0), extent))


def symbol_of(value: Integer) -> Symbol:
    """The symbol of a value made by `unknown` or `index`."""
    (symbol,) = symbols_of(value)
    return symbol


def total(values: Iterable[Integer]) -> Integer:
    """The sum of the values."""
    terms: Terms = {}
    for value in values:
        for monomial, coefficient in terms_of(value).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return _from_terms(terms)


def product(values: Iterable[Integer]) -> Integer:
    """The product of the values."""
    result: Integer = 1
    for value in values:
        result = result * value
    return result


@overload
def ceiling_divide(value: int, divisor: int) -> int: ...
@overload
def ceiling_divide(value: Integer, divisor: Integer) -> Integer: ...
def ceiling_divide(value: Integer, divisor: Integer) -> Integer:
    """The quotient, rounded up."""
    return (value + divisor - 1) // divisor


@_memoised
def extreme(value: Integer, largest: bool) -> Integer:
    """A bound on the value over all loop indices, in terms of sizes alone."""
    parts: list[Integer] = []
    for monomial, coefficient in terms_of(value).items():
        up = largest == (coefficient > 0)
        if len(monomial) > 1 and any(factor.low < 0 for factor in monomial):
            parts.append(bounds(Expression({monomial: coefficient}))[largest])
        else:
            parts.append(coefficient * product(_extreme_factor(factor, up) for factor in monomial))
    return total(parts)


def _extreme_factor(factor: Factor, largest: bool) -> Integer:
    if all(symbol.extent is None for symbol in factor.symbols):
        return from_factor(factor)
    if isinstance(factor, Symbol) and factor.extent is not None:
        return factor.extent - 1 if largest else 0
    assert isinstance(factor, Division)
    if not largest:
        return factor.low
    if factor.is_remainder:
        return factor.high if isinstance(factor.divisor, int) else factor.divisor - 1
    return extreme(factor.dividend, True) // factor.divisor


@_memoised
def magnitude(value: Integer) -> Integer:
    """A bound in terms of sizes alone on the absolute value, and on that of any sum of its terms."""
    return total(abs(c) * product(map(_factor_magnitude, monomial)) for monomial, c in terms_of(value).items())


def _factor_magnitude(factor: Factor) -> Integer:
    if all(symbol.extent is None for symbol in factor.symbols) and (factor.low >= 0 or factor.high <= 0):
        return from_factor(factor) if factor.low >= 0 else -from_factor(factor)
    if isinstance(factor, Symbol) and factor.extent is not None:
        return factor.extent
    if isinstance(factor, Division) and all(symbol.extent is None for symbol in symbols_of(factor.divisor)):
        return factor.divisor if factor.is_remainder else magnitude(factor.dividend) // factor.divisor + 1
    return max(-factor.low, factor.high)


@_memoised
def surely_nonnegative(value: Integer) -> bool:
    """Whether the value is provably at least zero."""
    if isinstance(value, int):
        return value >= 0
    return value.low >= 0 or (value.high >= 0 and bounds(extreme(value, False))[0] >= 0)


def _split(value: Integer, divisor: Integer) -> tuple[Integer, Integer]:
    """`whole` and `rest` with `value == whole * divisor + rest`, taking out the terms that divide exactly."""
    lead, scale = max(terms_of(divisor).items(), key=lambda term: len(term[0]))
    rest, whole = dict(terms_of(value)), {}
    for monomial, coefficient in sorted(rest.items(), key=lambda term: -len(term[0])):
        factors = _without(monomial, lead)
        if factors is None or coefficient % scale or rest.get(monomial) != coefficient:
            continue
        multiple = terms_of(_from_terms({factors: coefficient // scale}) * divisor)
        if all(rest.get(m) == c or not m for m, c in multiple.items()):
            whole[factors] = coefficient // scale
            for m, c in multiple.items():
                rest[m] = rest.get(m, 0) - c
    if isinstance(divisor, int) and () in rest:
        carry, rest[()] = divmod(rest[()], divisor)
        whole[()] = whole.get((), 0) + carry
    return _from_terms(whole), _from_terms(rest)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    remaining = list(monomial)
    for factor in factors:
        if factor not in remaining:
            return None
        remaining.remove(factor)
    return tuple(remaining)


@_memoised
def exact_quotient(value: Integer, divisor: Integer) -> Integer | None:
    """`value / divisor` if the division provably leaves nothing over."""
    whole, rest = _split(value, divisor)
    return whole if rest == 0 else None


def _lone_division(value: Integer) -> Division | None:
    terms = terms_of(value)
    if len(terms) == 1:
        ((monomial, coefficient),) = terms.items()
        if coefficient == 1 and len(monomial) == 1 and isinstance(monomial[0], Division):
            return monomial[0]
    return None


def _below(value: Integer, limit: Integer) -> bool:
    return surely_nonnegative(value) and surely_nonnegative(limit - 1 - value)


@_memoised
def _divide(value: Integer, divisor: Integer) -> tuple[Integer, Integer]:
    """Floor quotient and remainder. The divisor must be positive."""
    whole, rest = _split(value, divisor)
    if _below(rest, divisor):
        return whole, rest
    if _below(rest + divisor, divisor):
        return whole - 1, rest + divisor
    inner = _lone_division(rest)
    if inner and not inner.is_remainder:
        return whole + inner.dividend // (inner.divisor * divisor), from_factor(Division(rest, divisor, True))
    if inner and (ratio := exact_quotient(inner.divisor, divisor)) is not None:
        return whole + inner.dividend // divisor % ratio, inner.dividend % divisor
    for factor in _common_factors(rest, divisor):
        coarse, fine = _split(rest, factor)
        if _below(fine, factor):
            ratio = _split(divisor, factor)[0]
            return whole + coarse // ratio, coarse % ratio * factor + fine
    return whole + from_factor(Division(rest, divisor, False)), from_factor(Division(rest, divisor, True))


def _common_factors(value: Integer, divisor: Integer) -> list[Integer]:
    """Positive factors of the divisor that also divide some term of the value, largest first."""
    terms = terms_of(divisor)
    scale = math.gcd(*terms.values())
    shared = [
        factor for factor in dict.fromkeys(next(iter(terms))) if factor.low > 0 and all(factor in m for m in terms)
    ]
    found = {
        _from_terms({tuple(factor for factor in shared if factor in monomial): math.gcd(coefficient, scale)})
        for monomial, coefficient in terms_of(value).items()
    }
    return sorted(found - {1, divisor}, key=lambda factor: (-bounds(factor)[1], key_of(factor)))


@_memoised
def recombine(value: Integer) -> Integer:
    """Undo the splitting of an index: `x // d * d + x % d` is `x`."""
    while isinstance(value, Expression) and (simpler := _recombine_one(value)) is not None:
        value = simpler
    return value


def _recombine_one(value: Expression) -> Integer | None:
    remainders = [
        (m, factor) for m in value.terms for factor in m if isinstance(factor, Division) and factor.is_remainder
    ]
    for monomial, factor in remainders:
        scale = _from_terms({_without(monomial, (factor,)) or (): value.terms[monomial]})
        quotient = factor.dividend // factor.divisor
        choices = [(quotient, factor.dividend)]
        for _, other in remainders:
            if other.dividend == quotient:
                choices.append((from_factor(other), factor.dividend % (factor.divisor * other.divisor)))
        for upper, joined in choices:
            partner = upper * factor.divisor * scale
            if isinstance(partner, Expression) and all(value.terms.get(m) == c for m, c in partner.terms.items()):
                simpler = total((value, -partner, -scale * from_factor(factor), scale * joined))
                if len(key_of(simpler)) < len(value.key):
                    return simpler
    return None


def substitute(value: Integer, replacements: Mapping[Symbol, Integer]) -> Integer:
    """The value with symbols replaced, all at once, and simplified."""
    if isinstance(value, int) or value.symbols.isdisjoint(replacements):
        return value
    return _substitute(value, tuple([replacements.get(symbol) for symbol in _in_order(value.symbols)]))


def value_of(value: Integer, values: Mapping[Symbol, int]) -> int:
    """The number that the value stands for, given those of all its symbols."""
    result = substitute(value, values)
    assert isinstance(result, int), f"{value} is not a size"
    return result


@_memoised
def _in_order(symbols: frozenset[Symbol]) -> list[Symbol]:
    return sorted(symbols)


@_memoised
def _substitute(value: Expression, values: tuple[Integer | None, ...]) -> Integer:
    pairs = zip(_in_order(value.symbols), values, strict=True)
    replacements = {symbol: new for symbol, new in pairs if new is not None}

    def replace(factor: Factor) -> Integer:
        if factor.symbols.isdisjoint(replacements):
            return from_factor(factor)
        if isinstance(factor, Symbol):
            return replacements[factor]
        assert isinstance(factor, Division)
        dividend, divisor = substitute(factor.dividend, replacements), substitute(factor.divisor, replacements)
        return dividend % divisor if factor.is_remainder else dividend // divisor

    return recombine(total(c * product(map(replace, m)) for m, c in value.terms.items()))


@_memoised
def coefficient_of(value: Integer, symbol: Symbol) -> Integer | None:
    """How much the value grows with each step of the symbol, or None if that is not the same everywhere."""
    terms: Terms = {}
    for monomial, coefficient in terms_of(value).items():
        others = _without(monomial, (symbol,))
        if any(symbol in factor.symbols for factor in (monomial if others is None else others)):
            return None
        if others is not None:
            terms[others] = coefficient
    return _from_terms(terms)


def flatten(position: Sequence[Integer], shape: Sequence[Integer]) -> Integer:
    """The row-major offset of a position."""
    return recombine(total(i * product(shape[axis + 1 :]) for axis, i in enumerate(position)))


def unflatten(offset: Integer, shape: Sequence[Integer]) -> tuple[Integer, ...]:
    """The position of a row-major offset, which must lie inside the shape."""
    position: list[Integer] = []
    for axis, extent in enumerate(shape):
        rest = offset // product(shape[axis + 1 :])
        is_outermost = all(outer == 1 for outer in shape[:axis])
        position.append(0 if extent == 1 else rest if is_outermost else rest % extent)
    return tuple(position)

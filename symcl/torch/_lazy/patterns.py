"""Patterns, which say how the values of a trace's vector move together: a cache of `n - 1`, a stride of `768 * n`.

They are fitted to the vectors seen so far. A call is checked against the whole pattern, so a coincidence that was taken
for a rule costs one more compile and never a wrong result.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias, cast

from symcl.graph.shapes.dims import LARGEST_SIZE
from symcl.graph.shapes.integers import Integer, Symbol, from_factor, product, substitute, symbols_of
from symcl.linker.planning.sizes import calculator
from symcl.torch._aten.arguments import Scalar
from symcl.torch._lazy.templates import Role, Value, decoded
from symcl.torch._lowerings.symbols import Bindings, SymbolScope

Vector: TypeAlias = tuple[Value, ...]
_Column: TypeAlias = tuple[int, ...]  # the values at one place of the vectors

_LARGEST = 2**62
_MOST_FACTORS = 4  # as in the area of a batch of attention matrices, with one to spare
_MOST_ATOMS = 12  # that are tried as factors and terms


def _shifted(column: _Column, other: _Column, sign: int) -> int | None:
    """The constant in `column == sign * other + constant`."""
    differences = {a - sign * b for a, b in zip(column, other)}
    return differences.pop() if len(differences) == 1 else None


class _Relations:
    """Polynomials for the columns of sizes that vary. Each is explained by smaller ones, or becomes a symbol."""

    def __init__(self, roles: dict[_Column, Role], uses: Counter[_Column]) -> None:
        self.polynomials: dict[_Column, Integer] = {}
        self.symbols: dict[Symbol, _Column] = {}
        self._atoms: list[_Column] = []  # those that are no product
        extents = [column for column, role in roles.items() if role is Role.EXTENT]
        for column in sorted(roles, key=lambda column: (roles[column], sum(column))):
            if column in self.polynomials or self._explain(column, roles[column]):
                continue
            # Indices simplify best if the commonest of `n - 1`, `n` and `n + 1` is the plain symbol.
            kin = [other for other in extents if column in extents and _shifted(column, other, 1) is not None]
            chosen = max(kin or [column], key=uses.__getitem__)
            low = -_LARGEST if min(chosen) < 0 else 0 if roles[chosen] is Role.OFFSET else min(2, *chosen)
            high = LARGEST_SIZE if roles[chosen] is Role.EXTENT and max(chosen) <= LARGEST_SIZE else _LARGEST
            symbol = Symbol(f"size{len(self.symbols)}", low, high)
            self.symbols[symbol] = chosen
            self._add_atom(chosen, from_factor(symbol))
            if chosen != column:
                self._add_atom(column, from_factor(symbol) + (column[0] - chosen[0]))

    def _add_atom(self, column: _Column, polynomial: Integer) -> None:
        self.polynomials[column] = polynomial
        if len(self._atoms) < _MOST_ATOMS:
            self._atoms.append(column)

    def _explain(self, column: _Column, role: Role) -> bool:
        if (polynomial := next(self._products(column), None)) is not None:
            self.polynomials[column] = polynomial
        elif (polynomial := next(self._sums(column, role), None)) is not None:
            self._add_atom(column, polynomial)
        return polynomial is not None

    def _products(self, column: _Column) -> Iterator[Integer]:
        for count in range(1, _MOST_FACTORS + 1):
            for factors in itertools.combinations_with_replacement(self._atoms, count):
                values = list(map(math.prod, zip(*factors)))
                scale = next((a // b for a, b in zip(column, values) if b), 0)
                if all(a == scale * b for a, b in zip(column, values)):
                    yield product(map(self.polynomials.__getitem__, factors)) * scale

    def _sums(self, column: _Column, role: Role) -> Iterator[Integer]:
        for atom, sign in itertools.product(self._atoms, (1, -1)):
            if (constant := _shifted(column, atom, sign)) is not None:
                yield self.polynomials[atom] * sign + constant
        for a, b in itertools.combinations(self._atoms, 2):
            for sign in (1, -1):
                if all(x == z + sign * y for x, y, z in zip(column, a, b)):
                    yield self.polynomials[b] + self.polynomials[a] * sign
        # A place near the end, as of `x[:, -1]`, is a fixed way from a stride.
        for other, polynomial in self.polynomials.items() if role is Role.OFFSET else ():
            if (constant := _shifted(column, other, 1)) is not None:
                yield polynomial + constant


class Pattern:
    """A set of vectors: each place holds a constant, a polynomial in some symbols, or a number that is passed.

    It includes the `vectors` that it is fitted to. With symbols to `fix`, those are held at their values in the last.
    """

    def __init__(self, vectors: Sequence[Vector], roles: Sequence[Role], fix: Collection[Symbol] = ()) -> None:
        places = list(zip([role is Role.NUMBER for role in roles], zip(*vectors)))
        first = {place: position for position, place in reversed(list(enumerate(places)))}
        varying = [place for place in first if len(set(place[1])) > 1]
        uses = Counter(cast(_Column, column) for is_number, column in places if not is_number)
        kinds: dict[_Column, Role] = {cast(_Column, column): Role.OFFSET for n, column in varying if not n}
        for (is_number, column), role in dict.fromkeys(zip(places, roles)):
            if not is_number and column in kinds:
                kinds[cast(_Column, column)] = min(kinds[cast(_Column, column)], role)
        relations = _Relations(kinds, uses)
        self.fixed = frozenset(fix)
        fixed = {symbol: relations.symbols[symbol][-1] for symbol in fix}
        polynomials = {(False, column): substitute(x, fixed) for column, x in relations.polynomials.items()}
        self.symbols = {x: first[False, column] for x, column in relations.symbols.items() if x not in fixed}
        self.extents = [  # the positions of the symbols that shapes depend on
            position
            for symbol, position in self.symbols.items()
            if any(symbol in symbols_of(polynomials[False, c]) for c, role in kinds.items() if role is Role.EXTENT)
        ]
        numbers = [place for place in varying if place[0]]
        constants = [place for place in first if len(set(place[1])) == 1]
        self._polynomials = list(polynomials.values())
        self._numbers = {f"number{n}": first[place] for n, place in enumerate(numbers)}
        self._constants = [column[0] for _, column in constants]
        self._calculate = calculator(self._polynomials)
        order = {place: n for n, place in enumerate([*polynomials, *numbers, *constants])}
        self._sources = list(map(order.__getitem__, places))

    def __str__(self) -> str:
        return f"{len(self.symbols)} of its sizes and {len(self._numbers)} of its numbers are arguments"

    def bindings(self, vector: Vector) -> Bindings | None:
        """The values of the symbols and numbers, or None if the vector is not in the set."""
        sizes = {symbol.name: cast(int, vector[position]) for symbol, position in self.symbols.items()}
        if not all(symbol.low <= sizes[symbol.name] <= symbol.high for symbol in self.symbols):
            return None
        numbers = [vector[position] for position in self._numbers.values()]
        distinct = [*self._calculate(sizes), *numbers, *self._constants]
        if tuple(map(distinct.__getitem__, self._sources)) != vector:
            return None
        return {**sizes, **dict(zip(self._numbers, map(decoded, numbers)))}

    def symbolic(self, scope: SymbolScope) -> Iterator[Scalar]:
        """The vector in terms of a scope's symbols."""
        sizes, numbers = map(scope.size, self._polynomials), map(scope.number, self._numbers)
        distinct = [*sizes, *numbers, *map(decoded, self._constants)]
        return map(distinct.__getitem__, self._sources)

"""Dynamic sizes: the choice of the extents that a plan takes as arguments, and their evaluation at each call."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from symcl.graph.shapes.integers import Division, Expression, Factor, Integer, Symbol, terms_of, unknown
from symcl.opt.host_values import bucketed

_STATIC_PLANS = 3  # enough for a full batch, a last short one and a validation set
_RISES = 3  # in a row, after which a size is taken to keep growing
_GROWN, _MOST_GROWN = 256, 65535  # the typical and the largest value of such a size, in its first plan
_COMPARISONS = {">=": ">= 0", "==": "== 0", "!=": "!= 0"}


class SizeHistory:
    """The sizes that needed a new plan. After a few, each size that has changed becomes a symbol."""

    def __init__(self) -> None:
        self._misses = 0
        self._last: Sequence[int] = ()
        self._classes: list[int] = []  # sizes share a class while they have been equal at every call
        self._changed: list[bool] = []
        self._rises: list[int] = []

    def pattern(self, sizes: Sequence[int], declared: Sequence[Integer | None]) -> list[Integer]:
        """Each size as declared, as itself or as a symbol. Sizes that have always been equal are written alike."""
        if len(sizes) != len(self._last):
            self._misses, self._last = 0, sizes
            self._classes, self._changed, self._rises = [0] * len(sizes), [False] * len(sizes), [0] * len(sizes)
        steps = [new - old for old, new in zip(self._last, sizes, strict=True)]
        self._misses += sizes is self._last or any(step and x is None for step, x in zip(steps, declared, strict=True))
        numbers: dict[tuple[int, int], int] = {}
        self._classes = [numbers.setdefault(pair, len(numbers)) for pair in zip(self._classes, sizes, strict=True)]
        self._changed = [was or step != 0 for was, step in zip(self._changed, steps, strict=True)]
        self._rises = [n + 1 if step > 0 or n >= _RISES else 0 for n, step in zip(self._rises, steps, strict=True)]
        self._last = sizes
        twins = {number: x for number, x in zip(self._classes, declared, strict=True) if x is not None}

        def choose(size: int, number: int, has_changed: bool, rises: int) -> Integer:
            if has_changed and size and number in twins:
                return twins[number]
            if not (has_changed and size) or self._misses <= _STATIC_PLANS:
                return size
            if rises >= _RISES and 0 < size <= _MOST_GROWN:  # as a cache does, which would leave bucket after bucket
                return unknown(f"size{number}", 1, _MOST_GROWN, _GROWN)
            return bucketed(f"size{number}", size)

        parts = zip(declared, sizes, self._classes, self._changed, self._rises, strict=True)
        return [choose(size, n, changed, rises) if x is None else x for x, size, n, changed, rises in parts]


def _python(integer: Integer) -> str:
    """Python for an integer. It may come from the plan cache, so no text of its own is copied in unquoted."""

    def factor_text(factor: Factor) -> str:
        if isinstance(factor, Symbol):
            return f"values[{str(factor.name)!r}]"
        assert isinstance(factor, Division)
        return f"(({_python(factor.dividend)}) {'%' if factor.is_remainder else '//'} ({_python(factor.divisor)}))"

    terms = terms_of(integer).items()
    return " + ".join("*".join([str(int(c)), *map(factor_text, monomial)]) for monomial, c in terms) or "0"


def _source(table: object) -> str:
    """Python for a function that evaluates the integers in nested lists and tuples."""
    names: dict[Integer, str] = {}

    def text(part: object) -> str:  # a plan's layers repeat their sizes, and each is worked out once
        if isinstance(part, list | tuple):
            items = "".join(f"{text(item)}, " for item in part)
            return f"[{items}]" if isinstance(part, list) else f"({items})"
        if isinstance(part, int):
            return str(int(part))
        assert isinstance(part, Expression)
        if part in names:
            return names[part]
        names[part] = f"size{len(names)}"
        return f"({names[part]} := {_python(part)})"

    return f"lambda values: {text(table)}"


def calculator(integers: Iterable[Integer]) -> Callable[[Mapping[str, int]], list[int]]:
    """A quick function from the symbols' values to those of the integers."""
    return eval(_source(list(integers)))


def table_calculator(
    *tables: Iterable[Iterable[Integer]],
) -> Callable[[Mapping[str, int]], list[list[tuple[int, ...]]]]:
    """A `calculator` for several tables of integers, which gives each row as a tuple."""
    return eval(_source([list(map(tuple, table)) for table in tables]))


def tester(guards: Iterable[tuple[Expression, str]]) -> Callable[[Mapping[str, int]], bool]:
    """A quick function that says whether all guards hold. It tests them in order, as later ones rely on earlier."""
    tests = [f"{_python(left)} {_COMPARISONS[comparison]}" for left, comparison in guards]
    return eval(f"lambda values: {' and '.join(tests) or True}")

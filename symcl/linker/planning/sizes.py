"""Dynamic sizes: the choice of the extents that a plan takes as arguments, and their evaluation at each call."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from symcl.graph.shapes.integers import Division, Expression, Factor, Integer, Symbol, symbol_of, terms_of
from symcl.opt.host_values import bucketed

_STATIC_PLANS = 3  # enough for a full batch, a last short one and a validation set
_COMPARISONS = {">=": ">= 0", "==": "== 0", "!=": "!= 0"}


class SizeHistory:
    """The sizes that needed a new plan. After a few, each size that has changed becomes a symbol."""

    def __init__(self) -> None:
        self._misses = 0
        self._last: Sequence[int] = ()
        self._classes: list[int] = []  # sizes share a class while they have been equal at every call
        self._changed: list[bool] = []

    def pattern(self, sizes: Sequence[int]) -> list[Integer]:
        """Each size as itself or as a symbol. Sizes that have always been equal share theirs."""
        if len(sizes) != len(self._last):
            self._misses, self._last = 0, sizes
            self._classes, self._changed = [0] * len(sizes), [False] * len(sizes)
        self._misses += sizes is self._last or list(sizes) != list(self._last)
        numbers: dict[tuple[int, int], int] = {}
        self._classes = [numbers.setdefault(pair, len(numbers)) for pair in zip(self._classes, sizes, strict=True)]
        self._changed = [was or old != new for was, old, new in zip(self._changed, self._last, sizes, strict=True)]
        self._last = sizes
        if self._misses <= _STATIC_PLANS:
            return list(sizes)
        parts = zip(sizes, self._classes, self._changed, strict=True)
        return [bucketed(f"size{number}", size) if changed and size else size for size, number, changed in parts]


def match(pattern: Sequence[Integer], sizes: Sequence[int]) -> dict[str, int] | None:
    """The values of the pattern's symbols by name, or None if the sizes do not fit it."""
    values: dict[str, int] = {}
    for wanted, size in zip(pattern, sizes, strict=True):
        if isinstance(wanted, int):
            if wanted != size:
                return None
        elif not wanted.low <= size <= wanted.high or values.setdefault(symbol_of(wanted).name, size) != size:
            return None
    return values


def _python(integer: Integer) -> str:
    """Python for an integer. It may come from the plan cache, so no text of its own is copied in unquoted."""

    def factor_text(factor: Factor) -> str:
        if isinstance(factor, Symbol):
            return f"values[{str(factor.name)!r}]"
        assert isinstance(factor, Division)
        return f"(({_python(factor.dividend)}) {'%' if factor.is_remainder else '//'} ({_python(factor.divisor)}))"

    terms = terms_of(integer).items()
    return " + ".join("*".join([str(int(c)), *map(factor_text, monomial)]) for monomial, c in terms) or "0"


def calculator(integers: Iterable[Integer]) -> Callable[[Mapping[str, int]], list[int]]:
    """A quick function from the symbols' values to those of the integers."""
    return eval(f"lambda values: [{', '.join(map(_python, integers))}]")


def tester(guards: Iterable[tuple[Expression, str]]) -> Callable[[Mapping[str, int]], bool]:
    """A quick function that says whether all guards hold. It tests them in order, as later ones rely on earlier."""
    tests = [f"{_python(left)} {_COMPARISONS[comparison]}" for left, comparison in guards]
    return eval(f"lambda values: {' and '.join(tests) or True}")

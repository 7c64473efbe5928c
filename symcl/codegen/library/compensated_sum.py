"""A sequential sum, which for floats has about twice their precision."""

from symcl.codegen.emit.statements import Assign, Declare, If, Let, Scope, Statement
from symcl.graph.dtypes import DTYPES

_NEAR_OVERFLOW = {32: "0x1p100f", 64: "0x1p960"}  # by the float's bits


class CompensatedSum:
    """The statements of a sum in `total`.

    For floats, the latest terms are in `recent`, and each of the two has its rounding errors beside it. An infinite sum
    makes those NaN. `recent` joins the total every 256 terms, and before it could overflow on its own.
    """

    def __init__(self, dtype: str) -> None:
        self._row = DTYPES[dtype]
        self._type, self._is_float = self._row.c_type, self._row.kind == "f"

    def declare(self) -> list[Statement]:
        """Its variables, at zero."""
        names = ("total", "error", "recent", "recent_error") if self._is_float else ("total",)
        return [Declare(name, "0", self._type) for name in names]

    def add(self, term: str, counter: str) -> list[Statement]:
        """The addition of a term, whose number `counter` grows by one from each to the next."""
        if not self._is_float:  # unsigned, so that it wraps
            return [Assign("total", f"(ulong)total {'|' if self._row.kind == 'b' else '+'} (ulong){term}")]
        restart = [Assign("total", "sum"), Assign("error", "rest"), Assign("recent", "0"), Assign("recent_error", "0")]
        is_due = f"({counter} & 255) == 0 || fabs(recent) > {_NEAR_OVERFLOW[self._row.bits]}"
        return [If(is_due, [*self.read(), *restart]), self._two_sum("recent", "recent_error", term)]

    def read(self) -> list[Statement]:
        """The declaration of `sum`, and for floats of the `rest` that it rounds off."""
        if not self._is_float:
            return [Declare("sum", "total", self._type)]
        return [
            Declare("sum", "total", self._type),
            Declare("errors", "error + recent_error", self._type),
            Declare("rest", "0", self._type),
            self._two_sum("sum", "errors", "recent"),
            self._two_sum("sum", "rest", "errors == errors ? errors : 0"),
        ]

    def _two_sum(self, total: str, error: str, term: str) -> Statement:
        """Knuth's TwoSum."""
        return Scope(
            [
                Let("term", term, self._type),
                Let("rounded", f"{total} + term", self._type),
                Let("arrived", f"rounded - {total}", self._type),
                Assign(error, f"({total} - (rounded - arrived)) + (term - arrived)", "+"),
                Assign(total, "rounded"),
            ]
        )

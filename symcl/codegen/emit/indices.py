"""The printer of integer expressions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from symcl.codegen.emit.statements import Body, Let
from symcl.graph.shapes.integers import Division, Factor, Integer, Symbol, key_of, surely_nonnegative, terms_of

if TYPE_CHECKING:
    from symcl.codegen.emit.writer import KernelWriter


class Indices:
    """A printer of integer expressions. With a `body` to add to, it does each division once and names it."""

    def __init__(self, writer: KernelWriter, body: Body | None = None, factor_cast: str = "") -> None:
        self._writer, self._body, self._times = writer, body, f" * {factor_cast}"
        self._named: dict[Factor, str] = {}
        self._texts: dict[Integer, str] = {}

    def text(self, integer: Integer) -> str:
        """The integer as an operand of any C operator."""
        if integer not in self._texts:
            self._texts[integer] = self._write(integer)
        return self._texts[integer]

    def _write(self, integer: Integer) -> str:
        terms: list[str] = []
        is_compound = False
        for monomial, coefficient in sorted(terms_of(integer).items(), key=lambda term: (term[1] < 0, not term[0])):
            factors = [self._factor(factor) for factor in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.append(str(abs(coefficient)))
            sign = "- " if coefficient < 0 else "+ " if terms else ""
            terms.append(sign + self._times.join(factors))
            is_compound |= bool(sign) or len(factors) > 1
        return f"({' '.join(terms)})" if is_compound else "".join(terms) or "0"

    def test(self, conditions: Iterable[Integer]) -> str:
        """A C expression for all of them being at least zero."""
        members = sorted(conditions, key=key_of)
        for member in members:
            self._writer.covers(member)
        tests = [f"{self.text(member)} >= 0" for member in members]
        if len(tests) > 1 and self._writer.heuristics.branchless_masks:
            return f"(({') & ('.join(tests)}))"
        return " && ".join(tests) or "1"

    def _factor(self, factor: Factor) -> str:
        if isinstance(factor, Symbol):
            return self._writer.symbol(factor)
        assert isinstance(factor, Division)
        if factor not in self._named:
            self._writer.covers(factor.dividend)
            self._writer.covers(factor.divisor)
            x, d = self.text(factor.dividend), self.text(factor.divisor)
            if surely_nonnegative(factor.dividend):  # unsigned division is cheaper
                text = f"(index_t)((uindex_t){x} {'%' if factor.is_remainder else '/'} (uindex_t){d})"
            else:  # C rounds toward zero
                text = f"({x} % {d} + {d}) % {d}" if factor.is_remainder else f"({x} < 0 ? {x} + 1 - {d} : {x}) / {d}"
            if self._body is None:
                return f"({text})"
            self._named[factor] = self._writer.fresh("q")
            self._body.append(Let(self._named[factor], text))
        return self._named[factor]

"""Integer expressions as C."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from symcl.graph.shapes.integers import Division, Factor, Integer, Symbol, key_of, surely_nonnegative, terms_of

if TYPE_CHECKING:
    from symcl.codegen.emit.kernel import KernelWriter


class Indices:
    """Writes integers. With a list of `lines` to add to, each division is done once and named."""

    def __init__(self, writer: KernelWriter, lines: list[str] | None = None) -> None:
        self._writer, self._lines = writer, lines
        self._named: dict[Factor, str] = {}
        self._texts: dict[Integer, str] = {}

    def text(self, integer: Integer) -> str:
        """The integer as an operand of any C operator."""
        if integer not in self._texts:
            self._texts[integer] = self._write(integer)
        return self._texts[integer]

    def _write(self, integer: Integer) -> str:
        terms = []
        for monomial, coefficient in sorted(terms_of(integer).items(), key=lambda term: (term[1] < 0, not term[0])):
            factors = [self._atom(atom) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.append(str(abs(coefficient)))
            terms.append(("- " if coefficient < 0 else "+ ") + " * ".join(factors))
        text = " ".join(terms).removeprefix("+ ") or "0"
        return f"({text})" if " " in text else text

    def test(self, conditions: Iterable[Integer]) -> str:
        """A C expression for all of them being at least zero."""
        members = sorted(conditions, key=key_of)
        for member in members:
            self._writer.covers(member)
        tests = [f"{self.text(member)} >= 0" for member in members]
        if len(tests) > 1 and not self._writer.setting.target.is_cpu:  # && would branch, and hold up the loads
            return f"(({') & ('.join(tests)}))"
        return " && ".join(tests) or "1"

    def _atom(self, atom: Factor) -> str:
        if isinstance(atom, Symbol):
            return self._writer.symbol(atom)
        assert isinstance(atom, Division)
        if atom not in self._named:
            self._writer.covers(atom.dividend)
            self._writer.covers(atom.divisor)
            x, d = self.text(atom.dividend), self.text(atom.divisor)
            if surely_nonnegative(atom.dividend):  # unsigned division is cheaper
                text = f"(index_t)((uindex_t){x} {'%' if atom.is_remainder else '/'} (uindex_t){d})"
            else:  # C rounds toward zero
                text = f"({x} % {d} + {d}) % {d}" if atom.is_remainder else f"({x} < 0 ? {x} + 1 - {d} : {x}) / {d}"
            if self._lines is None:
                return f"({text})"
            self._named[atom] = self._writer.fresh("q")
            self._lines.append(f"const index_t {self._named[atom]} = {text};")
        return self._named[atom]

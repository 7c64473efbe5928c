"""Iteration spaces: loop nests collapsed to one counter, and vectorised along their innermost axis."""

from collections.abc import Callable, Iterable, Sequence

from symcl.codegen.emit.block import lane_index
from symcl.codegen.emit.indices import Indices
from symcl.codegen.emit.statements import For, If, Let, Statement
from symcl.codegen.emit.writer import KernelWriter
from symcl.graph.shapes.integers import (
    Integer,
    Symbol,
    ceiling_divide,
    coefficient_of,
    exact_quotient,
    from_factor,
    index,
    product,
    surely_nonnegative,
    symbol_of,
    unflatten,
)
from symcl.opt.ir.expansion import Binding
from symcl.opt.ir.strides import stride_estimate
from symcl.opt.ir.tensors import Setting, integers_in
from symcl.opt.scheduling.groups import Member

_PATCH_STRIDE = 8  # elements apart, from which neighbouring work-items no longer share cache lines
_CPU_LINE = 64  # elements in a stretch too short to be prefetched, such as a row of the widest panel


def integers_of(members: Iterable[Member]) -> set[Integer]:
    """Every integer that the members' code will contain."""
    return {integer for member in members for integer in (member.address, *integers_in(member.values))}


def _continues(outer: Symbol, inner: Symbol, integers: Iterable[Integer]) -> bool:
    """Whether running past the end of `inner` is, for every integer, the same as a step of `outer`."""
    for integer in integers:
        large, small = coefficient_of(integer, outer), coefficient_of(integer, inner)
        if large is None or small is None or large != small * (inner.extent or 1):
            return False
    return True


class IterationSpace:
    """A collapsed loop nest over `axes`, from outermost. Neighbours that all `integers` treat as one run are merged.

    A CPU covers a ragged run by moving its last vector back to overlap the one before, or in `each_once` with a scalar
    tail. A GPU takes narrower steps.
    """

    def __init__(self, writer: KernelWriter, name: str, axes: Sequence[Integer], integers: set[Integer], width: int):
        self._writer, self._name = writer, name
        self._symbols = [symbol_of(axis) for axis in axes]
        self._runs: dict[Symbol, Integer] = {}  # by their innermost index
        for outer, symbol in zip([None, *self._symbols], self._symbols, strict=False):
            before = self._runs.pop(outer) if outer and _continues(outer, symbol, integers) else 1
            self._runs[symbol] = before * (symbol.extent or 1)
        *outer_runs, self._inner = list(self._runs.values()) or [1]
        overlaps = writer.heuristics.explicit_vectors
        while exact_quotient(self._inner, width) is None and not (overlaps and surely_nonnegative(self._inner - width)):
            width //= 2
        self.width = width
        self._counts = (*outer_runs, ceiling_divide(self._inner, width))
        self.steps = product(self._counts)
        self.step = index(name, self.steps)
        self._patch: tuple[int, int, int] | None = None
        self._strip: tuple[int, int, int] | None = None
        writer.covers(self.steps * width)

    @property
    def is_ragged(self) -> bool:
        """Whether its innermost run may end in part of a vector."""
        return exact_quotient(self._inner, self.width) is None

    def walk_in_patches(self, address: Integer, setting: Setting) -> None:
        """If an address runs along an outer axis, as in a transposition, let neighbouring steps cover both axes."""
        runs = [from_factor(symbol) for symbol in self._runs]
        strides = [stride_estimate(address, axis, setting) for axis in runs]
        if strides and strides[-1] > _PATCH_STRIDE and 1 in strides:
            run = strides.index(1)
            height, length = product(self._counts[: run + 1]), product(self._counts[run + 1 :])
            tall = next((n for n in (64, 32, 16, 8) if exact_quotient(height, n) is not None), None)
            wide = next((n // self.width for n in (16, 8) if exact_quotient(length, n // self.width) is not None), None)
            self._patch = (run, tall, wide) if tall and wide else None

    def walk_in_strips(self, address: Integer, setting: Setting) -> None:
        """If neighbouring steps jump through memory, follow a few lines side by side, as a CPU's prefetcher can."""
        strides = [stride_estimate(address, from_factor(symbol), setting) for symbol in self._runs]
        is_short = strides and strides[-1] == 1 and setting.estimate(self._inner) <= _CPU_LINE
        far = len(strides) - (2 if is_short else 1)
        near = next((run for run in range(far) if 0 < strides[run] <= _CPU_LINE), None)
        if near is not None and strides[far] > 4 * _CPU_LINE:
            choices = (16, 8, 4) if is_short else (max(16 // self.width, 1), 1)
            lines = next((n for n in choices if exact_quotient(self._counts[far], n) is not None), None)
            self._strip = (near, far, lines) if lines else None

    def _counters(self, step: Integer) -> Sequence[Integer]:
        if self._strip is not None:
            (near, far, lines), counts = self._strip, list(self._counts)
            strips, counts[far] = counts[far] // lines, lines
            places = list(unflatten(step, (*counts[:near], strips, *counts[near:])))
            strip = places.pop(near)
            places[far] += strip * lines
            return places
        if self._patch is None:
            return unflatten(step, self._counts)
        run, tall, wide = self._patch
        outer, inner = self._counts[: run + 1], self._counts[run + 1 :]
        top, left, down, across = unflatten(step, (product(outer) // tall, product(inner) // wide, tall, wide))
        return (*unflatten(top * tall + down, outer), *unflatten(left * wide + across, inner))

    def enter(self, step: Integer | None = None) -> tuple[list[Statement], dict[Symbol, Integer], list[Integer]]:
        """The statements that must come first at a step, the indices there, and the conditions for a lane to be new."""
        *outer, count = self._counters(self.step if step is None else step)
        statements: list[Statement] = []
        start, is_new = count * self.width, []
        if self.is_ragged:
            name, indices, last = f"{self._name}_start", Indices(self._writer), self._inner - self.width
            statements.append(Let(name, f"min((index_t){indices.text(start)}, (index_t){indices.text(last)})"))
            is_new, start = [index(name, last + 1) + lane_index(self.width) - start], index(name, last + 1)
        return statements, self._binding(outer, start + lane_index(self.width)), is_new

    def each_once(self, code: Callable[[Binding, int], Sequence[Statement]]) -> list[Statement]:
        """The statements of a step that repeats no element, from the code for given indices and a width."""
        *outer, count = self._counters(self.step)
        vector = code(self._binding(outer, count * self.width + lane_index(self.width)), self.width)
        if not self.is_ragged:
            return list(vector)
        text, name, vectors = Indices(self._writer).text, f"{self._name}_tail", self._inner // self.width
        scalar = code(self._binding(outer, index(name, self._inner)), 1)
        tail = For(name, text(vectors * self.width), text(self._inner), scalar)
        return [If(f"{text(count)} < {text(vectors)}", vector, [tail])]

    def _binding(self, outer: Sequence[Integer], inner: Integer) -> dict[Symbol, Integer]:
        places = dict(zip(self._runs, (*outer, inner), strict=False))
        return {symbol: places.get(symbol, 0) for symbol in self._symbols}

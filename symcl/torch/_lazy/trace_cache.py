"""The cache of a device's compiled traces, which decides when sizes are built in and when they become arguments.

A trace is first compiled as it is. When one of the same structure comes with other sizes, offsets or numbers, it is
compiled again with those as arguments. If they then stay the same for long, they are built in once more.
"""

import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import TypeVar

import symcl
from symcl.configuration import compile_flags
from symcl.graph.core import Array
from symcl.graph.garbage_collection import deferred_gc
from symcl.linker.base_device import Device
from symcl.torch._lazy.compiled_trace import CompiledTrace
from symcl.torch._lazy.lazy_trace import LazyTrace, PredictedTrace, TraceInput
from symcl.torch._lazy.patterns import Vector
from symcl.torch._lazy.templates import Role
from symcl.torch._lazy.trace_graph import generic_graph, static_graph, vector_of

_MOST_STATIC = 64
_MOST_FAMILIES = 64
_MOST_GENERIC = 8  # of one family
_MOST_VECTORS = 8  # that a family's patterns are fitted to
_STEADY_RUNS = 3  # a trace that has run so often is a loop, and the next sizes may well be another
_PATIENCE = 16  # runs in a row at one size before it is built in; four times as many for each further size

_logger = logging.getLogger("symcl.torch")
_template, _dtype, _ndim = attrgetter("form.template"), attrgetter("dtype"), attrgetter("ndim")
_T = TypeVar("_T")


@dataclass(eq=False)
class _Entry:
    """A compiled trace, with the prediction for the trace after it."""

    compiled: CompiledTrace
    predicted: PredictedTrace = field(default_factory=dict)
    runs: int = 0


@dataclass(eq=False)
class _GenericEntry:
    """An entry that serves many vectors, with the latest run of calls that had the same shapes."""

    entry: _Entry
    wanted: tuple[int, ...]
    numbers: Callable[[Vector], list[Array] | None]
    extents: Sequence[int]  # the positions of the symbols that shapes depend on
    first_of_run: Vector = ()
    run_length: int = 0

    def note(self, vector: Vector) -> None:
        """Count a call. If no shape depends on a symbol, a run is one of identical vectors."""
        first = self.first_of_run
        goes_on = first and all(first[n] == vector[n] for n in self.extents) if self.extents else first == vector
        self.first_of_run, self.run_length = (first, self.run_length + 1) if goes_on else (vector, 1)


class _Family:
    """The traces of one structure: the vectors that have needed a compile, and the entries that serve many."""

    def __init__(self) -> None:
        self.vectors: deque[Vector] = deque(maxlen=_MOST_VECTORS)
        self.generic: deque[_GenericEntry] = deque(maxlen=_MOST_GENERIC)  # in the order in which they are tried
        self.static_runs = 0  # the most that one of its static entries has had
        self.patience = _PATIENCE


def _remembered(cache: OrderedDict[Hashable, _T], key: Hashable, value: _T, most: int) -> _T:
    cache[key] = value
    if len(cache) > most:
        cache.popitem(last=False)
    return value


def _under_flags_of(trace: LazyTrace) -> AbstractContextManager[object]:
    pairs = zip(trace.flags._asdict().items(), compile_flags())
    return symcl.change_flags({name: then for (name, then), now in pairs if then != now})


def _with_sizes_of(current: Vector, old: Vector, trace: LazyTrace) -> Vector:
    roles = chain.from_iterable(op.form.template.roles for op in trace.ops)
    mixed = [then if role is Role.NUMBER else now for role, then, now in zip(roles, old, current)]
    return (*mixed, *current[len(mixed) :])


class TraceCache:
    """The traces that were compiled most recently."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._static: OrderedDict[Hashable, tuple[_Entry, _Family]] = OrderedDict()  # by the operations themselves
        self._families: OrderedDict[Hashable, _Family] = OrderedDict()  # by their templates

    def __len__(self) -> int:
        return len(self._static) + sum(len(family.generic) for family in self._families.values())

    def clear(self) -> None:
        """Forget every compiled trace. What is known of how sizes change is kept."""
        self._static.clear()
        for family in self._families.values():
            family.generic.clear()

    def prepare(
        self, trace: LazyTrace, wanted: tuple[int, ...]
    ) -> tuple[CompiledTrace, list[TraceInput], PredictedTrace]:
        """The compiled trace for the wanted slots, the arguments to call it with, and the next prediction."""
        numbered = trace.leaves()
        leaves, wiring = list(numbered.values()), (trace.wiring(), tuple(numbered), trace.flags)
        key = tuple(trace.ops), wiring, wanted
        if (found := self._static.pop(key, None)) is None:
            structure = tuple(map(_template, trace.ops)), wiring, tuple(map(_dtype, leaves)), tuple(map(_ndim, leaves))
            family = self._families.pop(structure, None) or _Family()
            _remembered(self._families, structure, family, _MOST_FAMILIES)
            vector = vector_of(trace, leaves)
            if (served := self._generic(family, trace, wanted, vector)) is not None:
                entry, numbers = served
                return entry.compiled, [*leaves, *numbers], entry.predicted
            with _under_flags_of(trace), deferred_gc():
                found = _Entry(CompiledTrace(static_graph(trace, wanted), self._device)), family
        entry, family = _remembered(self._static, key, found, _MOST_STATIC)
        entry.runs += 1
        family.static_runs = max(family.static_runs, entry.runs)
        return entry.compiled, leaves, entry.predicted

    def _generic(
        self, family: _Family, trace: LazyTrace, wanted: tuple[int, ...], vector: Vector
    ) -> tuple[_Entry, list[Array]] | None:
        """A generic entry and its arguments after the leaves, or None if the trace is better compiled as it is."""
        for generic in family.generic:
            if generic.wanted == wanted and (numbers := generic.numbers(vector)) is not None:
                generic.note(vector)
                if generic.run_length <= family.patience or not numbers:  # with no argument, it is static already
                    return generic.entry, numbers
                family.patience, generic.run_length = family.patience * 4, 0
                # A number that has changed before, as from epoch to epoch, stays an argument.
                older = [_with_sizes_of(vector, old, trace) for old in family.vectors] if generic.extents else []
                vectors, add = [*older, generic.first_of_run, vector], family.generic.appendleft
                break
        else:
            if vector not in family.vectors:
                family.vectors.append(vector)
            if len(family.vectors) == 2 and family.static_runs >= _STEADY_RUNS and not family.generic:
                return None
            vectors, add = [*family.vectors, vector], family.generic.append
        if len(set(vectors)) == 1:
            return None
        with _under_flags_of(trace), deferred_gc():
            graph, pattern, numbers_for = generic_graph(trace, wanted, vectors)
            entry = _Entry(CompiledTrace(graph, self._device))
        _logger.info("Compiling %d operations for changing sizes or numbers: %s", len(trace.ops), pattern)
        add(_GenericEntry(entry, wanted, numbers_for, pattern.extents))
        numbers = numbers_for(vector)
        assert numbers is not None, "a graph is right for the call that it was made from"
        return entry, numbers

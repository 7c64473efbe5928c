"""The runner of a stage, which finds or makes the plan for each call."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

import numpy as np

from symcl.graph.core import Array, Variable
from symcl.graph.dtypes import INTEGER_DTYPES
from symcl.graph.shapes.integers import Integer, symbols_of, unknown
from symcl.linker.array import DeviceArray, RuntimeValue
from symcl.linker.execution.compile_state import CompileState
from symcl.linker.launch.plan import Plan
from symcl.linker.planning.size_patterns import SizePattern, fitted
from symcl.linker.planning.sizes import SizeHistory
from symcl.linker.reporting import counted, progress, recompile_reason
from symcl.opt.partition import Stage
from symcl.opt.request import Request, Rows
from symcl.opt.shape_inference import required_equalities

_logger = logging.getLogger("symcl.plan")
_MAX_PLANS = 16


@dataclass
class _PlanEntry:
    """A plan, with the calls that it may serve: which scalars are passed by value, and the pattern of sizes."""

    plan: Plan
    by_value: tuple[bool, ...]
    pattern: SizePattern


class StageRunner:
    """The runner of one stage, with an LRU cache of its plans.

    `arguments` are the inputs that the function's caller gives. Their integers are symbols from the first call on.
    """

    def __init__(
        self, stage: Stage, state: CompileState, arguments: Collection[Variable], rows: Rows | None = None
    ) -> None:
        self.stage, self._state, self._rows = stage, state, rows
        self._arguments = [x for x in stage.inputs if x in arguments]
        self._scalars = [(n, x) for n, x in enumerate(stage.inputs) if x.ndim == 0]
        self._needed = [(n, x) for n, x in enumerate(stage.inputs) if x in stage.needed_on_host]
        self._free = [(n, x) for n, x in self._scalars if _is_integer(x) and x in arguments]
        self._sized = [(n, x) for n, x in self._needed if _is_integer(x) and x not in arguments]
        self._other = [(n, x) for n, x in self._needed if not _is_integer(x)]
        self.excluding = state.excluding
        self.donated: dict[int, int] = {}  # see `Request`; set before the first call
        self._history = SizeHistory()
        self._entries: list[_PlanEntry] = []  # the last one used comes first
        self._signature: object = None

    @property
    def plan(self) -> Plan | None:
        """The plan of the latest call."""
        return self._entries[0].plan if self._entries else None

    def __call__(self, values: list[RuntimeValue]) -> list[RuntimeValue]:
        return self.plan_for(values).run(values)

    def plan_for(self, values: list[RuntimeValue]) -> Plan:
        """The plan for these whole inputs, bound to their sizes."""
        return self.prepare(values, [x._shape if type(x) is DeviceArray else x.shape for x in values])

    def prepare(self, values: list[RuntimeValue], shapes: list[tuple[int, ...]]) -> Plan:
        """The plan for these inputs, bound to their sizes."""
        for position, variable in self._needed:
            values[position] = self._state.read(values[position], variable)
        by_value = tuple([type(values[n]) is not DeviceArray and not values[n].ndim for n, _ in self._scalars])
        sized = [int(values[n]) for n, _ in self._sized]
        free = [0 if type(values[n]) is DeviceArray else int(values[n]) for n, _ in self._free]
        signature = (shapes, by_value, sized, free, [np.asarray(values[n]).tobytes() for n, _ in self._other])
        if signature != self._signature:
            self._signature = None
            self._select(values, by_value, [extent for shape in shapes for extent in shape] + sized, free)
            self._signature = signature
        plan = self._entries[0].plan
        if plan.checks and not plan.has_valid_indices(values):
            self._state.unchecked[plan] = None
        return plan

    def _select(
        self, values: list[RuntimeValue], by_value: tuple[bool, ...], sizes: list[int], free: list[int]
    ) -> None:
        host_values = {variable: np.asarray(values[position]) for position, variable in self._other}
        given = sizes + free
        for entry in self._entries:
            symbols = entry.pattern.match(given) if entry.by_value == by_value else None
            if symbols is not None and entry.plan.accepts(symbols, host_values):
                self._entries.remove(entry)
                break
        else:
            start = time.perf_counter()
            passed = {variable for (_, variable), flag in zip(self._scalars, by_value, strict=True) if flag}
            pattern = self._pattern(sizes, free, passed, host_values)
            _logger.info("Compiling %s: %s", counted(len(self.stage.nodes), "node"), self._reason(pattern, given))
            with progress(f"compiling for {self._state.device}", is_long=len(self.stage.nodes) > 100):
                request = self._request(pattern, given, passed, host_values)
                plan = self._state.new_plan(self.stage, request, self.excluding, self._rows)
            seconds = time.perf_counter() - start
            _logger.info("Made a plan of %s in %.2f s", counted(len(plan.spec.launches), "kernel"), seconds)
            if self._state.on_compiled:
                self._state.on_compiled(start)
            self._state.sizes.learn(self.stage.outputs, plan.spec)
            entry, symbols = _PlanEntry(plan, by_value, pattern), pattern.match(given)
            accepted = symbols is not None and plan.accepts(symbols, host_values)
            assert accepted and symbols is not None, "a plan must accept the call that it was made for"
        self._entries = [entry, *self._entries[: _MAX_PLANS - 1]]
        entry.plan.bind(symbols, host_values)

    def _pattern(
        self, sizes: list[int], free: list[int], passed: set[Variable], host_values: dict[Variable, Array]
    ) -> SizePattern:
        """The sizes that the next plan is to serve."""
        known, given = self._state.sizes, sizes + free
        axes = [(x, axis) for x in self.stage.inputs for axis in range(x.ndim)]
        proposed = [known.size(x, axis) if extent else None for (x, axis), extent in zip(axes, sizes, strict=False)]
        proposed += [known.size(x, None) if x in passed else None for _, x in self._sized + self._free]
        declared = fitted(proposed, given, known.opaque)
        undeclared = {n: _any_integer(f"argument{n}", v) for n, v in enumerate(free) if not declared[len(sizes) + n]}
        integers = self._history.pattern(sizes, declared[: len(sizes)])
        integers += [x or undeclared[n] for n, x in enumerate(declared[len(sizes) :])]
        pattern = SizePattern(integers, len(axes))
        if len(pattern.symbols) - len(undeclared) < 2:
            return pattern
        equalities = required_equalities(self.stage, self._request(pattern, given, passed, host_values))
        return pattern.unified(equalities, frozenset().union(*map(symbols_of, undeclared.values())))

    def _reason(self, pattern: SizePattern, given: list[int]) -> str:
        if not self._entries:
            return "this is the first call"
        names = [f"axis {axis} of {x}" for x in self.stage.inputs for axis in range(x.ndim)]
        names += [str(x) for _, x in self._sized + self._free]
        return recompile_reason(names, self._entries[0].pattern.sizes, pattern.sizes, given)

    def _request(
        self, pattern: SizePattern, given: list[int], passed: set[Variable], host_values: dict[Variable, Array]
    ) -> Request:
        values, remaining = pattern.match(given), iter(pattern.sizes)
        assert values is not None
        return Request(
            [tuple(islice(remaining, x.ndim)) for x in self.stage.inputs],
            {symbol: values[symbol.name] for symbol in pattern.symbols},
            {x: integer for (_, x), integer in zip(self._sized + self._free, remaining, strict=True) if x in passed},
            {x: value.copy() for x, value in host_values.items()},  # the plan may keep them
            passed,
            self._arguments,
            self.donated,
        )


def _is_integer(variable: Variable) -> bool:
    return variable.ndim == 0 and variable.dtype in INTEGER_DTYPES


def _any_integer(name: str, value: int) -> Integer:
    """A symbol for all integers of the value's sign."""
    return unknown(name, 0, 2**64) if value >= 0 else unknown(name, -(2**63), -1)

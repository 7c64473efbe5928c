"""Reducers: the monoids of reductions. A state is a tuple of values, so one pass can track several things."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from symcl.graph.dtypes import DTYPES, is_float
from symcl.graph.shapes.integers import Integer
from symcl.opt.ir.values import Call, Value, call, index_value, literal

ReducerState: TypeAlias = tuple[Value, ...]


@dataclass(frozen=True)
class Reducer:
    """A commutative monoid, up to rounding: `combine`, with `start` as its identity."""

    dtype: str

    @property
    def counters(self) -> int:
        """How many leading parts of the state depend only on the number of values, so that lanes can share them."""
        return 0

    @property
    def drifts(self) -> bool:
        """Whether its rounding errors grow with the number of values that it takes in sequence, as a sum's do."""
        return is_float(self.dtype)

    def start(self) -> ReducerState:
        """The state before any value."""
        raise NotImplementedError

    def lift(self, value: Value, position: Integer) -> ReducerState:
        """The state of one value, found at a row-major position."""
        return (value,)

    def combine(self, first: ReducerState, second: ReducerState) -> ReducerState:
        """The state of two sets of values together."""
        raise NotImplementedError

    def combine_all(self, states: Sequence[ReducerState]) -> ReducerState:
        """The state of several sets together, of which the first is about as large as any."""
        half = len(states) // 2
        return self.combine(self.combine_all(states[:half]), self.combine_all(states[half:])) if half else states[0]

    def update(self, state: ReducerState, value: Value, position: Integer) -> ReducerState:
        """The state after one more value."""
        return self.combine(state, self.lift(value, position))

    def finish(self, state: ReducerState) -> tuple[Value, ...]:
        """The results."""
        return state


def _limit(dtype: str, lowest: bool) -> Value:
    if is_float(dtype):
        return literal(-np.inf if lowest else np.inf, dtype)
    return literal(DTYPES[dtype].min if lowest else DTYPES[dtype].max, dtype)


@dataclass(frozen=True)
class Fold(Reducer):
    """A plain fold with "add", "mul", "maximum" or "minimum"."""

    function: str

    @property
    def drifts(self) -> bool:
        return super().drifts and self.function == "add"

    def start(self) -> ReducerState:
        if self.function in ("add", "mul"):
            return (literal(self.function == "mul", self.dtype),)
        return (_limit(self.dtype, self.function == "maximum"),)

    def combine(self, first: ReducerState, second: ReducerState) -> ReducerState:
        return (call(self.function, *first, *second),)

    def update(self, state: ReducerState, value: Value, position: Integer) -> ReducerState:
        if self.function == "add" and is_float(self.dtype) and isinstance(value, Call) and value.function.name == "mul":
            return (call("fma", *value.operands, *state),)
        return super().update(state, value, position)


@dataclass(frozen=True)
class PairSum(Reducer):
    """A compensated sum, with its rounding errors kept beside it by Knuth's TwoSum: about twice the precision."""

    def start(self) -> ReducerState:
        return (literal(0, self.dtype),) * 2

    def lift(self, value: Value, position: Integer) -> ReducerState:
        return value, literal(0, self.dtype)

    def update(self, state: ReducerState, value: Value, position: Integer) -> ReducerState:
        rounded = call("add", state[0], value)
        arrived = call("sub", rounded, state[0])
        lost = call("add", call("sub", state[0], call("sub", rounded, arrived)), call("sub", value, arrived))
        return rounded, call("add", state[1], lost)

    def combine(self, first: ReducerState, second: ReducerState) -> ReducerState:
        return self.update((first[0], call("add", first[1], second[1])), second[0], 0)

    def finish(self, state: ReducerState) -> tuple[Value, ...]:
        # An infinite sum makes the error NaN.
        return (call("switch", call("isnan", state[1]), state[0], call("add", *state)),)


@dataclass(frozen=True)
class DoubleWordSum(PairSum):
    """A compensated sum whose errors rejoin it at each term. They then stay small, so it needs no blocks."""

    def update(self, state: ReducerState, value: Value, position: Integer) -> ReducerState:
        rounded, error = super().update(state, value, position)
        error = call("switch", call("isnan", error), 0, error)
        total = call("add", rounded, error)
        return total, call("sub", error, call("sub", total, rounded))


@dataclass(frozen=True)
class Extremum(Reducer):
    """An argmax or argmin: the position of the first largest or smallest value. NaN beats all."""

    largest: bool
    position_dtype: str

    @property
    def drifts(self) -> bool:
        return False

    def start(self) -> ReducerState:
        return _limit(self.dtype, self.largest), _limit(self.position_dtype, False)

    def lift(self, value: Value, position: Integer) -> ReducerState:
        return value, index_value(position, self.position_dtype)

    def combine(self, first: ReducerState, second: ReducerState) -> ReducerState:
        (old, old_position), (new, new_position) = first, second
        better, tied = call("gt" if self.largest else "lt", new, old), call("eq", new, old)
        if is_float(self.dtype):
            better = call("or", better, call("and", call("isnan", new), call("eq", old, old)))
            tied = call("or", tied, call("and", call("isnan", new), call("isnan", old)))
        wins = call("or", better, call("and", tied, call("lt", new_position, old_position)))
        return call("switch", wins, new, old), call("switch", wins, new_position, old_position)

    def finish(self, state: ReducerState) -> tuple[Value, ...]:
        return (state[1],)


@dataclass(frozen=True)
class MeanAndVariance(Reducer):
    """Welford's update and Chan's merge. The state is the count, the mean and the sum of squared deviations."""

    @property
    def counters(self) -> int:
        return 1

    def start(self) -> ReducerState:
        return (literal(0, self.dtype),) * 3

    def lift(self, value: Value, position: Integer) -> ReducerState:
        return literal(1, self.dtype), value, call("sub", value, value)  # NaN unless the value is finite

    def update(self, state: ReducerState, value: Value, position: Integer) -> ReducerState:
        count, step = call("add", state[0], 1), call("sub", value, state[1])
        share = call("inv", count)
        move = call("mul", step, share)
        # Newton's correction makes the quotient exact wherever it can be, so a value equal to the mean deviates by 0.
        mean = call("add", state[1], call("fma", call("fma", call("neg", move), count, step), share, move))
        return count, mean, call("fma", step, call("sub", value, mean), state[2])

    def combine(self, first: ReducerState, second: ReducerState) -> ReducerState:
        count, step = call("add", first[0], second[0]), call("sub", second[1], first[1])
        move = call("mul", step, call("true_div", second[0], call("maximum", count, 1)))
        spread = call("fma", call("mul", step, first[0]), move, call("add", first[2], second[2]))
        return count, call("add", first[1], move), spread

    def combine_all(self, states: Sequence[ReducerState]) -> ReducerState:
        """Sums about the first mean take one division in all. At most `len(states)` times the spread cancels."""
        (count, centre, spread), *others = states
        total: Value = literal(0, self.dtype)
        for own_count, mean, own_spread in others:
            step = call("sub", mean, centre)
            weighted = call("mul", step, own_count)
            count, total = call("add", count, own_count), call("add", total, weighted)
            spread = call("add", spread, call("fma", weighted, step, own_spread))
        move = call("true_div", total, call("maximum", count, 1))
        return count, call("add", centre, move), call("fma", call("neg", move), total, spread)

    def finish(self, state: ReducerState) -> tuple[Value, ...]:
        count, mean, spread = state
        # After an infinity the running mean is infinite or NaN, depending on the order of the elements.
        variance = call("true_div", spread, count)
        return call("switch", call("isnan", variance), variance, mean), variance

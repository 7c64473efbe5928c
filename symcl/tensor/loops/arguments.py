"""The forms in which `scan` takes its arguments and a step function gives its results, and their parsers."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from numbers import Integral
from typing import Any, TypeAlias, TypeGuard

from symcl.graph.constants import as_size, constant_size
from symcl.graph.core import SharedVariable, Variable
from symcl.graph.dtypes import INTEGER_DTYPES
from symcl.graph.ops.control import check_steps
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.slicing import take_slices
from symcl.graph.ops.views import Extent, extents
from symcl.tensor.conversion import as_tensor_variable, checked
from symcl.tensor.typing import IntLike, TensorLike

UpdatesLike: TypeAlias = Mapping[Any, TensorLike] | Iterable[tuple[SharedVariable, TensorLike]]

# `sequences` or `outputs_info`: one entry or a list. An entry is an array, a dict that adds its taps, or None.
_Entry: TypeAlias = TensorLike | Mapping[str, Any] | None
ScanInputs: TypeAlias = _Entry | Sequence[_Entry]


class OrderedUpdates(OrderedDict[SharedVariable, TensorLike]):
    """New values for shared variables, in order. Two of these can be joined with `+`."""

    def __init__(self, updates: UpdatesLike = ()) -> None:
        super().__init__()
        self.update(updates)

    def __setitem__(self, key: SharedVariable, value: TensorLike) -> None:
        if not isinstance(key, SharedVariable):
            raise TypeError(f"Only shared variables can be updated, but got {key!r}. Make it with symcl.shared.")
        super().__setitem__(key, value)

    def update(self, other: UpdatesLike | None = None) -> None:  # type: ignore[override]
        """Add the updates from a mapping or from pairs. A second, different value for a variable is an error."""
        added: dict[SharedVariable, TensorLike] = {}
        for key, value in other.items() if isinstance(other, Mapping) else other or ():
            if added.setdefault(key, self.get(key, value)) is not value:
                raise KeyError(f"{key} has two different updates. Combine them into one expression.")
        for key, value in added.items():
            self[key] = value

    def __add__(self, other: UpdatesLike) -> "OrderedUpdates":
        joined = OrderedUpdates(self)
        joined.update(other)
        return joined

    def __radd__(self, other: UpdatesLike) -> "OrderedUpdates":
        return OrderedUpdates(other) + self


class until:
    """A loop's stopping condition, which a step function returns last.

    The loop ends after the first step in which `condition` is not zero.
    """

    def __init__(self, condition: TensorLike) -> None:
        self.condition: Variable = as_tensor_variable(condition)
        if self.condition.ndim:
            raise TypeError(f"until needs a scalar, but got a {self.condition.type}. Reduce it with .all() or .any().")


# A step function by what it returns, which decides whether a loop gives one variable or a list. The types leave out
# that a list of one output gives a variable too; `return_list` avoids that.
_Several: TypeAlias = list[Variable] | tuple[Variable, Variable, *tuple[Variable, ...]]
_Updates: TypeAlias = Mapping[Any, TensorLike] | list[tuple[Any, Any]]
StepFunction: TypeAlias = Callable[..., object]
OneOutputStep: TypeAlias = Callable[
    ..., Variable | tuple[Variable, _Updates | until] | tuple[Variable, _Updates, until]
]
SeveralOutputsStep: TypeAlias = Callable[
    ..., _Several | tuple[_Several, _Updates | until] | tuple[_Several, _Updates, until]
]


def as_list(value: object) -> list[Any]:
    """None as no items, a list or tuple as its items, and anything else as one item."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _taps(entry: _Entry, key: str, default: int) -> tuple[TensorLike | None, list[int]]:
    """The array and the taps of a bare array or of a dict."""
    if not isinstance(entry, Mapping):
        return entry, [default]
    if unknown := set(entry) - {key, "taps"}:
        raise ValueError(f"scan expected a dict with the keys {key!r} and 'taps', but got {sorted(map(str, unknown))}.")
    taps = entry.get("taps")
    taps = [default] if taps is None else list(taps) if isinstance(taps, Iterable) else [taps]
    if not taps or not all(isinstance(tap, Integral) for tap in taps):
        raise TypeError(f"taps must be a list of one or more Python integers, but got {taps}.")
    if entry.get(key) is None and entry.get("taps") is not None:
        raise ValueError(f"scan got the taps {taps} without an array to take them from. Add the key {key!r}.")
    return entry.get(key), [int(tap) for tap in taps]


def read_sequences(sequences: ScanInputs, go_backwards: bool) -> list[Variable]:
    """For each tap of each sequence, an array whose row `i` belongs to step `i`."""
    found = []
    for position, entry in enumerate(as_list(sequences)):
        value, taps = _taps(entry, "input", 0)
        sequence = None if value is None else as_tensor_variable(value)
        if sequence is None or not sequence.ndim:
            came = None if sequence is None else f"a {sequence.type}"
            raise TypeError(
                f"Sequence {position} of scan must have at least one axis, but is {came}. "
                "Pass values that are the same at each step as non_sequences."
            )
        for tap in taps:
            rows = take_slices(sequence, [slice(tap - min(0, *taps) or None, tap - max(0, *taps) or None)])
            found.append(take_slices(rows, [slice(None, None, -1)]) if go_backwards else rows)
    return found


def read_steps(n_steps: IntLike | None, sequences: list[Variable]) -> Variable:
    """The number of steps, as an int64 scalar."""
    if n_steps is None:
        if not sequences:
            raise ValueError("scan cannot tell how many steps to run. Pass sequences or n_steps.")
        return reduce(partial(elementwise, "minimum"), (extents(sequence)[0] for sequence in sequences))
    steps = as_size(int(n_steps)) if isinstance(n_steps, Integral) else as_tensor_variable(n_steps)
    if steps.ndim or steps.dtype not in INTEGER_DTYPES:
        raise TypeError(f"n_steps must be an integer scalar, but got a {steps.type}. Cast it with T.cast(n, 'int64').")
    check_steps(constant_size(steps) or 0, [])
    steps = cast(steps, "int64")
    # Rewrites may take a sequence out of the loop, so the count itself carries the check.
    for sequence in sequences:
        message = (
            "n_steps must lie between 0 and the number of rows of each sequence. Leave it out to stop at the end of "
            "the shortest one, and pass go_backwards=True to run in reverse."
        )
        fitting = checked(sequence, message, steps >= 0, steps <= extents(sequence)[0])
        steps = Extent(0)(take_slices(fitting, [slice(steps)]))
    return steps


@dataclass
class RecurrentOutput:
    """An output that later steps read. `past[i]` is its value `i + 1` steps before the first."""

    past: list[Variable]
    taps: list[int]


def read_outputs_info(outputs_info: ScanInputs) -> list[RecurrentOutput | None]:
    """One entry for each output: None unless it is fed back."""
    found: list[RecurrentOutput | None] = []
    for position, entry in enumerate(as_list(outputs_info)):
        value, taps = _taps(entry, "initial", -1)
        if value is None:
            found.append(None)
            continue
        initial, depth = as_tensor_variable(value), -min(taps)
        if max(taps) >= 0:
            raise ValueError(f"The taps of output {position} must be negative, as it has no future yet: got {taps}.")
        if taps != [-1] and not initial.ndim:
            raise ValueError(f"With the taps {taps}, the initial value of output {position} needs {depth} rows.")
        found.append(RecurrentOutput([initial] if taps == [-1] else [initial[i] for i in reversed(range(depth))], taps))
    return found


@dataclass
class StepResults:
    """The results of a step function, sorted by kind."""

    outputs: list[Variable] = field(default_factory=list)
    updates: OrderedUpdates = field(default_factory=OrderedUpdates)
    condition: Variable | None = None


def _is_updates(value: object) -> TypeGuard[UpdatesLike]:
    if isinstance(value, list | tuple) and value:
        return all(isinstance(p, list | tuple) and len(p) == 2 and isinstance(p[0], SharedVariable) for p in value)
    return isinstance(value, Mapping)


def read_results(returned: Any) -> StepResults:
    """Sort a step function's return value into outputs, updates and a stopping condition."""
    results, pending = StepResults(), [returned]
    while pending:
        item = pending.pop()
        if results.condition is not None:
            raise ValueError("until(...) must be the last thing that a step function returns.")
        if item is None:
            raise ValueError("The step function returned None. Return variables, a dict of updates, or both.")
        if isinstance(item, until):
            results.condition = item.condition
        elif _is_updates(item):
            results.updates.update(item)
        elif isinstance(item, list | tuple):
            pending.extend(reversed(item))
        else:
            results.outputs.append(as_tensor_variable(item))
    return results

"""Checks a call's values before it is recorded, so that an error is raised at its own line and changes nothing.

A check is settled in the cheapest way that works: by the bounds of the operands, by the host's copies of them, by
reading them from the device, or by running it there. Only the last two wait.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

import symcl.tensor as T
from symcl.graph.analysis.needs import value_ancestors
from symcl.graph.core import Apply, Array
from symcl.graph.dtypes import is_float
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.indexing import Gather, Scatter
from symcl.graph.ops.views import Extent
from symcl.graph.rewriting.divisions import check_divisions
from symcl.graph.source_info import CALL_ERRORS
from symcl.graph.traversal import replace, toposort
from symcl.torch._bounds import TRUE
from symcl.torch._known import Formula, Graph, Known
from symcl.torch._layouts import DTYPES, Symbolic, expanded
from symcl.torch._queues import Queue
from symcl.torch._tape import AllChecks, Buffer, Cell, Check, Step, Tape, placeholder

Lowering = Callable[[list[Symbolic], list[Check]], list[Symbolic]]


class IndexOutOfRangeError(IndexError, RuntimeError):
    """For operators whose CPU kernels raise either error, depending on the axis, the dtype and the strides."""


# What the operators whose names begin so raise for an index out of range. The others raise IndexError.
_INDEX_ERRORS: dict[str, type[Exception]] = {
    **dict.fromkeys(("aten.gather", "aten.scatter", "aten._embedding_bag"), RuntimeError),
    **dict.fromkeys(("aten.index_add", "aten.index_select"), IndexOutOfRangeError),
}


def _checks_of(node: Apply, name: str) -> list[Check]:
    """What symcl itself requires of a node's operands."""
    op = node.op
    if isinstance(op, Assert):
        return [Check(node.inputs[1], type(op.failure()), op.message)]
    if not isinstance(op, Gather | Scatter):
        return []
    message = f"An index given to {name} is out of range: " + "the axis has {} elements, but indices run from {} to {}."
    extents = [Extent(axis)(node.inputs[0]) for axis in op.axes]
    indices = [T.cast(index, "int64") for index in op.indices(node)]
    return [
        Check(T.ge(index, -extent) & T.lt(index, extent), IndexError, message, (extent, T.min(index), T.max(index)))
        for extent, index in zip(extents, indices)
    ]


class _IndexCheck(Check):
    """A check of an index, whatever error it raises."""


def _of_operator(name: str, floats: set[Symbolic], inputs: set[Symbolic], checks: list[Check]) -> Iterator[Check]:
    """The checks that an operator needs, with the errors that the CPU raises."""
    for check in checks:
        if check.error is not IndexError and not isinstance(check, _IndexCheck):
            yield check
        # No operator takes floats as indices. So it has made such an index itself, and keeps it in range.
        elif floats.isdisjoint(value_ancestors([check.holds], inputs)):
            errors = (error for start, error in _INDEX_ERRORS.items() if name.startswith(start))
            yield _IndexCheck(*check._replace(error=next(errors, check.error)))


def lower_with_checks(
    lower: Lowering, name: str, is_operator: bool, inputs: list[Symbolic], checks: list[Check]
) -> Any:
    """A step's results. Where all checks are wanted, those that its symcl operations would make are added."""
    first, results = len(checks), lower(inputs, checks)
    if isinstance(checks, AllChecks):
        given = {x for x in inputs if x is not None}
        for node in toposort([x for x in results if x is not None], given):
            if node not in checks.visited:
                checks.visited.add(node)
                checks += _checks_of(node, name)
        if is_operator:
            checks[first:] = _of_operator(name, {x for x in given if is_float(x.dtype)}, given, checks[first:])
    return results


def _division_checks(results: list[Symbolic], visited: set[Apply]) -> list[Check]:
    added = [node for node in toposort(check_divisions(results)) if node not in visited]
    by_zero = [node for node in added if isinstance(node.op, Assert) and node.op.error == "ZeroDivisionError"]
    return [Check(node.inputs[1], RuntimeError, "ZeroDivisionError") for node in by_zero]


def _type_of(cell: Cell) -> tuple[str, tuple[int, ...]]:
    if isinstance(cell, Buffer):
        return DTYPES[cell.layout.dtype], cell.layout.shape
    return cell.array.dtype.name, cell.array.shape


def _known(queue: Queue, cell: Cell) -> Known | None:
    if cell in queue.tape.written:
        return queue.tape.known.get(cell)
    if cell.array is None:
        dtype, shape = _type_of(cell)
        return Known(dtype, np.broadcast_to(np.zeros((), dtype), shape))
    if not isinstance(cell, Buffer):
        return Known(cell.array.dtype.name, cell.array)
    if (known := queue.known.get(cell.array)) is None:
        known = queue.known[cell.array] = Known(cell.array.dtype.name).held_in(cell.array)
    return known


def _operands(queue: Queue, formula: Formula, reads: Sequence[Cell]) -> list[Known | None]:
    return [_known(queue, reads[n]) for n in formula.positions]


def _on_host(queue: Queue, formula: Formula, reads: Sequence[Cell]) -> Array | None:
    """A formula's value, unless that is work for the device."""
    if not formula.runs_on_host:
        return None
    known = Known(formula.output.dtype, None, formula, _operands(queue, formula, reads))
    for may_wait in (False, True):
        if (values := known.values(may_wait)) is not None:
            return values
    if queue.tape.written.isdisjoint(reads[n] for n in formula.positions):
        return None
    queue.flush()
    return _on_host(queue, formula, reads)


class Analysis:
    """The checks that a step needs at each call, and the formulas of its integer results."""

    def __init__(self, step: Step, reads: Sequence[Cell]) -> None:
        self._types = list(map(_type_of, reads))
        self._inputs, checks = [placeholder(*pair) for pair in self._types], AllChecks()
        results = step.lower(list(self._inputs), checks)
        checks += _division_checks([x for x in results if x is not None], checks.visited)
        integers = {n: x for n, x in enumerate(results) if x is not None and not is_float(x.dtype)}
        checks[:] = [check._replace(holds=T.cast(T.as_tensor_variable(check.holds), "bool")) for check in checks]
        graph = self._graph([*integers.values(), *(check.holds for check in checks)])
        formulas = {n: Formula(graph, x) for n, x in integers.items()}
        # Following a counter, such as each batch norm has, would cost every step time and settle no check.
        counters = [
            n
            for n, read in enumerate(step.written)
            if n in formulas and not results[n].ndim and read in formulas[n].positions
        ]
        self._results = [(n, f.output.dtype, f) for n, f in formulas.items() if n not in counters]
        self.changed = [read for n, read in enumerate(step.written) if n in formulas]  # the integers among its reads
        pairs = [(check, Formula(graph, check.holds)) for check in checks]
        self._checks = [(check, formula) for check, formula in pairs if not _always_holds(formula)]
        self._device_step = cache(self._new_device_step)

    def __bool__(self) -> bool:
        return bool(self._checks or self._results or self.changed)

    def _graph(self, outputs: list[Symbolic]) -> Graph:
        return Graph(self._inputs, [shape for _, shape in self._types], outputs)

    def check(self, queue: Queue, reads: Sequence[Cell]) -> None:
        """Raise the error of a check that fails for these operands."""
        unsettled = []
        for check, formula in self._checks:
            if formula.bounds(_operands(queue, formula, reads)) != TRUE:
                if (holds := _on_host(queue, formula, reads)) is None:
                    unsettled.append(check)
                elif not holds.all():
                    raise self._error(queue, check, reads)
        if unsettled:
            self._check_on_device(queue, unsettled, reads)

    def _check_on_device(self, queue: Queue, checks: list[Check], reads: Sequence[Cell]) -> None:
        try:
            verdicts = self._on_device(queue, tuple(check.holds for check in checks), reads)
        except CALL_ERRORS:  # a later condition may use the very index that an earlier one refuses
            for check in checks[:-1]:
                self._check_on_device(queue, [check], reads)
            raise
        for check, holds in zip(checks, verdicts):
            if not holds:
                raise self._error(queue, check, reads)

    def _error(self, queue: Queue, check: Check, reads: Sequence[Cell]) -> Exception:
        if not check.details:
            return check.error(check.message)
        graph = self._graph(list(check.details))
        values = [_on_host(queue, Formula(graph, x), reads) for x in check.details]
        if any(value is None for value in values):
            values = self._on_device(queue, tuple(check.details), reads)
        return check.error(check.message.format(*values))

    def _new_device_step(self, outputs: tuple[Symbolic, ...]) -> tuple[Step, set[int]]:
        """A step for some conditions or scalars, and which of its inputs' values it needs."""
        scalars = [T.all(x) if x.ndim else x for x in outputs]

        def lower(inputs: list[Symbolic], checks: list[Check]) -> list[Symbolic]:
            zeros = (expanded(T.constant(np.zeros((), dtype)), shape) for dtype, shape in self._types)
            return replace(scalars, {x: zero if y is None else y for x, y, zero in zip(self._inputs, inputs, zeros)})

        used = set(value_ancestors(scalars))
        step = Step(lower, [], [None] * len(outputs), len(self._inputs))  # type: ignore[list-item]
        return step, {n for n, x in enumerate(self._inputs) if x in used}

    def _on_device(self, queue: Queue, outputs: tuple[Symbolic, ...], reads: Sequence[Cell]) -> list[Any]:
        step, positions = self._device_step(outputs)
        if not queue.tape.written.isdisjoint(reads[n] for n in positions):
            queue.flush()
        tape, results = Tape({}), [Cell(None) for _ in outputs]
        tape.add(step, [Cell(cell.array if n in positions else None) for n, cell in enumerate(reads)], results)
        return [array.get() for array in queue.run(tape, tuple(tape.numbers(results)))[0]]

    def results(self, queue: Queue, reads: Sequence[Cell]) -> list[tuple[int, Known]]:
        """What will be known of each integer result, with its position."""
        return [(n, Known(dtype, None, f, _operands(queue, f, reads))) for n, dtype, f in self._results]


def _always_holds(formula: Formula) -> bool:
    if formula.bounds([None] * len(formula.positions)) == TRUE:
        return True
    return not formula.positions and formula.runs_on_host and bool(formula.values([]).all())


def check_call(queue: Queue, step: Step, reads: Sequence[Cell]) -> None:
    """Raise the error, if any, that a step would meet. This may run the tape."""
    if step.analysis is None:
        step.analysis = Analysis(step, reads)
        step.is_plain = not step.analysis
    step.analysis.check(queue, reads)


def add_checked(queue: Queue, step: Step, reads: Sequence[Any], created: Sequence[Buffer]) -> None:
    """Record a step that `check_call` has passed, with what the host knows of its results."""
    results, tape = step.analysis.results(queue, reads), queue.tape
    for position in step.analysis.changed:
        tape.known.pop(reads[position], None)  # first, so that Ctrl-C cannot leave what was known of the old value
    tape.add(step, reads, created)
    if results:
        targets = [*map(reads.__getitem__, step.written), *created]
        for n, known in results:
            tape.known[targets[n]] = known

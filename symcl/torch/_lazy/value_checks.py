"""Value checks, made before a call is recorded, so that an error is raised at its own line and changes nothing.

A check is settled in the cheapest way that works: by the bounds of the operands, by the host's copies of them, by
reading them from the device, or by running it there. Only the last two wait.
"""

import operator
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial, reduce
from typing import NamedTuple

import numpy as np

import symcl.tensor as T
from symcl.graph.analysis.dependencies import value_ancestors
from symcl.graph.core import Apply, Array
from symcl.graph.dtypes import is_float
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.indexing import Gather, Scatter
from symcl.graph.ops.views import Extent
from symcl.graph.rewriting.divisions import check_divisions
from symcl.graph.source_info import CALL_ERRORS
from symcl.graph.traversal import replace, toposort
from symcl.linker.array import DeviceArray
from symcl.tensor import TensorVariable
from symcl.torch._aten.dtypes import SYMCL_DTYPES
from symcl.torch._lazy.device_state import DeviceState
from symcl.torch._lazy.lazy_trace import (
    AllValueChecks,
    LazyBuffer,
    LazyTrace,
    TracedOp,
    TraceSlot,
)
from symcl.torch._lazy.templates import CheckSummary, OpBuilder, OpLowering, Parameters, SlotValues
from symcl.torch._lowerings.registry import ValueCheck
from symcl.torch._lowerings.views import expanded, placeholder
from symcl.torch._values.bounds import TRUE
from symcl.torch._values.shadows import DeferredFormula, IntegerFormula, ShadowValue, ShapedGraph


class IndexOutOfRangeError(IndexError, RuntimeError):
    """The error of operators whose CPU kernels raise either error, depending on the axis, the dtype and the strides."""


# What the operators whose names begin so raise for an index out of range. The others raise IndexError.
_INDEX_ERRORS: dict[str, type[Exception]] = {
    **dict.fromkeys(("aten.gather", "aten.scatter", "aten._embedding_bag"), RuntimeError),
    **dict.fromkeys(("aten.index_add", "aten.index_select"), IndexOutOfRangeError),
}


def _checks_of(node: Apply, name: str) -> list[ValueCheck]:
    """What symcl itself requires of a node's operands."""
    op = node.op
    if isinstance(op, Assert):
        return [ValueCheck(node.inputs[1], type(op.failure()), op.message)]
    if not isinstance(op, Gather | Scatter):
        return []
    message = f"An index given to {name} is out of range: " + "the axis has {} elements, but indices run from {} to {}."
    extents = [Extent(axis)(node.inputs[0]) for axis in op.axes]
    indices = [T.cast(index, "int64") for index in op.indices(node)]
    return [
        ValueCheck(
            T.ge(index, -extent) & T.lt(index, extent), IndexError, message, (extent, T.min(index), T.max(index))
        )
        for extent, index in zip(extents, indices)
    ]


class _OperandRangeCheck(ValueCheck):
    """A check of an index, whatever error it raises."""


def _of_operator(
    name: str, floats: set[TensorVariable], inputs: set[TensorVariable], checks: list[ValueCheck]
) -> Iterator[ValueCheck]:
    """The checks that an operator needs, with the errors that the CPU raises."""
    for check in checks:
        if check.error is not IndexError and not isinstance(check, _OperandRangeCheck):
            yield check
        # No operator takes floats as indices. So it has made such an index itself, and keeps it in range.
        elif floats.isdisjoint(value_ancestors([check.holds], inputs)):
            errors = (error for start, error in _INDEX_ERRORS.items() if name.startswith(start))
            yield _OperandRangeCheck(*check._replace(error=next(errors, check.error)))


def build_with_checks(build: OpBuilder, name: str, is_operator: bool, parameters: Parameters) -> OpLowering:
    """An operation's lowering, which can list all its checks."""
    return partial(_lower_with_checks, build(parameters), name, parameters.fixed(is_operator))


def _lower_with_checks(
    lower: OpLowering, name: str, is_operator: bool, inputs: SlotValues, checks: list[ValueCheck]
) -> SlotValues:
    """An operation's results. Where all checks are wanted, those that its symcl operations would make are added."""
    first, results = len(checks), lower(inputs, checks)
    if isinstance(checks, AllValueChecks):
        given = {x for x in inputs if x is not None}
        for node in toposort([x for x in results if x is not None], given):
            if node not in checks.visited:
                checks.visited.add(node)
                checks += _checks_of(node, name)
        if is_operator:
            checks[first:] = _of_operator(name, {x for x in given if is_float(x.dtype)}, given, checks[first:])
    return results


def _division_checks(results: list[TensorVariable], visited: set[Apply]) -> list[ValueCheck]:
    added = [node for node in toposort(check_divisions(results)) if node not in visited]
    by_zero = [node for node in added if isinstance(node.op, Assert) and node.op.error == "ZeroDivisionError"]
    return [ValueCheck(node.inputs[1], RuntimeError, "ZeroDivisionError") for node in by_zero]


def _type_of(slot: TraceSlot) -> tuple[str, tuple[int, ...]]:
    if isinstance(slot, LazyBuffer):
        return SYMCL_DTYPES[slot.layout.dtype], slot.layout.shape
    assert slot.array is not None
    return slot.array.dtype.name, slot.array.shape


def _shadow(state: DeviceState, slot: TraceSlot) -> ShadowValue | None:
    if slot in state.trace.written:
        return state.trace.shadows.get(slot)
    if slot.array is None:
        dtype, shape = _type_of(slot)
        return ShadowValue(dtype, np.broadcast_to(np.zeros((), dtype), shape))
    if not isinstance(slot.array, DeviceArray):
        return ShadowValue(slot.array.dtype.name, slot.array)
    if (shadow := state.shadows.get(slot.array)) is None:
        shadow = state.shadows[slot.array] = ShadowValue(slot.array.dtype.name).held_in(slot.array)
    return shadow


def _operands(
    state: DeviceState, formula: IntegerFormula | DeferredFormula, reads: Sequence[TraceSlot]
) -> list[ShadowValue | None]:
    return [_shadow(state, reads[n]) for n in formula.positions]


def _on_host(state: DeviceState, formula: IntegerFormula, reads: Sequence[TraceSlot]) -> Array | None:
    """A formula's value, unless that is work for the device."""
    if not formula.runs_on_host:
        return None
    known = DeferredFormula(lambda: formula, formula.positions)
    shadow = ShadowValue(formula.output.dtype, None, known, _operands(state, formula, reads))
    for may_wait in (False, True):
        if (values := shadow.values(may_wait)) is not None:
            return values
    if state.trace.written.isdisjoint(reads[n] for n in formula.positions):
        return None
    state.flush()
    return _on_host(state, formula, reads)


def _all_checks(lower: OpLowering, inputs: SlotValues) -> tuple[SlotValues, list[ValueCheck], list[ValueCheck]]:
    """An operation's results, as far as checks need them, all its checks, and those of them that are of divisors."""
    checks = AllValueChecks()
    results = lower(inputs, checks)
    checks += (divisions := _division_checks([x for x in results if x is not None], checks.visited))
    return results, [x._replace(holds=T.cast(T.as_tensor_variable(x.holds), "bool")) for x in checks], divisions


def _completed(inputs: SlotValues, types: Sequence[tuple[str, tuple[int, ...]]]) -> list[TensorVariable]:
    pairs = zip(inputs, types, strict=True)
    return [expanded(T.constant(np.zeros((), dtype)), shape) if x is None else x for x, (dtype, shape) in pairs]


class _Lowered(NamedTuple):
    """An operation's checks and integer results, as expressions of its inputs."""

    inputs: list[TensorVariable]
    checks: list[ValueCheck]
    divisions: list[ValueCheck]  # those of the checks
    integers: dict[int, TensorVariable]
    graph: ShapedGraph


class CheckAnalysis:
    """The checks that an operation needs at each call, and the formulas of its integer results.

    The first operation of a template is lowered to find them. Its summary spares most others that work.
    """

    def __init__(self, op: TracedOp, reads: Sequence[TraceSlot]) -> None:
        self._form, self._types = op.form, list(map(_type_of, reads))
        self._is_first = op.form.template.checks is None
        self.summary = op.form.template.checks = op.form.template.checks or self._summarise(op)
        self._results = [
            (n, dtype, DeferredFormula(partial(self._formula, n), positions))
            for n, (dtype, positions) in self.summary.integers.items()
            if n not in self.summary.counters
        ]
        self.changed = [read for n, read in enumerate(op.written) if n in self.summary.integers]  # integers it writes
        self._device_ops: dict[tuple[TensorVariable, ...], tuple[TracedOp, set[int]]] = {}

    @cached_property
    def _lowered(self) -> _Lowered:
        inputs = [placeholder(*pair) for pair in self._types]
        results, checks, divisions = _all_checks(self._form.lower, list(inputs))
        integers = {n: x for n, x in enumerate(results) if x is not None and not is_float(x.dtype)}
        graph = self._graph(inputs, [*integers.values(), *(check.holds for check in checks)])
        return _Lowered(inputs, checks, divisions, integers, graph)

    def _summarise(self, op: TracedOp) -> CheckSummary:
        inputs, checks, divisions, results, _ = self._lowered
        integers = {n: (x.dtype, self._formula(n).positions) for n, x in results.items()}
        # Following a counter, such as each batch norm has, would cost every training step time and settle no check.
        counters = [
            n for n, read in enumerate(op.written) if n in results and not results[n].ndim and read in integers[n][1]
        ]
        used = set(value_ancestors([*results.values(), *(x for c in checks for x in (c.holds, *c.details))]))
        uses_floats = any(is_float(x.dtype) for x in used.intersection(inputs))
        reads = [n for n, x in enumerate(inputs) if uses_floats or not is_float(x.dtype)]
        return CheckSummary(bool(checks), bool(divisions), integers, counters, reads)

    def _formula(self, result: int) -> IntegerFormula:
        return IntegerFormula(self._lowered.graph, self._lowered.integers[result])

    @cached_property
    def _checks(self) -> list[tuple[ValueCheck, IntegerFormula]]:
        if not self.summary.has_checks:
            return []
        pairs = [(check, IntegerFormula(self._lowered.graph, check.holds)) for check in self._lowered.checks]
        return [(check, formula) for check, formula in pairs if not _always_holds(formula)]

    @property
    def is_empty(self) -> bool:
        """Whether a call needs neither checks nor shadows."""
        return not (self._checks or self._results or self.changed)

    def forget_graph(self) -> None:
        """Free the lowered graph, since each size that an operator has seen keeps an analysis."""
        vars(self).pop("_lowered", None)

    def _graph(self, inputs: list[TensorVariable], outputs: list[TensorVariable]) -> ShapedGraph:
        return ShapedGraph(inputs, [shape for _, shape in self._types], outputs)

    def completed(self, inputs: SlotValues) -> list[TensorVariable]:
        """The operation's inputs, with zeros for those that are missing."""
        return _completed(inputs, self._types)

    def check(self, state: DeviceState, reads: Sequence[TraceSlot]) -> None:
        """Raise the error of a check that fails for these operands."""
        unsettled = []
        for check, formula in self._checks:
            if formula.bounds(_operands(state, formula, reads)) != TRUE:
                if (holds := _on_host(state, formula, reads)) is None:
                    unsettled.append(check)
                elif not holds.all():
                    raise self._error(state, check, reads)
        if unsettled and (self._is_first or not self._all_hold(state, reads)):
            self._check_on_device(state, unsettled, reads)

    @cached_property
    def _verdict_op(self) -> TracedOp:
        """An operation for whether all the checks hold. Unlike one for some of them, it can serve many sizes."""
        form, types = self._form, self._types

        def build(parameters: Parameters) -> OpLowering:
            parameters.fixed("verdict")
            shapes = [(parameters.fixed(dtype), parameters.shape(shape)) for dtype, shape in types]
            return partial(_lower_verdict, parameters.form(form), shapes)

        return TracedOp(build, [], 1, len(types))

    def _all_hold(self, state: DeviceState, reads: Sequence[TraceSlot]) -> bool:
        if not state.trace.written.isdisjoint(reads[n] for n in self.summary.reads):
            state.flush()  # outside the `try`, because an error of earlier work is no verdict
        try:
            return bool(_run_alone(state, self._verdict_op, self.summary.reads, reads)[0])
        except CALL_ERRORS:
            return False

    def _check_on_device(self, state: DeviceState, checks: list[ValueCheck], reads: Sequence[TraceSlot]) -> None:
        try:
            verdicts = self._on_device(state, tuple(check.holds for check in checks), reads)
        except CALL_ERRORS:  # a later condition may use the very index that an earlier one refuses
            for check in checks[:-1]:
                self._check_on_device(state, [check], reads)
            raise
        for check, holds in zip(checks, verdicts):
            if not holds:
                raise self._error(state, check, reads)

    def _error(self, state: DeviceState, check: ValueCheck, reads: Sequence[TraceSlot]) -> Exception:
        if not check.details:
            return check.error(check.message)
        graph = self._graph(self._lowered.inputs, list(check.details))
        values = [_on_host(state, IntegerFormula(graph, x), reads) for x in check.details]
        if any(value is None for value in values):
            values[:] = self._on_device(state, tuple(check.details), reads)
        return check.error(check.message.format(*values))

    def _new_device_op(self, outputs: tuple[TensorVariable, ...]) -> tuple[TracedOp, set[int]]:
        """An operation for some conditions or scalars, and which of its inputs' values it needs."""
        scalars = [T.all(x) if x.ndim else x for x in outputs]

        def lower(inputs: SlotValues, checks: list[ValueCheck]) -> SlotValues:
            return replace(scalars, dict(zip(own, self.completed(inputs))))

        own, used = self._lowered.inputs, set(value_ancestors(scalars))
        op = TracedOp(lambda parameters: parameters.fixed(lower), [], len(outputs), len(own))
        return op, {n for n, x in enumerate(own) if x in used}

    def _on_device(
        self, state: DeviceState, outputs: tuple[TensorVariable, ...], reads: Sequence[TraceSlot]
    ) -> list[Array]:
        if outputs not in self._device_ops:
            self._device_ops[outputs] = self._new_device_op(outputs)
        return _run_alone(state, *self._device_ops[outputs], reads)

    def results(self, state: DeviceState, reads: Sequence[TraceSlot]) -> list[tuple[int, ShadowValue]]:
        """What will be known of each integer result, with its position."""
        return [(n, ShadowValue(dtype, None, f, _operands(state, f, reads))) for n, dtype, f in self._results]


def _lower_verdict(
    lower: OpLowering, types: Sequence[tuple[str, tuple[int, ...]]], inputs: SlotValues, _: list[ValueCheck]
) -> SlotValues:
    checks = _all_checks(lower, _completed(inputs, types))[1]
    return [reduce(operator.and_, (T.all(x.holds) if x.holds.ndim else x.holds for x in checks))]


def _run_alone(state: DeviceState, op: TracedOp, used: Collection[int], reads: Sequence[TraceSlot]) -> list[Array]:
    """The results of an operation that needs the values of the reads at the positions `used`. This waits."""
    if not state.trace.written.isdisjoint(reads[n] for n in used):
        state.flush()
    trace, results = LazyTrace({}), [TraceSlot(None) for _ in range(op.creates)]
    trace.add(op, [TraceSlot(slot.array if n in used else None) for n, slot in enumerate(reads)], results)
    return [array.get() for array in state.run(trace, tuple(trace.numbers(results)))[0] if array is not None]


def _always_holds(formula: IntegerFormula) -> bool:
    if formula.bounds([None] * len(formula.positions)) == TRUE:
        return True
    return not formula.positions and formula.runs_on_host and bool(formula.values([]).all())


def analyse(op: TracedOp, reads: Sequence[TraceSlot]) -> CheckAnalysis:
    """The analysis of an operation, which is made at its first call."""
    if op.analysis is None:
        op.analysis = CheckAnalysis(op, reads)
    return op.analysis


def check_call(state: DeviceState, op: TracedOp, reads: Sequence[TraceSlot]) -> None:
    """Raise the error, if any, that an operation would meet. This may run the trace."""
    analysis = analyse(op, reads)
    op.is_plain = analysis.is_empty
    if op.is_plain:
        analysis.forget_graph()
    analysis.check(state, reads)


def add_checked(state: DeviceState, op: TracedOp, reads: Sequence[TraceSlot], created: Sequence[LazyBuffer]) -> None:
    """Record an operation that `check_call` has passed, with what the host knows of its results."""
    assert op.analysis is not None
    results, trace = op.analysis.results(state, reads), state.trace
    for position in op.analysis.changed:
        trace.shadows.pop(reads[position], None)  # first, so that Ctrl-C cannot leave what was known of the old value
    trace.add(op, reads, created)
    if results:
        targets = [*map(reads.__getitem__, op.written), *created]
        for n, shadow in results:
            trace.shadows[targets[n]] = shadow

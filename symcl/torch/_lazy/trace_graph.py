"""The symcl graph that computes some slots of a lazy trace, for one call or for a pattern of calls."""

import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple, cast

import symcl
from symcl.graph.core import Array
from symcl.tensor import TensorVariable
from symcl.torch._lazy.lazy_trace import LazyTrace, TraceInput, replay
from symcl.torch._lazy.patterns import Pattern, Vector
from symcl.torch._lazy.templates import OpLowering, Role, SlotValues
from symcl.torch._lowerings.symbols import SymbolScope
from symcl.torch._lowerings.views import placeholder

_values, _roles, _shape = attrgetter("form.values"), attrgetter("form.template.roles"), attrgetter("shape")


class TraceGraph(NamedTuple):
    """A trace's inputs and results. The leaves come first among the inputs, and any others are numbers."""

    inputs: Sequence[TensorVariable]
    on_device: Sequence[int]  # the positions of the inputs that are given as device arrays
    results: SlotValues  # for each wanted slot
    old_values: Sequence[int | None]  # for each wanted slot, the position of the input that it held before the trace


class GenericGraph(NamedTuple):
    """A graph for the traces of one structure whose vectors fit a pattern and pass the guards."""

    graph: TraceGraph
    pattern: Pattern
    numbers: Callable[[Vector], list[Array] | None]  # the arguments after the leaves, or None for another vector


def vector_of(trace: LazyTrace, leaves: Sequence[TraceInput]) -> Vector:
    """The sizes, offsets and numbers of all operations, and then the extents of the leaves."""
    return tuple(itertools.chain(*map(_values, trace.ops), *map(_shape, leaves)))


def _graph(
    trace: LazyTrace, wanted: Sequence[int], lowerings: Sequence[OpLowering], shapes: Sequence[Sequence[int]]
) -> TraceGraph:
    leaves = trace.leaves()
    inputs = [placeholder(x.dtype.name, shape) for x, shape in zip(leaves.values(), shapes, strict=True)]
    positions = {number: position for position, number in enumerate(leaves)}
    return TraceGraph(
        inputs,
        [position for position, leaf in enumerate(leaves.values()) if type(leaf) is symcl.DeviceArray],
        replay(trace.nodes(), lowerings, dict(zip(leaves, inputs)), wanted, []),
        list(map(positions.get, wanted)),
    )


def static_graph(trace: LazyTrace, wanted: Sequence[int]) -> TraceGraph:
    """The graph from a trace's leaves to the wanted slots, with every size and number built in."""
    return _graph(trace, wanted, [op.form.lower for op in trace.ops], list(map(_shape, trace.leaves().values())))


def generic_graph(trace: LazyTrace, wanted: Sequence[int], vectors: Sequence[Vector]) -> GenericGraph:
    """The same graph, with an input for what differs among the vectors. The last of them is the trace's own."""
    ranks = [leaf.ndim for leaf in trace.leaves().values()]
    roles = [*itertools.chain(*map(_roles, trace.ops)), *[Role.EXTENT] * sum(ranks)]
    pattern = Pattern(vectors, roles)
    while True:
        bindings = pattern.bindings(vectors[-1])
        assert bindings is not None, "a pattern includes the vectors that it is fitted to"
        scope = SymbolScope(list(pattern.symbols), bindings)
        values = pattern.symbolic(scope)
        lowerings = [op.form.over(values) for op in trace.ops]
        shapes = [cast(list[int], list(itertools.islice(values, rank))) for rank in ranks]
        graph = _graph(trace, wanted, lowerings, shapes)
        if not (fixed := scope.fixed_symbols()):
            break
        # A symbol that can have only one value would make the kernels slower for nothing.
        pattern = Pattern(vectors, roles, pattern.fixed | fixed)
    for x, shape in zip(graph.inputs, shapes):
        scope.declare(x, shape)
    (inputs, arguments), is_right = scope.inputs(), scope.guard()

    def numbers(vector: Vector) -> list[Array] | None:
        bindings = pattern.bindings(vector)
        return arguments(bindings) if bindings is not None and is_right(bindings) else None

    return GenericGraph(graph._replace(inputs=[*graph.inputs, *inputs]), pattern, numbers)

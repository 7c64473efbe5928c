"""The symcl graph that computes some slots of a lazy trace."""

from collections.abc import Sequence
from typing import NamedTuple

import symcl
from symcl.tensor import TensorVariable
from symcl.torch._lazy.lazy_trace import LazyTrace, SlotValues, replay
from symcl.torch._lowerings.views import placeholder


class TraceGraph(NamedTuple):
    """A trace's inputs and results. The leaves come first among the inputs, and any others are numbers."""

    inputs: Sequence[TensorVariable]
    on_device: Sequence[int]  # the positions of the inputs that are given as device arrays
    results: SlotValues  # for each wanted slot
    old_values: Sequence[int | None]  # for each wanted slot, the position of the input that it held before the trace


def graph_of(trace: LazyTrace, wanted: Sequence[int]) -> TraceGraph:
    """The graph from a trace's leaves to the wanted slots."""
    leaves = trace.leaves()
    inputs = [placeholder(x.dtype.name, x.shape) for x in leaves.values()]
    positions = {number: position for position, number in enumerate(leaves)}
    return TraceGraph(
        inputs,
        [position for position, leaf in enumerate(leaves.values()) if type(leaf) is symcl.DeviceArray],
        replay(trace.nodes(), dict(zip(leaves, inputs)), wanted, []),
        list(map(positions.get, wanted)),
    )

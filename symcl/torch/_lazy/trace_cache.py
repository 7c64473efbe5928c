"""The cache of a device's compiled traces."""

from collections import OrderedDict
from collections.abc import Hashable

import symcl
from symcl.configuration import compile_flags
from symcl.linker.base_device import Device
from symcl.torch._lazy.compiled_trace import CompiledTrace
from symcl.torch._lazy.lazy_trace import LazyTrace, Leaf, PredictedTrace
from symcl.torch._lazy.trace_graph import graph_of

_MOST_COMPILED_TRACES = 64


class TraceCache:
    """The traces that were compiled most recently, each with the prediction for the trace after it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._entries: OrderedDict[Hashable, tuple[CompiledTrace, PredictedTrace]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        """Forget every compiled trace."""
        self._entries.clear()

    def prepare(self, trace: LazyTrace, wanted: tuple[int, ...]) -> tuple[CompiledTrace, list[Leaf], PredictedTrace]:
        """The compiled trace for the wanted slots, the arguments to call it with, and the next prediction."""
        leaves = trace.leaves()
        key = trace.signature(), tuple(leaves), wanted, trace.flags
        entry = self._entries.pop(key, None)
        if entry is None:
            pairs = zip(trace.flags._asdict().items(), compile_flags())
            with symcl.change_flags({name: then for (name, then), now in pairs if then != now}):
                entry = CompiledTrace(graph_of(trace, wanted), self._device), {}
        self._entries[key] = entry
        if len(self._entries) > _MOST_COMPILED_TRACES:
            self._entries.popitem(last=False)
        return entry[0], list(leaves.values()), entry[1]

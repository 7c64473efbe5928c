"""Fixtures for the tests of the `ocl` device."""

from itertools import zip_longest

import pytest

import symcl
from symcl.torch._lazy import device_state, trace_cache
from symcl.torch._lazy.templates import Role
from symcl.torch._lazy.trace_graph import generic_graph, vector_of


@pytest.fixture
def on_numpy(monkeypatch):
    """Make `ocl` the NumPy interpreter, for tests that need not pay for building kernels."""
    monkeypatch.setattr(device_state, "_open", {})
    with symcl.change_flags(device="numpy"):
        yield
    for state in device_state.open_states():
        state.storages.clear()  # or they would keep the state alive


@pytest.fixture
def compiled_traces(monkeypatch):
    """The traces that have been compiled."""
    made, make = [], trace_cache.CompiledTrace
    monkeypatch.setattr(trace_cache, "CompiledTrace", lambda *args: made.append(make(*args)) or made[-1])
    return made


@pytest.fixture
def all_symbolic(monkeypatch):
    """Compile every trace as if each of its extents, offsets and numbers had been seen to change."""

    def prepare(self, trace, wanted):
        leaves = list(trace.leaves().values())
        vector = vector_of(trace, leaves)
        roles = [role for op in trace.ops for role in op.form.template.roles]
        pairs = zip_longest(vector, roles, fillvalue=Role.EXTENT)
        other = tuple(
            "0x1p-99" if role is Role.NUMBER else x * x if x > 1 or role is Role.EXTENT else x + 7 for x, role in pairs
        )
        graph, _, numbers = generic_graph(trace, wanted, [other, vector])
        return trace_cache.CompiledTrace(graph, self._device), [*leaves, *numbers(vector)], {}

    monkeypatch.setattr(trace_cache.TraceCache, "prepare", prepare)

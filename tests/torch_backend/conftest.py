"""Fixtures for the tests of the `ocl` device."""

import pytest

import symcl
from symcl.torch._lazy import device_state, trace_cache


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

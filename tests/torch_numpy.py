"""A fixture for tests of what `ocl` records, which need not pay for building kernels."""

import pytest

import symcl
from symcl.torch import _queues


@pytest.fixture
def on_numpy(monkeypatch):
    """Make `ocl` the NumPy interpreter."""
    monkeypatch.setattr(_queues, "_open", {})
    with symcl.change_flags(device="numpy"):
        yield

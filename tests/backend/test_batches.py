"""Launching a plan in one native call, on this thread or on another."""

import contextlib
import ctypes
import threading

import numpy as np
import pytest

import symcl
import symcl.tensor as T
from backend.targets import assert_close, numbers
from symcl.errors import DeviceError, DeviceMemoryError
from symcl.linker import background, batch, native_calls, plan
from symcl.linker.opencl import OpenCLDevice

needs_loop = pytest.mark.skipif(native_calls.loop() is None, reason="This machine launches through pyopencl alone.")


@pytest.fixture
def device(monkeypatch):
    """One of its own, on which even a short plan may go to the other thread."""
    monkeypatch.setattr(plan, "_LEAST_LAUNCHES_FOR_A_THREAD", 1)
    return OpenCLDevice(symcl.get_device().info)


def layer(device):
    x, w, rows = T.fmatrix(), T.fmatrix(), T.lvector()
    return symcl.function([x, w, rows], symcl.Out(T.tanh(T.tanh(x @ w) @ w)[rows], on_device=True), device=device)


def wanted(x, w, rows):
    return np.tanh(np.tanh(x.astype("float64") @ w) @ w)[rows]


@needs_loop
@pytest.mark.parametrize("kind", ["holding_gil", "without_gil"])
def test_the_loop_passes_nine_arguments_and_stops_at_a_failure(kind):
    calls = []
    function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 9)(lambda *x: calls.append(x) or -(x[0] == 5))
    address, run = ctypes.cast(function, ctypes.c_void_p).value, getattr(native_calls.loop(), kind)
    rows = [(first, *range(2**63 + first, 2**63 + first + 8)) for first in (3, 4, 5, 6)]
    table = np.array([*((address, *row) for row in rows), (0,) * 10], "uint64")
    assert (run(table.ctypes.data), calls) == (-1, rows[:3])
    assert (run(table[3:].ctypes.data), calls) == (0, rows)


@pytest.mark.parametrize("way", ["pyopencl", "batch", "background"])
def test_each_way_follows_new_inputs_sizes_and_bad_indices(way, device, monkeypatch):
    if way == "pyopencl":
        monkeypatch.setattr(native_calls, "loop", lambda: None)
    function, w = layer(device), numbers(8, 8) / 4
    with background.allowed() if way == "background" else contextlib.nullcontext():
        cases = [(numbers(n, 8, seed=seed), w, np.arange(n)[::-1]) for seed, n in enumerate([3, 3, 4, 5, 6, 7, 9, 3])]
        results = [function(*case) for case in cases]
        with pytest.raises(IndexError, match="3"):
            function(cases[0][0], w, np.array([0, 3, 1]))
        results.append(function(*cases[0]))
    assert_close([x.get() for x in results], [wanted(*case) for case in [*cases, cases[0]]], 1e-5)
    assert bool(next(function._runner.stages()).plan._batch) == batch.is_available(device)


@needs_loop
def test_a_late_launch_keeps_its_buffers_and_comes_before_what_reads_its_result(device, monkeypatch):
    function, (x, w, rows) = layer(device), (numbers(4, 8), numbers(8, 8) / 4, np.arange(4))
    function(x, w, rows)
    go, launch = threading.Event(), batch.Batch.run_in_background
    monkeypatch.setattr(batch.Batch, "run_in_background", lambda *args: go.wait(60) and launch(*args))
    with background.allowed():
        result = function(x, w, rows)
    del function
    # These would be given the buffers of the call's inputs and temporaries, if those were free.
    others = [device.upload(np.full(shape, 7, "float32")) for shape in [(4, 8), (8, 8)] * 4]
    threading.Timer(0.05, go.set).start()
    assert_close([result.to_pyopencl().get()], [wanted(x, w, rows)], 1e-5)
    assert all((other.get() == 7).all() for other in others)


@needs_loop
@pytest.mark.parametrize(("status", "error"), [(-4, DeviceMemoryError), (-5, DeviceError)])
def test_a_launch_that_fails_is_reported_and_loses_nothing(status, error, device, monkeypatch):
    x, total = T.fvector(), symcl.shared(np.zeros(2, "float32"))
    add = symcl.function([x], [], updates={total: total + x}, device=device)
    add([1, 2])
    add([1, 2])
    failing = native_calls.loop()._replace(holding_gil=lambda _: status, without_gil=lambda _: status)
    with monkeypatch.context() as patch:
        patch.setattr(next(add._runner.stages()).plan._batch, "_loop", failing)
        with pytest.raises(error, match="launching a kernel"):
            add([100, 100])
        assert total.get_value().tolist() == [2, 4]
        with background.allowed():
            add([10, 10])
        for wait in (total.get_value, device.synchronize, lambda: add([100, 100])):
            with pytest.raises(error, match="launching a kernel"):
                wait()
    assert total.get_value().tolist() == [12, 14]

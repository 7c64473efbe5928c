"""Launching a plan in one native call."""

import ctypes

import numpy as np
import pytest
from support.targets import assert_close, numbers

import symcl
import symcl.tensor as T
from symcl.errors import DeviceError, DeviceMemoryError
from symcl.linker.launch import command_list, native_calls
from symcl.linker.opencl.device import OpenCLDevice

needs_loop = pytest.mark.skipif(native_calls.loop() is None, reason="This machine launches through pyopencl alone.")


@pytest.fixture
def device():
    return OpenCLDevice(symcl.get_device().info)


def layer(device):
    x, w, rows = T.fmatrix(), T.fmatrix(), T.lvector()
    return symcl.function([x, w, rows], symcl.Out(T.tanh(T.tanh(x @ w) @ w)[rows], on_device=True), device=device)


def wanted(x, w, rows):
    return np.tanh(np.tanh(x.astype("float64") @ w) @ w)[rows]


@needs_loop
def test_the_loop_passes_nine_arguments_and_stops_at_a_failure():
    calls = []
    function = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * 9)(lambda *x: calls.append(x) or -(x[0] == 5))
    address, run = ctypes.cast(function, ctypes.c_void_p).value, native_calls.loop().run
    rows = [(first, *range(2**63 + first, 2**63 + first + 8)) for first in (3, 4, 5, 6)]
    table = np.array([*((address, *row) for row in rows), (0,) * 10], "uint64")
    assert (run(table.ctypes.data), calls) == (-1, rows[:3])
    assert (run(table[3:].ctypes.data), calls) == (0, rows)


@pytest.mark.parametrize("way", ["pyopencl", "batch"])
def test_each_way_follows_new_inputs_sizes_and_bad_indices(way, device, monkeypatch):
    if way == "pyopencl":
        monkeypatch.setattr(native_calls, "loop", lambda: None)
    function, w = layer(device), numbers(8, 8) / 4
    cases = [(numbers(n, 8, seed=seed), w, np.arange(n)[::-1]) for seed, n in enumerate([3, 3, 4, 5, 6, 7, 9, 3])]
    results = [function(*case) for case in cases]
    with pytest.raises(IndexError, match="3"):
        function(cases[0][0], w, np.array([0, 3, 1]))
    results.append(function(*cases[0]))
    assert_close([x.get() for x in results], [wanted(*case) for case in [*cases, cases[0]]], 1e-5)
    assert bool(next(function._runner.stages()).plan._batch) == command_list.is_available(device)


@needs_loop
@pytest.mark.parametrize(("status", "error"), [(-4, DeviceMemoryError), (-5, DeviceError)])
def test_a_launch_that_fails_is_reported_and_loses_nothing(status, error, device, monkeypatch):
    x, total = T.fvector(), symcl.shared(np.zeros(2, "float32"))
    add = symcl.function([x], [], updates={total: total + x}, device=device)
    add([1, 2])
    add([1, 2])
    failing = native_calls.loop()._replace(run=lambda _: status)
    with monkeypatch.context() as patch:
        patch.setattr(next(add._runner.stages()).plan._batch, "_loop", failing)
        with pytest.raises(error, match="launching a kernel"):
            add([100, 100])
        assert total.get_value().tolist() == [2, 4]
    add([10, 10])
    assert total.get_value().tolist() == [12, 14]

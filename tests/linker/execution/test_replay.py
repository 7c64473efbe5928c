"""Plans are made once and replayed: no builds, no waits, no growth, and the same bits each time."""

import gc
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import processes
import pytest
from support.targets import assert_close, checked_function, device_for, numbers

import symcl
import symcl.tensor as T
from symcl.linker.execution import compile_state
from symcl.linker.opencl import driver
from symcl.linker.opencl.device import OpenCLDevice


@pytest.fixture
def device():
    """One with a pool of its own."""
    return OpenCLDevice(symcl.get_device().info)


def forbid(monkeypatch, owner, *names):
    for name in names:
        monkeypatch.setattr(owner, name, lambda *_, name=name, **__: pytest.fail(f"{name} was called"))


def training_step(device):
    x, rate, w = T.fmatrix(), T.fscalar(), symcl.shared(numbers(8, 8))
    loss = T.tanh(T.tanh(x @ w) @ w).sum()
    return symcl.function([x, rate], loss, updates={w: w - rate * symcl.grad(loss, w)}, device=device)


def test_a_repeated_call_builds_plans_and_allocates_nothing(device, monkeypatch):
    step, reference = training_step(device), training_step("numpy")
    for _ in range(3):
        step(numbers(5, 8), 0)
    held = device.pool.held_bytes
    forbid(monkeypatch, device, "build")
    forbid(monkeypatch, compile_state, "specialise")
    forbid(monkeypatch, compile_state.Plan, "bind")
    for seed in range(10):
        arguments = numbers(5, 8, seed=seed), np.float32(seed / 1024)
        assert_close([step(*arguments)], [reference(*arguments)], 1e-4)
    assert device.pool.held_bytes == held


def test_temporaries_share_a_few_buffers(device):
    y = x = T.fmatrix()
    w, value = T.fmatrix(), numbers(1024, 16)
    for _ in range(20):
        y = T.tanh(y @ w)
    with symcl.change_flags(vendor_kernels=False):  # the check of matrix instructions takes memory of its own
        checked_function([x, w], [y], [value, numbers(16, 16) / 4], device, 1e-3)
    assert device.pool.peak_bytes < 5.5 * value.nbytes


@pytest.mark.parametrize("kind", ["plain", "loop"])
def test_results_on_the_device_need_no_wait(device, kind, monkeypatch):
    x, w = T.fmatrix(), symcl.shared(numbers(8, 8) / 4)
    if kind == "loop":
        y, _ = symcl.scan(lambda row, state: T.tanh(row + state @ w), x, T.zeros((8,), "float32"))
    else:
        y = T.tanh(x @ w)
    outputs = [y, symcl.grad(y.sum(), w)]
    function = symcl.function([x], [symcl.Out(output, on_device=True) for output in outputs], device=device)
    value = symcl.DeviceArray.from_numpy(numbers(30, 8), device)
    function(value)
    # Nothing queued behind this event can finish, so a call that waited would hang until the timer opened it.
    cl = driver.pyopencl()
    gate, complete = cl.UserEvent(device.context), cl.command_execution_status.COMPLETE
    cl.enqueue_barrier(device.queue, wait_for=[gate])
    timer = threading.Timer(60, gate.set_status, [complete])
    timer.start()
    try:
        with monkeypatch.context() as patch:
            forbid(patch, device, "download", "wait")
            results = function(value)
    finally:
        timer.cancel()
        gate.set_status(complete)
    assert_close([result.get() for result in results], symcl.function([x], outputs, device="numpy")(numbers(30, 8)))


def test_two_devices_in_one_process(device):
    x, count = T.fvector(), symcl.shared(np.float32(0))
    first = symcl.function([x], symcl.Out(x * 2, on_device=True), updates={count: count + 1}, device=device)
    second = symcl.function([x], x + count, updates={count: count + 10}, device=device_for("gpu"))
    for call in range(3):
        doubled = first([1, 2])
        assert doubled.device is device
        assert second(doubled).tolist() == [3 + 11 * call, 5 + 11 * call]


@pytest.mark.parametrize("target", ["real", "gpu"])
def test_runs_are_equal_to_the_bit(target):
    x, i = T.fmatrix(), T.lvector()
    outputs = [T.inc_subtensor(x[i], x), T.set_subtensor(x[i], x), T.sin(x).sum(dtype="float32"), x.var(0), x.T @ x]
    arguments = [numbers(9001, 11), np.random.default_rng(0).integers(0, 7, 9001)]
    function = checked_function([x, i], outputs, arguments, device_for(target), 1e-3)
    assert len({b"".join(result.tobytes() for result in function(*arguments)) for _ in range(8)}) == 1


def test_threads_share_a_function_whose_shapes_and_failures_differ():
    x, i = T.fmatrix(), T.lscalar()
    function = symcl.function([x, i], (x * x).sum(1) + x[:, [0, 1]][:, T.stack([i, i]) ** 1].sum(1))

    def work(number):
        value = numbers(2 + number % 3, 5, seed=number)
        if number % 5 == 0:
            with pytest.raises(IndexError):
                function(value, 2)
        assert_close([function(value, 1)], [(value * value).sum(1) + 2 * value[:, 1]])

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(300)))


def test_threads_compile_and_update_at_once():
    total = symcl.shared(np.zeros(3, "float32"))

    def work(number):
        x = T.fvector()
        function = symcl.function([x], T.exp(x).sum(), updates={total: total + x})
        for _ in range(50):
            assert_close([function([number] * 3)], [3 * np.exp(number)])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert total.get_value().tolist() == [300] * 3


SCRIPT = """
import hashlib
import symcl, symcl.tensor as T
from symcl.tensor.signal.pool import pool_2d
x, y = T.ftensor4(), T.ivector()
w, v = symcl.shared(np.ones((4, 2, 3, 3), "float32")), symcl.shared(np.ones((16, 3), "float32"))
hidden = pool_2d(T.nnet.relu(T.nnet.conv2d(x, w, border_mode="half")), (2, 2), True).flatten(2)
loss = T.nnet.categorical_crossentropy(T.nnet.softmax(hidden @ v), y).mean()
arguments = lambda n: (np.zeros((n, 2, 4, 4), "float32"), np.zeros(n, "int32"))
"""


def test_a_second_process_builds_nothing():
    script = SCRIPT + "print(symcl.function([x, y], loss)(*arguments(3)), get_device().builds_from_source)"
    processes.run(script, PYTHONHASHSEED=1)
    loss, builds = processes.run(script, PYTHONHASHSEED=2).split()
    assert (float(loss), builds) == (pytest.approx(np.log(3)), "0")


def test_generated_source_is_the_same_in_every_process():
    script = """
from support.targets import device_for
from differential.graphs import Graph, Kind
from differential.judging import function_of

class Written(Exception):
    pass

def note(source, *options):
    print(hashlib.sha256(source.encode()).hexdigest())
    raise Written

for target in ("cpu", "gpu"):
    device = device_for(target)
    device.build = note
    step = symcl.function([x, y], symcl.grad(loss, [w, v]), device=device)
    calls = [(step, arguments(n)) for n in (3, 4, 5, 6)]
    for function, (values,) in (function_of([Graph(seed, Kind())], device) for seed in range(25)):
        calls.append((function, values))
    for function, values in calls:
        try:
            function(*values)
        except Written:
            pass
"""
    script = f"sys.path.insert(0, {os.path.dirname(processes.__file__)!r})" + script
    first, second = (processes.run(SCRIPT + script, PYTHONHASHSEED=seed).split() for seed in (1, 2))
    assert first == second and len(set(first)) > 30


def growth(work, device, warm_up, repeats):
    """By how many bytes host and device memory grow over the repeats."""
    tracemalloc.start()
    try:
        sizes = []
        for count in (warm_up, repeats):
            for _ in range(count):
                work()
            device.synchronize()
            while gc.collect():  # one round can leave what only the keys of a weak dictionary held
                pass
            sizes.append((tracemalloc.get_traced_memory()[0], device.pool.used_bytes))
    finally:
        tracemalloc.stop()
    return np.subtract(sizes[1], sizes[0])


@pytest.mark.parametrize("calls", [2000, pytest.param(100_000, marks=pytest.mark.full)])
def test_calls_leak_nothing(device, calls):
    step, value = training_step(device), numbers(5, 8)
    step(value, 0)
    host, on_device = growth(lambda: step(value, 0), device, 100, calls)
    assert host < 16_000 and on_device == 0


@pytest.mark.parametrize("functions", [20, pytest.param(1000, marks=pytest.mark.full)])
def test_discarded_functions_leak_nothing(device, functions):
    training_step(device)(numbers(5, 8), 0)
    host, on_device = growth(lambda: training_step(device)(numbers(5, 8), 0), device, 5, functions)
    assert host < 200_000 and on_device == 0 == device.pool.used_bytes


@pytest.mark.parametrize("body", ["counter", "window", "nested"])
def test_a_loops_waits_do_not_grow_with_its_steps(device, body, monkeypatch):
    x, zeros = T.fmatrix(), T.zeros((4,), "float32")
    if body == "counter":
        (_, y), _ = symcl.scan(lambda t, h: (t + 1, T.tanh(h + x[t])), None, [np.int64(0), zeros], n_steps=x.shape[0])
    elif body == "window":
        y, _ = symcl.scan(lambda t, h: T.tanh(h + (h * x[t : t + 2]).sum(0) + 1), T.arange(x.shape[0] - 1), zeros)
    else:
        y, _ = symcl.scan(lambda row, h: h + symcl.scan(lambda a, b: T.tanh(a + b), row, h[0])[0], x, zeros)
    function = checked_function([x], [y], [numbers(40, 4)], device, 1e-4)
    reads, download = [], device.download
    monkeypatch.setattr(device, "download", lambda *arguments: reads.append(1) or download(*arguments))
    function(numbers(40, 4))
    assert len(reads) <= 4

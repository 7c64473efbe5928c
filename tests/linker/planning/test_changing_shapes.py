"""One function called with many shapes compiles for only a few of them."""

import numpy as np
import pytest
from support.targets import assert_close, device_for, numbers

import symcl
import symcl.tensor as T
from symcl.linker.execution import compile_state
from symcl.linker.opencl.device import OpenCLDevice
from symcl.tensor.signal.pool import pool_2d


def weights(*shape):
    return symcl.shared(numbers(*shape) / np.float32(np.sqrt(shape[0] + shape[1])))


def classified(hidden, labels):
    return T.nnet.categorical_crossentropy(T.nnet.softmax(hidden), labels).mean()


def perceptron():
    x, y, parameters = T.fmatrix(), T.ivector(), [weights(12, 20), weights(20, 5)]
    loss = classified(T.tanh(x @ parameters[0]) @ parameters[1], y)
    return [x, y], loss, parameters, lambda n: (numbers(n, 12), np.arange(n, dtype="int32") % 5)


def convolutional():
    x, y, parameters = T.ftensor4(), T.ivector(), [weights(4, 2, 3, 3), weights(4, 4, 2, 2), weights(16, 5)]
    hidden = pool_2d(T.tanh(T.nnet.conv2d(x, parameters[0] / 4, border_mode="half")), (2, 2), True, mode="sum")
    loss = classified(T.tanh(T.nnet.conv2d(hidden, parameters[1] / 4)).flatten(2) @ parameters[2], y)
    return [x, y], loss, parameters, lambda n: (numbers(n, 2, 6, 6), np.arange(n, dtype="int32") % 5)


def recurrent(shape):
    x, parameters = T.ftensor3(), [weights(4, 8), weights(8, 8)]
    start = T.zeros((x.shape[1], 8), "float32")
    history, _ = symcl.scan(lambda row, state: T.tanh(row @ parameters[0] + state @ parameters[1]), x, start)
    return [x], (history**2).mean(), parameters, lambda n: (numbers(*shape(n)),)


MODELS = {
    "perceptron": perceptron,
    "convolutional": convolutional,
    "sequence_length": lambda: recurrent(lambda n: (n, 3, 4)),
    "recurrent_batch": lambda: recurrent(lambda n: (5, n, 4)),
    "both": lambda: recurrent(lambda n: (1 + n * 7 % 23, n, 4)),
}


@pytest.fixture
def plans(monkeypatch):
    """Grows with each plan that is made. No kernel is built or first launched otherwise."""
    made, specialise = [], compile_state.specialise
    monkeypatch.setattr(compile_state, "specialise", lambda *arguments: made.append(1) or specialise(*arguments))
    return made


def cases():
    for model in MODELS:
        for target, order in [("real", "shuffled"), ("real", "in_order"), ("gpu", "shuffled")]:
            quick = (target, order) == ("real", "shuffled") and model in ("perceptron", "sequence_length")
            yield pytest.param(model, target, order, marks=[] if quick else pytest.mark.full)


@pytest.mark.parametrize(("model", "target", "order"), list(cases()))
def test_two_hundred_sizes(model, target, order, plans):
    inputs, loss, parameters, arguments = MODELS[model]()
    device = OpenCLDevice(symcl.get_device().info, device_for(target).target)
    outputs = [loss, *symcl.grad(loss, parameters)]
    function = symcl.function(inputs, outputs, device=device)
    reference = symcl.function(
        inputs, outputs, givens={w: T.constant(w.get_value()) for w in parameters}, device="numpy"
    )
    sizes = np.arange(1, 201) if order == "in_order" else np.random.default_rng(0).permutation(200) + 1
    compiling = []
    for size in sizes.tolist():
        plans.clear()
        assert_close(function(*arguments(size)), reference(*arguments(size)), 1e-4)
        compiling += [size] * bool(plans)
    assert len(compiling) <= 10, compiling
    # Going back and forth between plans holds on to nothing.
    function(*arguments(200))
    used, peak = device.pool.used_bytes, device.pool.peak_bytes
    for size in (1, 100, 17, 200):
        function(*arguments(size))
    assert device.pool.used_bytes == used and peak < 4 * 2**20


@pytest.mark.parametrize("index_type", [T.lscalar, T.iscalar, T.wscalar])
def test_a_minibatch_index_makes_one_plan(index_type, plans):
    data, labels = numbers(1000, 12), np.arange(1000, dtype="int32") % 5
    (x, y), loss, parameters, _ = perceptron()
    i, outputs = index_type(), [loss, *symcl.grad(loss, parameters)]
    batch = slice(i * 20, (i + 1) * 20)
    givens = {x: symcl.shared(data)[batch], y: T.cast(symcl.shared(labels.astype("float32")), "int32")[batch]}
    function, reference = symcl.function([i], outputs, givens=givens), symcl.function([x, y], outputs, device="numpy")
    function(0)
    plans.clear()
    for number in np.random.default_rng(0).permutation(50).tolist():
        rows = slice(number * 20, number * 20 + 20)
        assert_close(function(number), reference(data[rows], labels[rows]), 1e-4)
    assert not plans


def test_every_slice_by_arguments(plans):
    x, start, stop = T.fvector(), T.lscalar(), T.lscalar()
    function, value = symcl.function([x, start, stop], x[start:stop] * 2), numbers(5)
    for bounds in np.ndindex(15, 15):
        first, last = np.subtract(bounds, 7)
        assert_close([function(value, first, last)], [value[first:last] * 2], 0)
    assert_close([function(value, -(2**63), 2**63 - 1)], [value * 2], 0)


def test_an_extent_that_shrinks_as_another_grows():
    x, w = T.fmatrix(), T.fmatrix()
    function, table = symcl.function([x, w], w[x.shape[0] :] @ x.T), numbers(40, 6)
    for n in (17, 18, 19, 20, 30, 39, 40):
        assert_close([function(numbers(n, 6), table)], [table[n:] @ numbers(n, 6).T])


def test_a_changing_extent_that_can_only_be_one():
    x = T.fvector()
    function = symcl.function([x], x[::8][1:].sum())
    for n in (9, 10, 11, 12, 13, 8, 15):
        assert_close([function(numbers(n))], [numbers(n)[::8][1:].sum()])


def test_sizes_that_were_equal_come_apart():
    x, y = T.fmatrix(), T.fvector()
    function = symcl.function([x, y], [x.T * 2, T.outer(y, x.sum(0))])
    for rows, columns, n in [*((n, n, n) for n in range(3, 9)), (5, 5, 7), (4, 6, 1), (0, 3, 2), (1, 1, 1)]:
        a, b = numbers(rows, columns), numbers(n)
        assert_close(function(a, b), [a.T * 2, np.outer(b, a.sum(0))])


def test_a_minibatch_index_on_both_sides_of_a_loop_makes_no_plan_and_no_wait(plans, monkeypatch):
    data, targets, i = symcl.shared(numbers(2000, 4)), symcl.shared(numbers(2000, 4, seed=1)), T.lscalar()
    history, _ = symcl.scan(lambda row, state: T.tanh(row + state), data[i * 5 : (i + 1) * 5], T.zeros((4,), "float32"))
    cost = ((history - targets[i * 5 : (i + 1) * 5]) ** 2).sum()
    function, reference = (
        symcl.function([i], symcl.Out(cost, on_device=True)),
        symcl.function([i], cost, device="numpy"),
    )
    function(0)
    plans.clear()
    with monkeypatch.context() as patch:
        patch.setattr(function.device, "download", lambda *_: pytest.fail("the call waited for the device"))
        results = [function(number) for number in range(0, 400, 37)]
    assert not plans
    assert_close([result.get() for result in results], [reference(number) for number in range(0, 400, 37)])

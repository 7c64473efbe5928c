"""Updates in place: their results, and what they cost in launches and bytes."""

import numpy as np
import pytest
from support.targets import device_for, launches, numbers
from support.updates import CASES, DONATIONS, checked_updates, in_place_at_any_size, indices, shared

import symcl
import symcl.tensor as T
from symcl.graph.analysis.verifier import VerificationError
from symcl.inspection.kernels import KernelSummary
from symcl.linker.planning import sizes
from symcl.opt.scheduling import donation, overwriting

ALL_CASES = CASES | DONATIONS
full = pytest.mark.full


@pytest.fixture
def at_any_size(monkeypatch):
    in_place_at_any_size(monkeypatch.setattr)


def plans(function):
    return [stage.plan for stage in function._runner.stages() if stage.plan]


def overwritten(function):
    return sum(len(plan.spec.overwritten) for plan in plans(function))


def bytes_moved(plan):
    return sum(KernelSummary(kernel, [], [], [], True).work(plan.symbols)[0] for kernel in plan.generated.kernels)


@pytest.mark.parametrize("target", ["real", pytest.param("gpu", marks=full), pytest.param("small", marks=full)])
@pytest.mark.parametrize("name", ALL_CASES)
def test_results(name, target, at_any_size):
    function = checked_updates(ALL_CASES[name], device_for(target))
    assert overwritten(function) >= max(len(ALL_CASES[name]()[1]), 1)


@pytest.mark.parametrize("name", ["old_values", "rows_in_a_loop", "momentum"])
def test_debug_mode_follows_the_memory(name, at_any_size):
    assert overwritten(checked_updates(ALL_CASES[name], device_for("real"), "DebugMode"))


def test_the_pass_can_be_switched_off(at_any_size):
    assert not overwritten(checked_updates(CASES["descent"], device_for("real"), symcl.Mode().excluding("in_place")))


@pytest.mark.parametrize(("target", "count"), [("real", 256), ("large_gpu", 2048)])
def test_rows_of_a_table_cost_those_rows(target, count):
    table, rows, values = symcl.shared(np.zeros((200_000, 8), "float32")), T.lvector(), T.fmatrix()
    function = symcl.function(
        [rows, values], updates={table: T.inc_subtensor(table[rows], values)}, device=device_for(target)
    )
    arguments = np.random.default_rng(0).integers(-5000, 5000, count), np.ones((count, 8), "float32")
    expected = np.zeros((200_000, 8), "float32")
    for _ in range(2):
        function(*arguments)
        np.add.at(expected, *arguments)
    np.testing.assert_array_equal(table.get_value(), expected)
    assert launches(function) == ["map", "sort_runs", "update"]
    assert bytes_moved(*plans(function)) < 5 * arguments[1].nbytes


@pytest.mark.parametrize("rate_is", ["constant", "input", "shared"])
def test_descent_on_look_ups_costs_their_rows(rate_is):
    start, first, second = numbers(20_000, 8), indices(20_000, 16), indices(20_000, 16, seed=1)
    table = symcl.shared(start)
    rate = {"constant": 0.25, "input": T.fscalar(), "shared": symcl.shared(np.float32(0.25))}[rate_is]
    loss = (table[first] * table[second]).sum() + table[7:9].sum()
    inputs = [rate] * (rate_is == "input")
    function = symcl.function(inputs, updates={table: table - rate * symcl.grad(loss, table)})
    function(*[0.25] * len(inputs))
    gradient, (i, j) = np.zeros_like(start), (first.get_value(), second.get_value())
    np.add.at(gradient, i, start[j])
    np.add.at(gradient, j, start[i])
    gradient[7:9] += 1
    np.testing.assert_allclose(table.get_value(), start - 0.25 * gradient, atol=1e-5)
    assert bytes_moved(*plans(function)) < start.nbytes / 20


@pytest.mark.parametrize("target", ["real", "gpu"])
def test_a_rate_that_is_not_finite_spoils_every_element(target):
    table, rate = shared(20_000, 3), T.fscalar()
    update = table - rate * symcl.grad(table[indices(20_000, 4)].sum(), table)
    function = symcl.function([rate], updates={table: update}, device=device_for(target))
    for value in (np.nan, np.inf, -np.inf):
        table.set_value(numbers(20_000, 3))
        function(value)
        assert np.isnan(table.get_value()).all()


def test_a_cache_is_written_at_a_position_that_changes(monkeypatch):
    monkeypatch.setattr(sizes, "_STATIC_PLANS", 1)
    expected, start, new = numbers(3, 4000, 5), T.lscalar(), T.ftensor3()
    cache = symcl.shared(expected)
    written = T.set_subtensor(cache[:, start : start + new.shape[1]], new)
    function = symcl.function([start, new], written[:, : start + 2].sum(1), updates={cache: written})
    for position, length in [(20, 2), (22, 5), (27, 3), (30, 7)]:
        expected[:, position : position + length] = values = numbers(3, length, 5)
        np.testing.assert_allclose(function(position, values), expected[:, : position + 2].sum(1), atol=1e-4)
        assert bytes_moved(*plans(function)) < expected.nbytes / 20
    np.testing.assert_array_equal(cache.get_value(), expected)


def test_a_step_of_a_scan_and_of_its_gradient_costs_its_row():
    first, rows = shared(3000, 16), shared(5, 16)
    states, _ = symcl.scan(
        lambda t, row, state: T.set_subtensor(state[t], T.tanh(state[t - 1] + row)), [T.arange(5), rows], first
    )
    outputs = [states[-1], *symcl.grad((states[-1] ** 2).sum(), [first, rows])]
    function = symcl.function([], outputs)
    for got, wanted in zip(function(), symcl.function([], outputs, device="numpy")()):
        np.testing.assert_allclose(got, wanted, atol=1e-4)
    bodies = [plan for plan in plans(function) if plan.spec.rows]
    assert len(bodies) == 2
    assert all(bytes_moved(plan) < 3000 for plan in bodies)


def test_many_writes_to_one_element_are_summed_accurately():
    count, table = 300_000, symcl.shared(np.zeros(700_000, "float32"))
    function = symcl.function([], T.inc_subtensor(table[symcl.shared(np.full(count, 5))], np.float32(0.1))[5])
    assert function() == np.float32(count * float(np.float32(0.1)))
    assert "update" in launches(function)


def test_infinities_add_as_they_do_in_numpy():
    values = np.array([np.inf, 1, 2, np.inf, -np.inf, 1, 3e38, 3e38, -1], "float32")
    result = T.inc_subtensor(T.zeros((30,), "float32")[symcl.shared(np.arange(9) // 3)], symcl.shared(values))
    np.testing.assert_array_equal(result.eval()[:4], [np.inf, np.nan, np.inf, 0])


@pytest.mark.parametrize("target", ["gpu", "large_gpu"])
def test_donation_costs_no_launch(target, at_any_size):
    modes = symcl.Mode(), symcl.Mode().excluding("in_place")
    with_it, without = (launches(checked_updates(DONATIONS["layers"], device_for(target), mode)) for mode in modes)
    assert len(with_it) <= len(without)


def test_a_slice_that_is_most_of_the_array_stays_fused():
    x = shared(300, 300)
    function = symcl.function([], updates={x: T.inc_subtensor(x[1:], 1)})
    function()
    assert launches(function) == ["map"]


def test_the_verifier_sees_a_read_of_what_is_overwritten(at_any_size, monkeypatch):
    x = shared(30, 30)
    monkeypatch.setattr(overwriting._Elider, "_clashing_formulas", lambda *_: [])
    with pytest.raises(VerificationError, match="only at the element that it writes"):
        symcl.function([], updates={x: T.set_subtensor(x[1:3], x[:2])})()
    monkeypatch.setattr(donation, "can_overwrite", lambda *_: True)
    with pytest.raises(VerificationError, match="only at the element that it writes"):
        symcl.function([], updates={x: x.T + 1})()

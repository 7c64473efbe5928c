"""The runtime's side of updates in place: who may overwrite a buffer, and when."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.targets import device_for, numbers

import symcl
import symcl.tensor as T
from symcl.errors import DeviceMemoryError
from symcl.linker.opencl.device import OpenCLDevice

START = np.round(numbers(1000, 8) * 8)  # whole numbers, so that sums are exact


def address(variable):
    with variable.borrowed_storage() as array:
        return array._data.int_ptr


def warmed_up(device=None, **options):
    """A table, and a function that adds 1 to some rows and has been called with none of them changing."""
    table, rows, amount = symcl.shared(START), T.lvector(), T.fscalar()
    update = {table: T.inc_subtensor(table[rows], amount)}
    step = symcl.function([rows, symcl.In(amount, value=1)], [], updates=update, device=device, **options)
    for _ in range(3):
        step([0, 1], 0)
    return table, step


def after(*calls):
    values = START.copy()
    for rows in calls:
        np.add.at(values, rows, 1)
    return values


@pytest.mark.parametrize("target", ["real", "gpu"])
def test_an_update_keeps_its_buffer(target, tmp_path):
    table, step = warmed_up(device_for(target))
    before, table.name = address(table), "table"
    for read in (
        table.get_value,
        lambda: symcl.save_parameters(tmp_path / "a.npz", table),
        lambda: pickle.dumps(table),
    ):
        step([3, 3])
        read()
    step([-1, 5])
    assert address(table) == before
    np.testing.assert_array_equal(table.get_value(), after([3] * 6, [-1, 5]))


def through(expression):
    return lambda table: symcl.function([], symcl.Out(expression(table), on_device=True))().get


def stored_in_another(expression):
    def escape(table):
        other = symcl.shared(expression(table).eval() * 0)
        symcl.function([], [], updates={other: expression(table)})()
        return other.get_value

    return escape


def as_result_of_its_update(table):
    new = T.inc_subtensor(table[T.constant([0, 0])], 0)
    return symcl.function([], symcl.Out(new, on_device=True), updates={table: new})().get


def given_by_the_user(table):
    array = symcl.DeviceArray.from_numpy(START)
    table.set_value(array)
    return array.get


ESCAPES = {
    "internal value": lambda table: table.get_value(return_internal_type=True).get,
    "clone": lambda table: table.clone().get_value,
    "copy": lambda table: copy.copy(table).get_value,
    "deep copy": lambda table: copy.deepcopy(table).get_value,
    "result": through(lambda table: table),
    "reshaped result": through(lambda table: table.flatten()),
    "branch": through(lambda table: symcl.ifelse.ifelse(table[0, 0] < 1e9, table, table + 1)),
    "loop of no steps": through(lambda table: symcl.foldl(lambda _, old: old + 1, T.arange(table[0, 0] * 0), table)[0]),
    "another variable": stored_in_another(lambda table: table),
    "another variable, reshaped": stored_in_another(lambda table: table.flatten()),
    "result of its update": as_result_of_its_update,
    "set_value": given_by_the_user,
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_an_array_that_something_else_holds_never_changes(escape):
    table, step = warmed_up()
    read = ESCAPES[escape](table)
    step([2, 4])
    moved = address(table)
    step([4, 6])
    np.testing.assert_array_equal(read().reshape(START.shape), START)
    np.testing.assert_array_equal(table.get_value(), after([2, 4, 4, 6]))
    assert address(table) == moved  # one copy is enough


@pytest.mark.parametrize("mode", [None, "DebugMode"])
def test_explaining_and_failing_change_nothing(mode):
    table, step = warmed_up(mode=mode)
    with pytest.raises(IndexError):
        step([1, 1000])
    step.explain([1, 2])
    step([7, 7])
    np.testing.assert_array_equal(table.get_value(), after([7, 7]))


def test_a_failure_in_an_earlier_stage_stops_the_commit():
    table, other, rows = symcl.shared(START), T.fvector(), T.lvector()
    total, _ = symcl.foldl(lambda row, old: old + other[row], rows, np.float32(0))
    step = symcl.function([other, rows], [], updates={table: T.inc_subtensor(table[5], total + 1)})
    for _ in range(3):
        step([0, 0], [0, 1])
        with pytest.raises(IndexError):
            step([0, 0], [0, 2])
    np.testing.assert_array_equal(table.get_value(), after([5] * 3))


def test_a_table_that_fits_only_once_is_updated_and_a_lack_of_memory_spares_it():
    device = OpenCLDevice(dataclasses.replace(symcl.get_device().info, memory=6 * 2**20))
    table, rows, n = symcl.shared(np.zeros((2**17, 8), "float32")), T.lvector(), T.lscalar()
    step = symcl.function([rows, n], T.arange(n), updates={table: T.inc_subtensor(table[rows], 1)}, device=device)
    for _ in range(3):
        step([1, 9], 5)
        with pytest.raises(DeviceMemoryError):
            step([1, 9], 2**19)
    held = table.get_value(return_internal_type=True)
    with pytest.raises(DeviceMemoryError):
        step([1, 9], 5)
    assert held.get().sum() == table.get_value().sum() == 3 * 2 * 8


def test_a_call_within_a_call_leaves_the_outer_ones_values_alone():
    table, step = warmed_up()

    @symcl.as_op(T.lvector, T.lvector)
    def stepping(rows):
        step(rows)
        return rows

    rows = T.lvector()
    np.testing.assert_array_equal(symcl.function([rows], table[stepping(rows)])([2, 3]), START[2:4])
    np.testing.assert_array_equal(table.get_value(), after([2, 3]))


def test_threads_see_whole_updates():
    first, second, row = symcl.shared(START), symcl.shared(START), T.lscalar()
    step = symcl.function([row], [], updates={x: T.inc_subtensor(x[row], 1) for x in (first, second)})
    gap = symcl.function([], abs(T.sort(first, 0) - T.sort(second, 0)).max())

    def work(number):
        step(number % 5)
        values = first.get_value() - START
        return gap() + abs(values - values[:, :1]).max()

    with ThreadPoolExecutor(4) as pool:
        assert not any(pool.map(work, range(200)))
    np.testing.assert_array_equal(second.get_value(), after(list(range(5)) * 40))


@pytest.mark.parametrize("stops_early", [False, True])
def test_a_loop_leaves_its_first_state_alone(stops_early):
    table, _ = warmed_up()

    def body(row, state):
        new = T.inc_subtensor(state[row], 1)
        return (new, symcl.until(row > 100)) if stops_early else new

    function = symcl.function([], symcl.scan(body, T.arange(6), table)[0][-1])
    for _ in range(3):
        np.testing.assert_array_equal(function(), after(list(range(6))))
    np.testing.assert_array_equal(table.get_value(), START)

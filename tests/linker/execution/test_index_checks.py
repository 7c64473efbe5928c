"""A call waits for its index checks unless the host knows that they pass, and never misses one that fails."""

import numpy as np
import pytest
from support.targets import assert_close, numbers

import symcl
import symcl.tensor as T

TABLE = numbers(6, 3)
PLACES = {"host": np.asarray, "device": symcl.DeviceArray.from_numpy}


@pytest.fixture
def waits(monkeypatch):
    """Grows by one whenever a call reads what its checks found."""
    device, seen = symcl.get_device(), []
    download = device.download_after
    monkeypatch.setattr(device, "download_after", lambda *arguments: seen.append(1) or download(*arguments))
    return seen


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("dtype", ["int8", "int64"])
def test_indices_from_the_host_need_no_wait(waits, place, dtype):
    table, i = T.fmatrix(), T.vector(dtype=dtype)
    function = symcl.function([table, i], [table[i], T.inc_subtensor(table[i.astype("int32")[::-1]], 1)])
    good = np.array([5, -6, 0], dtype)
    assert_close(
        function(TABLE, PLACES[place](good)), [TABLE[good], TABLE + np.float32([[2], [0], [0], [0], [0], [1]])]
    )
    assert not waits
    for bad in (6, -7):
        with pytest.raises(IndexError, match=str(bad)):
            function(TABLE, PLACES[place](np.array([0, bad, 1], dtype)))
    waits.clear()
    assert_close(function(TABLE, PLACES[place](good))[:1], [TABLE[good]])
    assert not waits


def test_a_minibatch_of_shared_labels_needs_no_wait(waits):
    labels, order = symcl.shared(np.uint8([0, 5, 2, 3, 1, 4])), symcl.shared(np.arange(6)[::-1])
    table, start = T.fmatrix(), T.lscalar()
    function = symcl.function([table, start], table[labels[order[start : start + 2]]][:, [2, 0]])
    assert_close([function(TABLE, 2)], [TABLE[[3, 2]][:, [2, 0]]])
    assert not waits
    labels.set_value(np.uint8([0, 200, 2, 3, 1, 4]))
    assert_close([function(TABLE, 2)], [TABLE[[3, 2]][:, [2, 0]]])  # the bad label is not in this batch
    with pytest.raises(IndexError, match="200"):
        function(TABLE, 4)


def test_known_indices_are_held_against_each_calls_extent():
    table, i = T.fmatrix(), T.lvector()
    function, indices = symcl.function([table, i], table[i]), symcl.DeviceArray.from_numpy([20, 0])
    constant = symcl.function([table], table[[20, 0]])
    for rows in (30, 29, 28, 27, 26, 21):  # the last ones share a plan
        assert_close([function(numbers(rows, 2), indices), constant(numbers(rows, 2))], [numbers(rows, 2)[[20, 0]]] * 2)
    with pytest.raises(IndexError, match="20"):
        function(numbers(20, 2), indices)
    with pytest.raises(IndexError, match="20"):
        constant(numbers(20, 2))


@pytest.mark.parametrize(
    "changed",
    [
        lambda i: i + 3,
        lambda i: i.astype("uint8"),
        lambda i: T.concatenate([i, i * 2]),
        lambda i: T.set_subtensor(i[0], 9),
        lambda i: T.cumsum(abs(i)),
    ],
)
def test_indices_computed_from_valid_ones_are_still_checked(changed):
    table, i = T.fmatrix(), T.lvector()
    with pytest.raises(IndexError):
        symcl.function([table, i], table[changed(i)])(TABLE, [-1, 5])


def test_indices_that_an_update_made_are_still_checked():
    table, i = T.fmatrix(), symcl.shared(np.array([0, 4]))
    function = symcl.function([table], table[i], updates={i: i + 1})
    assert_close([function(TABLE), function(TABLE)], [TABLE[[0, 4]], TABLE[[1, 5]]])
    with pytest.raises(IndexError, match="6"):
        function(TABLE)


def test_a_loops_state_is_checked_at_every_step():
    table, start, steps = T.fmatrix(), T.lvector(), T.lscalar()
    (_, rows), _ = symcl.scan(lambda i, row: (i * 2, T.tanh(row + table[i])), None, [start, table[:2]], n_steps=steps)
    function, first = symcl.function([table, start, steps], rows[-1]), symcl.DeviceArray.from_numpy([0, 2])
    assert_close([function(TABLE, first, 2)], [np.tanh(np.tanh(TABLE[:2] + TABLE[[0, 2]]) + TABLE[[0, 4]])])
    with pytest.raises(IndexError, match="8"):
        function(TABLE, first, 3)


def test_a_loop_reads_its_checks_once_and_not_at_all_for_a_sequence(waits):
    table, i = T.fmatrix(), T.lvector()
    for index, most in ((lambda j: j, 0), (lambda j: j % 3, 2)):
        history, _ = symcl.scan(lambda j, h, index=index: T.tanh(h + h[index(j)] * table[index(j)]), i, table[0])
        arguments = TABLE, np.arange(50) % 3
        wanted = symcl.function([table, i], history, device="numpy")(*arguments)
        assert_close([symcl.function([table, i], history)(*arguments)], [wanted])
        assert min(most, 1) <= len(waits) <= most

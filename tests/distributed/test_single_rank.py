"""Without a launcher, and the compiler's side of collectives, for which a stand-in plays the other ranks."""

import pickle
import sys
import time

import numpy as np
import pytest
from support.targets import assert_close, numbers

import symcl
import symcl.tensor as T
from symcl.distributed import _job, all_reduce, broadcast, rank, shard, size
from symcl.graph.ops.collectives import buckets_of
from symcl.linker.execution.collectives import CollectiveRunner


def test_one_rank_runs_the_very_kernels_of_a_script_without_collectives():
    x, w = T.fvector(), symcl.shared(np.float32([1, 2]))
    gradient = symcl.grad((w * w * x).sum(), w)
    plain, reduced = (symcl.function([x], w - g) for g in (gradient, all_reduce([gradient])[0]))
    assert plain([1, 3]).tolist() == reduced([1, 3]).tolist() == [-1, -10]
    assert len(reduced._runner.graph.runners) == 1
    assert [k.text for k in reduced._runner.kernels()] == [k.text for k in plain._runner.kernels()]
    data = np.arange(5)
    broadcast(w)
    assert (rank(), size(), all_reduce([])) == (0, 1, []) and shard(data) is data and "mpi4py" not in sys.modules


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: all_reduce(T.vector(), "max"), ValueError, "'mean' or 'sum', not 'max'"),
        (lambda: all_reduce([T.vector(), None]), TypeError, "None"),
        (lambda: broadcast([T.vector("v")]), TypeError, "shared variables.*v"),
        (lambda: broadcast(np.zeros(3)), TypeError, "shared variables.*array"),
        (lambda: shard(symcl.shared(np.zeros(3))), TypeError, r"symcl.shared\(shard"),
    ],
)
def test_bad_arguments_are_refused_before_there_are_several_ranks(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_shards_are_equally_long_and_none_is_empty(monkeypatch):
    for number, rows in enumerate(([0, 3], [1, 4], [2, 5])):
        monkeypatch.setattr(_job, "JOB", _job.Job(number, 3))
        assert shard(np.arange(8)).tolist() == rows
    with pytest.raises(ValueError, match="2 rows over 3 ranks"):
        shard(np.arange(2))


@pytest.mark.parametrize("rows", [0, 2, 6, 8])
def test_without_drop_last_each_row_goes_to_one_rank(rows, monkeypatch):
    taken = []
    for number in range(3):
        monkeypatch.setattr(_job, "JOB", _job.Job(number, 3))
        taken += shard(range(rows), drop_last=False)
    assert sorted(taken) == list(range(rows))


def test_a_pickle_keeps_an_all_reduce_without_naming_its_class():
    x = T.fvector()
    stored = pickle.dumps([x, all_reduce(x, "sum")])
    x2, total = pickle.loads(stored)
    assert b"distributed" not in stored and "AllReduce" in symcl.debugprint(total, file="str")
    assert symcl.function([x2], total, device="numpy")([1, 2]).tolist() == [1, 2]


def test_buckets_are_few_and_of_one_dtype():
    layout = [((2**17,), "float32")] * 40
    layout[3] = ((), "int64")
    buckets = buckets_of(layout)
    assert list(map(len, buckets)) == [1, 10, 10, 10, 7, 2] and buckets[0] == [3]
    assert [position for bucket in buckets[1:] for position in bucket] == [0, 1, 2, *range(4, 40)]


class Twins(_job.Job):
    """Two ranks with the same data."""

    def check_collective(self, description, has_failed=False):
        pass

    def all_reduce(self, values):
        values *= 2


def test_the_first_buckets_leave_while_the_device_is_held_up_in_the_backward_pass(monkeypatch):
    import pyopencl as cl

    monkeypatch.setattr(_job, "JOB", job := Twins(0, 2))
    weights = [symcl.shared(numbers(512, 512, seed=n) / 16) for n in range(4)]
    x = y = T.fmatrix()
    for w in weights:
        y = T.nnet.relu(y @ w.T)
    gradients = symcl.grad((y * y).sum(), weights)
    function, rows = symcl.function([x], all_reduce(gradients, "sum")), numbers(16, 512)
    wanted = [2 * g for g in symcl.function([x], gradients, device="numpy")(rows)]
    assert_close(function(rows), wanted)

    # The last launch may not start until three of the four buckets have been sent.
    stage, exchange = function._runner.graph.runners[:2]
    assert isinstance(exchange, CollectiveRunner)
    gate, sent, last = cl.UserEvent(symcl.get_device().context), [], stage.plan._launches[-1]
    stage.plan._launches[-1] = lambda: last(wait_for=[gate])

    def summed(values):
        Twins.all_reduce(job, values)
        sent.append(values.size)
        if len(sent) == 3:
            gate.set_status(cl.command_execution_status.COMPLETE)

    def wait(event):
        deadline = time.monotonic() + 60
        while event.command_execution_status > 0:
            if time.monotonic() > deadline:
                gate.set_status(cl.command_execution_status.COMPLETE)
                pytest.fail("The host waited for the last launch.")
            time.sleep(0.001)

    monkeypatch.setattr(job, "all_reduce", summed)
    monkeypatch.setattr(symcl.get_device(), "wait", wait)
    assert_close(function(rows), wanted)
    assert sent == [512 * 512] * 4

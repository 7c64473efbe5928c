"""The compiler leaves the garbage collector as the program set it."""

import gc
import threading

import pytest

import symcl
import symcl.tensor as T
from symcl.graph.garbage_collection import deferred_gc


@pytest.fixture(autouse=True)
def known_settings():
    thresholds, was_enabled = gc.get_threshold(), gc.isenabled()
    gc.enable()
    gc.set_threshold(500)
    yield
    gc.set_threshold(*thresholds)
    (gc.enable if was_enabled else gc.disable)()


def test_nested_blocks_and_errors_restore_the_settings():
    before = gc.get_threshold()
    with pytest.raises(KeyboardInterrupt), deferred_gc():
        with deferred_gc():
            assert gc.isenabled()
        assert gc.get_threshold()[0] > 500
        raise KeyboardInterrupt
    assert gc.isenabled() and gc.get_threshold() == before


def test_changes_made_meanwhile_stay():
    with deferred_gc():
        gc.disable()
        gc.set_threshold(123)
    assert not gc.isenabled() and gc.get_threshold()[0] == 123


def test_a_threshold_of_zero_is_not_raised():
    gc.set_threshold(0)
    with deferred_gc():
        assert gc.get_threshold()[0] == 0


def test_blocks_that_overlap_on_two_threads():
    entered, may_leave = threading.Event(), threading.Event()

    def outlast():
        with deferred_gc():
            entered.set()
            may_leave.wait(60)

    thread = threading.Thread(target=outlast)
    with deferred_gc():
        thread.start()
        assert entered.wait(60)
    may_leave.set()
    thread.join()
    assert gc.get_threshold()[0] == 500


@pytest.mark.parametrize("is_enabled", [True, False])
def test_differentiating_and_compiling_change_nothing(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    before, x = gc.get_threshold(), T.fvector()
    symcl.function([x], T.grad(T.tanh(x).sum(), x))([1, 2])
    assert gc.isenabled() == is_enabled and gc.get_threshold() == before

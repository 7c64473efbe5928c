"""Calls: their state, devices, failures, threads and modes."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tables import V

import symcl
import symcl.tensor as T
from symcl import DeviceArray, In, Out
from symcl.compile import MonitorMode, NanGuardMode
from symcl.errors import ShapeError, SymclWarning
from symcl.linker.execution.program import CompiledProgram
from symcl.linker.launch.plan import Plan

x = T.fvector("x")


def test_an_input_with_an_update_keeps_state_for_each_copy():
    total = T.fscalar("total")
    add = symcl.function([x, In(total, value=1, update=total + x.sum())], total)
    assert [add([2]), add([3]), add["total"]] == [1, 3, 6]
    twin = add.copy()
    add["total"] = 0
    assert [add([1]), twin([1]), add([1], total=10), add[total]] == [0, 6, 10, 11]


def test_device_arrays_pass_in_and_out():
    double = symcl.function([x], Out(x * 2, on_device=True))
    once = double(DeviceArray.from_numpy(np.float32([1, 2]), "numpy"))
    twice = double(once)
    assert isinstance(twice, DeviceArray) and twice.device is double.device
    assert (once.get().tolist(), twice.get().tolist()) == ([2, 4], [4, 8])


def test_shared_values_move_once_and_follow_functions_between_devices():
    w = V([1, 2], "float32")
    here, host = symcl.function([], w * 2), symcl.function([], [], updates={w: w + 1}, device="numpy")
    here()
    stored = w.storage
    here()
    assert w.storage is stored and stored.device is here.device
    host()
    assert here().tolist() == [4, 6]


def test_a_shared_variable_chooses_the_device():
    w = symcl.shared(np.float32([1]), device="numpy")
    assert symcl.function([], w).device.name == "numpy"
    assert symcl.function([], w, device=symcl.get_device()).device is symcl.get_device()


def test_shared_variables_on_two_devices_need_a_choice():
    with symcl.change_flags(device="auto"):
        a, b = symcl.shared(np.float32(1), device="numpy"), symcl.shared(np.float32(1), device=symcl.get_device())
    with pytest.raises(ValueError, match="different devices"):
        symcl.function([], a + b)


def test_a_failed_call_changes_nothing():
    count, w, index = V(0, "int32"), V([1, 2], "float32"), T.ivector()
    step = symcl.function([x, index], w[index], updates={count: count + 1, w: w + x})
    for error, arguments in [(ShapeError, ([1, 1, 1], [0])), (IndexError, ([1, 1], [2])), (TypeError, ([1, 1], [0.5]))]:
        with pytest.raises(error):
            step(*arguments)
        assert (count.get_value(), w.get_value().tolist()) == (0, [1, 2])
    assert (step([1, 1], [1]), count.get_value()) == ([2], 1)


def test_an_interrupt_at_any_bytecode_applies_all_updates_or_none():
    counters = [V(0, "int32") for _ in range(4)]
    step = symcl.function([], [], updates=[*((c, c + 1) for c in counters[1:]), (counters[0], counters[1] + 1)])
    step()
    step()
    files = {each.__code__.co_filename for each in (symcl.Function._run, CompiledProgram.__call__, Plan.run)}
    locks = [step.device.lock, step._runner._lock] if step.device.calls is not None else []

    def interrupted_at(position):
        positions = iter(range(10**9))

        def trace(frame, event, argument):
            frame.f_trace_opcodes = True
            if event == "opcode" and next(positions) == position:
                signal.default_int_handler(signal.SIGINT, frame)
            return trace if frame.f_code.co_filename in files else None

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            step._run((), {})
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(previous)
            # Python delivers no real signal between the end of a `with` or `try` block and its clean-up.
            for lock in locks:
                step.device.calls.clear()
                while lock._is_owned():
                    lock.release()
        return False

    interrupted_at(-1)  # Python 3.12 reports bytecodes only from the second time that it traces
    position = 0
    while interrupted_at(position):
        assert len({int(c.get_value()) for c in counters}) == 1
        position += 1
    assert position > 50


def test_threads_lose_no_update_and_see_none_half_done():
    a, b = V(0, "int32"), V(0, "int32")
    steps = [symcl.function([], [], updates={a: a + 1, b: b + 1}) for _ in range(2)]
    difference = symcl.function([x], x + (a - b).astype("float32"))

    def work(number):
        steps[number % 2]()
        return difference([number]).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(400))) == list(range(400))
    assert a.get_value() == b.get_value() == 400


def test_copy_swaps_variables_and_drops_updates():
    state, other = V(1, "float32"), V(100, "float32")
    add = symcl.function([x], state, updates={state: state + x.sum()})
    assert add.copy(swap={state: other})([5]) == 100
    assert add.copy(delete_updates=True)([5]) == 1
    assert (state.get_value(), other.get_value()) == (1, 105)
    assert add.get_shared() == [state]
    with pytest.raises(ValueError, match="not a shared variable of"):
        add.copy(swap={other: state})


def test_unused_inputs_can_be_allowed():
    with pytest.warns(SymclWarning, match="not used") as caught:
        symcl.function([x], [], on_unused_input="warn")
    assert caught[0].filename == __file__
    with symcl.change_flags(on_unused_input="ignore"):
        assert symcl.function([x], [])([1]) == []


def test_warn_float64_names_the_line():
    y = x * np.float64(2)
    with symcl.change_flags(warn_float64="raise"):
        symcl.function([x], x * 2)
        with pytest.raises(TypeError, match=r"float64(.|\n)*y = x \* np.float64"):
            symcl.function([x], T.exp(y))
    with symcl.change_flags(warn_float64="warn"), pytest.warns(SymclWarning) as caught:
        symcl.function([x], T.exp(y) + 1)
    assert len(caught) == 1


def test_passes_are_turned_off_by_mode_and_by_flag():
    def softplus(**options):
        return symcl.function([x], T.log(1 + T.exp(x)), **options)([200])

    assert softplus() == softplus(mode="FAST_COMPILE") == 200
    assert softplus(mode=symcl.Mode().excluding("stabilise")) == softplus(mode=symcl.Mode(optimizer=None)) == np.inf
    with symcl.change_flags(optimizer_excluding="stabilise"):
        assert softplus() == np.inf


def test_the_maker_shows_the_simplified_graph():
    graph = symcl.function([x], T.log(1 + T.exp(x))).maker.fgraph
    assert [str(node.op) for node in graph.toposort()] == ["Elemwise{softplus}"] and graph.inputs == [x]


def test_monitor_mode_sees_each_node():
    seen = []
    mode = MonitorMode(
        lambda i, node, fn: seen.append((i, fn.inputs[0][0].item())),
        lambda i, node, fn: seen.append((str(node.op), fn.outputs[0][0].item())),
    )
    assert symcl.function([x], -T.sqrt(x), mode=mode)([4]) == -2
    assert seen == [(0, 4), ("Elemwise{sqrt}", 2), (1, 2), ("Elemwise{neg}", -2)]


def test_nan_guard_mode_names_the_first_bad_node():
    guarded = symcl.function([x], T.sqrt(x) + 1, mode=NanGuardMode())
    assert guarded([4]) == 3
    with pytest.raises(AssertionError, match=r"Output 0 of Elemwise\{sqrt\} holds NaN"):
        guarded([-1])

"""A stored plan computes what a new one does, and is found only for the same graph, call and settings."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from support.targets import assert_close, checked_function, device_for, numbers

import symcl
import symcl.tensor as T
from symcl.cli import main
from symcl.errors import SymclWarning
from symcl.graph.shapes.integers import unknown
from symcl.linker.autotune import database
from symcl.linker.execution import compile_state
from symcl.linker.planning import plan_cache, sizes
from symcl.printing import to_networkx


@pytest.fixture(autouse=True)
def planned(monkeypatch, empty_cache):
    """The stages that have been planned rather than loaded. Every stage is cached, however small."""
    stages, specialise = [], compile_state.specialise
    monkeypatch.setattr(compile_state, "_MIN_NODES_TO_CACHE", 0)
    monkeypatch.setattr(
        compile_state, "specialise", lambda stage, *rest: stages.append(stage) or specialise(stage, *rest)
    )
    monkeypatch.setattr(plan_cache, "_source_digest", lambda: "whatever is being edited meanwhile")
    return stages


def network():
    x, labels, rate = T.ftensor4(), T.lvector(), T.fscalar()
    w, v = symcl.shared(numbers(4, 3, 3, 3)), symcl.shared(numbers(4, 5))
    hidden = T.nnet.relu(T.nnet.conv2d(x, w, border_mode="half")).mean((2, 3))
    loss = T.nnet.categorical_crossentropy(T.nnet.softmax(hidden @ v), labels).mean()
    calls = [(numbers(6, 3, 6, 6), np.arange(6) % 5, 0.25)]
    return [x, labels, rate], [loss, w - rate * symcl.grad(loss, w)], calls


def changing_sizes():
    x, y = T.fvectors(2)
    return [x, y], [(x[1:] * y[:-1]).sum(), x.shape], [(numbers(n), numbers(n, seed=1)) for n in (2, 3, 4, 5, 9, 14)]


def minibatches():
    data, i = T.constant(numbers(12, 3)), T.lscalar()
    return [i], [data[i * 5 : (i + 1) * 5] * 2, data, T.arange(T.minimum(i, 2) ** 2)], [(n,) for n in (1, 0, 2, 1)]


def recurrence():
    x, w = T.fmatrices(2)
    states, _ = symcl.scan(lambda row, h: T.tanh(row + h @ w), x, T.zeros_like(x[0]))
    return [x, w], [states, symcl.grad(states.sum(), w)], [(numbers(5, 4), numbers(4, 4))]


def shapes_from_data():
    x, shape = T.fvector(), T.lvector()
    return [x, shape], [x[x > 0], x.reshape(shape, ndim=2), x], [(numbers(12), [3, 4]), (numbers(12), [6, 2])]


@pytest.mark.parametrize("target", ["real", "gpu"])
@pytest.mark.parametrize("build", [network, changing_sizes, minibatches, recurrence, shapes_from_data])
def test_a_loaded_plan_agrees_with_the_interpreter(planned, build, target):
    for is_first in (True, False):
        planned.clear()
        inputs, outputs, calls = build()
        function, reference = (symcl.function(inputs, outputs, device=d) for d in (device_for(target), "numpy"))
        for arguments in calls:
            assert_close(function(*arguments), reference(*arguments), 1e-4)
        assert bool(planned) == is_first


def test_graphs_that_differ_in_any_one_thing_get_their_own_plans():
    x, y, table = T.fmatrix(), T.fmatrix(), numbers(80, 4, 4)
    changed = table.copy()
    changed[40, 2, 2] += 1  # where printing it would leave the element out
    twice, thrice = (T.elementwise_op("scaled", "x", f"{n} * x", numpy=lambda x, n=n: n * x) for n in (2, 3))
    outputs = [x - y, y - x, x - x, x + y, x * 2, x * 3, 1 / (x * 0.0), 1 / (x * -0.0), x.sum(0), x.sum(1), x.max(1)]
    outputs += [x * table, x * changed, x.astype("int8"), x.astype("int32"), twice(x), thrice(x)]
    arguments = numbers(4, 4) * 100, numbers(4, 4, seed=1)
    for results in [*([output] for output in outputs), [x + y, x - y], [x - y, x + y]]:
        function, reference = (
            symcl.function([x, y], results, device=device, on_unused_input="ignore") for device in (None, "numpy")
        )
        for got, wanted in zip(function(*arguments), reference(*arguments), strict=True):
            assert got.dtype == wanted.dtype
            np.testing.assert_allclose(got, wanted, rtol=1e-5)


def test_calls_and_settings_that_differ_get_their_own_plans(planned, monkeypatch):
    x, scale, device, usual = T.fmatrix(), T.fscalar(), device_for("gpu"), (numbers(4, 4), 2)

    def is_planned(arguments=usual, device=device, **options):
        planned.clear()
        checked_function([x, scale], [T.tanh(x.T @ x) * scale], arguments, device, **options)
        return bool(planned)

    assert is_planned() and not is_planned() and not is_planned((numbers(4, 4, seed=1), 3))
    assert is_planned((numbers(2, 8), 2))
    assert is_planned((numbers(4, 4), symcl.DeviceArray.from_numpy(np.float32(2), device)))
    assert is_planned(device=device_for("cpu"))
    assert is_planned(mode=symcl.Mode().excluding("fusion"))
    assert is_planned(mode="DebugMode")
    with symcl.change_flags(matmul_precision="tf32"):
        assert is_planned()
    problem = dict.fromkeys(("batch", "rows", "columns", "depth"), ())
    result = database.TuningResult(problem, {"parts": 1}, 1, 2, [])
    for each in (result, replace(result, schedule={"parts": 2})):
        database.store_result(device.info, each)
        assert is_planned() and not is_planned()
    monkeypatch.setattr(plan_cache, "_source_digest", lambda: "another release")
    assert is_planned()


def test_a_plan_serves_other_seeds_and_other_first_sizes_if_its_guards_hold(planned):
    x, seed = T.lvector(), T.lscalar()

    def is_planned(length, number):
        planned.clear()
        function = symcl.function([symcl.In(x, dynamic=[0]), seed], x[1:] ^ seed)
        assert function(np.arange(length), number).tolist() == [n ^ number for n in range(1, length)]
        return bool(planned)

    calls = [(5, 2**50), (9, 7), (1, 7), (1, 7), (20, 2**40), (5000, 7)]
    assert [is_planned(*call) for call in calls] == [True, False, True, False, False, True]


def test_a_loaded_plan_blames_the_line_of_this_program(planned):
    x, i, j = T.fvector(), T.lvector(), T.lvector()
    symcl.function([x, i, j], x[i] + x[j])([1, 2], [0], [1])
    first = x[i]
    second = x[j]
    function = symcl.function([x, i, j], first + second)
    with pytest.raises(IndexError, match=r"(?s)\b7\b.*second = x\[j\]"):
        function([1, 2], [0], [7])
    assert len(planned) == 1


def test_a_loaded_plan_warns_of_float64(planned):
    x, n = T.fvector(), T.lvector()
    for _ in range(2):
        with pytest.warns(SymclWarning, match="no float64"):
            assert symcl.function([x, n], x * n, device=device_for("small"))([1.5], [2]) == 3
    assert len(planned) == 1


def test_a_loaded_plan_is_explained_and_drawn_like_a_new_one(planned):
    inputs, outputs, (arguments,) = network()
    new, loaded = (checked_function(inputs, outputs, arguments, None, 1e-4) for _ in range(2))
    assert len(planned) == 1
    assert str(loaded.explain(*arguments)) == str(new.explain(*arguments))
    labels = [[attributes.get("kernels") for _, attributes in to_networkx(f).nodes(data=True)] for f in (new, loaded)]
    assert labels[0] == labels[1] and any(labels[0])


def test_the_cache_command_counts_only_programs_and_clears_plans_too(planned, capsys):
    x = T.fvector()
    symcl.function([x], x * 31415.9)([1])
    assert main(["cache", "clear", symcl.get_device().name]) == 0
    assert "Removed 1 program " in capsys.readouterr().out
    symcl.function([x], x * 31415.9)([1])
    assert len(planned) == 2


class Marker:
    """A class that no plan has. Unpickling one makes a second."""

    made = 0

    def __init__(self):
        Marker.made += 1

    def __reduce__(self):
        return Marker, ()


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(lambda: pickle.dumps(Marker()), id="another class"),
        pytest.param(lambda: pickle.dumps(len), id="a function"),
        pytest.param(lambda: pickle.dumps(sizes.SizeHistory()), id="another class of symcl's"),
        pytest.param(lambda: pickle.dumps([1, 2]), id="no plan"),
        pytest.param(lambda: b"no pickle", id="no pickle"),
    ],
)
def test_an_entry_that_holds_anything_but_a_plan_is_refused_and_replaced(entry, planned, monkeypatch, caplog):
    x, cache, keys = T.fvector(), plan_cache.disk_cache(), []
    monkeypatch.setattr(cache, "store", lambda key, *rest, store=cache.store: keys.append(key) or store(key, *rest))
    symcl.function([x], x.sum())([1, 2])
    (key,) = [key for key in keys if key.startswith(plan_cache.PLAN_PREFIX)]
    cache.store(key, "", "", entry())
    Marker.made = 0
    assert [symcl.function([x], x.sum())([1, 2]) for _ in range(2)] == [3, 3]
    assert (len(planned), Marker.made, caplog.text.count("refused a plan")) == (2, 0, 1)


def test_a_plan_that_could_not_be_loaded_is_not_stored(planned, monkeypatch, caplog):
    monkeypatch.setattr(plan_cache, "_PLAN_CLASSES", plan_cache._PLAN_CLASSES[:1])
    x = T.fvector()
    assert [symcl.function([x], x.sum())([1, 2]) for _ in range(2)] == [3, 3]
    assert len(planned) == 2 and "refused" not in caplog.text


def test_no_text_in_a_plans_guards_is_run_as_python():
    with pytest.raises(KeyError):
        sizes.tester([(unknown("n", 0, 9), "> 1 +")])
    assert sizes.calculator([unknown("n'] + 1 + values['n", 0, 9)])({"n'] + 1 + values['n": 4}) == [4]


def test_source_that_changed_after_the_import_turns_the_cache_off(monkeypatch):
    monkeypatch.undo()
    for import_time, is_on in ((float("inf"), True), (0, False)):
        monkeypatch.setattr(plan_cache, "IMPORT_TIME", import_time)
        assert bool(plan_cache._source_digest()) == is_on


def test_a_link_that_is_pointed_at_another_release_turns_the_cache_off(monkeypatch, tmp_path):
    monkeypatch.undo()
    monkeypatch.setattr(plan_cache, "IMPORT_TIME", float("inf"))
    monkeypatch.setattr(plan_cache, "_IMPORTED_FROM", tmp_path)
    assert plan_cache._source_digest() is None


def test_a_plan_is_not_stored_if_the_source_changed_while_it_was_made(monkeypatch, planned):
    x = T.fvector()
    monkeypatch.setattr(plan_cache, "_source_digest", lambda: None if len(planned) == 1 else "the release")
    symcl.function([x], x.sum())([1, 2])
    planned.clear()
    assert symcl.function([x], x.sum())([1, 2]) == 3 and len(planned) == 1


def test_a_second_process_loads_the_plan_of_a_large_graph(empty_cache):
    script = """
import numpy as np, symcl, symcl.tensor as T
x = y = T.fvector()
wanted = values = np.linspace(0, 1, 5, dtype="float32")
for n in range(40):
    y, wanted = T.sin(y + n) * x, np.sin(wanted + n) * values
np.testing.assert_allclose(symcl.function([x], y)(values), wanted, atol=1e-4)
"""
    flags = f'{os.environ["SYMCL_FLAGS"]},verbose=true,base_compiledir="{empty_cache.path.parent}"'
    for is_second in (False, True):
        environment = os.environ | {"SYMCL_FLAGS": flags}
        log = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        assert log.returncode == 0 and ("Loaded the plan" in log.stderr) == is_second, log.stderr

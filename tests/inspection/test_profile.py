"""`profile=True`. Counts are checked exactly, and times only for being consistent."""

import json
import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
from support.targets import assert_close, numbers

import symcl
import symcl.tensor as T

x, w, v = T.fmatrix("x"), T.fmatrix("w"), T.fvector("v")


def row_for(profile, text):
    (row,) = (row for row in profile.rows if any(text in line for line in row.expressions))
    return row


@pytest.fixture(scope="module")
def model():
    @symcl.as_op([T.fmatrix], [T.fmatrix])
    def doubled(array):
        return array * 2

    states = symcl.scan(lambda row, state: T.sin(state + row), T.dot(x, w), v)[0]
    f = symcl.function([x, w, v], doubled(states), profile=True, name="model")
    arguments = numbers(7, 24), numbers(24, 16), numbers(16)
    wanted = f.copy(device="numpy")(*arguments)
    for _ in range(3):
        assert_close([f(*arguments)], [wanted], 1e-4)
    return f


def test_kernels_loop_bodies_and_host_steps_are_counted(model):
    matmul, step, host = (row_for(model.profile, text) for text in ("= dot(x, w)", "= sin(", "doubled"))
    assert (matmul.runs, matmul.flops, matmul.bytes) == (3, 3 * 2 * 7 * 24 * 16, 3 * 4 * (7 * 24 + 24 * 16 + 7 * 16))
    assert (step.runs, step.flops) == (21, 21 * 2 * 16) and "symcl.scan(lambda row" in step.lines[0]
    assert (host.runs, host.on_device, host.share_of_limit) == (3, False, None)
    assert matmul.on_device and matmul.seconds > 0 and matmul.share_of_limit > 0
    text = str(model.profile)
    assert f"Profile of the function 'model' on {model.device}: 3 calls" in text and "Measured limits" in text
    assert "compiling" in text and all(row.name in text for row in model.profile.rows)


def test_the_trace_has_each_launch_in_order(model, tmp_path):
    model.profile.save_trace(tmp_path / "trace.json")
    spans = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    kernels = [span for span in spans if span["tid"] == 2]
    rows = [row for row in model.profile.rows if row.on_device]
    assert len(kernels) == sum(row.runs for row in rows)
    assert sum(span["dur"] for span in kernels) == pytest.approx(sum(row.seconds for row in rows) * 1e6, abs=1)
    assert all(first["ts"] + first["dur"] <= second["ts"] + 2 for first, second in pairwise(kernels))
    assert [span["name"] for span in spans if span["tid"] == 1][-3:] == ["call", "scan", "FromFunctionOp{doubled}"]


def test_work_follows_changing_sizes_and_counts_only_the_slice():
    data, count = symcl.shared(numbers(1000), "data"), T.lscalar("count")
    total = symcl.shared(np.float32(0))
    f = symcl.function([count], T.exp(data[:count]), updates={total: total + 1}, profile=True)
    f(40)
    f.profile.reset()
    assert f.profile.rows == [] and "0 calls" in str(f.profile)
    assert [len(f(n)) for n in (50, 60)] == [50, 60] and total.get_value() == 3
    assert sum(row.bytes for row in f.profile.rows) == 2 * 4 * (50 + 60 + 2)


def test_a_failed_call_is_left_out():
    positions = T.ivector()
    f = symcl.function([v, positions], v[positions], profile=True)
    with pytest.raises(IndexError):
        f([1, 2], [5])
    assert f([1, 2], [1]) == 2 and {row.runs for row in f.profile.rows} == {1}


def test_the_flag_profiles_every_function_and_prints_unread_profiles_at_exit():
    assert symcl.function([v], v + 1).profile is None
    script = """
import symcl, symcl.tensor as T
symcl.config.profile = True
v = T.fvector("v")
functions = [symcl.function([v], T.exp(v), name=name, device="numpy") for name in ("unread", "read", "idle")]
for f in functions[:2]:
    f([1])
assert [(row.name, row.runs) for row in functions[1].profile.rows] == [("exp", 1)]
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    assert errors.count("Profile of") == 1 and "'unread'" in errors and "t1 = exp(v)" in errors

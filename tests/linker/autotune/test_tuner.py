"""The autotuner, on the default device posing as a GPU that has only tiny tilings.

Where the outcome must not depend on real times, the benchmarks still run, but a table says how long they took.
"""

import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.targets import assert_close, device_for, numbers

import symcl
import symcl.tensor as T
from symcl.cli import main
from symcl.codegen.emit.statements import Evaluate
from symcl.codegen.matmul import schedules
from symcl.codegen.matmul.portable import PORTABLE_TILINGS, PortableTiling
from symcl.codegen.matmul.writer import MatmulWriter
from symcl.errors import ConfigError
from symcl.graph.traversal import toposort
from symcl.linker.autotune import database, search
from symcl.linker.autotune.benchmark import Benchmark
from symcl.linker.autotune.descriptions import describe_schedule
from symcl.opt.ir.matmul import Matmul
from symcl.opt.partition import Stage
from symcl.opt.request import Request
from symcl.opt.specialise import specialise
from symcl.opt.target import Target

FIXTURE = Path(__file__).parent / "fixtures" / "tuning-1.jsonl"
TINY = min(PORTABLE_TILINGS, key=lambda tiling: tiling.block_m)
DEFAULT, WIDE, TALL = replace(TINY, efficiency=1.0), replace(TINY, block_n=8), replace(TINY, block_m=16)
a, b = T.fmatrix("a"), T.fmatrix("b")
A, B = numbers(24, 20), numbers(20, 16)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """An empty autotune database, beside the usual cache of programs."""
    path = tmp_path / "cache" / "tuning" / "device.jsonl"
    monkeypatch.setattr(database, "database_path", lambda info: path)
    monkeypatch.setattr("symcl.cli.tuning.database_path", lambda info: path)
    offer(monkeypatch, DEFAULT, WIDE, TALL)
    return path


def offer(monkeypatch, *tilings):
    for module in ("symcl.codegen.matmul.kernels", "symcl.linker.autotune.search"):
        monkeypatch.setattr(
            f"{module}.ranked_schedules", lambda writer: [schedules.MatmulSchedule(t, 1) for t in tilings]
        )


@pytest.fixture
def timed(monkeypatch):
    """The work-group sizes that were timed. The larger one is, the faster it is said to be."""
    seen, seconds = [], Benchmark.seconds

    def staged(benchmark, plan):
        assert seconds(benchmark, plan) > 0
        seen.append(plan.generated.kernels[0].group_size)
        return 1e-3 / seen[-1]

    monkeypatch.setattr(Benchmark, "seconds", staged)
    return seen


def chosen(output=None, wanted=A @ B, arguments=(A, B), **flags):
    """The work-group size, and so the tiling, of a new function's matmul."""
    with symcl.change_flags(**flags):
        f = symcl.function([a, b], T.dot(a, b) if output is None else output, device=device_for("gpu"))
    assert_close([f(*arguments)], [wanted])
    return next(kernel.group_size for kernel in f._runner.kernels() if kernel.flops)


def stored():
    return list(database.load_results(symcl.get_device().info).values())


def test_the_best_schedule_is_stored_for_the_problem_whatever_its_epilogue(timed):
    assert chosen() == DEFAULT.group_size and timed == []
    assert chosen(tune=True) == TALL.group_size and set(timed) == {1, 2, 4}
    timed.clear()
    assert chosen(T.tanh(T.dot(a, b)), np.tanh(A @ B)) == TALL.group_size
    assert chosen(tune=True) == TALL.group_size and timed == []
    assert chosen(T.dot(a, b.T), A @ B, (A, B.T)) == DEFAULT.group_size


def test_a_faster_schedule_with_a_wrong_result_does_not_win(timed, monkeypatch, caplog):
    def skipping_a_tile(tiling, writer, kernels=PortableTiling.kernels):
        (kernel,) = kernels(tiling, writer)
        return [replace(kernel, work_groups=kernel.work_groups - (tiling == TALL))]

    monkeypatch.setattr(PortableTiling, "kernels", skipping_a_tile)
    with caplog.at_level(logging.WARNING):
        assert chosen(tune=True) == WIDE.group_size
    assert "block_m=16" in caplog.text and "its result differs" in caplog.text


def test_a_schedule_that_does_not_build_is_passed_over(timed, monkeypatch):
    def garbled(tiling, writer, kernels=PortableTiling.kernels):
        return [replace(k, body=[Evaluate("?")]) if tiling == WIDE else k for k in kernels(tiling, writer)]

    monkeypatch.setattr(PortableTiling, "kernels", garbled)
    assert chosen(tune=True) == TALL.group_size and WIDE.group_size not in timed


def test_a_later_run_goes_on_where_the_budget_ended(timed, monkeypatch):
    monkeypatch.setattr("symcl.linker.autotune.search.perf_counter", lambda: 10.0 * len(timed))
    assert chosen(tune=True, tune_budget=0) == DEFAULT.group_size and stored() == []
    assert chosen(tune=True, tune_budget=5) == WIDE.group_size and TALL.group_size not in timed
    assert chosen(tune=True, tune_budget=5) == TALL.group_size and len(stored()[0].tried) == 3


def test_matmuls_in_loops_and_of_changing_sizes_are_tuned(timed, monkeypatch):
    offer(monkeypatch, DEFAULT, WIDE)
    rows, count = T.ftensor3(), T.lscalar()
    history = symcl.scan(lambda row, state: T.dot(state, b) + row[:count], rows, a[:count])[0]
    with symcl.change_flags(tune=True):
        f = symcl.function([rows, a, b, count], history, device=device_for("gpu"))
    arguments = numbers(3, 24, 20), A, numbers(20, 20), 18
    assert_close([f(*arguments)], [f.copy(device="numpy")(*arguments)])
    assert [result.schedule["columns"] for result in stored()] == [8]


def test_format_1_is_used_among_damaged_lines_unless_its_tiling_has_gone(store, monkeypatch):
    store.parent.mkdir(parents=True)
    line = FIXTURE.read_bytes().strip()
    later = line.replace(b'"format": 1', b'"format": 99').replace(b'"rows": 16', b'"rows": 4')
    store.write_bytes(b"\n".join([b"\xff\x00", b"[1]", b'{"format": 1}', line, later, line[:90]]))
    assert chosen() == TALL.group_size
    offer(monkeypatch, DEFAULT, WIDE)
    assert chosen() == DEFAULT.group_size


def test_a_database_that_cannot_be_written_costs_only_a_warning(store, timed, caplog):
    store.mkdir(parents=True)
    assert chosen(tune=True) == TALL.group_size and "cannot store a tuning result" in caplog.text


def test_the_command_tunes_a_script_with_real_times_then_lists_and_clears(store, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["symcl"])
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "script.py").write_text(
        "import sys, symcl, symcl.tensor as T\nfrom support.targets import device_for, numbers\n"
        "a, b = T.fmatrices(2)\n"
        "symcl.function([a, b], a @ b, device=device_for('gpu'))(numbers(24, 20), numbers(20, int(sys.argv[2])))\n"
        "sys.exit(0)\n"
    )
    assert main(["tune", "--budget", "600", str(tmp_path / "script.py"), "--columns", "16"]) == 0
    assert "24x16x20" in capsys.readouterr().out and not symcl.config.tune
    (result,) = stored()
    assert 0 < result.seconds <= result.default_seconds and len(result.tried) == 3
    shutil.copy(FIXTURE, store)
    assert main(["tune"]) == 0 and "PortableTiling block_m=16" in capsys.readouterr().out
    assert main(["tune", "--clear"]) == 0 and "No tuning results" in capsys.readouterr().out and not store.exists()
    assert main(["tune", "absent.py"]) == 1 and main(["tune", "--budget", "soon"]) == 1
    assert "expected a number of seconds" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="seconds"):
        symcl.config.tune_budget = -1


@pytest.mark.parametrize("atom", ["", "emulation"])
@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_each_real_candidate_has_a_description_of_its_own_that_survives_storing(atom, precision):
    y, target = T.dot(a, b.T), Target(local_memory=2**18, matrix_atom=atom, matmul_precision=precision)
    inputs, request = [a, b], Request([(256, 4096), (256, 4096)], {}, {}, {}, (), ())
    specialised = specialise(Stage(toposort([y]), inputs, [y], set()), request, target, frozenset())
    (group,) = (group for group, *_ in specialised.launches if isinstance(group.anchor, Matmul))
    writer = MatmulWriter(group, specialised.setting)
    ranked = schedules.ranked_schedules(writer)
    offered = search.candidates(writer, ranked)
    assert offered[0] == ranked[0] and len(offered) > 10
    for schedule in offered:
        description = json.loads(json.dumps(describe_schedule(schedule)))
        assert search._stored_schedule(database.TuningResult({}, description, 1, 1, []), writer, ranked) == schedule

"""Real MPI jobs that run to their end."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.distributed import training
from tests.distributed.jobs import LOOPBACK, ROOT, launcher, succeed

FIXTURE = Path(__file__).parent / "fixtures" / "all-reduce-1.pkl"


def test_any_number_of_ranks_trains_and_resumes_like_one_process(tmp_path):
    step, state = training.build(reduce=lambda x: x, device="numpy")
    for ranks, batches, resume in ((2, range(2), None), (3, range(2, 4), "2.npz"), (None, range(4, 6), "3.npz")):
        script = f"from tests.distributed.training import run; run({batches}, {resume!r}, '{ranks}.npz')"
        succeed(ranks, script, tmp_path, flags="" if ranks else "device=numpy")
        wanted = [training.train(step, batches), *(x.get_value() for x in state)]
        first, *others = (list(np.load(tmp_path / f"rank{n}.npz").values()) for n in range(ranks or 1))
        for position, (got, right) in enumerate(zip(first, wanted, strict=True)):
            np.testing.assert_allclose(got, right, rtol=0, atol=1e-12)
            for other in others:
                np.testing.assert_array_equal(other[position], got)


def test_every_kind_of_value_between_a_device_and_the_interpreter(tmp_path):
    script = f"""
    import pickle
    device, r = "numpy" if rank() else None, rank()
    values = [np.float32([[1, 2], [3, 4]]) + r, np.float16([60000, r]), np.int8([127, -r]), np.array([True, r == 0]),
              np.uint64([2**62 + r]), np.float64(r), np.zeros((0, 3))]
    inputs = [T.TensorType(value.dtype, [False] * value.ndim)() for value in values]
    x = inputs[0]
    others = [x.T, x.T, x.shape[0] + r, 1.5]
    total = all_reduce((x * x).sum(), "sum")
    slope = symcl.grad(total * total, x)
    running = symcl.scan(lambda row, before: before + all_reduce(row, "sum"), x, T.zeros_like(x[0]))[0]
    outputs = [*all_reduce(inputs[2:] + others, "sum"), *all_reduce(inputs[:4])]
    outputs += [slope, symcl.grad(slope[0, 0], x), running]
    function = symcl.function(inputs, outputs, device=device)
    both = np.float32([[3, 5], [7, 9]])
    first = np.float32([[1, 0], [0, 0]])
    wanted = [np.int64([254, -1]), np.int64([2, 1]), np.uint64([2**63 + 1]), np.float64(1), values[-1], both.T, both.T,
              np.int64(5), np.float32(3), both / 2, np.float16([60000, 0.5]), np.float64([127, -0.5]),
              np.float64([1, 0.5]), 8 * 84 * values[0], 8 * 84 * first + 16 * 3 * values[0], both.cumsum(0)]
    for _ in range(2):
        for got, right in zip(function(*values), wanted, strict=True):
            np.testing.assert_array_equal(got, right, strict=True)

    with open({str(FIXTURE)!r}, "rb") as file:  # made by a single rank
        x, mean = pickle.load(file)
    assert symcl.function([x], mean, device="numpy")([r, 4]).tolist() == [0.5, 4]

    shared = [symcl.shared(value) for value in values]
    broadcast({{str(n): x for n, x in enumerate(shared)}})
    assert [x.get_value().tolist() for x in shared[:4]] == [[[1, 2], [3, 4]], [60000, 0], [127, 0], [True, True]]
    assert shared[5].get_value() == 0 and shard(list(range(7))) == [r, r + 2, r + 4]
    print("checked")
    """
    assert succeed(2, script, tmp_path, flags="floatX=float64").count("checked") == 2


@pytest.mark.full
def test_the_documented_example_fits_its_data(tmp_path):
    example = (ROOT / "docs" / "mpi.md").read_text().split("```python")[1].split("```")[0]
    succeed(2, f"{example}assert np.allclose(w.get_value(), range(8), atol=1e-3)", tmp_path, flags="device=numpy")


@pytest.mark.pocl
def test_each_rank_takes_a_device_in_turn_unless_one_is_named(tmp_path):
    script = """
    first = symcl.get_device("cpu").name.split(":")[0] + ":0"
    assert symcl.get_device("cpu").name.endswith(f":{rank() % 2}") and symcl.get_device(first).name == first
    assert symcl.get_device("cpu").target.compute_units <= max(os.cpu_count() // 3, 1)
    """
    succeed(3, script, tmp_path, POCL_DEVICES="pthread pthread cpu cpu")


@pytest.mark.full
def test_a_ranks_child_process_knows_its_place_but_does_not_join(tmp_path):
    script = """
    import multiprocessing

    def look(_):
        try:
            broadcast(symcl.shared(1.0))
        except RuntimeError as error:
            return rank(), size(), "main process" in str(error)

    if __name__ == "__main__":
        with multiprocessing.get_context(["spawn", "fork"][rank()]).Pool(1) as pool:
            assert pool.map(look, [0]) == [(rank(), 2, True)]
    """
    succeed(2, script, tmp_path)


@pytest.mark.full
def test_the_benchmark_runs_and_its_jobs_agree():
    options = ["--batch", "8", "--repeats", "1", "--launcher", " ".join(launcher())]
    command = [sys.executable, "-m", "benchmarks.ranks", *options]
    assert "Speed-up" in subprocess.check_output(command, cwd=ROOT, env=os.environ | LOOPBACK, text=True)

"""Jobs that go wrong must say why, and end. A hang is a timeout."""

import pytest

from tests.distributed.jobs import run_job, succeed

STEP = """
x = T.dvector()
step = symcl.function([x], all_reduce(x))
step([1.0])
"""


def test_unequal_collectives_raise_in_every_rank_and_change_nothing(tmp_path):
    script = """
    import pytest
    r = rank()
    x, i, typed, w = T.dvector(), T.ivector(), T.vector(dtype=["float32", "float64"][r]), symcl.shared(np.zeros(2), "w")
    step = symcl.function([x, i], updates={w: w + all_reduce(x[i])})
    twins = [symcl.function([x], all_reduce(x)) for _ in range(2)]
    with pytest.raises(RuntimeError, match=r"job.py, line 10, rank 0 has .*shape \\(2,\\) where rank 1 .*\\(3,\\)"):
        step([1, 2], [0] * (2 + r))
    with pytest.raises(RuntimeError, match="rank 0 has float32 .* rank 1 has float64"):
        symcl.function([typed], all_reduce(typed))([1])
    with pytest.raises(RuntimeError, match="differ in order: rank 0 came to .*number 1 .* rank 1 to .*number 2"):
        twins[r]([1])
    with pytest.raises(RuntimeError, match="differ in order: rank 0 came to broadcast"):
        step([1, 2], [0, 1]) if r else broadcast(w)
    with pytest.raises(RuntimeError, match="rank 0 has nothing more where rank 1 has w: float64"):
        broadcast([w] * (1 + r))
    with pytest.raises(IndexError) if r else pytest.raises(RuntimeError, match="Rank 1 failed a check"):
        step([1, 2], [0, 5 * r])
    assert not w.get_value().any()
    step([r, 2], [0, 1])
    assert w.get_value().tolist() == [0.5, 2]
    """
    succeed(2, script, tmp_path)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
        pytest.param("os._exit(3)", "", marks=pytest.mark.full),
    ],
)
def test_a_fault_in_one_rank_ends_those_that_wait_and_those_that_work(fault, message, tmp_path):
    script = (
        f"{STEP}import time\nif rank() == 1: {fault}\nif rank() == 2: time.sleep(3600)\nstep([1.0])\nprint('went on')"
    )
    status, output = run_job(3, script, tmp_path, flags="device=numpy")
    assert status != 0 and message in output and "went on\n" not in output


def test_a_rank_that_ends_early_is_named(tmp_path):
    status, output = run_job(2, f"{STEP}if rank() == 0: step([1.0])", tmp_path, flags="device=numpy")
    assert status != 0 and "but rank 1 to the end of the script" in output


def test_a_launcher_of_another_mpi_is_an_error_not_many_lone_ranks(tmp_path):
    status, output = run_job(None, "", tmp_path, OMPI_COMM_WORLD_SIZE="2")
    assert status != 0 and "sees only one" in output


def test_a_launcher_without_mpi4py_is_an_error(tmp_path):
    script = "import sys; sys.modules['mpi4py'] = None; import symcl.distributed"
    status, output = run_job(None, script, tmp_path, prelude="", PMI_SIZE="2")
    assert status != 0 and "pip install mpi4py" in output

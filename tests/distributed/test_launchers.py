"""Tasks that a launcher starts and MPI does not connect must not train alone."""

import os

import pytest

from symcl.distributed import _launchers
from tests.distributed.jobs import run_job, succeed

BATCH = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_TASK_PID": "1"}
STEP = BATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "8"}
SHELL = STEP | {"SLURM_PTY_PORT": "40000"}


@pytest.mark.parametrize(
    ("variables", "has_terminal", "remedy"),
    [
        ({}, False, None),
        (BATCH, False, None),
        (STEP | {"SLURM_STEP_NUM_TASKS": "1"}, False, None),
        (STEP, False, "--mpi=pmix"),
        (STEP | {"PMIX_RANK": "0"}, False, "--mpi=pmi2"),
        (STEP | {"PMI_SIZE": "8", "PMI_RANK": "0"}, False, "MPI4PY_LIBMPI"),
        (STEP | {"PMI_SIZE": "1", "PMI_RANK": "0"}, False, None),  # mpiexec -n 1, with a daemon on each of 8 hosts
        (SHELL, True, None),
        (SHELL | {"SLURM_TASK_PID": "this process"}, True, "--mpi"),
        (SHELL, False, "--mpi"),  # a second srun, from that shell
        ({"WORLD_SIZE": "4", "RANK": "0"}, False, "torchrun"),
        ({"WORLD_SIZE": "1", "RANK": "0"}, False, None),
        ({"WORLD_SIZE": "4"}, False, None),
        ({"WORLD_SIZE": "large", "RANK": "first"}, False, None),
        ({"FLUX_JOB_SIZE": "2"}, False, "flux run"),
        ({"JSM_NAMESPACE_SIZE": "6"}, False, "jsrun"),
        ({"ALPS_APP_PE": "3"}, False, "MPI4PY_LIBMPI"),
    ],
)
def test_which_environments_promise_several_ranks(variables, has_terminal, remedy, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {k: v.replace("this process", str(os.getpid())) for k, v in variables.items()})
        patch.setattr(os, "isatty", lambda _: has_terminal)
        found = _launchers.remedy_if_alone()
    assert remedy in found if remedy else found == ""


@pytest.mark.parametrize("prelude", ["", "import sys; sys.modules['mpi4py'] = None\n"], ids=["mpi4py", "none"])
def test_srun_without_mpi_is_an_error_that_names_the_option(prelude, tmp_path):
    status, output = run_job(None, "import symcl.distributed; print('trained')", tmp_path, prelude=prelude, **STEP)
    assert status != 0 and "--mpi=" in output and "trained\n" not in output


def test_a_plain_script_in_a_batch_job_is_one_rank_without_mpi4py(tmp_path):
    assert succeed(None, "print(rank(), size(), 'mpi4py' in sys.modules)", tmp_path, **BATCH) == "0 1 False\n"


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_the_children_of_ranks_in_a_step_are_no_ranks(ranks, tmp_path):
    script = """
        import subprocess
        code = "import sys, symcl.distributed as d; print(d.rank(), d.size(), 'mpi4py' in sys.modules)"
        assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{rank()} {size()} False\\n"
    """
    succeed(ranks, script, tmp_path, **STEP)

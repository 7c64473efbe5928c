"""Starts real MPI jobs, which talk over this machine's loopback interface and shared memory only."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

TIMEOUT = 300  # only a hang takes this long
ROOT = Path(__file__).resolve().parents[2]
LOOPBACK = {"MPIR_CVAR_CH4_NETMOD": "ucx", "UCX_TLS": "self,sm"}

PRELUDE = """
import os, sys
import numpy as np
import symcl, symcl.tensor as T
from symcl.distributed import all_reduce, broadcast, rank, shard, size
"""


def launcher():
    """The command that starts ranks on this machine."""
    program = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
    assert program, "These tests need the mpiexec of `pip install mpich`."
    return [program, "-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]


def run_job(ranks, script, folder, flags="", prelude=PRELUDE, **variables):
    """Run a script in `folder` to its end, with `mpiexec -n ranks`, or with no launcher if `ranks` is None."""
    path = folder / "job.py"
    path.write_text(prelude + textwrap.dedent(script))
    command = [*launcher(), "-n", str(ranks)] if ranks else []
    environment = os.environ | LOOPBACK | variables
    environment |= {"SYMCL_FLAGS": f"{os.environ['SYMCL_FLAGS']},{flags}", "PYTHONPATH": str(ROOT)}
    process = subprocess.Popen(
        [*command, sys.executable, path],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        output = process.communicate(timeout=TIMEOUT)[0]
    finally:
        process.terminate()  # which mpiexec passes on to the ranks
    return process.returncode, output


def succeed(*arguments, **options):
    """The output of a job, which must end with status 0."""
    status, output = run_job(*arguments, **options)
    assert status == 0, output
    return output

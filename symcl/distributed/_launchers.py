"""Detection of the launcher that started this process, from its environment variables."""

import os

# MPICH and Intel MPI, Open MPI, and MVAPICH give the job's size. PMIx, Cray's and MPICH's by port give only a rank.
_MPI_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_MPI_RANKS = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE")
_WRONG_MPI = "Use the mpiexec that belongs to mpi4py's library, or set MPI4PY_LIBMPI to the launcher's own libmpi."
# Launchers that can start tasks without connecting them: the variable that counts the tasks, and the remedy.
# Slurm's SLURM_NTASKS would not do, as a batch script has it too.
_OTHER_LAUNCHERS = {
    "SLURM_STEP_NUM_TASKS": "Give srun the option --mpi=pmix or --mpi=pmi2, to suit the MPI library (see --mpi=list).",
    "FLUX_JOB_SIZE": "Give `flux run` the option -o pmi=simple or -o pmi=pmix, to suit the MPI library.",
    "JSM_NAMESPACE_SIZE": "Under jsrun, set MPI4PY_LIBMPI to the cluster's own libmpi.",
    "WORLD_SIZE": "Start the script with mpiexec: torchrun and its kin do not set up MPI.",
}


def _exceeds(name: str, number: int) -> bool:
    value = os.environ.get(name, "")
    return value.isdecimal() and int(value) > number


def _is_typed_into_srun_shell() -> bool:
    """Whether this is a command in the shell of `srun --pty`, which runs once however many tasks were asked for."""
    is_the_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in os.environ and not is_the_task and any(map(os.isatty, (0, 1, 2)))


def is_under_mpi() -> bool:
    """Whether an MPI launcher started this process, or one of its ancestors."""
    return not os.environ.keys().isdisjoint(_MPI_SIZES + _MPI_RANKS)


def remedy_if_alone() -> str:
    """If a launcher started several ranks, what to do should MPI see only one. Otherwise nothing."""
    counts = [name for name in _OTHER_LAUNCHERS if _exceeds(name, 1)]
    if "RANK" not in os.environ:
        counts = [name for name in counts if name != "WORLD_SIZE"]
    if _is_typed_into_srun_shell():
        counts = [name for name in counts if name != "SLURM_STEP_NUM_TASKS"]
    is_one_of_several = any(_exceeds(name, 1) for name in _MPI_SIZES) or any(_exceeds(name, 0) for name in _MPI_RANKS)
    # mpiexec may start its daemons through one of the other launchers, whose count is then of hosts.
    if not is_one_of_several and not os.environ.keys().isdisjoint(_MPI_SIZES):
        return ""
    remedies = [_OTHER_LAUNCHERS[name] for name in counts]
    if is_one_of_several:
        return " ".join([_WRONG_MPI, *remedies])
    return " ".join([*remedies, f"For independent tasks, unset {' and '.join(counts)} in each."]) if counts else ""

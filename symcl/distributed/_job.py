"""The MPI job that this process belongs to: joining it, its collectives, and the checks that the ranks agree."""

import atexit
import hashlib
import os
import sys
import time
from itertools import zip_longest
from types import ModuleType
from typing import Any

import numpy as np

from symcl.distributed import _launchers
from symcl.graph.core import Array
from symcl.linker.opencl import selection

# Tells a rank's child processes, which inherit the launcher's variables, that they are no ranks.
_MEMBER_VARIABLE = "SYMCL_MPI_MEMBER"
_MAX_ELEMENTS = 2**30  # in one message, whose count is a C int before MPI 4
_SPIN_SECONDS, _LONGEST_SLEEP = 2e-4, 0.05
_EXIT = ["the end of the script"]


class Job:
    """An MPI job, as one rank sees it. Without a `communicator` this is the only rank, or a rank's child process."""

    def __init__(self, rank: int = 0, size: int = 1, mpi: Any = None, communicator: Any = None) -> None:
        # `mpi` is the module mpi4py.MPI, which is optional and so has no types here.
        self.rank, self.size, self._mpi, self._communicator = rank, size, mpi, communicator
        self._process = os.getpid()

    @property
    def is_member(self) -> bool:
        """Whether this process can talk to other ranks."""
        return self._communicator is not None and self._process == os.getpid() and not self._mpi.Is_finalized()

    def check_collective(self, description: list[str], has_failed: bool = False) -> None:
        """Wait for all ranks, and raise RuntimeError unless they all came with this description and none has failed.

        MPI itself would hang, or add up unrelated numbers. A rank that `has_failed` raises its own error afterwards.
        """
        if not self.is_member:
            raise RuntimeError(
                "Only a rank itself can communicate, until MPI is finalised: not a process that it started. "
                "Call broadcast, and functions with an all_reduce, in the main process."
            )
        descriptions, failed = self._compare(description, has_failed)
        if descriptions and not has_failed:
            raise RuntimeError(_mismatch(descriptions))
        if failed is not None and not has_failed:
            raise RuntimeError(f"Rank {failed} failed a check before {description[0]}, so no rank went on.")

    def _compare(self, description: list[str], has_failed: bool = False) -> tuple[list[list[str]], int | None]:
        """Every rank's description if they differ, and a rank that has failed if there is one."""
        digest = int.from_bytes(hashlib.blake2b(repr(description).encode(), digest_size=7).digest())
        words = np.array([digest, -digest, self.rank if has_failed else -1], "int64")
        request, start = self._communicator.Iallreduce(self._mpi.IN_PLACE, words, self._mpi.MAX), time.monotonic()
        try:
            # MPI's own wait spins, which takes the core from this rank's CPU device, and holds Ctrl-C back.
            while not request.Test():
                if (waited := time.monotonic() - start) > _SPIN_SECONDS:
                    time.sleep(min(waited / 50, _LONGEST_SLEEP))
        except BaseException:  # the message is still on its way, so the ranks can never be in step again
            sys.excepthook(*sys.exc_info())
            self.abort()
        descriptions = [] if words[0] == -words[1] else self._communicator.allgather(description)
        return descriptions, int(words[2]) if words[2] >= 0 else None

    def all_reduce(self, values: Array) -> None:
        """Replace a flat array by its sum over the ranks."""
        for start in range(0, values.size, _MAX_ELEMENTS):
            self._communicator.Allreduce(self._mpi.IN_PLACE, values[start : start + _MAX_ELEMENTS], self._mpi.SUM)

    def broadcast(self, values: Array) -> None:
        """Replace a flat array by rank 0's."""
        for start in range(0, values.size, _MAX_ELEMENTS):
            self._communicator.Bcast(values[start : start + _MAX_ELEMENTS])

    def leave(self) -> None:
        """Wait for the others to end too. Any that come to a collective instead get an error."""
        while self.is_member and self._compare(_EXIT)[0]:
            pass

    def abort(self) -> None:
        """End every rank. Python would finalise MPI at exit instead, which waits for them."""
        if self.is_member:
            try:
                print(
                    f"symcl: rank {self.rank} of {self.size} failed, which ends the job.", file=sys.stderr, flush=True
                )
                sys.stdout.flush()
                time.sleep(0.2)  # a launcher drops the output that it has not passed on yet
            finally:
                self._mpi.COMM_WORLD.Abort(1)


def _mismatch(descriptions: list[list[str]]) -> str:
    first = descriptions[0]
    number, other = next((number, other) for number, other in enumerate(descriptions) if other != first)
    if first[0] != other[0]:
        difference = f"differ in order: rank 0 came to {first[0]}, but rank {number} to {other[0]}"
    else:
        ours, theirs = next(pair for pair in zip_longest(first, other, fillvalue="nothing more") if pair[0] != pair[1])
        difference = f"differ in their arrays: for {first[0]}, rank 0 has {ours} where rank {number} has {theirs}"
    return (
        f"The ranks' collectives {difference}. Every rank must make and run the same collectives in the same order, "
        "with the same shapes and dtypes. Look for one under `if rank() == 0`, or for unequal numbers of batches."
    )


def _import_mpi(remedy: str) -> ModuleType:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI library
        raise ImportError(
            f"This process is part of an MPI job, but mpi4py cannot be loaded: {error}\n"
            f"Run `pip install mpi4py`, and `pip install mpich` too if the machine has no MPI of its own. {remedy}"
        ) from None
    if not MPI.Is_initialized():
        MPI.Init_thread()
    return MPI


def _share_host(mpi: ModuleType, communicator: Any) -> None:
    """Take a device, and on PoCL a share of the cores, by this rank's number on its host."""
    local_ranks = communicator.Split_type(mpi.COMM_TYPE_SHARED)
    selection.local_rank = local_ranks.rank
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    sharers = sum(not allowed.isdisjoint(theirs) for theirs in local_ranks.allgather(allowed))
    local_ranks.Free()
    limits = ("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")  # the name up to PoCL 3, and since
    if os.environ.keys().isdisjoint(limits):
        os.environ.update(dict.fromkeys(limits, str(max(len(allowed) // sharers, 1))))


def _join() -> Job:
    remedy = _launchers.remedy_if_alone()
    member = os.environ.get(_MEMBER_VARIABLE)
    if member and not (member == "0 1" and remedy):  # an only rank may itself have started a job
        return Job(*map(int, member.split()))
    if not (remedy or _launchers.is_under_mpi() or "mpi4py.MPI" in sys.modules):
        return Job()
    mpi = _import_mpi(remedy)
    world = mpi.COMM_WORLD
    if world.size == 1:
        if remedy:
            raise RuntimeError(
                f"The launcher started several ranks, but {mpi.get_vendor()[0]}, which mpi4py loaded, sees only one, "
                f"so each would train alone. {remedy}"
            )
        if _launchers.is_under_mpi():
            os.environ[_MEMBER_VARIABLE] = "0 1"
        return Job()
    job = Job(world.rank, world.size, mpi, world.Dup())  # a communicator apart from the user's messages
    os.environ[_MEMBER_VARIABLE] = f"{job.rank} {job.size}"
    report = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        try:
            report(*exception)
        finally:
            job.abort()

    sys.excepthook = report_and_abort
    atexit.register(job.leave)
    _share_host(mpi, world)
    return job


JOB = _join()

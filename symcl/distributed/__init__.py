"""Data-parallel training over MPI. Start the script with `mpiexec -n 4 python train.py`; see docs/mpi.md.

Importing this module joins the job, so import it before any device is used. Without a launcher the script is the only
rank, and mpi4py is not even imported.
"""

from collections.abc import Iterable, Mapping
from typing import Protocol, Self, TypeVar

import numpy as np

from symcl.distributed import _job
from symcl.distributed._all_reduce import all_reduce
from symcl.graph.core import SharedVariable, Variable
from symcl.graph.dtypes import DTYPES
from symcl.tensor.sharedvar import TensorSharedVariable

__all__ = ["all_reduce", "broadcast", "rank", "shard", "size"]


class _Sliceable(Protocol):
    """A sequence whose slices have its own type, such as a list or an array."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> Self: ...


_Data = TypeVar("_Data", bound=_Sliceable)


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    return _job.JOB.rank


def size() -> int:
    """The number of ranks."""
    return _job.JOB.size


def _listed(given: object) -> list[TensorSharedVariable]:
    if isinstance(given, Mapping):
        given = [value if isinstance(key, str) else key for key, value in given.items()]
    variables = []
    for item in given if isinstance(given, Iterable) and not isinstance(given, Variable | np.ndarray) else [given]:
        if not isinstance(item, TensorSharedVariable):
            raise TypeError(f"broadcast takes shared variables, as from symcl.shared, but got {item!r:.80}.")
        variables.append(item)
    return variables


def broadcast(shared_variables: SharedVariable | Iterable[SharedVariable] | Mapping[str, SharedVariable]) -> None:
    """Give shared variables the values that they have in rank 0. Every rank must call it, with the same shapes.

    It takes one variable, several, the `updates` of an optimiser, or a dictionary from names to variables.
    """
    variables = _listed(shared_variables)
    job = _job.JOB
    if job.size == 1:
        return
    job.check_collective(
        ["broadcast", *(f"{x.name or 'unnamed'}: {x.dtype} of shape {x.stored_shape}" for x in variables)]
    )
    for variable in variables:
        shape = variable.stored_shape
        value = (
            np.array(variable.get_value(), order="C")
            if job.rank == 0
            else np.empty(shape, DTYPES[variable.dtype].numpy)
        )
        job.broadcast(value.reshape(-1).view("uint8"))
        if job.rank != 0:
            variable.set_value(value)


def shard(data: _Data, *, drop_last: bool = True) -> _Data:
    """This rank's rows of an array, or of anything else that has a length and can be sliced: every `size()`th one.

    With `drop_last`, all ranks get equally many, so that they take equally many steps, and up to `size() - 1` rows at
    the end are left out. Without it each row goes to one rank, as an evaluation needs.
    Batch `i` of `n` rows, over all ranks, is batch `i` of `n * size()` rows of the whole.
    """
    if isinstance(data, Variable):
        raise TypeError(f"shard takes the data itself, not the variable {data}. Use symcl.shared(shard(array)).")
    rows, ranks = len(data), size()
    if drop_last and 0 < rows < ranks:
        raise ValueError(f"Cannot shard {rows} rows over {ranks} ranks. Pass one array at a time, with a row for each.")
    return data if ranks == 1 else data[rank() : rows - rows % ranks * drop_last : ranks]

"""Parameter files: the values of shared variables in the safetensors and .npz formats."""

import contextlib
import os
import secrets
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from operator import setitem
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from symcl.compile.aliases import original
from symcl.configuration import suggestion
from symcl.graph.core import SharedVariable
from symcl.graph.dtypes import DTYPES, is_float
from symcl.saving.array_files import read_arrays
from symcl.saving.array_writers import write_arrays

Parameters: TypeAlias = Iterable[SharedVariable] | Mapping[str, SharedVariable]

_FORMAT = 1
_FORMAT_KEY = "symcl_format"  # in safetensors' metadata, or in the comment of a .npz archive
_SUFFIXES = (".safetensors", ".npz")


def save_parameters(path: str | os.PathLike[str], parameters: Parameters) -> None:
    """Write the values of shared variables to a .safetensors or .npz file.

    `parameters` is a list of variables with distinct names, or a dict from names to variables. If the write fails or
    is interrupted, a file that was there stays as it was.
    """
    suffix = _suffix(path)
    named = _named(parameters)
    if suffix == ".safetensors" and "__metadata__" in named:
        raise ValueError("safetensors reserves the name '__metadata__'. Give the parameter another.")
    with contextlib.ExitStack() as holds:
        # All first, so that a slow write sees one moment's values.
        arrays = {name: holds.enter_context(variable.borrowed_storage()) for name, variable in named.items()}
        with _atomic_write(path) as file:
            write_arrays(file, suffix, arrays, {_FORMAT_KEY: str(_FORMAT)})


def load_parameters(
    path: str | os.PathLike[str], parameters: Parameters, *, ignore_extra: bool = False, cast: bool = False
) -> None:
    """Set shared variables from a .safetensors or .npz file: all of them, or on any mismatch none.

    The file must hold each parameter's name with its present shape and dtype. With `ignore_extra` it may hold other
    names too, and with `cast` one float dtype is converted to another, if its values are in range.
    """
    named = _named(parameters)
    stored, extra, metadata = read_arrays(path, _suffix(path), named)
    if (version := int(metadata.get(_FORMAT_KEY, _FORMAT))) > _FORMAT:
        raise ValueError(f"{os.fspath(path)} has format {version}, but this symcl reads up to {_FORMAT}. Upgrade it.")
    faults, values = [], []
    for name, variable in named.items():
        if name not in stored:
            faults.append(f"{name!r} is not in the file.{suggestion(name, extra)}")
            continue
        array, dtype = stored.pop(name)
        floats = is_float(variable.dtype) and (array.dtype.kind == "f" or is_float(dtype))
        if array.shape != variable.stored_shape:
            faults.append(f"{name!r} has shape {variable.stored_shape}, but {array.shape} in the file.")
        elif dtype != variable.dtype and not (cast and floats):
            remedy = " Pass cast=True to convert it." if floats else ""
            faults.append(f"{name!r} is {variable.dtype}, but {dtype} in the file.{remedy}")
        else:
            try:
                with np.errstate(all="ignore", over="raise"):
                    values.append(np.asarray(array, DTYPES[variable.dtype].numpy, order="C"))
            except FloatingPointError:
                faults.append(f"{name!r} has values in the file that are too large for {variable.dtype}.")
    if extra and not ignore_extra:
        faults.append(f"The file also holds {', '.join(map(repr, extra))}. Pass ignore_extra=True to skip them.")
    if faults:
        raise ValueError("\n  ".join([f"{os.fspath(path)} does not fit the parameters, so none was changed:", *faults]))
    for value in values:
        value.flags.writeable = False
    targets = [vars(original(x)) for x in named.values()]
    previous = [target["storage"] for target in targets]
    deque(map(setitem, targets, repeat("storage"), values), maxlen=0)  # runs no bytecode, so Ctrl-C cannot split it
    del previous


def _suffix(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise ValueError(f"The file's name must end in {' or '.join(_SUFFIXES)}, but is {os.fspath(path)!r}.")
    return suffix


def _named(parameters: Parameters) -> dict[str, SharedVariable]:
    if isinstance(parameters, SharedVariable):
        parameters = [parameters]
    pairs = parameters.items() if isinstance(parameters, Mapping) else [(getattr(x, "name", ""), x) for x in parameters]
    named: dict[str, SharedVariable] = {}
    remedy = "Name each variable, or pass a dict from names to variables."
    for position, (name, variable) in enumerate(pairs):
        if not isinstance(variable, SharedVariable):
            raise TypeError(f"Parameter {position} must be a shared variable, but is {variable!r:.80}.")
        if not isinstance(name, str) or not name or "\0" in name:
            raise ValueError(f"Parameter {position}, a {variable.type}, needs a name, but has {name!r}. {remedy}")
        if named.setdefault(name, variable) is not variable:
            raise ValueError(f"Two parameters are named {name!r}. {remedy}")
    return named


@contextlib.contextmanager
def _atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is wholly on disk."""
    target = Path(os.path.realpath(path))  # a link stays a link
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {os.fspath(path)}: there is no folder {target.parent}.")
    temporary = target.with_name(f".symcl-{secrets.token_hex(8)}.partial")
    try:
        with open(temporary, "xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)

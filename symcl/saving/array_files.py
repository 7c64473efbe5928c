"""Readers of safetensors and .npz files. They decode only the wanted arrays, so the others may be of any kind."""

import json
import os
import zipfile
import zlib
from collections.abc import Collection
from typing import NamedTuple

import ml_dtypes
import numpy as np

from symcl.graph.core import Array
from symcl.graph.dtypes import DTYPES, DType


class StoredArray(NamedTuple):
    """An array, and the name of the dtype that it has in its file. One that symcl lacks is held exactly in float32."""

    array: Array
    dtype: str


class FileContents(NamedTuple):
    """The arrays that were read from a file, and the names of the rest."""

    arrays: dict[str, StoredArray]
    other_names: list[str]
    metadata: dict[str, str]  # an .npz archive's is its comment, as `key=value`


def _safetensors_code(row: DType) -> str:
    return "BOOL" if row.kind == "b" else f"{row.kind.upper()}{row.bits}"


# NumPy's dtypes, by safetensors' codes. Variables cannot have those from ml_dtypes, which are read into float32.
_FILE_DTYPES: dict[str, np.dtype[np.generic]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
} | {_safetensors_code(row): row.numpy for row in DTYPES.values()}


def _read_safetensors(path: str | os.PathLike[str], wanted: Collection[str]) -> FileContents:
    import safetensors

    arrays = {}
    with open(path, "rb") as file:
        try:
            with safetensors.safe_open(path, "numpy"):  # checks the header; it cannot give the dtypes that NumPy lacks
                pass
        except safetensors.SafetensorError as error:
            raise ValueError(str(error)) from error
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, metadata = file.tell(), header.pop("__metadata__", None) or {}
        for name in filter(wanted.__contains__, header):
            code, shape, (first, last) = (header[name][key] for key in ("dtype", "shape", "data_offsets"))
            file.seek(start + first)
            if code not in _FILE_DTYPES:
                raise ValueError(f"{name!r} has the dtype {code}, which symcl cannot convert.")
            dtype = _FILE_DTYPES[code]
            bits = np.fromfile(file, f"<u{dtype.itemsize}", (last - first) // dtype.itemsize)
            array = bits.astype(f"=u{dtype.itemsize}", copy=False).view(dtype).reshape(shape)
            arrays[name] = StoredArray(array if dtype.name in DTYPES else array.astype("float32"), dtype.name)
    return FileContents(arrays, [name for name in header if name not in arrays], metadata)


def _read_npz(path: str | os.PathLike[str], wanted: Collection[str]) -> FileContents:
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        read = {name: np.asarray(archive[name]) for name in archive.files if name in wanted}
        assert archive.zip is not None
        key, _, value = archive.zip.comment.decode(errors="replace").partition("=")
        arrays = {name: StoredArray(array, array.dtype.name) for name, array in read.items()}
        return FileContents(arrays, [name for name in archive.files if name not in arrays], {key: value})


def read_arrays(path: str | os.PathLike[str], suffix: str, wanted: Collection[str]) -> FileContents:
    """Those of the wanted arrays that a file holds, and the names of its others."""
    try:
        return (_read_safetensors if suffix == ".safetensors" else _read_npz)(path, wanted)
    except (zipfile.BadZipFile, zlib.error, EOFError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot read {os.fspath(path)} as a {suffix} file of arrays: {error}") from error

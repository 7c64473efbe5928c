"""Readers of safetensors and .npz files. They decode only the wanted arrays, so the others may be of any kind."""

import json
import os
import zipfile
import zlib
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from symcl.graph.core import Array
from symcl.graph.dtypes import DTYPES


class StoredArray(NamedTuple):
    """An array, and the name of the dtype that it has in its file. One that NumPy lacks is held exactly in float32."""

    array: Array
    dtype: str


class FileContents(NamedTuple):
    """The arrays that were read from a file, and the names of the rest."""

    arrays: dict[str, StoredArray]
    other_names: list[str]
    metadata: dict[str, str]  # an .npz archive's is its comment, as `key=value`


def _from_bfloat16(raw: Array) -> Array:
    return (raw.view("<u2").astype("uint32") << 16).view("float32")


def _from_e5m2(raw: Array) -> Array:
    return (raw.astype("uint16") << 8).view("float16").astype("float32")


def _from_e4m3(raw: Array) -> Array:
    # In a float16, whose exponent bias is 8 more, the bits need only scaling. The format has no infinity.
    magnitudes = ((raw & 127).astype("uint16") << 7).view("float16").astype("float32") * 256
    magnitudes[raw & 127 == 127] = np.nan
    return np.where(raw & 128, -magnitudes, magnitudes)


# The floats that NumPy lacks, by safetensors' code: the usual name, and the decoder of the bytes.
_DECODED_FLOATS = {
    "BF16": ("bfloat16", _from_bfloat16),
    "F8_E5M2": ("float8_e5m2", _from_e5m2),
    "F8_E4M3": ("float8_e4m3fn", _from_e4m3),
}
_DTYPE_NAMES = {name.replace("float", "f").replace("uint", "u").replace("int", "i").upper(): name for name in DTYPES}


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
            raw = np.fromfile(file, "uint8", last - first)
            if code in _DTYPE_NAMES:
                dtype = _DTYPE_NAMES[code]
                array = raw.view(DTYPES[dtype].numpy.newbyteorder("<"))
            elif code in _DECODED_FLOATS:
                dtype, decode = _DECODED_FLOATS[code]
                array = decode(raw)
            else:
                raise ValueError(f"{name!r} has the dtype {code}, which symcl cannot convert.")
            arrays[name] = StoredArray(array.reshape(shape), dtype)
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

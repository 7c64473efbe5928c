"""Reads chosen arrays from safetensors and .npz files. The others may be of any kind, as they are not decoded."""

import json
import os
import zipfile
import zlib
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from symcl.graph.core import Array


class Stored(NamedTuple):
    """An array, and the name of the dtype that it has in its file. One that NumPy lacks is held exactly in float32."""

    array: Array
    dtype: str


class Contents(NamedTuple):
    """What was read of a file. An .npz archive's metadata is its comment, as `key=value`."""

    arrays: dict[str, Stored]
    other_names: list[str]
    metadata: dict[str, str]


def _from_bfloat16(raw: Array) -> Array:
    return (raw.view("<u2").astype("uint32") << 16).view("float32")


def _from_e5m2(raw: Array) -> Array:
    return (raw.astype("uint16") << 8).view("float16").astype("float32")


def _from_e4m3(raw: Array) -> Array:
    """Moved into a float16, whose exponent's bias is 8 more, these need only scaling. They have no infinity."""
    magnitudes = ((raw & 127).astype("uint16") << 7).view("float16").astype("float32") * 256
    magnitudes[raw & 127 == 127] = np.nan
    return np.where(raw & 128, -magnitudes, magnitudes)


# By safetensors' name for each dtype: its usual name, and what makes values of its bytes.
_NARROW_FLOATS = {
    "BF16": ("bfloat16", _from_bfloat16),
    "F8_E5M2": ("float8_e5m2", _from_e5m2),
    "F8_E4M3": ("float8_e4m3fn", _from_e4m3),
}
_NUMPY_DTYPES = {"BOOL": "bool"} | {
    f"{kind[0].upper()}{bits}": f"{kind}{bits}"
    for kind in ("int", "uint", "float")
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


def _read_safetensors(path: str | os.PathLike[str], wanted: Collection[str]) -> Contents:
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
            if code in _NUMPY_DTYPES:
                dtype = _NUMPY_DTYPES[code]
                array = raw.view(np.dtype(dtype).newbyteorder("<"))
            elif code in _NARROW_FLOATS:
                dtype, decode = _NARROW_FLOATS[code]
                array = decode(raw)
            else:
                raise ValueError(f"{name!r} has the dtype {code}, which symcl cannot convert.")
            arrays[name] = Stored(array.reshape(shape), dtype)
    return Contents(arrays, [name for name in header if name not in arrays], metadata)


def _read_npz(path: str | os.PathLike[str], wanted: Collection[str]) -> Contents:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        for name in filter(wanted.__contains__, members):
            with archive.open(members[name]) as file:
                array = np.lib.format.read_array(file, allow_pickle=False)
            arrays[name] = Stored(array, array.dtype.name)
        key, _, value = archive.comment.decode(errors="replace").partition("=")
    return Contents(arrays, [name for name in members if name not in arrays], {key: value})


def read_arrays(path: str | os.PathLike[str], suffix: str, wanted: Collection[str]) -> Contents:
    """Those of the wanted arrays that a file holds, and the names of its others."""
    try:
        return (_read_safetensors if suffix == ".safetensors" else _read_npz)(path, wanted)
    except (zipfile.BadZipFile, zlib.error, EOFError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot read {os.fspath(path)} as a {suffix} file of arrays: {error}") from error

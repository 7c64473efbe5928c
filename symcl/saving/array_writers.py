"""Writers of safetensors and .npz files, which hold only a piece of one array in memory at a time.

The libraries' own take all the arrays at once, and safetensors then makes a second copy of them.
"""

import json
import zipfile
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import numpy as np

from symcl.graph.core import Array
from symcl.graph.dtypes import DTYPES
from symcl.linker.array import DeviceArray, RuntimeValue

_PIECE_BYTES = 2**24


def _pieces(array: RuntimeValue) -> Iterator[Array]:
    """The elements in row-major order, little-endian."""
    for start in range(0, array.nbytes, _PIECE_BYTES):
        stop = min(start + _PIECE_BYTES, array.nbytes)
        if isinstance(array, DeviceArray):
            piece = array.device.download_bytes(array._data, start, stop).view(array.dtype)
        else:
            piece = array.reshape(-1)[start // array.itemsize : stop // array.itemsize]
        yield np.ascontiguousarray(piece, array.dtype.newbyteorder("<"))


def _write_safetensors(file: BinaryIO, arrays: Mapping[str, RuntimeValue], metadata: Mapping[str, str]) -> None:
    names = sorted(arrays, key=lambda name: -arrays[name].dtype.itemsize)  # so that each is aligned with no gaps
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        array, row = arrays[name], DTYPES[arrays[name].dtype.name]
        dtype = "BOOL" if row.kind == "b" else f"{row.kind.upper()}{row.bits}"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [end, end := end + array.nbytes]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.writelines(piece.data for piece in _pieces(arrays[name]))


def _write_npz(file: BinaryIO, arrays: Mapping[str, RuntimeValue], metadata: Mapping[str, str]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = " ".join(f"{key}={value}" for key, value in metadata.items()).encode()
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": array.dtype.newbyteorder("<").str, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(member, header)
                member.writelines(piece.view("uint8").data for piece in _pieces(array))


def write_arrays(file: BinaryIO, suffix: str, arrays: Mapping[str, RuntimeValue], metadata: Mapping[str, str]) -> None:
    """Write the arrays in the format of a file with this suffix."""
    (_write_safetensors if suffix == ".safetensors" else _write_npz)(file, arrays, metadata)

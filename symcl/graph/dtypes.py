"""The dtype table, from which every layer takes what it knows of a dtype.

Variables and tensors name their dtype by a string, as Theano's do. `DTYPES[name]` is its row.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from symcl.configuration import config

Kind: TypeAlias = Literal["b", "i", "u", "f"]  # bool, signed, unsigned, floating point


@dataclass(frozen=True)
class Conversion:
    """OpenCL C for a float that kernels store in fewer bits than they compute with.

    `{n}` is the number of lanes, or nothing for a scalar, and `{a}` is "a" where a vector is known to be aligned.
    """

    bits_dtype: str  # the unsigned integer of the same width
    load: str  # the widened value at the pointer `{place}`
    store: str  # rounds `{value}` to nearest even, and writes it `{offset}` elements after `{place}`


@dataclass(frozen=True)
class DType:
    """One row of the dtype table."""

    name: str
    kind: Kind
    bits: int  # in memory
    c_type: str  # of an element in a buffer
    compute: str  # the dtype that holds a value inside a kernel; for a float, also that of its sums
    conversion: Conversion | None = None  # None if a C cast does it

    @cached_property
    def numpy(self) -> np.dtype[np.generic]:
        """The NumPy dtype."""
        return np.dtype(self.name)

    @property
    def itemsize(self) -> int:
        """The bytes of an element in memory."""
        return self.bits // 8


_HALF = Conversion("uint16", "vload{a}_half{n}(0, {place})", "vstore{a}_half{n}_rte({value}, {offset}, {place})")

DTYPES = {
    row.name: row
    for row in (
        DType("bool", "b", 8, "uchar", "int32"),
        DType("int8", "i", 8, "char", "int8"),
        DType("int16", "i", 16, "short", "int16"),
        DType("int32", "i", 32, "int", "int32"),
        DType("int64", "i", 64, "long", "int64"),
        DType("uint8", "u", 8, "uchar", "uint8"),
        DType("uint16", "u", 16, "ushort", "uint16"),
        DType("uint32", "u", 32, "uint", "uint32"),
        DType("uint64", "u", 64, "ulong", "uint64"),
        DType("float16", "f", 16, "half", "float32", _HALF),
        DType("float32", "f", 32, "float", "float32"),
        DType("float64", "f", 64, "double", "float64"),
    )
}

SIGNED_DTYPES, UNSIGNED_DTYPES, FLOAT_DTYPES = (
    tuple(name for name, row in DTYPES.items() if row.kind == kind) for kind in "iuf"
)
INTEGER_DTYPES = SIGNED_DTYPES + UNSIGNED_DTYPES


def dtype_name(dtype: DTypeLike | None) -> str:
    """The name of a supported dtype, from anything that NumPy understands or from "floatX"."""
    if isinstance(dtype, str) and dtype in DTYPES:
        return dtype
    name = config.floatX if isinstance(dtype, str) and dtype == "floatX" else np.dtype(dtype).name
    if name not in DTYPES:
        raise TypeError(f"symcl has no dtype {name!r}. Use one of: {', '.join(DTYPES)}.")
    return name


@cache
def upcast(*dtypes: str) -> str:
    """The smallest dtype that holds values of all the given dtypes."""
    return np.result_type(*dtypes).name


def is_float(dtype: str) -> bool:
    """Whether the dtype is floating point."""
    return dtype in FLOAT_DTYPES


def is_narrow_float(dtype: str) -> bool:
    """Whether the dtype is a float that is stored in fewer bits than it is computed with."""
    return DTYPES[dtype].conversion is not None


def widened_dtype(dtype: str) -> str:
    """The dtype to do several steps of arithmetic in: a narrow float's compute dtype, and any other dtype itself."""
    return DTYPES[dtype].compute if is_narrow_float(dtype) else dtype

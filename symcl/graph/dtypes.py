"""The dtype table, from which every layer takes what it knows of a dtype.

Variables and tensors name their dtype by a string, as Theano's do. `DTYPES[name]` is its row. `DTYPES` lists the
dtypes that variables may have. It also finds the rows of `STORAGE_DTYPES`, which only the compiler's own tensors have.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, TypeAlias

import ml_dtypes  # noqa: F401  # it adds bfloat16 to the names that NumPy knows
import numpy as np
from numpy.typing import DTypeLike

from symcl.configuration import config

Kind: TypeAlias = Literal["b", "i", "u", "f"]  # bool, signed, unsigned, floating point


@dataclass(frozen=True)
class Conversion:
    """OpenCL C for a float that kernels store in fewer bits than they compute with.

    `{n}` is the number of lanes, and `{a}` is "a" where a vector is known to be aligned. A vector's `{place}` is
    private. A scalar's is in any address space, and it takes the vector's form with no `{n}` unless it has its own.
    """

    bits_dtype: str  # the unsigned integer of the same width
    load: str  # the widened value at the pointer `{place}`
    store: str  # rounds `{value}` to nearest even, and writes it `{offset}` elements after `{place}`
    scalar_load: str = ""
    scalar_store: str = ""

    def loading(self, place: str, lanes: int | str = "", is_aligned: bool = False) -> str:
        """The expression that loads and widens."""
        form = self.load if lanes else self.scalar_load or self.load
        return form.format(place=place, n=lanes, a="a" * is_aligned)

    def storing(self, value: str, offset: str, place: str, lanes: int | str = "", is_aligned: bool = False) -> str:
        """The expression that rounds and stores."""
        form = self.store if lanes else self.scalar_store or self.store
        return form.format(value=value, offset=offset, place=place, n=lanes, a="a" * is_aligned)


@dataclass(frozen=True)
class DType:
    """One row of the dtype table."""

    name: str
    kind: Kind
    bits: int  # in memory
    c_type: str  # of an element in a buffer
    compute: str  # the dtype that holds a value inside a kernel; for a float, also that of its sums
    conversion: Conversion | None = None  # None if a C cast does it
    fraction_bits: int = 0  # of a float's significand, without the implicit one; the rest are its exponent and sign

    @cached_property
    def numpy(self) -> np.dtype[np.generic]:
        """The NumPy dtype of its arrays. For a storage-only dtype, which no device takes, it is that of the bits."""
        return np.dtype(self.compute if STORAGE_DTYPES.get(self.name) is self else self.name)

    @property
    def itemsize(self) -> int:
        """The bytes of an element in memory."""
        return self.bits // 8

    @cached_property
    def integer_range(self) -> tuple[int, int]:
        """The least and the greatest of the consecutive integers that the dtype holds exactly."""
        if self.kind == "f":
            return -(2 << self.fraction_bits), 2 << self.fraction_bits
        if self.kind == "i":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self.kind == "b" else (1 << self.bits) - 1

    @cached_property
    def max(self) -> int | float:
        """The greatest finite value."""
        return math.ldexp(2 - self.eps, self._max_exponent) if self.kind == "f" else self.integer_range[1]

    @cached_property
    def min(self) -> int | float:
        """The least finite value."""
        return -self.max if self.kind == "f" else self.integer_range[0]

    @cached_property
    def eps(self) -> float:
        """The distance from 1 to the next value."""
        return math.ldexp(1, -self.fraction_bits)

    @cached_property
    def smallest_normal(self) -> float:
        """The least positive value that no device flushes to zero."""
        return math.ldexp(1, 1 - self._max_exponent) if self.kind == "f" else 1

    @property
    def _max_exponent(self) -> int:
        return (1 << self.bits - self.fraction_bits - 2) - 1


_HALF = Conversion("uint16", "vload{a}_half{n}(0, {place})", "vstore{a}_half{n}_rte({value}, {offset}, {place})")

# Kernels only move these, as bits, for matrix instructions to read. The lowering encodes and decodes them.
STORAGE_DTYPES = {"bfloat16": DType("bfloat16", "f", 16, "ushort", "uint16", fraction_bits=7)}


class _Table(dict[str, DType]):
    """The rows by name. Those of `STORAGE_DTYPES` can be looked up, but are not listed."""

    def __missing__(self, name: str) -> DType:
        return STORAGE_DTYPES[name]


DTYPES = _Table(
    (row.name, row)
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
        DType("float16", "f", 16, "half", "float32", _HALF, fraction_bits=10),
        DType("float32", "f", 32, "float", "float32", fraction_bits=23),
        DType("float64", "f", 64, "double", "float64", fraction_bits=52),
    )
)

SIGNED_DTYPES, UNSIGNED_DTYPES, FLOAT_DTYPES = (
    tuple(name for name, row in DTYPES.items() if row.kind == kind) for kind in "iuf"
)
INTEGER_DTYPES = SIGNED_DTYPES + UNSIGNED_DTYPES


@cache
def name_of(dtype: np.dtype) -> str:
    """`dtype.name`, which NumPy takes microseconds to work out each time."""
    return dtype.name


def dtype_name(dtype: DTypeLike | None) -> str:
    """The name of a supported dtype, from anything that NumPy understands or from "floatX"."""
    if isinstance(dtype, str) and dtype in DTYPES:
        return dtype
    name = config.floatX if isinstance(dtype, str) and dtype == "floatX" else name_of(np.dtype(dtype))
    if name not in DTYPES:
        raise TypeError(f"symcl has no dtype {name!r}. Use one of: {', '.join(DTYPES)}.")
    return name


def can_promote(source: str, target: str) -> bool:
    """Whether `target` is at or above `source` in the promotion lattice, which is NumPy's "safe" casting.

    No value changes on the way up, except that float64 is the top and so takes the 64-bit integers too.
    """
    narrow, wide = DTYPES[source], DTYPES[target]
    if source == target or narrow.kind == "b" or target == "float64":
        return True
    if narrow.kind == "f":
        return wide.kind == "f" and wide.bits > narrow.bits
    return wide.bits > narrow.bits and (narrow.kind, wide.kind) != ("i", "u")


@cache
def upcast(*dtypes: str) -> str:
    """The smallest dtype to which all the given dtypes promote. An integer dtype counts as smaller than any float."""
    bounds = [row for row in DTYPES.values() if all(can_promote(dtype, row.name) for dtype in dtypes)]
    return min(bounds, key=lambda row: (row.kind == "f", row.bits, row.name not in dtypes)).name


def sum_dtype(dtype: str) -> str:
    """The dtype of a sum or a product of many values: a float's own, and otherwise the widest integer of its sign."""
    return dtype if is_float(dtype) else "uint64" if DTYPES[dtype].kind == "u" else "int64"


def is_float(dtype: str) -> bool:
    """Whether the dtype is one of the floats that kernels compute with."""
    return dtype in FLOAT_DTYPES


def is_narrow_float(dtype: str) -> bool:
    """Whether the dtype is a float that is stored in fewer bits than it is computed with."""
    return DTYPES[dtype].conversion is not None


def widened_dtype(dtype: str) -> str:
    """The dtype to do several steps of arithmetic in: a narrow float's compute dtype, and any other dtype itself."""
    return DTYPES[dtype].compute if is_narrow_float(dtype) else dtype

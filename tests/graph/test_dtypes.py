"""The dtype table and its promotion lattice, against NumPy."""

import itertools

import numpy as np
import pytest

from symcl.configuration import change_flags
from symcl.graph.dtypes import DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, DType, can_promote, dtype_name, upcast


@pytest.mark.parametrize("count", [1, 2, 3])
def test_promotion_equals_numpys(count):
    for dtypes in itertools.product(DTYPES, repeat=count):
        assert upcast(*dtypes) == np.result_type(*dtypes).name, dtypes


def test_the_lattice_is_numpys_safe_casting():
    for source, target in itertools.product(DTYPES, repeat=2):
        assert can_promote(source, target) == np.can_cast(source, target, "safe"), (source, target)


def test_a_second_16_bit_float_needs_only_a_row(monkeypatch):
    row = DType("bfloat16", "f", 16, "ushort", "float32", fraction_bits=7)
    monkeypatch.setitem(DTYPES, row.name, row)
    promoted = {other: upcast.__wrapped__("bfloat16", other) for other in ("uint8", "int16", "float16", "bfloat16")}
    assert promoted == {"uint8": "bfloat16", "int16": "float32", "float16": "float32", "bfloat16": "bfloat16"}
    assert upcast.__wrapped__("int8", "float16") == "float16"
    assert row.max == np.uint32(0x7F7F0000).view("float32")
    assert row.smallest_normal == DTYPES["float32"].smallest_normal


def test_kinds_and_sizes_equal_numpys():
    for row in DTYPES.values():
        assert (row.kind, row.itemsize) == (row.numpy.kind, row.numpy.itemsize)


def test_limits_equal_numpys():
    assert DTYPES["bool"].integer_range == (0, 1)
    for name in INTEGER_DTYPES:
        row, limits = DTYPES[name], np.iinfo(name)
        assert (row.min, row.max) == row.integer_range == (limits.min, limits.max)
    for name in FLOAT_DTYPES:
        row, limits = DTYPES[name], np.finfo(name)
        assert (row.min, row.max, row.eps, row.smallest_normal) == (limits.min, limits.max, limits.eps, limits.tiny)
        last = row.integer_range[1]
        assert [int(row.numpy.type(n)) for n in (last - 1, last, last + 1)] == [last - 1, last, last]


@pytest.mark.parametrize("name", FLOAT_DTYPES)
def test_each_float_can_be_floatx(name):
    with change_flags(floatX=name):
        assert dtype_name("floatX") == name


def test_an_unsupported_dtype_is_named():
    with pytest.raises(TypeError, match="no dtype 'object'.*float32"):
        dtype_name(object)

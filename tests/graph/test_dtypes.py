"""The dtype table and its promotion lattice, against NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from symcl.configuration import change_flags
from symcl.graph.dtypes import DTYPES, FLOAT_DTYPES, INTEGER_DTYPES, can_promote, dtype_name, upcast


@pytest.mark.parametrize("count", [1, 2, 3])
def test_promotion_equals_numpys(count):
    for dtypes in itertools.product(DTYPES, repeat=count):
        assert upcast(*dtypes) == np.result_type(*dtypes).name, dtypes


def test_the_lattice_is_numpys_safe_casting():
    for source, target in itertools.product(DTYPES, repeat=2):
        assert can_promote(source, target) == np.can_cast(source, target, "safe"), (source, target)


def test_bfloat16_has_a_row_but_is_not_offered():
    row, limits = DTYPES["bfloat16"], ml_dtypes.finfo("bfloat16")
    assert (row.numpy, row.itemsize) == (np.uint16, 2)
    assert (row.max, row.eps, row.smallest_normal) == tuple(map(float, (limits.max, limits.eps, limits.tiny)))
    assert "bfloat16" not in DTYPES
    with pytest.raises(TypeError, match="no dtype 'bfloat16'"):
        dtype_name("bfloat16")


def test_a_second_16_bit_float_takes_its_place_in_the_lattice(monkeypatch):
    monkeypatch.setitem(DTYPES, "bfloat16", DTYPES["bfloat16"])
    promoted = {other: upcast.__wrapped__("bfloat16", other) for other in ("uint8", "int16", "float16", "bfloat16")}
    assert promoted == {"uint8": "bfloat16", "int16": "float32", "float16": "float32", "bfloat16": "bfloat16"}
    assert upcast.__wrapped__("int8", "float16") == "float16"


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

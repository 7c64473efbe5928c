"""A narrow float that OpenCL C cannot load by itself, added as a row of the dtype table with its `Conversion`."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support.targets import device_for, numbers

import symcl
import symcl.tensor as T
from symcl.graph import dtypes
from symcl.graph.dtypes import DTYPES, Conversion
from symcl.graph.scalar import elementary
from symcl.graph.scalar.table import FUNCTIONS
from symcl.linker import base_device

BITS = "as_uint{n}({value})"
ROUNDED = f"convert_ushort{{n}}({{value}} != {{value}} ? 0x7fc0u : ({BITS} + 0x7fffu + ({BITS} >> 16 & 1u)) >> 16)"
CONVERSION = Conversion(
    "uint16",
    load="as_float{n}(convert_uint{n}(vload{n}(0, {place})) << 16)",
    store=f"vstore{{n}}({ROUNDED}, 0, {{place}} + {{offset}})",
    scalar_load="as_float((uint)*{place} << 16)",
    scalar_store=f"({{place}})[{{offset}}] = {ROUNDED}",
)


@pytest.fixture
def bfloat16(monkeypatch):
    """Adds the row, and what is derived from the table at import."""
    row = replace(DTYPES["bfloat16"], compute="float32", conversion=CONVERSION)
    monkeypatch.setitem(DTYPES, row.name, row)
    monkeypatch.setattr(dtypes, "FLOAT_DTYPES", (*dtypes.FLOAT_DTYPES, row.name))
    monkeypatch.setitem(FUNCTIONS, "cast_bfloat16", elementary._cast(row.name))
    monkeypatch.setitem(base_device._STORABLE, row.numpy, row.numpy)
    return ml_dtypes.bfloat16


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_kernels_load_round_and_store_it(target, bfloat16):
    x, y = T.vector(dtype="bfloat16"), T.vector(dtype="float32")
    outputs = [(x * y).astype("bfloat16"), y[::3].astype("bfloat16") * x[::3]]
    function = symcl.function([x, y], outputs, device=device_for(target))
    a, b = numbers(4096).astype(bfloat16), numbers(4096, seed=1)
    b[:4] = np.inf, np.nan, 1 + 2**-8, 1 + 3 * 2**-8
    for got, wanted in zip(function(a, b), [(a * b).astype(bfloat16), b[::3].astype(bfloat16) * a[::3]], strict=True):
        assert got.dtype == bfloat16
        np.testing.assert_array_equal(got.astype("float32"), wanted.astype("float32"))

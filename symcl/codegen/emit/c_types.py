"""The OpenCL C types and literals of the dtypes."""

import math

import numpy as np

from symcl.graph.dtypes import DTYPES
from symcl.opt.ir.values import Literal

_SUFFIXES = {"int": "", "uint": "u", "long": "L", "ulong": "UL"}
_LEAST = {"int": (-(2**31), "INT_MIN"), "long": (-(2**63), "LONG_MIN")}  # C would negate a number that does not fit


def register_type(dtype: str, lanes: int = 1) -> str:
    """The C type that holds a value inside a kernel, or as a by-value argument."""
    return DTYPES[DTYPES[dtype].compute].c_type + (str(lanes) if lanes > 1 else "")


def register_bytes(dtype: str) -> int:
    """The size of a scalar of that type."""
    return DTYPES[DTYPES[dtype].compute].itemsize


def literal_text(value: Literal) -> str:
    """A constant in C, exactly."""
    name, number = register_type(value.dtype), value.number.item()
    if isinstance(number, float):
        if not math.isfinite(number):
            return f"(({name}){'NAN' if math.isnan(number) else '-INFINITY' if number < 0 else 'INFINITY'})"
        # Not str(), which NumPy's print options can make inexact.
        text = repr(number) if name == "double" else f"{float(np.format_float_scientific(np.float32(number)))!r}f"
        return f"({text})" if math.copysign(1, number) < 0 else text
    if name not in _SUFFIXES:
        return f"(({name}){int(number)})"
    if name in _LEAST and number == _LEAST[name][0]:
        return _LEAST[name][1]
    text = f"{int(number)}{_SUFFIXES[name]}"
    return f"({text})" if number < 0 else text

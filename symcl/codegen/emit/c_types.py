"""The OpenCL C types and literals of the dtypes."""

import math

import numpy as np

from symcl.graph.dtypes import DTYPES
from symcl.opt.ir.values import Literal


def register_type(dtype: str, lanes: int = 1) -> str:
    """The C type that holds a value inside a kernel, or as a by-value argument."""
    return DTYPES[DTYPES[dtype].compute].c_type + (str(lanes) if lanes > 1 else "")


def register_bytes(dtype: str) -> int:
    """The size of a scalar of that type."""
    return DTYPES[DTYPES[dtype].compute].itemsize


def literal_text(value: Literal) -> str:
    """A constant in C, exactly."""
    row = DTYPES[DTYPES[value.dtype].compute]
    name, number = row.c_type, value.number.view(DTYPES[value.dtype].numpy).item()
    if isinstance(number, float):
        if not math.isfinite(number):
            return f"(({name}){'NAN' if math.isnan(number) else '-INFINITY' if number < 0 else 'INFINITY'})"
        # Not str(), which NumPy's print options can make inexact.
        text = repr(number) if name == "double" else f"{float(np.format_float_scientific(np.float32(number)))!r}f"
        return f"({text})" if math.copysign(1, number) < 0 else text
    if row.bits < 32:  # C has no such literals
        return f"(({name}){int(number)})"
    if row.kind == "i" and number == row.min:  # C would negate a number that does not fit
        return f"{name.upper()}_MIN"
    text = f"{int(number)}{'u' * (row.kind == 'u')}"
    text = f"{text.upper()}L" if row.bits == 64 else text
    return f"({text})" if number < 0 else text

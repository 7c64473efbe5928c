"""Constants from Python and NumPy values, by Theano's dtype rules."""

import numpy as np
from numpy.typing import DTypeLike

from symcl.configuration import config
from symcl.graph.core import Constant, Variable
from symcl.graph.dtypes import DTYPES, SIGNED_DTYPES, dtype_name, name_of
from symcl.graph.types import TensorType, interned_type

_SIZE = interned_type("int64", ())


def _literal_dtype(value: int | float) -> str:
    """A Python number takes the smallest dtype that holds it, so that it does not widen the other operands."""
    if isinstance(value, int):
        for dtype in (*SIGNED_DTYPES, "uint64"):
            if DTYPES[dtype].min <= value <= DTYPES[dtype].max:
                return dtype
        raise OverflowError(f"The integer {value} does not fit in 64 bits. Pass it as a float.")
    if config.floatX != "float64":
        return config.floatX
    with np.errstate(over="ignore"):
        return "float32" if value != value or float(np.float32(value)) == value else "float64"


def constant(value: object, dtype: DTypeLike | None = None, name: str | None = None) -> Constant:
    """A constant with a copy of the value. Its axes of extent 1 broadcast."""
    if dtype is None and isinstance(value, int | float) and type(value) in (bool, int, float):
        dtype = _literal_dtype(value)
    with np.errstate(over="ignore"):
        data = np.asarray(value, dtype=None if dtype is None else dtype_name(dtype))
    if (data_dtype := name_of(data.dtype)) not in DTYPES:
        raise TypeError(f"Expected a symbolic variable, a number or an array of real numbers, but got {value!r:.80}.")
    pattern = tuple(extent == 1 for extent in data.shape)
    return TensorType.constant_class(interned_type(data_dtype, pattern), data, name)


def as_variable(value: object) -> Variable:
    """The value itself if it is a variable, else a constant."""
    return value if isinstance(value, Variable) else constant(value)


def as_size(value: object) -> Variable:
    """A shape operand: Python integers become int64."""
    return TensorType.constant_class(_SIZE, value) if isinstance(value, int) else as_variable(value)


def constant_size(variable: Variable) -> int | None:
    """The value of a shape operand if it is a constant."""
    return int(variable.data) if isinstance(variable, Constant) else None

"""The filter that decides which values a variable of some type accepts, by Theano's rules."""

from typing import Any

import numpy as np

from symcl.configuration import config
from symcl.graph.core import Array, Variable
from symcl.graph.dtypes import DTYPES, can_promote, name_of
from symcl.graph.types import TensorType


def is_device_array(value: object) -> bool:
    """Whether the value is a `DeviceArray`, whose class this package may not import."""
    return hasattr(type(value), "from_pyopencl")


def filter_value(
    type: TensorType, value: Any, strict: bool = False, allow_downcast: bool | None = None, what: str = "The value"
) -> Any:
    """The value as an array of this type, or a TypeError that begins with `what`.

    The result is a `DeviceArray` or a plain NumPy array in native byte order. It may be the value itself, or a
    view of it with any strides. An array may be widened. A list or number may also be narrowed if no value changes,
    and a single float may be rounded to floatX. `allow_downcast=True` allows any conversion, and `strict` none.
    """
    if value.__class__ is not np.ndarray or value.dtype != type.dtype:
        value = _converted(type, value, strict, allow_downcast, what)
    pattern, shape = type.broadcastable, value.shape
    if len(shape) != len(pattern):
        raise TypeError(f"{what} must have {len(pattern)} axes to be a {type}, but has shape {shape}.")
    if True in pattern:
        for axis, flag in enumerate(pattern):
            if flag and shape[axis] != 1:
                raise TypeError(f"{what} must have extent 1 on its broadcastable axis {axis}, but has shape {shape}.")
    return value


def as_numbers(value: object, what: str) -> Array:
    """The value as a NumPy array of real numbers."""
    if isinstance(value, Variable):
        raise TypeError(f"{what} must hold numbers, but is the symbolic variable {value}. Use givens or updates.")
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{what} is a masked array, whose mask would be lost. Pass array.filled(value) instead.")
    if hasattr(value, "toarray"):
        raise TypeError(f"{what} is a sparse matrix, but symcl has only dense arrays. Pass matrix.toarray() instead.")
    if type(value).__module__.startswith("pyopencl"):
        raise TypeError(f"{what} is a pyopencl object. Convert an array with DeviceArray.from_pyopencl.")
    try:
        array = np.asarray(value)
        if array.dtype == object:  # a table whose columns differ in dtype
            array = np.array(array.tolist())
    except (ValueError, TypeError) as error:
        raise TypeError(f"{what} must be a rectangular array of numbers, but NumPy says: {error}") from None
    if array.dtype.kind not in "biuf" and array.dtype.name not in DTYPES:
        raise TypeError(f"{what} must hold real numbers of at most 64 bits, but got {value!r:.80} ({array.dtype}).")
    return array


def _converted(wanted: TensorType, value: Any, strict: bool, allow_downcast: bool | None, what: str) -> Any:
    dtype = wanted.dtype
    if is_device_array(value):
        if value.dtype != dtype:
            raise TypeError(f"{what} must be {dtype}, but is a DeviceArray of {value.dtype}. Cast it in the graph.")
        return value
    array = as_numbers(value, what)
    if strict and not (isinstance(value, np.ndarray | np.generic) and array.dtype.name == dtype):
        came = f"an array of {array.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
        raise TypeError(f"{what} is strict, so it must be a NumPy array of {dtype}, but is {came}.")
    if (given := name_of(array.dtype)) in DTYPES and can_promote(given, dtype):
        return array.astype(dtype, copy=False)
    rounded_to_floatx = allow_downcast is None and isinstance(value, float | np.floating) and dtype == config.floatX
    allowed = allow_downcast or rounded_to_floatx
    if allowed or not isinstance(value, np.ndarray):
        with np.errstate(all="ignore"):
            result = array.astype(dtype)
        if allowed or np.array_equal(result, array, equal_nan=True):
            return result
    raise TypeError(
        f"{what} must be {dtype}, but is {array.dtype}, and converting it could change values. Convert it with "
        f"numpy.asarray(value, {dtype!r}), or pass allow_input_downcast=True to function (allow_downcast to shared)."
    )

"""Parsers for the arguments that network operations have in common."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np

from symcl.graph.constants import constant
from symcl.graph.core import Constant, Variable
from symcl.graph.dtypes import INTEGER_DTYPES, is_float, upcast
from symcl.graph.ops.elementwise import cast
from symcl.graph.ops.views import extents
from symcl.tensor.conversion import as_tensor_variable, checked, sizes_equal
from symcl.tensor.typing import PartialShape, ShapeLike, TensorLike

Size: TypeAlias = int | Variable
BorderMode: TypeAlias = str | ShapeLike | Sequence[ShapeLike]


def as_floats(*values: TensorLike) -> list[Variable]:
    """The values as variables of their common float dtype."""
    variables = [as_tensor_variable(value) for value in values]
    dtype = upcast(*(x.dtype for x in variables))
    return [cast(x, dtype if is_float(dtype) else upcast("float32", dtype)) for x in variables]


def coefficient(value: TensorLike, like: Variable) -> Variable:
    """A coefficient as a variable. A plain number takes the dtype of `like`, so that it widens nothing."""
    return constant(value, like.dtype) if isinstance(value, int | float | np.number) else as_tensor_variable(value)


def size(value: object, name: str) -> Size:
    """An int where the value is known, else an int64 scalar."""
    if isinstance(value, Constant | np.ndarray) and value.ndim == 0:
        value = (value.data if isinstance(value, Constant) else value).item()
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Variable) and value.ndim == 0 and value.dtype in INTEGER_DTYPES:
        return cast(value, "int64")
    raise TypeError(f"{name} must hold integers, but got {value!r}.")


def entries(value: object, count: int, name: str) -> list[Any]:
    """The `count` entries of a sequence or a symbolic vector. A scalar stands for all of them."""
    if isinstance(value, Constant):
        value = value.data
    if isinstance(value, Variable):
        return [value] * count if value.ndim == 0 else [value[i] for i in range(count)]
    if isinstance(value, np.ndarray):
        value = value.tolist()
    found = list(value) if isinstance(value, Sequence) else [value] * count
    if len(found) != count:
        raise ValueError(f"{name} must have {count} entries, but got {value!r}.")
    return found


def sizes(value: ShapeLike, count: int, name: str, least: int = 1) -> list[Size]:
    """`count` sizes, of which the known ones are at least `least`."""
    found = [size(entry, name) for entry in entries(value, count, name)]
    if any(isinstance(entry, int) and entry < least for entry in found):
        raise ValueError(f"Each entry of {name} must be at least {least}, but got {value!r}.")
    return found


def fixed_sizes(value: ShapeLike, count: int, name: str) -> tuple[int, ...]:
    """`count` positive sizes that are known now."""
    found = tuple(entry for entry in sizes(value, count, name) if isinstance(entry, int))
    if len(found) < count:
        raise TypeError(f"{name} must hold Python integers, not symbolic ones, but got {value!r}.")
    return found


def check_rank(x: Variable, ndim: int, name: str) -> Variable:
    """`x`, which must have `ndim` axes."""
    if x.ndim != ndim:
        raise TypeError(f"{name} must have {ndim} axes, but has {x.ndim}. Use reshape or dimshuffle.")
    return x


def with_shape(x: Variable, shape: PartialShape | None, name: str) -> Variable:
    """`x`, checked against a promised shape in which None means any extent."""
    if shape is None:
        return x
    promised = entries(shape, x.ndim, name)
    pairs = [(n, size(entry, name)) for n, entry in zip(extents(x), promised) if entry is not None]
    message = f"{name}={tuple(promised)} does not describe its array. Correct it, or use None for extents that vary."
    return checked(x, message, *(sizes_equal(n, wanted) for n, wanted in pairs))

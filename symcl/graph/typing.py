"""Type aliases for the arguments of functions and methods on variables. `symcl.tensor.typing` exports them."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from symcl.graph.core import Array, Variable


class SupportsArray(Protocol):
    """An object that NumPy converts to an array, such as a NumPy scalar, a `DeviceArray` or a data frame."""

    def __array__(self) -> Array: ...


_Leaf: TypeAlias = Variable | bool | int | float | SupportsArray

# What `as_tensor_variable` takes. The alias is not recursive, because a string would then match as a nested sequence.
TensorLike: TypeAlias = _Leaf | Sequence[_Leaf | list[Any] | tuple[Any, ...] | range]

# An integer, known or symbolic.
IntLike: TypeAlias = int | np.integer[Any] | Variable

# One axis, or one or several. A symbolic one must be a constant.
Axis: TypeAlias = IntLike
Axes: TypeAlias = Axis | Sequence[Axis] | set[int] | Array

# Extents: one integer, a sequence of them, or an integer vector such as `x.shape`.
ShapeLike: TypeAlias = IntLike | Sequence[IntLike] | Array

# A shape that an array is checked against, in which None allows any extent.
PartialShape: TypeAlias = ShapeLike | Sequence[IntLike | None]

# A dtype as NumPy takes it, or "floatX" for `config.floatX`.
DTypeLike: TypeAlias = Literal["floatX"] | npt.DTypeLike

# What goes between the brackets of `x[...]`.
_IndexItem: TypeAlias = TensorLike | slice | EllipsisType | None
IndexLike: TypeAlias = _IndexItem | Sequence[_IndexItem]

"""The static type of a variable: its dtype and which of its axes broadcast."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from symcl.graph.dtypes import dtype_name, is_float

if TYPE_CHECKING:
    from symcl.graph.core import Constant, Variable

MAX_RANK = 32


def for_summing(array: NDArray[Any]) -> NDArray[Any]:
    """The array in the dtype that the interpreter sums it in. NumPy adds in sequence, where float32 would drift."""
    return array.astype("float64", copy=False) if is_float(array.dtype.name) else array


def pairwise_sum(array: NDArray[Any], axes: tuple[int, ...]) -> NDArray[Any]:
    """The interpreter's sum, which keeps its axes. NumPy adds pairwise only along the innermost axis in memory."""
    moved = np.asarray(np.moveaxis(for_summing(array), axes, range(-len(axes), 0)), order="C")
    return np.expand_dims(moved.sum(tuple(range(-len(axes), 0)), moved.dtype), axes)


@dataclass(frozen=True, init=False)
class TensorType:
    """An array type. An axis marked broadcastable has extent 1, and only such an axis broadcasts."""

    dtype: str
    broadcastable: tuple[bool, ...]

    # `symcl.tensor` puts its subclasses here, which carry the methods that users call.
    variable_class: ClassVar[type[Variable]]
    constant_class: ClassVar[type[Constant]]

    def __init__(
        self,
        dtype: DTypeLike,
        broadcastable: Iterable[int | np.bool_],
        name: str | None = None,
        sparse_grad: bool = False,
    ) -> None:
        pattern = tuple(map(bool, broadcastable))
        if len(pattern) > MAX_RANK:
            raise ValueError(f"A tensor can have at most {MAX_RANK} axes, not {len(pattern)}. Merge some of them.")
        object.__setattr__(self, "dtype", dtype_name(dtype))
        object.__setattr__(self, "broadcastable", pattern)
        object.__setattr__(self, "name", name)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.broadcastable)

    def clone(
        self, dtype: DTypeLike | None = None, broadcastable: Iterable[int | np.bool_] | None = None
    ) -> TensorType:
        """This type with the given parts replaced."""
        pattern = self.broadcastable if broadcastable is None else tuple(map(bool, broadcastable))
        return interned_type(self.dtype if dtype is None else dtype_name(dtype), pattern)

    def __call__(self, name: str | None = None) -> Variable:
        """A new variable of this type."""
        return self.variable_class(self, name=name)

    make_variable = __call__

    def __repr__(self) -> str:
        named = {(): "scalar", (False,): "vector", (True, False): "row", (False, True): "col", (False, False): "matrix"}
        plain = str(self.broadcastable) if any(self.broadcastable) else f"{self.ndim}D"
        return f"TensorType({self.dtype}, {named.get(self.broadcastable, plain)})"


@lru_cache(1024)
def interned_type(dtype: str, broadcastable: tuple[bool, ...]) -> TensorType:
    """One object for all uses of a type, since most nodes of a large graph have one of a few."""
    return TensorType(dtype, broadcastable)

"""`as_op`, the decorator that makes an operation of a Python function."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from symcl.graph.core import Apply, Array, Op
from symcl.graph.types import TensorType

ArrayFunction: TypeAlias = Callable[..., ArrayLike | Sequence[ArrayLike]]


class FromFunctionOp(Op):
    """An operation that calls a Python function of NumPy arrays on the host. It has no gradient."""

    __props__ = ("function", "itypes", "otypes")

    def __init__(self, function: ArrayFunction, itypes: Sequence[TensorType], otypes: Sequence[TensorType]) -> None:
        self.function, self.itypes, self.otypes = function, tuple(itypes), tuple(otypes)
        self.__doc__ = function.__doc__

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        returned = self.function(*inputs)
        results = returned if isinstance(returned, list | tuple) else [returned]
        if len(results) != len(output_storage):
            raise ValueError(f"{self} must return {len(output_storage)} arrays, but returned {len(results)}.")
        for cell, result in zip(output_storage, results, strict=True):
            cell[0] = result

    def global_name(self) -> tuple[str, str] | None:
        """The module and name under which a decorator has put this operation in the function's place."""
        module, name = getattr(self.function, "__module__", ""), getattr(self.function, "__name__", "")
        return (module, name) if getattr(sys.modules.get(module), name, None) is self else None

    def __str__(self) -> str:
        return f"FromFunctionOp{{{getattr(self.function, '__name__', self.function)}}}"


def _tensor_types(given: object) -> list[TensorType]:
    types = []
    for item in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(item, TensorType):
            raise TypeError(f"itypes and otypes must hold types with a dtype, such as T.dmatrix, but got {item!r}.")
        types.append(item)
    return types


def as_op(
    itypes: TensorType | Sequence[TensorType], otypes: TensorType | Sequence[TensorType], infer_shape: object = None
) -> Callable[[ArrayFunction], Op]:
    """A decorator that makes a function of NumPy arrays an operation, which runs on the host and has no gradient.

    `itypes` and `otypes` list the types of its arguments and results, such as `T.dmatrix`. `infer_shape` has no effect.
    """
    inputs, outputs = _tensor_types(itypes), _tensor_types(otypes)
    return lambda function: FromFunctionOp(function, inputs, outputs)

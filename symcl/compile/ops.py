"""Operations that run Python on the host: `as_op` and `Print`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from symcl.graph.core import Apply, Array, Op, Variable
from symcl.graph.types import TensorType
from symcl.tensor.conversion import as_tensor_variable


class FromFunctionOp(Op):
    """Calls a Python function of NumPy arrays on the host. It has no gradient."""

    __props__ = ("function", "itypes", "otypes")

    def __init__(
        self, function: Callable[..., Any], itypes: Sequence[TensorType], otypes: Sequence[TensorType]
    ) -> None:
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


def as_op(itypes: Any, otypes: Any, infer_shape: Any = None) -> Callable[[Callable[..., Any]], Op]:
    """A decorator that makes a function of NumPy arrays an operation, which runs on the host and has no gradient.

    `itypes` and `otypes` list the types of its arguments and results, such as `T.dmatrix`. `infer_shape` has no effect.
    """
    inputs, outputs = (list(types) if isinstance(types, list | tuple) else [types] for types in (itypes, otypes))
    for item in inputs + outputs:
        if not isinstance(item, TensorType):
            raise TypeError(f"itypes and otypes must hold types with a dtype, such as T.dmatrix, but got {item!r}.")
    return lambda function: FromFunctionOp(function, inputs, outputs)


class Print(Op):
    """`Print("message")(x)` is `x`, and prints its value on the host each time it is computed.

    `attrs` names the attributes or methods of the NumPy array to show. `global_fn(op, value)` replaces the printing.
    """

    has_effects = True

    def __init__(
        self, message: str = "", attrs: Sequence[str] = ("__str__",), global_fn: Callable[..., Any] | None = None
    ) -> None:
        self.message, self.global_fn = message, global_fn
        self.attrs = (attrs,) if isinstance(attrs, str) else tuple(attrs)

    def make_node(self, *inputs: Any) -> Apply:
        (x,) = map(as_tensor_variable, inputs)
        return Apply(self, [x], [x.type()])

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        value = output_storage[0][0] = inputs[0]
        if self.global_fn:
            self.global_fn(self, value)
            return
        for name in self.attrs:
            shown = getattr(value, name)
            print(self.message, name, "=", shown() if callable(shown) else shown)

    def grad(self, inputs: list[Variable], output_gradients: list[Variable]) -> list[Variable]:
        """The gradient passes through, and is not printed."""
        return output_gradients

    def __str__(self) -> str:
        return f"Print{{{self.message}}}"

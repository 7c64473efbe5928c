"""Options for the inputs and outputs of a function."""

from typing import Any, Generic, Literal, TypeVar, overload

from numpy.typing import ArrayLike

from symcl.graph.core import Array, SharedVariable, Variable
from symcl.graph.typing import TensorLike
from symcl.linker.array import DeviceArray

Result = TypeVar("Result", covariant=True)  # what a call returns


class In:
    """An input of `function`, with options.

    `name` is its keyword, by default the variable's name. `value` is its default: an array, or a shared variable that
    is read at each call. `update` is an expression that replaces that default after each call. `strict` refuses any
    value that needs converting, and `allow_downcast` accepts one that loses precision. An `implicit` input cannot be
    passed. `mutable` and `borrow` have no effect, because a function never writes into its arguments or keeps them.
    """

    def __init__(
        self,
        variable: Variable,
        name: str | None = None,
        value: ArrayLike | SharedVariable | None = None,
        update: TensorLike | None = None,
        mutable: bool | None = None,
        strict: bool = False,
        allow_downcast: bool | None = None,
        autoname: bool = True,
        implicit: bool | None = None,
        borrow: bool | None = None,
        shared: bool = False,
    ) -> None:
        if not isinstance(variable, Variable):
            raise TypeError(f"An input must be a symbolic variable, such as T.matrix(), but got {variable!r:.80}.")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"The name of an input must be a string, but got {name!r}.")
        self.variable, self.update = variable, update
        self.value: Any = value  # `function` keeps a copy of this object, in which a default is a shared variable
        self.name = variable.name if name is None and autoname else name
        self.strict, self.allow_downcast, self.implicit = strict, allow_downcast, bool(implicit)
        self.mutable, self.borrow, self.shared = bool(mutable), bool(borrow), shared

    def __repr__(self) -> str:
        return f"In({self.variable})" if self.update is None else f"In({self.variable} -> {self.update})"


class Out(Generic[Result]):
    """An output of `function`, with options.

    With `on_device`, the call returns a `DeviceArray` and does not wait for it. `borrow` has no effect, because a
    result is always the caller's own.
    """

    @overload
    def __init__(self: "Out[Array]", variable: Variable, borrow: bool = ..., *, on_device: Literal[False] = ...): ...
    @overload
    def __init__(self: "Out[DeviceArray]", variable: Variable, borrow: bool = ..., *, on_device: Literal[True]): ...
    @overload
    def __init__(self: "Out[Array | DeviceArray]", variable: Variable, borrow: bool = ..., *, on_device: bool): ...
    def __init__(self, variable: Variable, borrow: bool = False, *, on_device: bool = False) -> None:
        self.variable, self.borrow, self.on_device = variable, borrow, on_device

    def __repr__(self) -> str:
        return f"Out({self.variable}, on_device=True)" if self.on_device else f"Out({self.variable})"

"""Options for the inputs and outputs of a function."""

from typing import Any

from symcl.graph.core import Variable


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
        value: Any = None,
        update: Any = None,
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
        self.variable, self.value, self.update = variable, value, update
        self.name = variable.name if name is None and autoname else name
        self.strict, self.allow_downcast, self.implicit = strict, allow_downcast, bool(implicit)
        self.mutable, self.borrow, self.shared = bool(mutable), bool(borrow), shared

    def __repr__(self) -> str:
        return f"In({self.variable})" if self.update is None else f"In({self.variable} -> {self.update})"


class Out:
    """An output of `function`, with options.

    With `on_device`, the call returns a `DeviceArray` and does not wait for it. `borrow` has no effect, because a
    result is always the caller's own.
    """

    def __init__(self, variable: Variable, borrow: bool = False, *, on_device: bool = False) -> None:
        self.variable, self.borrow, self.on_device = variable, borrow, on_device

    def __repr__(self) -> str:
        return f"Out({self.variable}, on_device=True)" if self.on_device else f"Out({self.variable})"

"""Options for the inputs and outputs of a function."""

import operator
from collections.abc import Mapping
from typing import Any, Generic, Literal, TypeAlias, TypeVar, overload

from numpy.typing import ArrayLike

from symcl.compile.aliases import original
from symcl.graph.core import Array, Constant, SharedVariable, Variable
from symcl.graph.dtypes import INTEGER_DTYPES
from symcl.graph.shapes.dims import UNNAMED, Declaration, Dim, declaration_of
from symcl.graph.typing import TensorLike
from symcl.linker.array import DeviceArray

Result = TypeVar("Result", covariant=True)  # what a call returns
Root = TypeVar("Root", bound=Variable)
Dynamic: TypeAlias = Mapping[int, Dim | str] | list[int] | tuple[int, ...] | Dim | str


def _dim(size: Dim | str) -> Dim:
    if not isinstance(size, Dim | str):
        raise TypeError(f"A dynamic size must be a Dim or a name, but got {size!r:.80}.")
    return size if isinstance(size, Dim) else Dim(size)


def as_declaration(variable: Variable, dynamic: Dynamic) -> Declaration:
    """All that is declared of the variable's sizes, once `dynamic` is added."""
    declaration = dict(declaration_of(variable))
    if isinstance(dynamic, Dim | str):
        if variable.ndim or variable.dtype not in INTEGER_DTYPES:
            raise TypeError(
                f"Only the value of an integer scalar can be a dynamic size, but {variable} is a {variable.type}. "
                f"To declare an axis, write dynamic={{0: {dynamic!r}}}."
            )
        return {None: _dim(dynamic)}
    if not isinstance(dynamic, Mapping | list | tuple):
        raise TypeError(f"dynamic must be a list of axes or a dict from axes to Dims, but got {dynamic!r:.80}.")
    for key in dynamic:
        axis = operator.index(key)
        if not -variable.ndim <= axis < variable.ndim:
            raise ValueError(f"{variable} has {variable.ndim} axes, so axis {axis} cannot be dynamic.")
        if variable.broadcastable[axis]:
            raise ValueError(f"Axis {axis} of {variable} is broadcastable, so its extent is always 1.")
        declaration[axis % variable.ndim] = _dim(dynamic[axis] if isinstance(dynamic, Mapping) else UNNAMED)
    return declaration


def mark_dynamic(variable: Root, dynamic: Dynamic) -> Root:
    """Declare the dynamic sizes of an input or a shared variable for all later functions, and return it.

    `dynamic` is as for `In`.
    """
    if not isinstance(variable, Variable) or variable.owner or isinstance(variable, Constant):
        raise TypeError(f"Only an input or a shared variable can be marked dynamic, but got {variable!r:.80}.")
    root = original(variable) if isinstance(variable, SharedVariable) else variable
    root.tag.dynamic = as_declaration(root, dynamic)
    return variable


class In:
    """An input of `function`, with options.

    `name` is its keyword, by default the variable's name. `value` is its default: an array, or a shared variable that
    is read at each call. `update` is an expression that replaces that default after each call. `strict` refuses any
    value that needs converting, and `allow_downcast` accepts one that loses precision. An `implicit` input cannot be
    passed. `mutable` and `borrow` have no effect, because a function never writes into its arguments or keeps them.

    `dynamic` declares the axes whose extents will change, so that the function compiles once for all of them: a list
    of axes, or a dict from axes to `Dim`s or their names. For an integer scalar, it is the `Dim` of its value. A call
    that breaks the declaration gives the same results as without it, but compiles again.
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
        *,
        dynamic: Dynamic | None = None,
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
        self.dynamic = dynamic
        if dynamic is not None:
            as_declaration(variable, dynamic)  # so that a mistake is reported at its own line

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

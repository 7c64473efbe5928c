"""Shared variables: symbolic arrays whose values stay on the device between calls."""

from collections.abc import Sequence
from typing import Any, Literal, NoReturn, Protocol, overload

import numpy as np
from numpy.typing import ArrayLike

from symcl.configuration import parse_device
from symcl.errors import ConfigError
from symcl.graph.core import Array, SharedVariable
from symcl.graph.types import TensorType
from symcl.tensor.values import as_numbers, filter_value, is_device_array
from symcl.tensor.variable import TensorOperators

__all__ = ["TensorSharedVariable", "shared"]


class NamedDevice(Protocol):
    """A device from `symcl.get_device`, whose class this package may not import."""

    @property
    def name(self) -> str: ...


class TensorSharedVariable(TensorOperators, SharedVariable):
    """A variable with a value, which functions read without being given it and change through `updates`.

    Assign an expression to `default_update`, and each function that uses the variable applies that update.
    """

    strict: bool = False
    allow_downcast: bool | None = None

    @overload
    def get_value(self, borrow: bool = False, return_internal_type: Literal[False] = False) -> Array: ...
    @overload
    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> Any: ...
    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> Any:
        """A NumPy copy of the value, whatever `borrow` says.

        With `return_internal_type`, the read-only array that is stored: a `DeviceArray` once a function has used it.
        """
        if return_internal_type:
            return self.storage
        with self.borrowed_storage() as value:
            return value.copy() if isinstance(value, np.ndarray) else value.get()

    def set_value(self, new_value: ArrayLike, borrow: bool = False) -> None:
        """Replace the value by a copy of another, whose shape may differ."""
        what = f"The value of the shared variable {self}"
        value = filter_value(self.type, new_value, self.strict, self.allow_downcast, what)
        if isinstance(value, np.ndarray):
            value = np.array(value, order="C")
            value.flags.writeable = False
        self.storage = value

    def zero(self, borrow: bool = False) -> None:
        """Set every element to zero."""
        self.set_value(np.zeros(self.stored_shape, self.dtype))

    @property
    def value(self) -> NoReturn:
        """Refused, so that an assignment to it cannot pass for `set_value`."""
        raise AttributeError("A shared variable has no attribute `value`. Use get_value() and set_value().")

    @value.setter
    def value(self, new_value: object) -> None:
        raise AttributeError("A shared variable has no attribute `value`. Use get_value() and set_value().")


def shared(
    value: ArrayLike,
    name: str | None = None,
    strict: bool = False,
    allow_downcast: bool | None = None,
    borrow: bool = False,
    broadcastable: Sequence[bool] | None = None,
    device: str | NamedDevice | None = None,
    target: str | None = None,
) -> TensorSharedVariable:
    """A shared variable with a copy of `value`, and its dtype and rank. No axis broadcasts unless it is marked so.

    `strict` and `allow_downcast` govern what `set_value` accepts. The value moves to `device`, or else to the
    function's device, when a function first uses it. Theano's `target` has no effect.
    """
    array: Any = value if is_device_array(value) else as_numbers(value, "The value of a shared variable")
    if device is not None:
        try:
            device = parse_device(device)
        except ValueError as error:
            raise ConfigError(f"Invalid device {device!r}: {error}") from None
    pattern = [False] * len(array.shape) if broadcastable is None else broadcastable
    variable = TensorSharedVariable(TensorType(array.dtype, pattern), None, name, device)
    variable.set_value(array)
    variable.strict, variable.allow_downcast = strict, allow_downcast
    return variable

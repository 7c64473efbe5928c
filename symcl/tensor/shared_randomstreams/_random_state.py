"""The state of one random draw: a key and the number of calls so far, as two uint64."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from symcl.graph.constants import constant
from symcl.graph.core import Array, Variable
from symcl.graph.scalar.philox import philox
from symcl.graph.types import TensorType
from symcl.tensor.sharedvar import TensorSharedVariable

Seed: TypeAlias = int | np.integer[Any] | Iterable[int | np.integer[Any]]


def key_from(seed: Seed) -> int:
    """64 bits from an integer of any size, or from a sequence of them."""
    numbers = list(seed) if np.iterable(seed) else [seed]
    if not numbers or not all(isinstance(number, Integral) for number in numbers):
        raise TypeError(f"A seed must be an integer or a sequence of integers, but got {seed!r:.80}.")
    key = 0
    for number in map(int, numbers):
        if number < 0:
            raise ValueError(f"A seed cannot be negative, but got {seed!r:.80}.")
        for start in range(0, number.bit_length() or 1, 64):
            key = philox((number >> start) % 2**64, start, key)[0]
    return key


class StateValue(np.ndarray):
    """A copy of a state, with the methods that Theano programs call on NumPy's `RandomState`."""

    def seed(self, seed: Seed) -> None:
        """Restart this copy from a seed. `set_value` makes the draw use it."""
        self[:] = key_from(seed), 0

    def get_state(self) -> Array:
        """What `set_state` takes."""
        return np.array(self)

    def set_state(self, state: ArrayLike) -> None:
        """Return this copy to an earlier state."""
        self[:] = state

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self.get_state().__reduce_ex__(protocol)  # stored pickles must not name this class


class RandomState(TensorSharedVariable):
    """A shared state that advances at each call of a function that uses it."""

    default_update: Variable

    def get_value(self, borrow: bool = False, return_internal_type: bool = False) -> Any:
        """A copy of the state."""
        value = super().get_value(borrow, return_internal_type)
        return value if return_internal_type else value.view(StateValue)

    def set_value(self, new_value: ArrayLike, borrow: bool = False) -> None:
        """Replace the state by one from `get_value`."""
        if np.shape(new_value) != (2,):
            raise TypeError(f"A draw's state must come from its get_value(), but got {new_value!r:.80}. See seed().")
        super().set_value(np.asarray(new_value) if isinstance(new_value, StateValue) else new_value)


def new_state(value: Array, name: str) -> RandomState:
    """A state that starts at the value."""
    state = RandomState(TensorType("uint64", [False]), None, name)
    state.set_value(value)
    state.default_update = state + constant([0, 1], "uint64")
    return state

"""Transactions, which let a call overwrite its inputs and still apply all its updates or none."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from symcl.linker.array import RuntimeValue

# From a call's results to the effects that put them in place of the old values. Iterating over those makes them, and
# must run no Python, as with a `map` of `setitem`: Ctrl-C takes effect only between bytecodes.
Publisher: TypeAlias = Callable[[list[RuntimeValue]], Iterable[object]]


class Transaction(NamedTuple):
    """The caller's side of a plan's commit.

    The plan allocates, launches all that only reads its inputs, and calls `validate`, which raises if the call is to
    fail. It then launches the rest and publishes the results, in one step that nothing can interrupt.
    """

    validate: Callable[[], None]
    publish: Publisher
    is_local: bool = False  # the arrays are a loop's states, which no other call can be reading

"""Aliases: further shared variables for one stored value.

`clone(w, share_inputs=False)` makes one. Lasagne's batch normalisation gives it a `default_update`, so that only the
functions that use the training graph update the running mean.
"""

from collections.abc import Mapping, Sequence

from symcl.graph.core import Array, SharedVariable, Variable
from symcl.graph.traversal import replace
from symcl.linker.array import DeviceArray
from symcl.tensor.sharedvar import TensorSharedVariable


class SharedAlias(TensorSharedVariable):
    """A shared variable that reads and writes the value of another."""

    def __init__(self, variable: SharedVariable, name: str | None = None) -> None:
        self.original = original(variable)
        Variable.__init__(self, variable.type, name=name)
        self.device, self.strict, self.allow_downcast = variable.device, variable.strict, variable.allow_downcast

    @property
    def storage(self) -> Array | DeviceArray:
        """The original's value."""
        return self.original.storage

    @storage.setter
    def storage(self, value: Array | DeviceArray) -> None:
        self.original.storage = value


def original(variable: SharedVariable) -> SharedVariable:
    """The variable that holds this one's value."""
    return variable.original if isinstance(variable, SharedAlias) else variable


def without_aliases(
    results: Sequence[Variable], updates: Mapping[SharedVariable, Variable], roots: Sequence[Variable]
) -> tuple[list[Variable], dict[SharedVariable, Variable]]:
    """The results and updates in terms of the originals. Several updates of one value apply one after another."""
    aliases: dict[Variable, Variable] = {x: x.original for x in (*roots, *updates) if isinstance(x, SharedAlias)}
    if not aliases:
        return list(results), dict(updates)
    merged: dict[SharedVariable, Variable] = {}
    for target, value in updates.items():
        holder = original(target)
        merged[holder] = replace([value], {target: merged[holder]})[0] if holder in merged else value
    closed = replace([*results, *merged.values()], aliases)
    return closed[: len(results)], dict(zip(merged, closed[len(results) :], strict=True))

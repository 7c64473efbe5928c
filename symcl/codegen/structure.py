"""The structure of fusion groups: all that their kernels depend on, blind to which tensors they are.

It is found by reflection, so a new field or class of the loop IR counts without being named here. Groups that hold
something of an unknown type have no structure, and are never taken to be alike.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from symcl.graph.core import Apply
from symcl.graph.scalar.function import ScalarFunction
from symcl.graph.shapes.integers import Expression, Symbol
from symcl.graph.traversal import postorder
from symcl.opt.ir.tensors import Tensor
from symcl.opt.ir.values import Value
from symcl.opt.scheduling.groups import Group

_ATOMS = frozenset({type(None), bool, int, str, bytes, Expression, Symbol})
_IGNORED = {(Group, "unfused"), (Tensor, "_sources")}  # a report's reasons, and a memo
_MOST_LINKS = 8  # from tensor to tensor through their fields; a long chain would be walked again for each group
_LARGEST_COMPARED = 256  # bytes of an array; a larger one is only like itself


class Structure(NamedTuple):
    """A key that is equal for groups whose kernels differ only in their arguments, and the things that it numbers."""

    key: Hashable
    tensors: list[Tensor]
    groups: list[Group]


class _Unknown(Exception):
    """The error for something whose bearing on a kernel cannot be described."""


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    ignored = {name for owner, name in _IGNORED if issubclass(kind, owner)}
    return tuple(field.name for field in fields(kind) if field.name not in ignored)


class _Describer:
    """One walk over groups. Each tensor and each value is described once, and is a number wherever it is used."""

    def __init__(self) -> None:
        self.tensors: dict[Tensor, int] = {}
        self.groups: list[Group] = []
        self.entries: list[Hashable] = []
        self._values: dict[Value, int] = {}
        self._pending: list[tuple[Tensor, int]] = []
        self._links = 0  # that lead to the tensor being described
        self._reads_formulas = True

    def describe_all(self, groups: Sequence[Group]) -> None:
        self.entries.append(self._each(groups))
        for tensor, links in self._pending:  # which grows meanwhile
            self._links = links
            # Only an anchor is computed from its own formulas. A member has them in its group's indices.
            self._reads_formulas = any(tensor is group.anchor for group in self.groups)
            self.entries.append(self._record(tensor))

    def _each(self, things: Iterable[object]) -> tuple[Hashable, ...]:
        return tuple([thing if type(thing) in _ATOMS else self._describe(thing) for thing in things])

    def _record(self, thing: object) -> Hashable:
        kind: type = type(thing)
        return kind, self._each([getattr(thing, name) for name in _field_names(kind)])

    def _describe(self, thing: object) -> Hashable:
        if isinstance(thing, tuple | list):
            return type(thing), self._each(thing)
        if isinstance(thing, Value):
            return (Value, self._value_number(thing)) if self._reads_formulas else Value
        if isinstance(thing, Tensor):
            return Tensor, self._tensor_number(thing)
        if isinstance(thing, set | frozenset):
            return frozenset(self._each(thing))
        if isinstance(thing, Apply):  # only messages name the node
            return Apply
        if isinstance(thing, ScalarFunction):
            return ScalarFunction, id(thing)
        if isinstance(thing, dict):
            return dict, self._each(thing.items())
        if isinstance(thing, float | np.generic | np.ndarray):
            array = np.asarray(thing)
            return array.dtype, array.shape, array.tobytes() if array.nbytes <= _LARGEST_COMPARED else id(thing)
        if not is_dataclass(thing):
            raise _Unknown
        if isinstance(thing, Group):
            self.groups.append(thing)
        return self._record(thing)

    def _tensor_number(self, tensor: Tensor) -> int:
        if tensor not in self.tensors:
            if self._links >= _MOST_LINKS:
                raise _Unknown
            self.tensors[tensor] = len(self.tensors)
            self._pending.append((tensor, self._links + 1))
        return self.tensors[tensor]

    def _value_number(self, value: Value) -> int:
        known = self._values
        if value not in known:
            for new in postorder([value], lambda each: [child for child in each.children if child not in known]):
                self.entries.append(self._record(new))
                known[new] = len(self.entries)
        return known[value]


def structure_of(groups: Sequence[Group]) -> Structure | None:
    """The structure of one launch's groups, if they have one. It holds only while they are alive and unchanged."""
    describer = _Describer()
    try:
        describer.describe_all(groups)
    except _Unknown:
        return None
    return Structure(tuple(describer.entries), list(describer.tensors), describer.groups)

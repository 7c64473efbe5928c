"""Inline caches. A loop repeats its calls, and guarding a predicted call is quicker than building its signature."""

from collections.abc import Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch

from symcl.torch._aten import private
from symcl.torch._aten.arguments import Scalar
from symcl.torch._aten.layouts import Layout
from symcl.torch._lazy.lazy_trace import LazyBuffer, LazyTrace
from symcl.torch._lazy.signatures import sharing_of
from symcl.torch._lazy.storages import BUFFERS

if TYPE_CHECKING:
    from symcl.torch._lazy.recording import Recorder, SpecialisedOp

_storage, _offset = private.tensor_storage_address, torch.Tensor.storage_offset
_buffer, _key = BUFFERS.__getitem__, attrgetter("key")


def _is_tensor_list(value: object) -> bool:
    return type(value) is list and bool(value) and all(isinstance(x, torch.Tensor) for x in value)


def _is_told_by_equality(value: object, may_list_numbers: bool) -> bool:
    """Whether all values of its type that equal it mean the same, but for the sign of a zero. [1] equals [1.0]."""
    if isinstance(value, list | tuple):
        return not may_list_numbers and all(type(x) in (int, bool) for x in value)
    return not isinstance(value, torch.Tensor | complex)


class InlineCache:
    """The guards that recognise calls like one whose tensors were all read as they are, with that call's operation.

    `recorder` is None if such calls cannot be recognised.
    """

    def __init__(
        self,
        recorder: "Recorder",
        op: "SpecialisedOp",
        args: Sequence[Any],
        kwargs: dict[str, Any],
        numbers: list[Scalar],
        trace: LazyTrace,
    ) -> None:
        self.op, self.numbers, self.has_backward = op, numbers, trace.has_backward
        self.rival: SpecialisedOp | None = None  # the operation of the latest call that was not recognised
        values = *args, *kwargs.values()
        lists = list(map(_is_tensor_list, values))
        self._has_tensors = lists if any(lists) else [isinstance(value, torch.Tensor) for value in values]
        self._is_setting = [not flag for flag in self._has_tensors]
        self._settings, tensors = list(compress(values, self._is_setting)), list(compress(values, self._has_tensors))
        may_list_numbers = recorder.passes_numbers or any(lists)  # one for each tensor of a list
        is_possible = all(_is_told_by_equality(value, may_list_numbers) for value in self._settings)
        self.recorder = recorder if is_possible else None
        if not is_possible:
            self._settings = []  # which may hold tensors, and must not keep them alive
        self._zeros = [(n, repr(x)) for n, x in enumerate(values) if type(x) is float and x == 0]
        self._types, self._names, self._dtype = list(map(type, values)), list(kwargs), torch.get_default_dtype()
        self._lengths = list(map(len, tensors)) if any(lists) else None
        tensors = list(chain(*tensors)) if any(lists) else tensors
        buffers = list(map(_buffer, map(_storage, tensors)))
        self._fits, self._keys, self._sharing = (
            private.tensor_guard(tensors),
            list(map(_key, buffers)),
            sharing_of(buffers),
        )
        # A view that spans its storage can have no other offset.
        spans = [Layout.of(x)._replace(offset=0).span == buffer.layout.size for x, buffer in zip(tensors, buffers)]
        self._offsets = None if all(spans) else list(map(_offset, tensors))

    def operands(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[torch.Tensor], list[LazyBuffer]] | None:
        """The tensors of a call and each of their buffers, or None if the call is not like the first."""
        if kwargs or self._names:
            if list(kwargs) != self._names:
                return None
            args = (*args, *kwargs.values())
        if [*map(type, args)] != self._types or [*compress(args, self._is_setting)] != self._settings:
            return None
        if self._zeros and any(repr(args[n]) != zero for n, zero in self._zeros):
            return None
        tensors = [*compress(args, self._has_tensors)]
        if self._lengths:
            if [*map(len, tensors)] != self._lengths:
                return None
            tensors = [*chain(*tensors)]
        if not self._fits(*tensors) or torch.get_default_dtype() is not self._dtype:
            return None
        buffers = [*map(_buffer, map(_storage, tensors))]
        if [*map(_key, buffers)] != self._keys or (self._offsets and [*map(_offset, tensors)] != self._offsets):
            return None
        if self._sharing is None:
            return (tensors, buffers) if len({*buffers}) == len(buffers) else None
        return (tensors, list(dict.fromkeys(buffers))) if sharing_of(buffers) == self._sharing else None

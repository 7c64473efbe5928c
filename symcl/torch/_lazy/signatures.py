"""Call signatures: all that a call's traced operation depends on, without the contents of its tensors."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch

from symcl.torch._aten import private
from symcl.torch._aten.arguments import NumberRef, Scalar, TensorRef, mapped, tensors_in
from symcl.torch._lazy.device_state import DeviceState, state_for
from symcl.torch._lazy.lazy_trace import LazyBuffer
from symcl.torch._lazy.storages import BUFFERS

_FIXED_NUMBERS = (0, 1, -1)
_SEQUENCES = (list, tuple)
_new = tuple.__new__  # makes a named tuple without a call in Python
# Types that need no `isinstance`, which is slow when it fails.
_TENSOR_TYPES, _INTEGER_TYPES = {torch.Tensor, torch.nn.Parameter}, {int}
_storage, _buffer, _key = private.tensor_storage_address, BUFFERS.__getitem__, attrgetter("key")
_shape, _dtype, _strides, _offset = (
    attrgetter("shape"),
    attrgetter("dtype"),
    torch.Tensor.stride,
    torch.Tensor.storage_offset,
)


class _Float(str):
    """A float in a signature, where 1.0 must differ from 1, -0.0 from 0.0, and NaN must equal itself."""


_TENSOR, _TRUE, _FALSE = object(), object(), object()  # in a signature, where True must differ from 1


def describe(values: Iterable[Any], tensors: list[torch.Tensor], numbers: list[Scalar] | None) -> tuple[Hashable, ...]:
    """The values as part of a signature. The tensors go to their list instead, and so do numbers if they have one.

    This runs for every argument of every call, so it is written flat.
    """
    described: list[Hashable] = []
    for value in values:
        kind = type(value)
        if kind in _TENSOR_TYPES:
            tensors.append(value)
            value = _TENSOR
        elif kind is bool:
            value = _TRUE if value else _FALSE
        elif kind is int or kind is float:
            if numbers is not None and value not in _FIXED_NUMBERS:
                numbers.append(value)
                value = _new(NumberRef, (len(numbers) - 1, kind))
            elif kind is float:
                value = _Float(value.hex())
        elif kind is list or isinstance(value, _SEQUENCES):
            if _INTEGER_TYPES.issuperset(map(type, value)):
                value = tuple(value)
            elif _TENSOR_TYPES.issuperset(map(type, value)):
                tensors += value
                value = (_TENSOR,) * len(value)
            else:
                value = describe(value, tensors, numbers)
        elif value is not None and isinstance(value, torch.Tensor):
            tensors.append(value)
            value = _TENSOR
        described.append(value)
    return tuple(described)


def sharing_of(buffers: list[LazyBuffer]) -> tuple[int, ...] | None:
    """The position of each among the distinct buffers, or None if they all are."""
    if len(set(buffers)) == len(buffers):
        return None
    positions: dict[LazyBuffer, int] = {}
    return tuple([positions.setdefault(buffer, len(positions)) for buffer in buffers])


def describe_tensors(tensors: list[torch.Tensor]) -> tuple[list[LazyBuffer], tuple[Hashable, ...]]:
    """Each buffer that the tensors show, and the rest of the signature. Raises KeyError if one is not ours."""
    buffers = list(map(_buffer, map(_storage, tensors)))
    if sharing := sharing_of(buffers):
        buffers = list(dict.fromkeys(buffers))
    return buffers, (
        sharing,
        *map(_key, buffers),
        *map(_shape, tensors),
        *map(_strides, tensors),
        *map(_offset, tensors),
        *map(_dtype, tensors),
    )


def restored(described: tuple[Hashable, ...], views: Sequence[TensorRef]) -> tuple[object, ...]:
    """The values that `describe` was given, with a TensorRef for each tensor."""
    remaining = iter(views)

    def restore(value: object) -> object:
        if isinstance(value, _Float):
            return float.fromhex(value)
        return next(remaining) if value is _TENSOR else True if value is _TRUE else False if value is _FALSE else value

    return mapped(restore, described)


def state_of(args: Sequence[object], kwargs: Mapping[str, object]) -> DeviceState:
    """The device state of the first `ocl` tensor among the arguments, or else of their `device`."""
    for tensor in tensors_in((*args, *kwargs.values())):
        if (buffer := BUFFERS.get(_storage(tensor))) is not None:
            return buffer.state
    return state_for(getattr(kwargs.get("device"), "index", None))

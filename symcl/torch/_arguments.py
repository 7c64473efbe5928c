"""A call's arguments as a signature: all that its step depends on, without the contents of its tensors."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from symcl.torch._layouts import Layout
from symcl.torch._queues import Queue, queue_for
from symcl.torch._tape import Buffer

_FIXED_NUMBERS = (0, 1, -1)
_SEQUENCES = (list, tuple)
_new = tuple.__new__  # makes a named tuple without a call in Python
# Types that need no `isinstance`, which is slow when it fails.
_TENSOR_TYPES, _INTEGER_TYPES = {torch.Tensor, torch.nn.Parameter}, {int}
_storage, _buffer, _key = torch.Tensor.untyped_storage, attrgetter("symcl_buffer"), attrgetter("key")
_shape, _dtype, _strides, _offset = (
    attrgetter("shape"),
    attrgetter("dtype"),
    torch.Tensor.stride,
    torch.Tensor.storage_offset,
)


class View(NamedTuple):
    """Stands for a tensor: a layout on one of a call's buffers."""

    buffer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @property
    def layout(self) -> Layout:
        """The layout alone."""
        return Layout(tuple(self.shape), self.strides, self.offset, self.dtype)


class Number(NamedTuple):
    """Stands for a Python number that is passed at each run, so that a new value compiles nothing."""

    position: int
    kind: type


class _Float(str):
    """A float in a signature, where 1.0 must differ from 1, -0.0 from 0.0, and NaN must equal itself."""


_TENSOR, _TRUE, _FALSE = object(), object(), object()  # in a signature, where True must differ from 1


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Nested lists and tuples, with a function applied to everything else in them."""
    if type(tree) not in (View, Number) and isinstance(tree, _SEQUENCES):
        parts = [function(part) if type(part) is View else mapped(function, part) for part in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    return function(tree)


def flattened(tree: Any) -> list[Any]:
    """Everything in nested lists and tuples."""
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def describe(values: Any, tensors: list[torch.Tensor], numbers: list[Any] | None) -> tuple[Any, ...]:
    """The values as part of a signature. The tensors go to their list instead, and so do numbers if they have one.

    This runs for every argument of every call, so it is written flat.
    """
    described: list[Any] = []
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
                value = _new(Number, (len(numbers) - 1, kind))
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


def sharing_of(buffers: list[Buffer]) -> tuple[int, ...] | None:
    """The position of each among the distinct buffers, or None if they all are."""
    if len(set(buffers)) == len(buffers):
        return None
    positions: dict[Buffer, int] = {}
    return tuple([positions.setdefault(buffer, len(positions)) for buffer in buffers])


def describe_tensors(tensors: list[torch.Tensor]) -> tuple[list[Buffer], tuple[Any, ...]]:
    """Each buffer that the tensors show, and the rest of the signature. Raises AttributeError if one is not ours."""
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


def restored(described: tuple[Any, ...], views: Sequence[View]) -> Any:
    """The values that `describe` was given, with a View for each tensor."""
    remaining = iter(views)

    def restore(value: Any) -> Any:
        if isinstance(value, _Float):
            return float.fromhex(value)
        return next(remaining) if value is _TENSOR else True if value is _TRUE else False if value is _FALSE else value

    return mapped(restore, described)


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    """The tensors in nested lists and tuples."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, _SEQUENCES):
            yield from tensors_in(value)


def queue_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Queue:
    """The queue of the first `ocl` tensor among the arguments, or else of their `device`."""
    for tensor in tensors_in((*args, *kwargs.values())):
        if (buffer := getattr(tensor.untyped_storage(), "symcl_buffer", None)) is not None:
            return buffer.queue
    return queue_for(getattr(kwargs.get("device"), "index", None))

"""A call's arguments as a signature: all that its step depends on, without the contents of its tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from symcl.torch import _layouts, _memory
from symcl.torch._layouts import Layout, Symbolic
from symcl.torch._queues import Queue, lost_error, queue_for
from symcl.torch._tape import Buffer, Check, Step

if TYPE_CHECKING:
    from symcl.torch._recording import Recorder

_FIXED_NUMBERS = (0, 1, -1)
_SEQUENCES = (list, tuple)
_new = tuple.__new__  # makes a named tuple without a call in Python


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


@dataclass(frozen=True, eq=False)
class _Whole:
    """In a signature, the usual View: one with its buffer's own layout. It is quicker to make, hash and compare."""

    buffer: int


_whole = cache(_Whole)


class Number(NamedTuple):
    """Stands for a Python number that is passed at each run, so that a new value compiles nothing."""

    position: int
    kind: type


@dataclass(slots=True)
class Held:
    """An argument that is a layout on a buffer, and has no tensor."""

    buffer: Buffer
    layout: tuple[Any, ...]


# Types that need no `isinstance`, which is slow when it fails.
_TENSOR_TYPES, _OTHER_TYPES = {torch.Tensor, torch.nn.Parameter}, {int, float, bool, list, type(None), Held}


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


@lru_cache(4096)
def _window_step(whole: Layout, part: Layout) -> Step:
    def lower(inputs: list[Symbolic], checks: list[Check]) -> list[Symbolic]:
        flat = _layouts.read(inputs[0], whole, Layout.contiguous([whole.size], whole.dtype))
        return [_layouts.reshaped(flat[inputs[1] : inputs[1] + part.size], part.shape)]

    return Step(lower, 1)


def _window(buffer: Buffer, tensor: torch.Tensor) -> Buffer:
    """A contiguous part of a buffer, whose start is passed at each run. So `data[i : i + n]` compiles once."""
    tape, part = buffer.queue.tape, Buffer(buffer.queue, Layout.contiguous(tensor.shape, tensor.dtype))
    start = tape.leaf(np.asarray(tensor.storage_offset(), "int64"))
    tape.add(_window_step(buffer.layout, part.layout), [*tape.slots([buffer]), start], [part])
    return part


class Arguments:
    """Splits a call's arguments into what its step depends on, and the buffers and numbers that the step reads."""

    __slots__ = ("args", "buffers", "numbers", "queue", "recorder")

    def __init__(self, recorder: "Recorder", queue: Queue, args: Sequence[Any]) -> None:
        self.recorder, self.queue, self.args = recorder, queue, args
        self.buffers: dict[Buffer, int] = {}  # with their positions
        self.numbers: list[Any] = []

    def describe(self, values: Any) -> tuple[Any, ...]:
        """The values as part of a signature. This runs for every argument of every call, so it is written flat."""
        described: list[Any] = []
        queue, buffers = self.queue, self.buffers
        for value in values:
            kind = type(value)
            if kind in _TENSOR_TYPES or (kind not in _OTHER_TYPES and isinstance(value, torch.Tensor)):
                buffer = getattr(value.untyped_storage(), "symcl_buffer", None)
                if buffer is not None and buffer.queue is queue and not buffer.lost:
                    shape, strides, _, dtype = buffer.layout  # it fills the storage, so no other offset would fit
                    if value.dtype is dtype and value.shape == shape and value.stride() == strides:
                        described.append(_whole(buffers.setdefault(buffer, len(buffers))))
                        continue
                value = self._view(value, buffer)
            elif kind is int or kind is float:
                if self.recorder.passes_numbers and value not in _FIXED_NUMBERS:
                    self.numbers.append(value)
                    value = _new(Number, (len(self.numbers) - 1, kind))
                elif kind is float:
                    value = _Float(value.hex())
            elif kind is Held:
                if value.buffer.lost:
                    raise lost_error()
                value = _new(View, (buffers.setdefault(value.buffer, len(buffers)), *value.layout))
            elif kind is bool:
                value = _TRUE if value else _FALSE
            elif kind is list or isinstance(value, _SEQUENCES):
                value = tuple(value) if value and type(value[0]) is int else self.describe(value)
            described.append(value)
        return tuple(described)

    def _view(self, tensor: torch.Tensor, buffer: Buffer | None) -> View:
        """For a tensor that does not simply show a buffer of this queue."""
        if buffer is None or buffer.queue is not self.queue:
            tensor = self.recorder.adopt(self.queue, tensor, not self.buffers)
            buffer = _memory.buffer_of(tensor)
        if buffer.lost:
            raise lost_error()
        if tensor.dtype is not buffer.layout.dtype and buffer in self.buffers:
            # A buffer has one dtype at a time, and an earlier argument needs the one that it has.
            tensor = _memory.upload(self.queue, _memory.showing(_memory.download_whole(buffer), Layout.of(tensor)))
            buffer = _memory.buffer_of(tensor)
        elif tensor.dtype is not buffer.layout.dtype:
            _memory.reinterpret(buffer, tensor.dtype)
        offset = tensor.storage_offset()
        if (
            buffer.array is not None
            and not self.queue.is_tracing
            and 0 < tensor.numel() < buffer.layout.size
            and tensor.is_contiguous()
            and not self.recorder.may_write(buffer, self.args)
        ):
            buffer, offset = _window(buffer, tensor), 0
        position = self.buffers.setdefault(buffer, len(self.buffers))
        return _new(View, (position, tensor.shape, tensor.stride(), offset, tensor.dtype))


class _Float(str):
    """A float in a signature, where 1.0 must differ from 1, -0.0 from 0.0, and NaN must equal itself."""


_TRUE, _FALSE = object(), object()  # in a signature, where True must differ from 1


def restored(buffers: Sequence[Buffer], value: Any) -> Any:
    """A part of a signature, as a View or as the value that it stands for."""
    if type(value) is _Whole:
        return View(value.buffer, *buffers[value.buffer].layout)
    if isinstance(value, _Float):
        return float.fromhex(value)
    return True if value is _TRUE else False if value is _FALSE else value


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


def shows(x: Any, buffer: Buffer) -> bool:
    """Whether an argument is a tensor on this buffer."""
    return type(x) is not Held and getattr(x.untyped_storage(), "symcl_buffer", None) is buffer

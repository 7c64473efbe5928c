"""Turns a call on `ocl` tensors into a step on the tape.

The first call with some layouts works out the step, from the operator's rule in the table or by tracing a function of
other operators. Later calls only look it up.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from symcl.torch import _layouts, _memory, _private
from symcl.torch._layouts import Layout, Symbolic
from symcl.torch._queues import Queue, lost_error, queue_for
from symcl.torch._tape import Buffer, Check, Step

_MOST_ENTRIES = 10_000
_MOST_SIGNATURES = 4096  # for each operator
_FIXED_NUMBERS = (0, 1, -1)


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


class Key(int):
    """A leaf of a traced tape: the random key that is this far after the first."""


@dataclass
class Recipe:
    """How to record a call. The step reads the buffers, the numbers and a key, and fills `written` then `created`."""

    step: Step
    written: Sequence[int]
    created: Sequence[Layout]
    results: Any  # with a View for each tensor, numbering the created buffers after the call's own
    draws: int = 0
    number_dtype: str = ""
    is_plain: bool = False  # whether the results are just the created buffers, whole and in order


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Nested lists and tuples, with a function applied to everything else in them."""
    if isinstance(tree, list | tuple) and not isinstance(tree, View | Number):
        parts = [mapped(function, part) for part in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    return function(tree)


def flattened(tree: Any) -> list[Any]:
    """Everything in nested lists and tuples."""
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def in_schema_order(operator: _private.Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument of a call, with the defaults filled in."""
    rest = _private.schema(operator).arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


@lru_cache(_MOST_SIGNATURES)
def _window_step(whole: Layout, part: Layout) -> Step:
    def lower(inputs: list[Symbolic], checks: list[Check]) -> list[Symbolic]:
        flat = _layouts.read(inputs[0], whole, Layout.contiguous([whole.size], whole.dtype))
        return [_layouts.reshaped(flat[inputs[1] : inputs[1] + part.size], part.shape)]

    return Step(lower, 1)


def _window(buffer: Buffer, tensor: torch.Tensor) -> Buffer:
    """A contiguous part of a buffer, whose start is passed at each run. So `data[i : i + n]` compiles once."""
    tape, part = buffer.queue.tape, Buffer(buffer.queue, Layout.contiguous(tensor.shape, tensor.dtype))
    start = tape.leaf(np.asarray(tensor.storage_offset(), "int64"))
    tape.add(_window_step(buffer.layout, part.layout), (tape.slot(buffer), start), [part])
    return part


class Arguments:
    """Splits a call's arguments into what its step depends on, and the buffers and numbers that the step reads."""

    __slots__ = ("buffers", "numbers", "queue", "recorder")

    def __init__(self, recorder: "Recorder", queue: Queue) -> None:
        self.recorder, self.queue = recorder, queue
        self.buffers: dict[Buffer, int] = {}  # with their positions
        self.numbers: list[Any] = []

    def describe(self, values: Any) -> tuple[Any, ...]:
        described: list[Any] = []
        for value in values:
            kind = type(value)
            if kind is int or kind is float:
                if self.recorder.passes_numbers and value not in _FIXED_NUMBERS:
                    self.numbers.append(value)
                    value = Number(len(self.numbers) - 1, kind)
                elif kind is float:
                    value = _Float(value.hex())
            elif kind is bool:
                value = _TRUE if value else _FALSE
            elif isinstance(value, torch.Tensor):
                value = self._view(value)
            elif isinstance(value, list | tuple):
                value = tuple(value) if value and type(value[0]) is int else self.describe(value)
            described.append(value)
        return tuple(described)

    def _view(self, tensor: torch.Tensor) -> View:
        queue, buffers = self.queue, self.buffers
        buffer = getattr(tensor.untyped_storage(), "symcl_buffer", None)
        if buffer is None or buffer.queue is not queue:
            tensor = self.recorder.adopt(queue, tensor, not buffers)
            buffer = _memory.buffer_of(tensor)
        if buffer.lost:
            raise lost_error()
        shape, dtype, offset = tensor.shape, tensor.dtype, tensor.storage_offset()
        if dtype is not buffer.layout.dtype:
            _memory.reinterpret(buffer, dtype)
        if (
            shape != buffer.layout.shape
            and not (self.recorder.writes or queue.is_tracing)
            and 0 < tensor.numel() < buffer.layout.size
            and tensor.is_contiguous()
            and buffer.array is not None
        ):
            buffer, offset = _window(buffer, tensor), 0
        return tuple.__new__(View, (buffers.setdefault(buffer, len(buffers)), shape, tensor.stride(), offset, dtype))


class _Float(str):
    """A float in a signature, where 1.0 must differ from 1, -0.0 from 0.0, and NaN must equal itself."""


_TRUE, _FALSE = object(), object()  # in a signature, where True must differ from 1


def _restored(value: Any) -> Any:
    if isinstance(value, _Float):
        return float.fromhex(value)
    return True if value is _TRUE else False if value is _FALSE else value


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def queue_of(args: Sequence[Any], kwargs: dict[str, Any]) -> Queue:
    """The queue of the first `ocl` tensor among the arguments, or else of their `device`."""
    for tensor in tensors_in((*args, *kwargs.values()) if kwargs else args):
        if (buffer := getattr(tensor.untyped_storage(), "symcl_buffer", None)) is not None:
            return buffer.queue
    return queue_for(getattr(kwargs.get("device"), "index", None))


def _cut_between_steps(queue: Queue, args: Sequence[Any]) -> None:
    """Run the tape when the forward pass after a backward one begins, so that a loop's steps are alike."""
    tape = queue.tape
    if _private.in_backward():
        tape.has_backward = True
    elif tape.has_backward and torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args)):
        queue.flush()
    if len(tape.entries) >= _MOST_ENTRIES:
        queue.flush()


class Recorder:
    """Records calls of one operator or function."""

    passes_numbers = False
    takes_host_indices = False

    def __init__(self, name: str, writes: bool) -> None:
        self.name, self.writes = name, writes
        self._recipes: dict[Any, Recipe | None] = {}

    def adopt(self, queue: Queue, tensor: torch.Tensor, is_first: bool) -> torch.Tensor:
        """A tensor from elsewhere on the queue's device, where PyTorch allows the mixture."""
        is_index = self.takes_host_indices and not is_first and not tensor.is_floating_point()
        if tensor.device.type != "cpu" or (self.writes and is_first) or (tensor.ndim and not is_index):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.name} got {queue.place} and "
                f"{tensor.device}. Move them with .to()."
            )
        return _memory.upload(queue, tensor)

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        queue = queue_of(args, kwargs)
        if not queue.is_tracing:
            _cut_between_steps(queue, args)
        call = Arguments(self, queue)
        described = call.describe((*args, *kwargs.values()))
        buffers = list(call.buffers)
        key = described, tuple(kwargs), tuple([buffer.layout for buffer in buffers]), torch.get_default_dtype(), queue
        recipe = self._recipes.get(key)
        if recipe is None and key not in self._recipes:
            if len(self._recipes) >= _MOST_SIGNATURES:
                del self._recipes[next(iter(self._recipes))]
            values = mapped(_restored, described)
            recipe = self._recipes[key] = self._plan(call, values[: len(args)], dict(zip(kwargs, values[len(args) :])))
            if recipe is not None:
                plain = [View(number, *layout) for number, layout in enumerate(recipe.created, len(buffers))]
                recipe.is_plain = plain == (
                    [recipe.results] if type(recipe.results) is View else [*(recipe.results or ())]
                )
        if recipe is None:
            return self._run_directly(args, kwargs)

        tape = queue.tape
        slots = [tape.slot(buffer) for buffer in buffers]
        for number in call.numbers:
            slots.append(tape.number(number, recipe.number_dtype))
        if recipe.draws:
            slots.append(tape.leaf(Key(queue.next_key) if queue.is_tracing else np.asarray(queue.next_key, "int64")))
            queue.next_key += recipe.draws
        created = [Buffer(queue, layout) for layout in recipe.created]
        tape.add(recipe.step, tuple(slots), [buffers[n] for n in recipe.written] + created)
        if recipe.results is None:
            return args[0] if self.writes and isinstance(args[0], torch.Tensor) else None
        made = [_memory.tensor_for(buffer) for buffer in created]
        if recipe.is_plain:
            return made[0] if type(recipe.results) is View else type(recipe.results)(made)

        def result(view: Any) -> Any:
            if type(view) is not View:
                return view
            if view.buffer < len(buffers):
                owners = (x for x in tensors_in(args) if _memory.buffer_of(x) is buffers[view.buffer])
                owner = next(owners, None)
                if owner is not None and Layout.of(owner) == view.layout:
                    return owner  # so that autograd notices a later change to a saved input
                return _memory.viewed(_memory.tensor_for(buffers[view.buffer]) if owner is None else owner, view.layout)
            position = view.buffer - len(buffers)
            whole = view[1:] == created[position].layout
            return made[position] if whole else _memory.viewed(made[position], view.layout)

        return mapped(result, recipe.results)

    def _plan(self, call: Arguments, args: Sequence[Any], kwargs: dict[str, Any]) -> Recipe | None:
        """The recipe for these arguments, or None if the call depends on the values in them."""
        raise NotImplementedError

    def _run_directly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

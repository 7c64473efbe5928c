"""Turns a call on `ocl` tensors into a step on the tape.

The first call with some layouts works out the step, from the operator's rule in the table or by tracing a function of
other operators. Later calls only look it up.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from symcl.torch import _layouts, _memory, _private
from symcl.torch._layouts import Layout, Symbolic
from symcl.torch._queues import Queue, lost_error, queue_for
from symcl.torch._tape import Buffer, Check, Step, Tape

_MOST_ENTRIES = 10_000
_MOST_SIGNATURES = 4096  # for each operator
_FIXED_NUMBERS = (0, 1, -1)
_SEQUENCES = (list, tuple)
_layout_key = attrgetter("layout_key")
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
    passed: dict[View, int] = field(default_factory=dict)  # the position of each view that is an argument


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


def _restored(buffers: Sequence[Buffer], value: Any) -> Any:
    if type(value) is _Whole:
        return View(value.buffer, *buffers[value.buffer].layout)
    if isinstance(value, _Float):
        return float.fromhex(value)
    return True if value is _TRUE else False if value is _FALSE else value


def tensors_in(values: Any) -> Iterator[torch.Tensor]:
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


def _begins_step(tape: Tape, args: Sequence[Any]) -> bool:
    """Whether this is the forward pass after a backward one. The tape is cut there, so that a loop's steps match."""
    if _private.in_backward():
        tape.has_backward = True
        return False
    return tape.has_backward and torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args))


def shows(x: Any, buffer: Buffer) -> bool:
    """Whether an argument is a tensor on this buffer."""
    return type(x) is not Held and getattr(x.untyped_storage(), "symcl_buffer", None) is buffer


def tensors_for(views: Any, recipe: Recipe, given: Any, args: Sequence[Any], created: Sequence[Buffer]) -> Any:
    """The tensors that some of a recipe's results stand for. `given` holds the call's buffers in order."""
    made: dict[Buffer, torch.Tensor] = {}
    buffers, first = list(given), len(given)

    def result(view: Any) -> Any:
        if type(view) is not View:
            return view
        if view.buffer >= first:
            buffer = created[view.buffer - first]
            if buffer not in made:
                made[buffer] = _memory.tensor_for(buffer)
            return made[buffer] if view[1:] == buffer.layout else _memory.viewed(made[buffer], view.layout)
        position, buffer = recipe.passed.get(view), buffers[view.buffer]
        if position is not None and shows(args[position], buffer):
            return args[position]  # so that autograd notices a later change to a saved input
        owners = (x for x in tensors_in(args) if shows(x, buffer))
        owner = next(owners, None)
        return _memory.viewed(_memory.tensor_for(buffer) if owner is None else owner, view.layout)

    return mapped(result, views)


class Recorder:
    """Records calls of one operator or function."""

    passes_numbers = False
    takes_host_indices = False

    def __init__(self, name: str, writes: bool) -> None:
        self.name, self.writes = name, writes
        self._recipes: dict[Any, Recipe | None] = {}

    def may_write(self, buffer: Buffer, args: Sequence[Any]) -> bool:
        """Whether a call may change this buffer of one of its arguments."""
        return self.writes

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
        try:
            queue = args[0].untyped_storage().symcl_buffer.queue
        except (AttributeError, IndexError):
            queue = queue_of(args, kwargs)
        if not queue.is_tracing and (_begins_step(queue.tape, args) or len(queue.tape.entries) >= _MOST_ENTRIES):
            queue.flush()
        call = Arguments(self, queue, args)
        described = call.describe((*args, *kwargs.values()) if kwargs else args)
        buffers = call.buffers
        key = queue, torch.get_default_dtype(), described, *kwargs, *map(_layout_key, buffers)
        recipe = self._recipes.get(key)
        if recipe is None:
            if key not in self._recipes:
                self._remember(key, call, mapped(partial(_restored, list(buffers)), described), len(args), kwargs)
            if (recipe := self._recipes[key]) is None:
                return self._run_directly(args, kwargs)

        tape = queue.tape
        slots = tape.slots(buffers)
        for number in call.numbers:
            slots.append(tape.number(number, recipe.number_dtype))
        if recipe.draws:
            slots.append(tape.leaf(Key(queue.next_key) if queue.is_tracing else np.asarray(queue.next_key, "int64")))
            queue.next_key += recipe.draws
        created = [Buffer(queue, layout) for layout in recipe.created] if recipe.created else []
        tape.add(
            recipe.step,
            slots,
            [*map(list(buffers).__getitem__, recipe.written), *created] if recipe.written else created,
        )
        if recipe.results is None:
            return args[0] if self.writes and isinstance(args[0], torch.Tensor) else None
        return self._results(recipe, buffers, args, created)

    def _results(self, recipe: Recipe, given: Any, args: Sequence[Any], created: Sequence[Buffer]) -> Any:
        if not recipe.is_plain:
            return tensors_for(recipe.results, recipe, given, args, created)
        if type(recipe.results) is View:
            return _memory.tensor_for(created[0])
        return type(recipe.results)(map(_memory.tensor_for, created))

    def _remember(self, key: Any, call: Arguments, values: Sequence[Any], count: int, names: Iterable[str]) -> None:
        if len(self._recipes) >= _MOST_SIGNATURES:
            del self._recipes[next(iter(self._recipes))]
        recipe = self._recipes[key] = self._plan(call, values[:count], dict(zip(names, values[count:])))
        if recipe is None:
            return
        recipe.passed = {view: position for position, view in enumerate(values[:count]) if type(view) is View}
        if recipe.created:
            plain = [View(number, *layout) for number, layout in enumerate(recipe.created, len(call.buffers))]
            recipe.is_plain = plain == ([recipe.results] if type(recipe.results) is View else [*recipe.results])

    def _plan(self, call: Arguments, args: Sequence[Any], kwargs: dict[str, Any]) -> Recipe | None:
        """The recipe for these arguments, or None if the call depends on the values in them."""
        raise NotImplementedError

    def _run_directly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

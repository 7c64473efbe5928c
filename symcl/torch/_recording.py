"""Turns a call on `ocl` tensors into a step on the tape.

The first call with some layouts works out the step, from the operator's rule in the table or by tracing a function of
other operators. Later calls only look it up.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from symcl.torch import _memory, _private
from symcl.torch._arguments import Arguments, View, mapped, queue_of, restored, shows, tensors_in
from symcl.torch._layouts import Layout
from symcl.torch._queues import Queue
from symcl.torch._tape import Buffer, Step, Tape

_MOST_ENTRIES = 10_000
_MOST_SIGNATURES = 4096  # for each operator
_layout_key = attrgetter("layout_key")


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


def in_schema_order(operator: _private.Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument of a call, with the defaults filled in."""
    rest = _private.schema(operator).arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _begins_step(tape: Tape, args: Sequence[Any]) -> bool:
    """Whether this is the forward pass after a backward one. The tape is cut there, so that a loop's steps match."""
    if _private.in_backward():
        tape.has_backward = True
        return False
    return tape.has_backward and torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args))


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
                self._remember(key, call, mapped(partial(restored, list(buffers)), described), len(args), kwargs)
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

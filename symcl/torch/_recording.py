"""Turns a call on `ocl` tensors into a step on the tape.

The first call with some layouts works out the step, from the operator's rule in the table or by tracing a function of
other operators. Later calls only look it up.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from symcl.configuration import config
from symcl.torch import _memory, _private
from symcl.torch._adopting import is_part, readable
from symcl.torch._arguments import View, describe, describe_tensors, queue_of, restored
from symcl.torch._checks import add_checked, check_call, lower_with_checks
from symcl.torch._layouts import Layout, key_of
from symcl.torch._queues import Queue
from symcl.torch._shortcuts import Shortcut
from symcl.torch._tape import Buffer, Cell, Step, Tape

_MOST_STEPS = 10_000
_MOST_SIGNATURES = 4096  # for each operator


class Key(int):
    """A leaf of a traced tape: the random key that is this far after the first."""


class Operands(NamedTuple):
    """What a call's views and numbers refer to."""

    queue: Queue
    buffers: list[Buffer]
    numbers: list[Any]


@dataclass(eq=False)
class Recipe(Step):
    """How to record a call. The step reads its buffers, its numbers and, if it draws, a key."""

    results: Any = None  # with a View for each tensor, numbering the created buffers after the call's own
    draws: int = 0
    number_dtype: str = ""
    storages: Sequence[tuple[Layout, str]] = ()  # the layout and the key of each created buffer
    arrange: Callable[[list[Any]], Any] = field(init=False)  # the results, from the call's tensors and the created ones


def _arranger(results: Any, views: Sequence[View]) -> Callable[[list[Any]], Any]:
    """A function that gives the results from tensors with these views.

    A result that is one of those is that very tensor, so that autograd notices a later change to a saved input.
    """
    places = {view: place for place, view in reversed(list(enumerate(views)))}
    owners = {view.buffer: place for place, view in enumerate(views)}

    def picker(result: Any) -> Callable[[list[Any]], Any]:
        if type(result) is View and result in places:
            return itemgetter(places[result])
        if type(result) is View:
            owner, layout = owners[result.buffer], result.layout
            return lambda tensors: _memory.viewed(tensors[owner], layout)
        if type(result) not in (list, tuple):
            return lambda tensors: result
        kind, parts = type(result), list(map(picker, result))
        if type(result) is tuple and len(result) > 1 and all(type(x) is View and x in places for x in result):
            return itemgetter(*map(places.__getitem__, result))
        return lambda tensors: kind([part(tensors) for part in parts])

    return picker(results)


def in_schema_order(operator: _private.Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument of a call, with the defaults filled in."""
    rest = _private.schema(operator).arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]


def _ends_before(tape: Tape, tensors: list[torch.Tensor]) -> bool:
    """Whether the tape is full, or this is the forward pass after a backward one. Then a loop's steps match."""
    if not tape.has_backward:
        tape.has_backward = _private.in_backward()
    elif torch.is_grad_enabled() and not _private.in_backward() and any(x.requires_grad for x in tensors):
        return True
    return len(tape.steps) >= _MOST_STEPS


class Recorder:
    """Records calls of one operator or function."""

    is_operator = True  # as opposed to a program
    passes_numbers = False
    takes_host_indices = False

    def __init__(self, name: str, writes: bool) -> None:
        self.name, self.writes = name, writes
        self._recipes: dict[Any, Recipe | None] = {}
        self._queue: Queue | None = None  # that of the latest call

    def targets(self, args: Sequence[Any], tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Those of its tensors that a call may change."""
        return tensors if self.writes else ()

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
        if (queue := self._queue) is not None:
            tape = queue.tape
            shortcut = tape.expected.get(len(tape.steps)) if tape.flags is config._compile_flags else None
            if shortcut is not None and shortcut.recorder is self and (found := shortcut.operands(args, kwargs)):
                tape.has_backward = shortcut.has_backward
                return self._record(queue, shortcut.recipe, args, found[0], found[1], shortcut.numbers)
        return self._look_up(args, kwargs)

    def _look_up(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a call that was not expected, and expect it from now on."""
        tensors: list[torch.Tensor] = []
        numbers: list[Any] = []
        values = describe((*args, *kwargs.values()), tensors, numbers if self.passes_numbers else None)
        settings = values, torch.get_default_dtype(), *kwargs
        try:
            buffers, layouts = describe_tensors(tensors)
            queue = buffers[0].queue
            recipe = self._recipes.get((settings, layouts))
        except (AttributeError, IndexError):
            queue, recipe = queue_of(args, kwargs), None
        queue.raise_postponed()
        if not queue.is_tracing:
            queue.follow_flags()
            if _ends_before(queue.tape, tensors):
                queue.flush()

        self._queue, tape = queue, queue.tape
        if recipe is None:
            tensors = readable(queue, tensors, self.adopt, self.targets(args, tensors))
            buffers, layouts = describe_tensors(tensors)
            # Whether a part is passed as a window may change, so a call with one must come this way each time.
            signature = settings, layouts, *[queue] * (not tensors or any(map(is_part, tensors)))
            if signature not in self._recipes:
                self._remember(signature, Operands(queue, buffers, numbers), tensors, len(args), kwargs)
            if (recipe := self._recipes[signature]) is None:
                return self._run_directly(args, kwargs)
        elif not queue.is_tracing and getattr(tape.expected.get(len(tape.steps)), "recipe", None) is not recipe:
            tape.expected[len(tape.steps)] = Shortcut(self, recipe, args, kwargs, numbers, tape)
        return self._record(queue, recipe, args, tensors, buffers, numbers)

    def _record(
        self,
        queue: Queue,
        recipe: Recipe,
        args: Sequence[Any],
        tensors: list[torch.Tensor],
        reads: list[Any],
        numbers: list[Any],
    ) -> Any:
        for number in numbers:
            reads.append(queue.tape.scalar(number, recipe.number_dtype))
        if recipe.draws:
            reads.append(Cell(Key(queue.next_key) if queue.is_tracing else np.asarray(queue.next_key, "int64")))
            queue.next_key += recipe.draws
        if recipe.is_plain or queue.is_tracing:
            queue.tape.add(recipe, reads, queue.storages.lend(recipe.storages, tensors) if recipe.storages else ())
        else:
            check_call(queue, recipe, reads)
            add_checked(queue, recipe, reads, queue.storages.lend(recipe.storages, tensors))
        if recipe.results is None:
            return args[0] if self.writes and isinstance(args[0], torch.Tensor) else None
        return recipe.arrange(tensors)

    def _remember(
        self, signature: tuple[Any, ...], call: Operands, tensors: list[torch.Tensor], count: int, names: Iterable[str]
    ) -> None:
        if len(self._recipes) >= _MOST_SIGNATURES:
            del self._recipes[next(iter(self._recipes))]
        positions = {buffer: position for position, buffer in enumerate(call.buffers)}
        views = [View(positions[_memory.buffer_of(x)], *Layout.of(x)) for x in tensors]
        values = restored(signature[0][0], views)
        recipe = self._plan(call, values[:count], dict(zip(names, values[count:])))
        if recipe is not None:
            recipe.lower = partial(lower_with_checks, recipe.lower, self.name, self.is_operator)
            recipe.reads = len(call.buffers) + len(call.numbers) + bool(recipe.draws)
            recipe.storages = [(layout, key_of(call.queue.serial, layout)) for layout in recipe.created]
            views += [View(number, *layout) for number, layout in enumerate(recipe.created, len(call.buffers))]
            recipe.arrange = _arranger(recipe.results, views)
        self._recipes[signature] = recipe

    def _plan(self, call: Operands, args: Sequence[Any], kwargs: dict[str, Any]) -> Recipe | None:
        """The recipe for these arguments, or None if the call depends on the values in them."""
        raise NotImplementedError

    def _run_directly(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

"""When recorded work fails to run, as for lack of memory, optimisers go back a step and checkpoints survive."""

import atexit
import os
import threading
from collections.abc import Callable
from functools import partial, wraps
from operator import attrgetter
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from symcl.torch import _memory, _queues
from symcl.torch._queues import Queue

# A parameter, one of the CPU scalars in its state, such as Adam's `step`, and the scalar's value.
Counter = tuple[torch.Tensor, torch.Tensor, float]
_this_thread = threading.local()
_has_run = attrgetter("has_run")


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling() and _queues.open_queues():
        _this_thread.counters = [
            (parameter, x, x.item())
            for parameter, state in optimizer.state.items()
            if type(state) is dict
            for x in state.values()
            if type(x) is torch.Tensor and x.is_cpu and not x.ndim
        ]
        _this_thread.untried = [queue for queue in _queues.open_queues() if not all(map(_has_run, queue.tape.steps))]


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        counters = vars(_this_thread).pop("counters", [])
        for queue in _queues.open_queues():
            if queue.tape.written:
                queue.tape.undo.append(partial(_undo_step, queue, optimizer, counters))
        # New shapes may lack memory, which must show in their own step. Known ones wait for `zero_grad`, since a
        # program that need not keep the gradients is quicker and smaller.
        for queue in vars(_this_thread).pop("untried", []):
            with _queues.lock:
                queue.flush()


def _is_lost(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and _memory.is_ours(x) and _memory.buffer_of(x).is_lost


def _undo_step(queue: Queue, optimizer: Optimizer, counters: list[Counter], dropped: set[Any]) -> None:
    for parameter, counter, value in counters:
        if _is_on(queue, parameter) and _memory.buffer_of(parameter) in dropped:
            counter.fill_(value)
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if _is_lost(parameter.grad):
            parameter.grad = None
        if any(map(_is_lost, optimizer.state.get(parameter, {}).values())):
            del optimizer.state[parameter]  # the dropped step was to make it, so the next one does


def _is_on(queue: Queue, x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.device == queue.place


class _Nowhere:
    """A file that keeps nothing."""

    write = staticmethod(len)

    def flush(self) -> None:
        """There is nothing to write out."""


def _after_waiting_work(save: Callable[..., None]) -> Callable[..., None]:
    @wraps(save)
    def wrapper(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, str | os.PathLike):
            queues = [queue for queue in _queues.open_queues() if queue.process == os.getpid()]
            for queue in queues:
                with _queues.lock:
                    queue.flush()
            if any(queue.has_lost_values for queue in queues):
                wrapper(obj, _Nowhere(), *args, **kwargs)  # a tensor with no value raises before the file is opened
        token = _queues.is_saving.set(True)
        try:
            save(obj, f, *args, **kwargs)
        finally:
            _queues.is_saving.reset(token)

    return wrapper


def _raise_postponed() -> None:
    for queue in _queues.open_queues():
        queue.raise_postponed()


def register() -> None:
    """Watch optimisers, and wrap `torch.save`, which empties its file before it reads any tensor."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    torch.save = torch.serialization.save = _after_waiting_work(torch.save)
    atexit.register(_raise_postponed)

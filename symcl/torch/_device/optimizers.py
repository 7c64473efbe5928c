"""Hooks that undo an optimiser's step on `ocl` parameters when its recorded work fails, as for lack of memory."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from symcl.torch._lazy import memory
from symcl.torch._lazy.device_state import DeviceState, lock, open_states
from symcl.torch._lazy.lazy_trace import TracedOp, TraceSlot

# A parameter, one of the CPU scalars in its state, such as Adam's `step`, and the scalar's value before the step.
_Counter: TypeAlias = tuple[torch.Tensor, torch.Tensor, float]

_SETTLING_STEPS = 16

_this_thread = threading.local()
_has_run = attrgetter("has_run")


class _StepHistory:
    """Whether an optimiser's latest steps had the shapes of those before, which decides when a step runs.

    New shapes may lack memory, which must show in their own step. Known ones wait for `zero_grad`, since a trace that
    need not keep the gradients is quicker and smaller. But while shapes keep changing, no step waits: each
    mixture of the two ways would cut the loop into other traces, and compile them.
    """

    def __init__(self) -> None:
        self._ops: set[TracedOp] = set()
        self._changes = deque([True, True], maxlen=4)
        self._unsettled = 0

    def ends_trace(self, ops: list[TracedOp]) -> bool:
        """Note a step's waiting operations, and say whether they must run as soon as the update is recorded."""
        before, self._ops = self._ops, set(ops)
        # The start of a step may have run with the step before it.
        is_change = not (self._ops <= before or self._ops >= before)
        self._changes.append(is_change)
        if is_change and (self._unsettled or sum(self._changes) >= 3):
            self._unsettled = _SETTLING_STEPS
        elif self._unsettled:
            self._unsettled -= 1
        return bool(self._unsettled) or not all(map(_has_run, self._ops))


_histories: WeakKeyDictionary[Optimizer, dict[int, _StepHistory]] = WeakKeyDictionary()  # by the device's serial


def _parameters(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _is_on_ocl(optimizer: Optimizer) -> bool:
    return any(map(memory.is_ours, _parameters(optimizer)))


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and _is_on_ocl(optimizer):
        _this_thread.counters = [
            (parameter, x, x.item())
            for parameter, entries in optimizer.state.items()
            if type(entries) is dict
            for x in entries.values()
            if type(x) is torch.Tensor and x.is_cpu and not x.ndim
        ]
        histories = _histories.setdefault(optimizer, defaultdict(_StepHistory))
        _this_thread.ending = [x for x in open_states() if histories[x.serial].ends_trace(x.trace.ops)]


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and _is_on_ocl(optimizer):
        counters = vars(_this_thread).pop("counters", [])
        for state in open_states():
            if state.trace.written:
                state.trace.undo.append(partial(_undo_step, state, optimizer, counters))
        for state in vars(_this_thread).pop("ending", []):
            with lock:
                state.flush()


def _is_lost(x: object) -> bool:
    return isinstance(x, torch.Tensor) and memory.is_ours(x) and memory.buffer_of(x).is_lost


def _is_on(state: DeviceState, x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.device == state.torch_device


def _undo_step(state: DeviceState, optimizer: Optimizer, counters: list[_Counter], dropped: set[TraceSlot]) -> None:
    for parameter, counter, value in counters:
        if _is_on(state, parameter) and memory.buffer_of(parameter) in dropped:
            counter.fill_(value)
    for parameter in _parameters(optimizer):
        if _is_lost(parameter.grad):
            parameter.grad = None
        if any(map(_is_lost, optimizer.state.get(parameter, {}).values())):
            del optimizer.state[parameter]  # the dropped step was to make it, so the next one does


def register() -> None:
    """Add the hooks, which PyTorch calls for every optimiser."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)

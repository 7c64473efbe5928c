"""The recorder, which turns a call on `ocl` tensors into an operation on the lazy trace.

The first call with some signature specialises the operator, from its lowering or by capturing a function of other
operators. Later calls look that up by their signature, or with less work through an inline cache.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from symcl.configuration import config
from symcl.torch._aten import private
from symcl.torch._aten.arguments import Scalar, TensorRef
from symcl.torch._aten.layouts import Layout
from symcl.torch._lazy import memory
from symcl.torch._lazy.device_state import DeviceState
from symcl.torch._lazy.inline_cache import InlineCache
from symcl.torch._lazy.lazy_trace import LazyBuffer, LazyTrace, TracedOp, TraceSlot, key_of
from symcl.torch._lazy.operands import is_part, readable
from symcl.torch._lazy.signatures import describe, describe_tensors, restored, state_of
from symcl.torch._lazy.value_checks import add_checked, analyse, build_with_checks, check_call

_MOST_OPS = 10_000
_MOST_SIGNATURES = 4096  # for each operator

_Arranger: TypeAlias = Callable[
    [list[torch.Tensor]], object
]  # gives a call's results from its tensors and the new ones


class KeyOffset(np.ndarray):
    """A scalar leaf of a captured trace: the random key that is this far after the first."""


class CallOperands(NamedTuple):
    """The buffers and numbers that a call's `TensorRef`s and `NumberRef`s refer to."""

    state: DeviceState
    buffers: list[LazyBuffer]
    numbers: list[Scalar]


@dataclass(eq=False)
class SpecialisedOp(TracedOp):
    """An operator specialised to one signature. It reads the call's buffers, its numbers and, if it draws, a key."""

    creates: int = field(init=False)
    created: Sequence[Layout] = ()
    results: object = None  # with a TensorRef for each tensor, numbering the created buffers after the call's own
    draws: int = 0
    number_dtype: str = ""
    storages: Sequence[tuple[Layout, str]] = ()  # the layout and the key of each created buffer
    arrange: _Arranger = field(init=False)

    def __post_init__(self) -> None:
        self.creates = len(self.created)


def _arranger(results: object, views: Sequence[TensorRef]) -> _Arranger:
    """A function that gives the results from tensors with these views.

    A result that is one of those is that very tensor, so that autograd notices a later change to a saved input.
    """
    places = {view: place for place, view in reversed(list(enumerate(views)))}
    owners = {view.buffer: place for place, view in enumerate(views)}

    def picker(result: object) -> _Arranger:
        if type(result) is TensorRef and result in places:
            return itemgetter(places[result])
        if type(result) is TensorRef:
            owner, layout = owners[result.buffer], result.layout
            return lambda tensors: memory.viewed(tensors[owner], layout)
        if type(result) is not list and type(result) is not tuple:
            return lambda tensors: result
        kind, parts = type(result), list(map(picker, result))
        if type(result) is tuple and len(result) > 1 and all(type(x) is TensorRef and x in places for x in result):
            return itemgetter(*map(places.__getitem__, result))
        return lambda tensors: kind([part(tensors) for part in parts])

    return picker(results)


def _ends_before(trace: LazyTrace, tensors: list[torch.Tensor]) -> bool:
    """Whether the trace is full, or this is the forward pass after a backward one. Then a loop's traces match."""
    if not trace.has_backward:
        trace.has_backward = private.in_backward()
    elif torch.is_grad_enabled() and not private.in_backward() and any(x.requires_grad for x in tensors):
        return True
    return len(trace.ops) >= _MOST_OPS


class Recorder:
    """The kernel of one operator or function, which records its calls."""

    is_operator = True  # as opposed to a compiled graph
    passes_numbers = False
    takes_host_indices = False

    def __init__(self, name: str, writes: bool) -> None:
        self.name, self.writes = name, writes
        self._specialisations: dict[Hashable, SpecialisedOp | None] = {}
        self._state: DeviceState | None = None  # that of the latest call

    def targets(self, args: Sequence[object], tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Those of its tensors that a call may change."""
        return tensors if self.writes else ()

    def adopt(self, state: DeviceState, tensor: torch.Tensor, is_first: bool) -> torch.Tensor:
        """A tensor from elsewhere on the device, where PyTorch allows the mixture."""
        is_index = self.takes_host_indices and not is_first and not tensor.is_floating_point()
        if tensor.device.type != "cpu" or (self.writes and is_first) or (tensor.ndim and not is_index):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.name} got {state.torch_device} and "
                f"{tensor.device}. Move them with .to()."
            )
        return memory.upload(state, tensor)

    def __call__(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        if (state := self._state) is not None:
            trace = state.trace
            cached = trace.predicted.get(len(trace.ops)) if trace.flags is config._compile_flags else None
            if cached is not None and cached.recorder is self and (found := cached.operands(args, kwargs)):
                trace.has_backward = cached.has_backward
                return self._record(state, cached.op, args, found[0], found[1], cached.numbers)
        return self._look_up(args, kwargs)

    def _look_up(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Record a call that was not predicted, and predict it from now on."""
        tensors: list[torch.Tensor] = []
        numbers: list[Scalar] = []
        values = describe((*args, *kwargs.values()), tensors, numbers if self.passes_numbers else None)
        settings = values, torch.get_default_dtype(), *kwargs
        try:
            buffers, layouts = describe_tensors(tensors)
            state = buffers[0].state
            op = self._specialisations.get((settings, layouts))
        except LookupError:
            state, op = state_of(args, kwargs), None
        state.raise_postponed()
        if not state.is_capturing:
            state.follow_flags()
            if _ends_before(state.trace, tensors):
                state.flush()

        self._state, trace = state, state.trace
        if op is None:
            tensors = readable(state, tensors, self.adopt, self.targets(args, tensors))
            buffers, layouts = describe_tensors(tensors)
            # Whether a part is passed as a window may change, so a call with one must come this way each time.
            signature = settings, layouts, *[state] * (not tensors or any(map(is_part, tensors)))
            if signature not in self._specialisations:
                self._remember(signature, values, CallOperands(state, buffers, numbers), tensors, len(args), kwargs)
            if (op := self._specialisations[signature]) is None:
                return self._run_directly(args, kwargs)
        elif op.has_run and not state.is_capturing:
            self._predict(trace, op, args, kwargs, numbers)
        return self._record(state, op, args, tensors, buffers, numbers)

    def _predict(
        self,
        trace: LazyTrace,
        op: SpecialisedOp,
        args: Sequence[object],
        kwargs: dict[str, object],
        numbers: list[Scalar],
    ) -> None:
        """An inline cache is dear, so one gives way only to an operation that has come twice in a row in its place."""
        cached = trace.predicted.get(len(trace.ops))
        if cached is None or (cached.op is not op and cached.rival is op):
            trace.predicted[len(trace.ops)] = InlineCache(self, op, args, kwargs, numbers, trace)
        else:
            cached.rival = op

    def _record(
        self,
        state: DeviceState,
        op: SpecialisedOp,
        args: Sequence[object],
        tensors: list[torch.Tensor],
        reads: list[Any],
        numbers: list[Scalar],
    ) -> object:
        for number in numbers:
            reads.append(state.trace.scalar(number, op.number_dtype))
        if op.draws:
            key = np.asarray(state.next_key, "int64")
            reads.append(TraceSlot(key.view(KeyOffset) if state.is_capturing else key))
            state.next_key += op.draws
        if op.is_plain or (state.is_capturing and analyse(op, reads)):
            state.trace.add(op, reads, state.storages.lend(op.storages, tensors) if op.storages else ())
        else:
            check_call(state, op, reads)
            add_checked(state, op, reads, state.storages.lend(op.storages, tensors))
        if op.results is None:
            return args[0] if self.writes and isinstance(args[0], torch.Tensor) else None
        return op.arrange(tensors)

    def _remember(
        self,
        signature: Hashable,
        described: tuple[Hashable, ...],
        call: CallOperands,
        tensors: list[torch.Tensor],
        count: int,
        names: Iterable[str],
    ) -> None:
        if len(self._specialisations) >= _MOST_SIGNATURES:
            del self._specialisations[next(iter(self._specialisations))]
        positions = {buffer: position for position, buffer in enumerate(call.buffers)}
        views = [TensorRef(positions[memory.buffer_of(x)], *Layout.of(x)) for x in tensors]
        values = restored(described, views)
        op = self._specialise(call, values[:count], dict(zip(names, values[count:])))
        if op is not None:
            op.build = partial(build_with_checks, op.build, self.name, self.is_operator)
            op.reads = len(call.buffers) + len(call.numbers) + bool(op.draws)
            op.storages = [(layout, key_of(call.state.serial, layout)) for layout in op.created]
            views += [TensorRef(number, *layout) for number, layout in enumerate(op.created, len(call.buffers))]
            op.arrange = _arranger(op.results, views)
        self._specialisations[signature] = op

    def _specialise(
        self, call: CallOperands, args: Sequence[object], kwargs: dict[str, object]
    ) -> SpecialisedOp | None:
        """The operation for these arguments, or None if the call depends on the values in them."""
        raise NotImplementedError

    def _run_directly(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """Make a call that cannot be specialised, through other operators' kernels."""
        raise NotImplementedError

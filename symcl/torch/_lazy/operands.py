"""The preparation of a call's tensors: those that an operation cannot read as they are become ones that it can."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial

import numpy as np
import torch

from symcl.torch._aten.layouts import Layout
from symcl.torch._lazy import memory
from symcl.torch._lazy.device_state import DeviceState, lost_error
from symcl.torch._lazy.lazy_trace import LazyBuffer, TracedOp, TraceSlot
from symcl.torch._lazy.templates import OpLowering, Parameters, SlotValues
from symcl.torch._lazy.value_checks import add_checked, check_call
from symcl.torch._lowerings.registry import ValueCheck
from symcl.torch._lowerings.symbols import operand_of
from symcl.torch._lowerings.views import read, reshaped


@lru_cache(4096)
def _window_op(whole: Layout, part: Layout) -> TracedOp:
    def build(parameters: Parameters) -> OpLowering:
        parameters.fixed("window")
        return partial(_lower_window, parameters.layout(whole), parameters.shape(part.shape))

    return TracedOp(build, [], creates=1, reads=2)


def _lower_window(whole: Layout, shape: Sequence[int], inputs: SlotValues, checks: list[ValueCheck]) -> SlotValues:
    stored, start = inputs
    assert start is not None
    flat = read(stored, whole, Layout((whole.size,), (1,), 0, whole.dtype))
    return [reshaped(flat[start : start + operand_of(math.prod(shape))], shape)]


def _window(buffer: LazyBuffer, tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous part of a buffer, whose start is passed at each run. So `data[i : i + n]` compiles once."""
    layout = Layout.contiguous(tensor.shape, tensor.dtype)
    part, start = memory.allocate(buffer.state, layout), TraceSlot(np.asarray(tensor.storage_offset(), "int64"))
    op, reads = _window_op(buffer.layout, layout), [buffer, start]
    check_call(buffer.state, op, reads)
    add_checked(buffer.state, op, reads, [memory.buffer_of(part)])
    return part


def is_part(tensor: torch.Tensor) -> bool:
    """Whether an `ocl` tensor is a contiguous part of its buffer."""
    return 0 < tensor.numel() < memory.buffer_of(tensor).layout.size and tensor.is_contiguous()


def readable(
    state: DeviceState,
    tensors: list[torch.Tensor],
    adopt: Callable[[DeviceState, torch.Tensor, bool], torch.Tensor],
    targets: Collection[torch.Tensor],
) -> list[torch.Tensor]:
    """The tensors of a call, all on the device and with their buffers' dtypes. The call may write to the `targets`."""
    written = {memory.buffer_of(x) for x in targets if memory.is_ours(x)}
    results: list[torch.Tensor] = []
    seen: set[LazyBuffer] = set()
    for tensor in tensors:
        if not memory.is_ours(tensor) or memory.buffer_of(tensor).state is not state:
            tensor = adopt(state, tensor, not results)
        buffer = memory.buffer_of(tensor)
        if buffer.is_lost:
            raise lost_error()
        if tensor.dtype is not buffer.layout.dtype and buffer in seen:
            # A buffer has one dtype at a time, and an earlier argument needs the one that it has.
            tensor = memory.upload(state, memory.showing(state.fetch(buffer), Layout.of(tensor)))
            buffer = memory.buffer_of(tensor)
        elif tensor.dtype is not buffer.layout.dtype:
            memory.reinterpret(buffer, tensor.dtype)
        if buffer.array is not None and not state.is_capturing and buffer not in written and is_part(tensor):
            tensor = _window(buffer, tensor)
        seen.add(memory.buffer_of(tensor))
        results.append(tensor)
    return results

"""Turns the tensors that a step cannot read as they are into ones that it can."""

from collections.abc import Callable, Collection
from functools import lru_cache

import numpy as np
import torch

from symcl.torch import _layouts, _memory
from symcl.torch._checks import add_checked, check_call
from symcl.torch._layouts import Layout, Symbolic
from symcl.torch._queues import Queue, lost_error
from symcl.torch._tape import Buffer, Cell, Check, Step


@lru_cache(4096)
def _window_step(whole: Layout, part: Layout) -> Step:
    def lower(inputs: list[Symbolic], checks: list[Check]) -> list[Symbolic]:
        flat = _layouts.read(inputs[0], whole, Layout.contiguous([whole.size], whole.dtype))
        return [_layouts.reshaped(flat[inputs[1] : inputs[1] + part.size], part.shape)]

    return Step(lower, [], [part], reads=2)


def _window(buffer: Buffer, tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous part of a buffer, whose start is passed at each run. So `data[i : i + n]` compiles once."""
    layout = Layout.contiguous(tensor.shape, tensor.dtype)
    part, start = _memory.allocate(buffer.queue, layout), Cell(np.asarray(tensor.storage_offset(), "int64"))
    step, reads = _window_step(buffer.layout, layout), [buffer, start]
    check_call(buffer.queue, step, reads)
    add_checked(buffer.queue, step, reads, [_memory.buffer_of(part)])
    return part


def is_part(tensor: torch.Tensor) -> bool:
    """Whether an `ocl` tensor is a contiguous part of its buffer."""
    return 0 < tensor.numel() < _memory.buffer_of(tensor).layout.size and tensor.is_contiguous()


def readable(
    queue: Queue,
    tensors: list[torch.Tensor],
    adopt: Callable[[Queue, torch.Tensor, bool], torch.Tensor],
    targets: Collection[torch.Tensor],
) -> list[torch.Tensor]:
    """The tensors of a call, all on the queue and with their buffers' dtypes. The call may write to the `targets`."""
    written = {_memory.buffer_of(x) for x in targets if _memory.is_ours(x)}
    results: list[torch.Tensor] = []
    seen: set[Buffer] = set()
    for tensor in tensors:
        if not _memory.is_ours(tensor) or _memory.buffer_of(tensor).queue is not queue:
            tensor = adopt(queue, tensor, not results)
        buffer = _memory.buffer_of(tensor)
        if buffer.is_lost:
            raise lost_error()
        if tensor.dtype is not buffer.layout.dtype and buffer in seen:
            # A buffer has one dtype at a time, and an earlier argument needs the one that it has.
            tensor = _memory.upload(queue, _memory.showing(queue.fetch(buffer), Layout.of(tensor)))
            buffer = _memory.buffer_of(tensor)
        elif tensor.dtype is not buffer.layout.dtype:
            _memory.reinterpret(buffer, tensor.dtype)
        if buffer.array is not None and not queue.is_tracing and buffer not in written and is_part(tensor):
            tensor = _window(buffer, tensor)
        seen.add(_memory.buffer_of(tensor))
        results.append(tensor)
    return results

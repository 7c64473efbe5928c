"""Allocation and resizing of `ocl` tensors, and transfers of their contents to and from the host."""

from collections.abc import Sequence
from typing import Any

import torch

from symcl.torch._aten import private
from symcl.torch._aten.arguments import Scalar
from symcl.torch._aten.dtypes import symcl_dtype
from symcl.torch._aten.layouts import Layout
from symcl.torch._lazy.device_state import NAME, DataDependent, DeviceState, state_for
from symcl.torch._lazy.lazy_trace import LazyBuffer, key_of
from symcl.torch._lazy.storages import BUFFERS

_MOST_HOST_READS = 16  # of a trace that is short, and otherwise 1
_SHORT_TRACE = 64
_MOST_HOST_ELEMENTS = 2**17

aten = torch.ops.aten
_set_storage = private.cpu_kernel(aten.set_.source_Storage_storage_offset)


def is_ours(tensor: torch.Tensor) -> bool:
    """Whether a tensor is on an `ocl` device."""
    return tensor.device.type == NAME


def buffer_of(tensor: torch.Tensor) -> LazyBuffer:
    """The contents of an `ocl` tensor's storage."""
    return BUFFERS[private.tensor_storage_address(tensor)]


def viewed(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Another layout of a tensor's storage."""
    return private.strided_alias(tensor, layout.shape, layout.strides, layout.offset)


def allocate(state: DeviceState, layout: Layout) -> torch.Tensor:
    """A tensor with nothing written to it."""
    symcl_dtype(layout.dtype)
    whole = layout if layout.is_dense else Layout.contiguous([layout.span], layout.dtype)
    made: list[torch.Tensor] = []
    state.storages.lend([(whole, key_of(state.serial, whole))], made)
    return made[0] if whole is layout else viewed(made[0], layout)


def upload(state: DeviceState, values: torch.Tensor) -> torch.Tensor:
    """A copy of a tensor from elsewhere, with its strides if it is dense."""
    values = values.detach().cpu()
    layout = Layout.of(values)._replace(offset=0)
    tensor = allocate(state, layout if layout.is_dense else Layout.contiguous(layout.shape, layout.dtype))
    state.store(buffer_of(tensor), values)
    return tensor


def showing(whole: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A layout, of any dtype, on a CPU tensor's storage."""
    empty = torch.empty(0, dtype=layout.dtype, device="cpu")
    return empty.set_(whole.untyped_storage(), layout.offset, layout.shape, layout.strides)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor with the same values."""
    buffer = buffer_of(tensor)
    if buffer.layout.size > 2**20 + 16 * tensor.numel():  # cut a small part out on the device
        tensor = tensor.detach().clone()
        buffer = buffer_of(tensor)
    return showing(buffer.state.fetch(buffer), Layout.of(tensor))


def item(tensor: torch.Tensor) -> Scalar:
    """The value of a tensor of one element.

    Models often test small masks and lengths that came from the host. Its own copies answer that, with no compile, no
    wait and no cut in the trace. Only a few reads are answered so, or a loop that reads nothing else would never run.
    """
    buffer = buffer_of(tensor)
    state, trace = buffer.state, buffer.state.trace
    shadow = trace.shadows.get(buffer) if buffer.layout.size == 1 and tensor.dtype is buffer.layout.dtype else None
    if shadow and trace.host_reads < (_MOST_HOST_READS if len(trace.ops) < _SHORT_TRACE else 1):
        state.raise_postponed()
        if (values := shadow.values(may_wait=False, most=_MOST_HOST_ELEMENTS)) is not None:
            trace.host_reads += 1
            return values.item()
    return download(tensor).item()


def reinterpret(buffer: LazyBuffer, dtype: torch.dtype) -> None:
    """Keep a buffer's bytes as another dtype. symcl has no such operation, so they pass through the host."""
    symcl_dtype(dtype)
    if buffer.state.is_capturing:
        raise DataDependent
    size, remainder = divmod(buffer.layout.size * buffer.layout.dtype.itemsize, dtype.itemsize)
    if remainder:
        raise NotImplementedError(f"An ocl storage can be viewed as {dtype} only if it holds a whole number of them.")
    layout = Layout.contiguous([size], dtype)
    buffer.state.store(buffer, showing(buffer.state.fetch(buffer), layout))
    buffer.lay_out(layout)


def _grow(tensor: torch.Tensor, layout: Layout) -> None:
    """Make a tensor's storage large enough for a layout. It stays the same storage, so all its views follow."""
    storage, state = tensor.untyped_storage(), buffer_of(tensor).state
    larger, kept = allocate(state, layout), Layout.contiguous([storage.nbytes() // tensor.element_size()], tensor.dtype)
    if kept.size:
        viewed(larger, kept).copy_(viewed(tensor, kept))
    state.storages.swap(tensor, larger)
    private.set_growing_storage(tensor, storage, layout.offset, layout.shape, layout.strides)


def set_storage(
    tensor: torch.Tensor,
    storage: torch.UntypedStorage,
    offset: int = 0,
    shape: Sequence[int] | None = None,
    strides: Sequence[int] = (),
) -> torch.Tensor:
    """Point a tensor at a storage, which grows if it is too small."""
    shape = [storage.nbytes() // tensor.element_size()] if shape is None else shape
    layout = Layout.contiguous(shape, tensor.dtype)._replace(offset=offset)
    layout = layout._replace(strides=tuple(strides) or layout.strides)
    if layout.span * tensor.element_size() > storage.nbytes():
        _set_storage(tensor, storage, 0, [0], [1])
        _grow(tensor, layout)
    else:
        _set_storage(tensor, storage, offset, layout.shape, layout.strides)
    return tensor


def resize(
    tensor: torch.Tensor, shape: Sequence[int], memory_format: torch.memory_format | None = None
) -> torch.Tensor:
    """Give a tensor another shape."""
    if tuple(shape) == tensor.shape and memory_format is None:
        return tensor
    model = torch.empty(shape, dtype=tensor.dtype, device="meta", memory_format=memory_format)
    return set_storage(tensor, tensor.untyped_storage(), int(tensor.storage_offset()), model.shape, model.stride())


def resize_for(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Prepare an `out=` tensor for a dense result. If it has another shape, it takes the result's strides too."""
    if out.shape == result.shape:
        return out
    return set_storage(out, out.untyped_storage(), int(out.storage_offset()), result.shape, result.stride())


def restore_storage(storage: Any, location: str) -> torch.UntypedStorage | None:
    """For `torch.load`: a CPU storage on the `ocl` device that `location` names, if it names one."""
    if location.partition(":")[0] != NAME:
        return None
    raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    return upload(state_for(torch.device(location).index), raw).untyped_storage()

"""Tensors on `ocl`: making them, and moving their contents to and from the host."""

from collections.abc import Sequence
from typing import Any

import torch

from symcl.torch import _private
from symcl.torch._layouts import Layout, dtype_name, key_of
from symcl.torch._queues import NAME, NeedsValues, Queue, queue_for
from symcl.torch._tape import Buffer

aten = torch.ops.aten
_set_storage = _private.cpu_kernel(aten.set_.source_Storage_storage_offset)


def is_ours(tensor: torch.Tensor) -> bool:
    """Whether a tensor is on an `ocl` device."""
    return tensor.device.type == NAME


def buffer_of(tensor: torch.Tensor) -> Buffer:
    """The contents of an `ocl` tensor's storage."""
    return tensor.untyped_storage().symcl_buffer  # type: ignore[attr-defined]


def viewed(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Another layout of a tensor's storage."""
    return _private.strided_alias(tensor, layout.shape, layout.strides, layout.offset)


def allocate(queue: Queue, layout: Layout) -> torch.Tensor:
    """A tensor with nothing written to it."""
    dtype_name(layout.dtype)
    whole = layout if layout.is_dense else Layout.contiguous([layout.span], layout.dtype)
    made: list[torch.Tensor] = []
    queue.storages.lend([(whole, key_of(queue.serial, whole))], made)
    return made[0] if whole is layout else viewed(made[0], layout)


def upload(queue: Queue, values: torch.Tensor) -> torch.Tensor:
    """A copy of a tensor from elsewhere, with its strides if it is dense."""
    values = values.detach().cpu()
    layout = Layout.of(values)._replace(offset=0)
    tensor = allocate(queue, layout if layout.is_dense else Layout.contiguous(layout.shape, layout.dtype))
    queue.store(buffer_of(tensor), values)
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
    return showing(buffer.queue.fetch(buffer), Layout.of(tensor))


def reinterpret(buffer: Buffer, dtype: torch.dtype) -> None:
    """Keep a buffer's bytes as another dtype. symcl has no such operation, so they pass through the host."""
    dtype_name(dtype)
    if buffer.queue.is_tracing:
        raise NeedsValues
    size, remainder = divmod(buffer.layout.size * buffer.layout.dtype.itemsize, dtype.itemsize)
    if remainder:
        raise NotImplementedError(f"An ocl storage can be viewed as {dtype} only if it holds a whole number of them.")
    layout = Layout.contiguous([size], dtype)
    buffer.queue.store(buffer, showing(buffer.queue.fetch(buffer), layout))
    buffer.lay_out(layout)


def _grow(tensor: torch.Tensor, layout: Layout) -> None:
    """Make a tensor's storage large enough for a layout. It stays the same storage, so all its views follow."""
    storage, queue = tensor.untyped_storage(), buffer_of(tensor).queue
    larger, kept = allocate(queue, layout), Layout.contiguous([storage.nbytes() // tensor.element_size()], tensor.dtype)
    if kept.size:
        viewed(larger, kept).copy_(viewed(tensor, kept))
    queue.storages.move(buffer_of(larger), storage)
    _private.set_growing_storage(tensor, storage, layout.offset, layout.shape, layout.strides)


def set_storage(
    tensor: torch.Tensor, storage: Any, offset: int = 0, shape: Sequence[int] | None = None, strides: Sequence[int] = ()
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


def resize(tensor: torch.Tensor, shape: Sequence[int], memory_format: Any = None) -> torch.Tensor:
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
    return upload(queue_for(torch.device(location).index), raw).untyped_storage()

"""The methods of `torch.UntypedStorage` that saving and copying call, for `ocl` storages, which have no memory.

PyTorch's own need an allocator, which only C++ can register, and it refuses a subclass. Attributes on each storage
would need its Python object, which hides its other owners from the pool. So the class's methods are wrapped.
"""

from collections.abc import Callable
from functools import wraps

import torch
from torch import UntypedStorage

from symcl.torch._aten import private
from symcl.torch._lazy import memory
from symcl.torch._lazy.lazy_trace import LazyBuffer
from symcl.torch._lazy.storages import BUFFERS


def _data_ptr(storage: UntypedStorage, buffer: LazyBuffer) -> int:
    return hash(buffer)  # it only tells storages apart


def _cpu(storage: UntypedStorage, buffer: LazyBuffer) -> UntypedStorage:
    return buffer.state.fetch(buffer).untyped_storage()


def _clone(storage: UntypedStorage, buffer: LazyBuffer) -> UntypedStorage:
    shape, strides, _, dtype = buffer.layout
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return memory.set_storage(empty, storage, 0, shape, strides).clone().untyped_storage()


def _write_file(storage: UntypedStorage, buffer: LazyBuffer, *args: object) -> None:
    private.write_storage(_cpu(storage, buffer), *args)


def _set_from_file(storage: UntypedStorage, buffer: LazyBuffer, *args: object) -> None:
    whole = buffer.state.fetch(buffer)
    private.read_storage(whole.untyped_storage(), *args)
    buffer.state.store(buffer, whole)


def _for_ocl(usual: Callable[..., object], ours: Callable[..., object]) -> Callable[..., object]:
    @wraps(usual)
    def method(storage: UntypedStorage, *args: object, **kwargs: object) -> object:
        buffer = BUFFERS.get(private.storage_address(storage))
        return usual(storage, *args, **kwargs) if buffer is None else ours(storage, buffer, *args, **kwargs)

    return private.hidden_from_dynamo(method)


def register() -> None:
    """Wrap the methods. Other devices' storages still get PyTorch's own."""
    methods: dict[str, Callable[..., object]] = {
        "data_ptr": _data_ptr,
        "cpu": _cpu,
        "clone": _clone,
        "_write_file": _write_file,
        "_set_from_file": _set_from_file,
    }
    for name, ours in methods.items():
        setattr(UntypedStorage, name, _for_ocl(getattr(UntypedStorage, name), ours))

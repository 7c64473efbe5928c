"""The storages of `ocl` tensors. They have no memory: PyTorch keeps sizes and aliases, and a `LazyBuffer` the contents.

Making a storage costs a good part of recording an operation, so those of temporaries are pooled. Ownership is PyTorch's
own use count, in which each tensor on a storage counts, and so does the storage's Python object once anything has asked
for that. The pool never asks, so a count of 1 means that only its own tensor is left. A storage that leaves the pool is
followed by a weak reference instead.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat
from typing import NamedTuple

import torch

from symcl.torch._aten import private
from symcl.torch._aten.layouts import Layout
from symcl.torch._lazy.lazy_trace import LazyBuffer

_MOST_KEPT = 20_000  # of about 1 kB each

# By the address of its storage. An entry's `owner` either keeps the storage alive, or removes the entry when it goes.
BUFFERS: dict[int, LazyBuffer] = {}


class _PooledStorage(NamedTuple):
    """A buffer, and a tensor on it that nobody else sees. Its `data` is a new tensor for them."""

    buffer: LazyBuffer
    tensor: torch.Tensor
    address: int
    free_list: list["_PooledStorage"]  # the idle storages of its layout

    def release(self) -> None:
        """Leave the storage to its other owners, if it has any."""
        self.buffer.owner = weakref.ref(self.tensor.untyped_storage(), partial(BUFFERS.pop, self.address))


class StoragePool:
    """One device's pool. It lends storages until the trace runs, and keeps those that have no other owner by then."""

    def __init__(self, device: torch.device, new_buffer: Callable[[Layout], LazyBuffer]) -> None:
        self._device, self._new_buffer = device, new_buffer
        self._lent: dict[LazyBuffer, _PooledStorage] = {}
        # By whether inference mode is on, and then by the layout's key.
        self._free: list[dict[str, list[_PooledStorage]]] = [defaultdict(list), defaultdict(list)]

    def _new(self, layout: Layout, free_list: list[_PooledStorage]) -> _PooledStorage:
        tensor = private.hollow_tensor(layout.shape, layout.strides, layout.dtype, self._device)
        buffer, address = self._new_buffer(layout), private.tensor_storage_address(tensor)
        buffer.owner = repeat(tensor).__next__
        BUFFERS[address] = buffer
        return _PooledStorage(buffer, tensor, address, free_list)

    def lend(self, layouts: Iterable[tuple[Layout, str]], tensors: list[torch.Tensor]) -> list[LazyBuffer]:
        """Unwritten buffers of these layouts, each given with its key. A tensor on each is added to `tensors`."""
        by_key, lent, buffers = self._free[torch.is_inference_mode_enabled()], self._lent, []
        for layout, key in layouts:
            free_list = by_key[key]
            storage = free_list.pop() if free_list else self._new(layout, free_list)
            buffers.append(buffer := storage.buffer)
            tensors.append(storage.tensor.data)
            if len(lent) < _MOST_KEPT:
                lent[buffer] = storage
            else:
                storage.release()
        return buffers

    def give_away(self, buffer: LazyBuffer) -> None:
        """Let a buffer go with its last tensor, since it is about to hold memory on the device."""
        if (storage := self._lent.pop(buffer, None)) is not None:
            storage.release()

    def swap(self, first: torch.Tensor, second: torch.Tensor) -> None:
        """Exchange the buffers of two tensors' storages."""
        here, there = private.tensor_storage_address(first), private.tensor_storage_address(second)
        a, b = BUFFERS[here], BUFFERS[there]
        self.give_away(a)
        self.give_away(b)
        BUFFERS[here], BUFFERS[there], a.owner, b.owner = b, a, b.owner, a.owner

    def take_back(self) -> list[LazyBuffer]:
        """The buffers that nothing uses any more, which are kept. The others are given away."""
        lent, self._lent = self._lent, {}
        use_count, idle = private.storage_use_count, []
        for buffer, storage in lent.items():
            if use_count(storage.address) == 1:
                storage.free_list.append(storage)
                idle.append(buffer)
            else:
                storage.release()
        if any(sum(map(len, by_key.values()), len(by_key)) > _MOST_KEPT for by_key in self._free):
            self.clear()
        return idle

    def clear(self) -> None:
        """Give up every storage."""
        while self._lent:
            self._lent.popitem()[1].release()
        for by_key in self._free:
            for free_list in by_key.values():
                while free_list:
                    free_list.pop().release()
            by_key.clear()

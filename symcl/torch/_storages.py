"""The storages of `ocl` tensors. They have no memory: PyTorch keeps the sizes and aliases, and a `Buffer` the contents.

Making one takes longer than recording an operation, so those of temporaries are used again.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from symcl.torch import _private
from symcl.torch._layouts import Layout
from symcl.torch._tape import Buffer

_MOST_KEPT = 20_000  # of about 2 kB each


class _Methods:
    """Stand in for the methods of a storage that saving and copying call, which would need real memory."""

    __slots__ = ("__weakref__", "buffer")

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, buffer.owner = buffer, weakref.ref(self)

    def tensor(self) -> torch.Tensor:
        shape, strides, _, dtype = self.buffer.layout
        return _private.hollow_tensor(shape, strides, dtype, self.buffer.queue.place, self)

    def cpu(self) -> torch.UntypedStorage:
        return self.buffer.queue.fetch(self.buffer).untyped_storage()

    def clone(self) -> torch.UntypedStorage:
        return self.tensor().clone().untyped_storage()

    def write(self, *args: Any) -> None:
        _private.write_storage(self.cpu(), *args)

    def read(self, *args: Any) -> None:
        whole = self.buffer.queue.fetch(self.buffer)
        _private.read_storage(whole.untyped_storage(), *args)
        self.buffer.queue.store(self.buffer, whole)


class Storage(NamedTuple):
    """A buffer, and a tensor on it that nobody else sees. Its `data` is a new tensor for them."""

    buffer: Buffer
    tensor: torch.Tensor
    handle: int
    parts: tuple[Any, ...]  # each Python object through which the contents can be reached
    kind: tuple[str | None, bool]  # those of one kind can stand in for each other


def _users(storage: Storage) -> int:
    """A number that grows with each tensor on the storage, and each reference to one of its parts."""
    return _private.storage_use_count(storage.handle) + sum(map(sys.getrefcount, storage.parts))


class Storages:
    """Lends storages until the tape runs. Those that are no longer used by then are kept for the next tape."""

    def __init__(self, new_buffer: Callable[[Layout], Buffer]) -> None:
        self._new_buffer = new_buffer
        self._lent: dict[Buffer, Storage] = {}
        self._spare: dict[Any, list[Storage]] = defaultdict(list)
        probe = self._new(Layout.contiguous([], torch.float32), (None, False))
        self._users_when_idle = _users(probe)

    def _new(self, layout: Layout, kind: tuple[str | None, bool]) -> Storage:
        methods = _Methods(self._new_buffer(layout))
        tensor = methods.tensor()
        return Storage(methods.buffer, tensor, *_private.storage_parts(tensor, methods), kind)

    def take(self, layout: Layout, key: str) -> Storage:
        """One with nothing written to it. `key` is that of a buffer with this layout."""
        _private.keep_backward_on_this_thread()
        kind = key, torch.is_inference_mode_enabled()
        spare = self._spare.get(kind)
        storage = spare.pop() if spare else self._new(layout, kind)
        if len(self._lent) < _MOST_KEPT:
            self._lent[storage.buffer] = storage
        return storage

    def give_away(self, buffer: Buffer) -> None:
        """Let a buffer go with its last tensor, since it is about to hold memory on the device."""
        self._lent.pop(buffer, None)

    def take_back(self) -> list[Buffer]:
        """The buffers that nothing uses any more, which are kept. The others are given away."""
        lent, self._lent, spare = self._lent, {}, self._spare
        if sum(map(len, spare.values()), len(spare)) > _MOST_KEPT:
            spare.clear()
        idle = [storage for storage in lent.values() if _users(storage) == self._users_when_idle]
        for storage in idle:
            spare[storage.kind].append(storage)
        return [storage.buffer for storage in idle]

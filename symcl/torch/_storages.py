"""The storages of `ocl` tensors. They have no memory: PyTorch keeps the sizes and aliases, and a `Buffer` the contents.

Making one takes longer than recording an operation, so those of temporaries are used again.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import compress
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


class _Storage(NamedTuple):
    """A buffer, and a tensor on it that nobody else sees. Its `data` is a new tensor for them."""

    buffer: Buffer
    tensor: torch.Tensor
    handle: int
    parts: tuple[Any, ...]  # the Python objects through which the contents can be reached
    spares: list[Any]  # those that can stand in for it


def _users(storages: Iterable[_Storage]) -> list[int]:
    """For each, a number that grows with each tensor on it and each reference to one of its parts."""
    count, references = _private.storage_use_count, sys.getrefcount
    return [count(handle) + sum(map(references, parts)) for _, _, handle, parts, _ in storages]


class Storages:
    """Lends storages until the tape runs. Those that are no longer used by then are kept for the next tape."""

    def __init__(self, new_buffer: Callable[[Layout], Buffer]) -> None:
        self._new_buffer = new_buffer
        self._lent: dict[Buffer, _Storage] = {}
        self._spares: list[dict[str, list[_Storage]]] = [defaultdict(list), defaultdict(list)]  # by inference mode
        (self._users_when_idle,) = _users([self._new(Layout.contiguous([], torch.float32), [])])

    def _new(self, layout: Layout, spares: list[_Storage]) -> _Storage:
        methods = _Methods(self._new_buffer(layout))
        tensor = methods.tensor()
        return _Storage(methods.buffer, tensor, *_private.storage_parts(tensor, methods), spares)

    def lend(self, layouts: Iterable[tuple[Layout, str]], tensors: list[torch.Tensor]) -> list[Buffer]:
        """Unwritten buffers of these layouts, each given with its key. A tensor on each is added to `tensors`."""
        _private.keep_backward_on_this_thread()
        by_key, buffers = self._spares[torch.is_inference_mode_enabled()], []
        lent = self._lent if len(self._lent) < _MOST_KEPT else {}
        for layout, key in layouts:
            spares = by_key[key]
            storage = spares.pop() if spares else self._new(layout, spares)
            lent[storage.buffer] = storage
            buffers.append(storage.buffer)
            tensors.append(storage.tensor.data)
        return buffers

    def give_away(self, buffer: Buffer) -> None:
        """Let a buffer go with its last tensor, since it is about to hold memory on the device."""
        self._lent.pop(buffer, None)

    def move(self, buffer: Buffer, storage: Any) -> None:
        """Make a buffer the contents of another storage than its own, which must not be used again."""
        old, methods = storage.symcl_buffer, storage.symcl_buffer.owner()
        self.give_away(old)
        self.give_away(buffer)
        methods.buffer, buffer.owner, old.owner = buffer, old.owner, type(None)
        _private.attach(storage, methods)

    def take_back(self) -> list[Buffer]:
        """The buffers that nothing uses any more, which are kept. The others are given away."""
        lent, self._lent = self._lent, {}
        is_idle = list(map(self._users_when_idle.__eq__, _users(lent.values())))
        for storage in compress(lent.values(), is_idle):
            storage.spares.append(storage)
        for by_key in self._spares:
            if sum(map(len, by_key.values()), len(by_key)) > _MOST_KEPT:
                for spares in by_key.values():
                    spares.clear()
                by_key.clear()
        return list(compress(lent, is_idle))

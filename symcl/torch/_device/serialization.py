"""Saving and loading of `ocl` tensors, such that recorded work that fails never destroys a checkpoint."""

import atexit
import os
from collections.abc import Callable
from functools import wraps

import torch

from symcl.torch._lazy import memory
from symcl.torch._lazy.device_state import is_saving, lock, open_states


class _Nowhere:
    """A file that keeps nothing."""

    write = staticmethod(len)

    def flush(self) -> None:
        """There is nothing to write out."""


def _may_fail_to_read() -> bool:
    """Start the waiting work, and tell whether reading some `ocl` tensor would now raise an error."""
    states = [state for state in open_states() if state.process == os.getpid()]
    for state in states:
        with lock:
            state.flush_quietly()
    return any(state.postponed is not None or state.has_lost_values for state in states)


def _rehearsed(save: Callable[..., None]) -> Callable[..., None]:
    @wraps(save)
    def wrapper(obj: object, f: object, *args: object, **kwargs: object) -> None:
        if isinstance(f, str | os.PathLike) and _may_fail_to_read():
            save(obj, _Nowhere(), *args, **kwargs)  # raises before the file is opened, if `obj` holds such a tensor
        token = is_saving.set(True)
        try:
            save(obj, f, *args, **kwargs)
        finally:
            is_saving.reset(token)

    return wrapper


def _raise_postponed() -> None:
    for state in open_states():
        state.raise_postponed()


def register() -> None:
    """Teach `torch.load` the device, and wrap `torch.save`, which empties its file before it calls any hook."""
    torch.serialization.register_package(19, lambda storage: None, memory.restore_storage)
    torch.save = torch.serialization.save = _rehearsed(torch.save)
    atexit.register(_raise_postponed)

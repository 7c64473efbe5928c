"""`torch.ocl`: the functions that PyTorch expects of each device type."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from symcl.errors import DeviceError
from symcl.torch import _queues

__all__ = [
    "current_device",
    "device",
    "device_count",
    "get_rng_state",
    "is_available",
    "manual_seed_all",
    "set_rng_state",
    "synchronize",
]

_initialized = True  # checkpointing restores the random numbers only of a device type that says so


def _queue(device: Any) -> _queues.Queue:
    if device is None or isinstance(device, int):
        return _queues.queue_for(device)
    if torch.device(device).type != _queues.NAME:
        raise ValueError(f"Expected an ocl device or its index, but got {device!r}.")
    return _queues.queue_for(torch.device(device).index)


def device_count() -> int:
    """How many devices `symcl devices` lists."""
    try:
        return len(_queues.device_names())
    except DeviceError:
        return 0


def is_available() -> bool:
    """Whether there is an OpenCL device."""
    return device_count() > 0


def is_initialized() -> bool:
    """Whether a device is open."""
    return bool(_queues.open_queues())


def current_device() -> int:
    """The index that a bare "ocl" stands for: that of symcl's default device, except within `device`."""
    return _queues.current_index()


@contextmanager
def device(device: torch.device | str | int | None) -> Iterator[None]:
    """Within this block, a bare "ocl" stands for this device."""
    token = _queues.chosen_index.set(_queue(device).place.index)
    try:
        yield
    finally:
        _queues.chosen_index.reset(token)


def synchronize(device: Any = None) -> None:
    """Run everything that has been recorded for a device, by default for all, and wait for it."""
    with _queues.lock:
        for queue in _queues.open_queues() if device is None else [_queue(device)]:
            queue.synchronize()


def manual_seed_all(seed: int) -> None:
    """Seed the random numbers of every device. `torch.manual_seed` calls this."""
    with _queues.lock:
        _queues.seed_all(int(seed))


def get_rng_state(device: Any = None) -> torch.Tensor:
    """The state of a device's random numbers, as a CPU tensor: the format's version, then the next key."""
    return torch.tensor([1, *_queue(device).next_key.to_bytes(8, "little")], dtype=torch.uint8, device="cpu")


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    """Return to a state from `get_rng_state`."""
    if new_state.dtype != torch.uint8 or new_state.shape != (9,) or new_state[0] != 1:
        raise ValueError(f"Expected a state from torch.ocl.get_rng_state(), but got {new_state!r:.80}.")
    with _queues.lock:
        _queue(device).next_key = int.from_bytes(new_state[1:].tolist(), "little")


def get_amp_supported_dtype() -> list[torch.dtype]:
    """The dtypes for autocast, which is not supported."""
    return []


def _is_in_bad_fork() -> bool:
    return False

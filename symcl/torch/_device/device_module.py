"""`torch.ocl`: the functions that PyTorch expects of each device type."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import torch

from symcl.errors import DeviceError
from symcl.torch._aten import private
from symcl.torch._lazy import device_state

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

_DeviceLike: TypeAlias = torch.device | str | int | None

_initialized = True  # checkpointing restores the random numbers only of a device type that says so


def _state(device: _DeviceLike) -> device_state.DeviceState:
    if device is None or isinstance(device, int):
        return device_state.state_for(device)
    if torch.device(device).type != device_state.NAME:
        raise ValueError(f"Expected an ocl device or its index, but got {device!r}.")
    return device_state.state_for(torch.device(device).index)


def device_count() -> int:
    """How many devices `symcl devices` lists."""
    try:
        return len(device_state.device_names())
    except DeviceError:
        return 0


def is_available() -> bool:
    """Whether there is an OpenCL device."""
    # A `DataLoader` asks in order to pin its batches, which needs an allocator that only C++ can register.
    # So it is told what it would be told without symcl on a machine with no GPU, and goes on without pinning.
    return not private.is_data_loader(sys._getframe().f_back) and device_count() > 0


def is_initialized() -> bool:
    """Whether a device is open."""
    return bool(device_state.open_states())


def current_device() -> int:
    """The index that a bare "ocl" stands for: that of symcl's default device, except within `device`."""
    return device_state.current_index()


@contextmanager
def device(device: _DeviceLike) -> Iterator[None]:
    """Within this block, a bare "ocl" stands for this device."""
    token = device_state.chosen_index.set(_state(device).torch_device.index)
    try:
        yield
    finally:
        device_state.chosen_index.reset(token)


def synchronize(device: _DeviceLike = None) -> None:
    """Run everything that has been recorded for a device, by default for all, and wait for it."""
    with device_state.lock:
        for state in device_state.open_states() if device is None else [_state(device)]:
            state.synchronize()


def manual_seed_all(seed: int) -> None:
    """Seed the random numbers of every device. `torch.manual_seed` calls this."""
    with device_state.lock:
        device_state.seed_all(int(seed))


def get_rng_state(device: _DeviceLike = None) -> torch.Tensor:
    """The state of a device's random numbers, as a CPU tensor: the format's version, then the next key."""
    return torch.tensor([1, *_state(device).next_key.to_bytes(8, "little")], dtype=torch.uint8, device="cpu")


def set_rng_state(new_state: torch.Tensor, device: _DeviceLike = None) -> None:
    """Return to a state from `get_rng_state`."""
    if new_state.dtype != torch.uint8 or new_state.shape != (9,) or new_state[0] != 1:
        raise ValueError(f"Expected a state from torch.ocl.get_rng_state(), but got {new_state!r:.80}.")
    with device_state.lock:
        _state(device).next_key = int.from_bytes(new_state[1:].tolist(), "little")


def get_amp_supported_dtype() -> list[torch.dtype]:
    """The dtypes for autocast, which is not supported."""
    return []


def _is_in_bad_fork() -> bool:
    return False

"""`torch.ocl`: the functions that PyTorch expects of each device type."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import torch

from symcl.errors import DeviceError
from symcl.linker.opencl.device import OpenCLDevice
from symcl.torch._aten import private
from symcl.torch._lazy import device_state

__all__ = [
    "current_device",
    "device",
    "device_count",
    "empty_cache",
    "get_rng_state",
    "is_available",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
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


def _flushed(device: _DeviceLike) -> OpenCLDevice | None:
    """The device once its recorded work has started, so that it holds what the program's tensors would."""
    with device_state.lock:
        state = _state(device)
        state.raise_postponed()
        state.flush()
    return state.device if isinstance(state.device, OpenCLDevice) else None


def empty_cache() -> None:
    """Give the working memory of every open device, and the buffers that it keeps for reuse, back to the driver."""
    for state in device_state.open_states():
        if device := _flushed(state.torch_device):
            device.empty_cache()


def memory_stats(device: _DeviceLike = None) -> dict[str, int]:
    """The figures of the functions below, under the keys of `torch.cuda.memory_stats`. This runs the recorded work."""
    used = peak = held = peak_held = 0
    if opencl := _flushed(device):
        pool = opencl.pool
        used, peak = pool.used_bytes - opencl.workspace.nbytes, pool.peak_bytes
        held, peak_held = pool.held_bytes, pool.peak_held_bytes
    return {
        "allocated_bytes.all.current": used,
        "allocated_bytes.all.peak": peak,
        "reserved_bytes.all.current": held,
        "reserved_bytes.all.peak": peak_held,
    }


def memory_allocated(device: _DeviceLike = None) -> int:
    """The bytes that tensors and other arrays take."""
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: _DeviceLike = None) -> int:
    """The most bytes that arrays and working memory have taken together."""
    return memory_stats(device)["allocated_bytes.all.peak"]


def memory_reserved(device: _DeviceLike = None) -> int:
    """The bytes that symcl has from the driver, with the working memory and the buffers that it keeps for reuse."""
    return memory_stats(device)["reserved_bytes.all.current"]


def max_memory_reserved(device: _DeviceLike = None) -> int:
    """The most that `memory_reserved` has been."""
    return memory_stats(device)["reserved_bytes.all.peak"]


def reset_peak_memory_stats(device: _DeviceLike = None) -> None:
    """Start both peaks again from the present figures."""
    if opencl := _flushed(device):
        opencl.pool.reset_peaks()


def mem_get_info(device: _DeviceLike = None) -> tuple[int, int]:
    """The bytes that symcl has not reserved, and the device's total. OpenCL cannot tell what other programs use."""
    opencl = _flushed(device)
    return (max(opencl.info.memory - opencl.pool.held_bytes, 0), opencl.info.memory) if opencl else (0, 0)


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

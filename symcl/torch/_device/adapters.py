"""Adapters, which go in front of some operators' recorders and deal with the calls that those cannot take."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch.autograd.graph import increment_version

from symcl.torch._aten import private
from symcl.torch._aten.layouts import Layout
from symcl.torch._aten.private import Operator
from symcl.torch._lazy import memory
from symcl.torch._lazy.device_state import DeviceState

# A kernel in the dispatcher's boxed form, whose arguments have the types in its operator's schema.
Handler: TypeAlias = Callable[[Sequence[Any], dict[str, Any]], Any]

_BATCH_OPS = 64  # without gradients, an upload after this many operations is taken to begin the next batch


def _before_upload(state: DeviceState, source: torch.Tensor) -> None:
    is_long = len(state.trace.ops) >= _BATCH_OPS and not state.is_capturing
    if is_long and source.numel() > 1 and not torch.is_grad_enabled() and not private.in_backward():
        state.flush()


def copy_across_devices(on_device: Handler, args: Sequence[Any], kwargs: dict[str, object]) -> torch.Tensor:
    """Upload or download if the two tensors are on different devices."""
    target, source = args[:2]
    # PyTorch resolves lazily negated views by copying them, so only this and `clone_with_sign` meet one.
    if source.is_neg():
        return target.copy_(-private.flip_negative_bit(source))
    if target.is_neg():
        private.flip_negative_bit(target).copy_(-source.to(target.dtype))
        return target
    if not memory.is_ours(target):
        return target.copy_(memory.download(source))
    if source.device != target.device:
        buffer, layout = memory.buffer_of(target), Layout.of(target)
        source = (memory.download(source) if memory.is_ours(source) else source).to("cpu", target.dtype)
        _before_upload(buffer.state, source)
        if layout == buffer.layout:
            buffer.state.store(buffer, source.expand(layout.shape))
            return target
        source = memory.upload(buffer.state, source)
    return on_device((target, source), {})


def clone_with_sign(plain: Handler, args: Sequence[Any], kwargs: dict[str, object]) -> object:
    """Resolve a lazily negated view."""
    return plain((-private.flip_negative_bit(args[0]),) if args[0].is_neg() else args, kwargs)


def index_with_positions(writes: bool, handler: Handler, args: Sequence[Any], kwargs: dict[str, object]) -> object:
    """Replace masks by the positions that they select, which waits for the device."""
    x, indices, *rest = args
    masks = [i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices]
    if not any(masks):
        return handler(args, kwargs)
    positions: list[torch.Tensor | None] = []
    for index, is_mask in zip(indices, masks):
        if is_mask and index.shape != x.shape[len(positions) : len(positions) + index.ndim]:
            raise IndexError(f"A mask of shape {list(index.shape)} does not fit a tensor of shape {list(x.shape)}.")
        if is_mask and len(indices) == 1 and len(rest) == 1 and not rest[0].ndim and writes:
            mask = index.to(x.device).bool().reshape(index.shape + (1,) * (x.ndim - index.ndim))
            return x.copy_(torch.where(mask, rest[0].to(x.device), x))  # x[mask] = number needs no wait
        positions += index.nonzero().unbind(1) if is_mask else [index]
    return handler((x, positions, *rest), kwargs)


def norm_with_positive_axes(handler: Handler, args: Sequence[Any], kwargs: dict[str, object]) -> object:
    """PyTorch 2.11's decomposition and meta kernel keep an axis of extent 1 that is counted from the end."""
    if len(args) > 2 and args[2]:
        x, order, axes, *rest = args
        args = x, order, [axis + x.ndim if -x.ndim <= axis < 0 else axis for axis in axes], *rest
    return handler(args, kwargs)


def clamp_within_dtype(operator: Operator, handler: Handler, args: Sequence[Any], kwargs: dict[str, object]) -> object:
    """A limit beyond an integer dtype wraps, raises or is ignored, by PyTorch's version. So the CPU is asked."""
    x, *limits = args
    given = [limit for limit in limits if limit is not None]
    if not x.is_floating_point() and x.dtype != torch.bool and all(isinstance(limit, int) for limit in given):
        extremes = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
        if not all(extremes[0] <= limit <= extremes[1] for limit in given):
            low, high = operator(torch.tensor(extremes, dtype=x.dtype, device="cpu"), *limits).tolist()
            args = (x, high) if "max" in operator.name() else (x, low, high)[: len(args)]
    return handler(args, kwargs)


def with_new_versions(handler: Handler, args: Sequence[Any], kwargs: dict[str, object]) -> None:
    """PyTorch counts the changes to a single tensor, but leaves those to a list of them to the kernel."""
    handler(args, kwargs)
    increment_version(args[0])

"""Registers the `ocl` device, and a kernel for each operator that it has."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch.autograd.graph import increment_version

from symcl.torch import _layers, _memory, _module, _private, _sampling  # noqa: F401 (two add composites)
from symcl.torch._arguments import flattened, mapped
from symcl.torch._composites import COMPOSITES
from symcl.torch._layouts import Layout
from symcl.torch._missing import run_missing
from symcl.torch._private import Operator
from symcl.torch._queues import NAME, Queue, lock, queue_for
from symcl.torch._recorders import ForeachRecorder, RuleRecorder, TraceRecorder
from symcl.torch._table import RULES
from symcl.torch._table.rules import overloads

aten = torch.ops.aten
Handler = Callable[[Sequence[Any], dict[str, Any]], Any]

_BATCH_ENTRIES = 64  # without gradients, an upload after this many steps is taken to begin the next batch
_VIEWS = aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default
_INDEXING = aten.index.Tensor, aten.index_put.default, aten.index_put_.default
# Unless they are given a dtype, these compute in that of the tensor that they write to.
_ACCUMULATING = {aten.sum, aten.nansum, aten.prod, aten.mean, aten.cumsum, aten.cumprod}
# The list operators that optimisers use most, with the overloads for an item and for lists. PyTorch loops for the rest.
_FOREACH = {
    **dict.fromkeys(("add", "sub", "mul", "div"), ("Tensor", "List Scalar ScalarList")),
    **dict.fromkeys(("addcmul", "addcdiv"), ("default", "Scalar ScalarList")),
    "lerp": ("Scalar", "Scalar"),
    "sqrt": ("default", "default"),
}
_handlers: dict[Operator, Handler] = {}
# Operators for which PyTorch's C++ composite is used. That may end in the in-place or `out=` form, which needs these.
_reserves: dict[Operator, Handler] = {}
_libraries: list[torch.library.Library] = []  # a library's kernels last as long as it does
_decomposing: list[tuple[Operator, Any]] = []


@lru_cache(4096)
def _new_layout(size: Any, stride: Any, dtype: torch.dtype, **options: Any) -> Layout:
    if stride is None:
        return Layout.of(torch.empty(size, dtype=dtype, device="meta", **options))
    return Layout.of(torch.empty_strided(size, stride, dtype=dtype, device="meta", **options))


def _empty(size: Sequence[int], stride: Any = None, *, device: torch.device, dtype: Any = None, **options: Any) -> Any:
    options.pop("pin_memory", None)
    strides = None if stride is None else tuple(stride)
    layout = _new_layout(tuple(size), strides, dtype or torch.get_default_dtype(), **options)
    return _memory.allocate(queue_for(device.index), layout)


def _before_upload(queue: Queue, source: torch.Tensor) -> None:
    is_long = len(queue.tape.steps) >= _BATCH_ENTRIES and not queue.is_tracing
    if is_long and source.numel() > 1 and not torch.is_grad_enabled() and not _private.in_backward():
        queue.flush()


def _copy(on_device: Handler, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
    target, source = args[:2]
    # PyTorch resolves lazily negated views by copying them, so only this and `_clone` meet one.
    if source.is_neg():
        return target.copy_(-_private.flip_negative_bit(source))
    if target.is_neg():
        _private.flip_negative_bit(target).copy_(-source.to(target.dtype))
        return target
    if not _memory.is_ours(target):
        return target.copy_(_memory.download(source))
    if source.device != target.device:
        buffer, layout = _memory.buffer_of(target), Layout.of(target)
        source = (_memory.download(source) if _memory.is_ours(source) else source).to("cpu", target.dtype)
        _before_upload(buffer.queue, source)
        if layout == buffer.layout:
            buffer.queue.store(buffer, source.expand(layout.shape))
            return target
        source = _memory.upload(buffer.queue, source)
    return on_device((target, source), {})


def _clone(plain: Handler, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return plain((-_private.flip_negative_bit(args[0]),) if args[0].is_neg() else args, kwargs)


def _index_with_positions(handler: Handler, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Replace masks by the positions that they select, which waits for the device."""
    x, indices, *rest = args
    masks = [i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices]
    if not any(masks):
        return handler(args, kwargs)
    positions: list[Any] = []
    for index, is_mask in zip(indices, masks):
        if is_mask and index.shape != x.shape[len(positions) : len(positions) + index.ndim]:
            raise IndexError(f"A mask of shape {list(index.shape)} does not fit a tensor of shape {list(x.shape)}.")
        if is_mask and len(indices) == 1 and len(rest) == 1 and not rest[0].ndim and handler.writes:  # type: ignore
            mask = index.to(x.device).bool().reshape(index.shape + (1,) * (x.ndim - index.ndim))
            return x.copy_(torch.where(mask, rest[0].to(x.device), x))  # x[mask] = number needs no wait
        positions += index.nonzero().unbind(1) if is_mask else [index]
    return handler((x, positions, *rest), kwargs)


def _norm_with_positive_axes(handler: Handler, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """PyTorch 2.11's definition and meta kernel keep an axis of extent 1 that is counted from the end."""
    if len(args) > 2 and args[2]:
        x, order, axes, *rest = args
        args = x, order, [axis + x.ndim if -x.ndim <= axis < 0 else axis for axis in axes], *rest
    return handler(args, kwargs)


def _clamp_within_dtype(operator: Operator, handler: Handler, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A limit beyond an integer dtype wraps, raises or is ignored, by PyTorch's version. So the CPU is asked."""
    x, *limits = args
    given = [limit for limit in limits if limit is not None]
    if not x.is_floating_point() and x.dtype != torch.bool and all(isinstance(limit, int) for limit in given):
        extremes = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
        if not all(extremes[0] <= limit <= extremes[1] for limit in given):
            low, high = operator(torch.tensor(extremes, dtype=x.dtype, device="cpu"), *limits).tolist()
            args = (x, high) if "max" in operator.name() else (x, low, high)[: len(args)]
    return handler(args, kwargs)


def _with_new_versions(handler: Handler, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """PyTorch counts the changes to a single tensor, but leaves those to a list of them to the kernel."""
    handler(args, kwargs)
    increment_version(args[0])


def _decomposed(operator: Operator, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Some of PyTorch's definitions lead back to the operator itself, and some decline a case."""
    call = (
        operator,
        mapped(lambda x: (x.shape, x.dtype) if isinstance(x, torch.Tensor) else x, (*args, *kwargs.values())),
    )
    if call in _decomposing:
        return run_missing(operator, args, kwargs)
    _decomposing.append(call)
    try:
        results = function(*args, **kwargs)
    finally:
        _decomposing.pop()
    return run_missing(operator, args, kwargs) if results is NotImplemented else results


def _signature(operator: Operator) -> list[tuple[str, str]]:
    return [(x.name, str(x.type)) for x in _private.schema(operator).arguments if not x.is_out]


def _sibling(operator: Operator, name: str) -> Operator | None:
    """The overload of another name that has the same arguments, and no `out`."""
    packet, wanted = getattr(aten, name, None), [kind for _, kind in _signature(operator)]
    for other in [getattr(packet, overload) for overload in packet.overloads()] if packet is not None else ():
        has_out = any(x.is_out for x in _private.schema(other).arguments)
        if not has_out and [kind for _, kind in _signature(other)] == wanted:
            return other
    return None


def _in_place(operator: Operator) -> Operator | None:
    return _sibling(operator, _private.schema(operator).name.removeprefix("aten::") + "_")


@cache
def _functional(operator: Operator) -> Operator | None:
    """The pure form of an in-place or `out=` operator."""
    schema = _private.schema(operator)
    if operator.namespace != "aten" or not schema.is_mutable:
        return None
    name = schema.name.removeprefix("aten::")
    return _sibling(operator, name if any(x.is_out for x in schema.arguments) else name.removesuffix("_"))


def _other(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    """Any operator with no kernel of its own."""
    functional = _functional(operator)
    handler = _handlers.get(functional) or _reserves.get(functional)
    if handler is None:
        return run_missing(operator, args, kwargs)
    outs = [kwargs.pop(x.name) for x in _private.schema(operator).arguments if x.is_out]
    targets = flattened(outs) or [args[0]]
    if operator.overloadpacket in _ACCUMULATING and kwargs.get("dtype") is None:
        kwargs["dtype"] = targets[0].dtype
    for target, result in zip(targets, flattened(handler(args, kwargs)), strict=True):
        if not torch.can_cast(result.dtype, target.dtype) or target.device != result.device:
            raise RuntimeError(
                f"{operator} cannot write a {result.dtype} result on {result.device} to a {target.dtype} tensor on "
                f"{target.device}."
            )
        (_memory.resize_for(target, result) if outs else target).copy_(result)
    if not _private.schema(operator).returns:
        return None
    return targets[0] if len(targets) == 1 else tuple(targets)


def _arange_out(start: Any, end: Any, step: Any = 1, *, out: torch.Tensor) -> torch.Tensor:
    values = aten.arange.start_step(start, end, step, dtype=out.dtype, device=out.device)
    return _memory.resize(out, values.shape).copy_(values)


def _linspace_out(start: Any, end: Any, steps: int, *, out: torch.Tensor) -> torch.Tensor:
    values = _reserves[aten.linspace.default]((start, end, steps), {"dtype": out.dtype, "device": out.device})
    return _memory.resize(out, values.shape).copy_(values)


def _set_tensor(x: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return _memory.set_storage(x, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride())


_DIRECT: dict[Operator, Callable[..., Any]] = {
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty,
    aten.resize_.default: _memory.resize,
    aten.set_.default: lambda x: _set_tensor(x, x.new_empty(0)),
    aten.set_.source_Tensor: _set_tensor,
    aten.set_.source_Storage: _memory.set_storage,
    aten.set_.source_Storage_storage_offset: _memory.set_storage,
    aten.is_set_to.default: _private.cpu_kernel(aten.is_set_to.default),
    aten.record_stream.default: lambda x, stream: None,
    aten._local_scalar_dense.default: lambda x: _memory.download(x).item(),
    aten.arange.start_out: _arange_out,
    aten.linspace.out: _linspace_out,
}


def _calling(function: Callable[..., Any]) -> Handler:
    return lambda args, kwargs: function(*args, **kwargs)


def _collect_handlers() -> None:
    for operator, function in _private.decompositions():
        name, schema = operator.name(), _private.schema(operator)
        is_pure = not schema.is_mutable and all(result.alias_info is None for result in schema.returns)
        if is_pure and not _private.is_composite(name, "Implicit"):
            table = _reserves if _private.is_composite(name, "Explicit") else _handlers
            table[operator] = TraceRecorder(str(operator), partial(_decomposed, operator, function), False, True)
    for operator, function in COMPOSITES.items():
        if _private.schema(operator).is_mutable and operator is not aten._native_batch_norm_legit.default:
            _handlers[operator] = _calling(function)
        else:
            writes = "batch_norm" in operator.name()  # to its statistics, whatever its schema says
            _handlers[operator] = TraceRecorder(str(operator), partial(_decomposed, operator, function), writes, True)
    for operator, rule in RULES.items():
        _handlers[operator] = RuleRecorder(operator, rule)
        if (in_place := _in_place(operator)) is not None and not _private.is_composite(in_place.name(), "Implicit"):
            _handlers[in_place] = RuleRecorder(in_place, rule)
    for name, (single, kinds) in _FOREACH.items():
        for suffix, kind in itertools.product(("", "_"), kinds.split()):
            operator, element = overloads(f"_foreach_{name}{suffix}.{kind} {name}{suffix}.{single}")
            recorder = ForeachRecorder(operator, _handlers[element])  # type: ignore[arg-type]
            _handlers[operator] = partial(_with_new_versions, recorder) if suffix else recorder
    _handlers[aten.copy_.default] = partial(_copy, _handlers[aten.copy_.default])
    _handlers[aten.clone.default] = partial(_clone, _handlers[aten.clone.default])
    norm = aten.linalg_vector_norm.default
    _handlers[norm] = partial(_norm_with_positive_axes, _handlers[norm])
    for operator in overloads("clamp clamp_ clamp_min clamp_min_ clamp_max clamp_max_"):
        _handlers[operator] = partial(_clamp_within_dtype, operator, _handlers[operator])
    for operator in _INDEXING:
        _handlers[operator] = partial(_index_with_positions, _handlers[operator])
    _handlers.update({operator: _calling(function) for operator, function in _DIRECT.items()})


def _kernel(handler: Handler) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with lock:
            return handler(args, kwargs)

    return _private.hidden_from_dynamo(kernel)


def register() -> None:
    """Add the device to PyTorch."""
    _private.add_device(NAME, _module)
    _collect_handlers()
    library, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([library, everything])
    for operator, handler in _handlers.items():
        library.impl(operator, _kernel(handler), "PrivateUse1")
    for operator in _VIEWS:
        library.impl(operator, _private.hidden_from_dynamo(_private.cpu_kernel(operator)), "PrivateUse1")
    everything.fallback(_kernel(_calling(_other)), "PrivateUse1")
    # With this, `module.to` moves each parameter in place, so tied weights stay tied and optimisers keep theirs.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _kernel(_are_plain), key)
    # PyTorch now asks this device for pinned memory, which it lacks. A DataLoader that pins should still work.
    library.impl("_pin_memory", _kernel(lambda args, kwargs: args[0].clone()), "CPU")
    torch.serialization.register_package(19, lambda storage: None, _memory.restore_storage)


def _are_plain(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return all(x.layout == torch.strided and x.device.type in ("cpu", "cuda", NAME) for x in args)

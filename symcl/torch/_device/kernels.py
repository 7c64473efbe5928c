"""The kernel that PyTorch's dispatcher calls for each operator on `ocl`."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from symcl.torch._aten import private
from symcl.torch._aten.arguments import Scalar, flattened, mapped
from symcl.torch._aten.layouts import Layout
from symcl.torch._aten.operators import functional_form, in_place_form, overloads
from symcl.torch._aten.private import Operator
from symcl.torch._decompositions import DECOMPOSITIONS
from symcl.torch._device import adapters, device_module
from symcl.torch._device.adapters import Handler
from symcl.torch._device.fallback import run_missing
from symcl.torch._lazy import memory
from symcl.torch._lazy.device_state import NAME, lock, open_states, state_for
from symcl.torch._lazy.recorders import ForeachRecorder, FunctionRecorder, LoweringRecorder
from symcl.torch._lowerings import LOWERINGS

aten = torch.ops.aten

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
_out_form_handlers: dict[Operator, Handler] = {}
_libraries: list[torch.library.Library] = []  # a library's kernels last as long as it does
_decomposing: list[tuple[Operator, object]] = []


@lru_cache(4096)
def _new_layout(size: tuple[int, ...], stride: tuple[int, ...] | None, dtype: torch.dtype, **options: Any) -> Layout:
    if stride is None:
        return Layout.of(torch.empty(size, dtype=dtype, device="meta", **options))
    return Layout.of(torch.empty_strided(size, stride, dtype=dtype, device="meta", **options))


def _empty(
    size: Sequence[int],
    stride: Sequence[int] | None = None,
    *,
    device: torch.device,
    dtype: torch.dtype | None = None,
    **options: Hashable,
) -> torch.Tensor:
    options.pop("pin_memory", None)
    strides = None if stride is None else tuple(stride)
    layout = _new_layout(tuple(size), strides, dtype or torch.get_default_dtype(), **options)
    return memory.allocate(state_for(device.index), layout)


def _decomposed(operator: Operator, function: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Some of PyTorch's decompositions lead back to the operator itself, and some decline a case."""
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


def _fallback(operator: Operator, *args: object, **kwargs: object) -> object:
    """The kernel of any operator with none of its own. An in-place or `out=` form goes through the functional one."""
    functional = functional_form(operator)
    handler = functional and (_handlers.get(functional) or _out_form_handlers.get(functional))
    if handler is None:
        return run_missing(operator, args, kwargs)
    outs = [kwargs.pop(x.name) for x in private.schema(operator).arguments if x.is_out]
    targets = flattened(outs or args[0])
    if operator.overloadpacket in _ACCUMULATING and kwargs.get("dtype") is None:
        kwargs["dtype"] = targets[0].dtype
    for target, result in zip(targets, flattened(handler(args, kwargs)), strict=True):
        if not torch.can_cast(result.dtype, target.dtype) or target.device != result.device:
            raise RuntimeError(
                f"{operator} cannot write a {result.dtype} result on {result.device} to a {target.dtype} tensor on "
                f"{target.device}."
            )
        (memory.resize_for(target, result) if outs else target).copy_(result)
    if not private.schema(operator).returns:
        return None
    return targets[0] if len(targets) == 1 else tuple(targets)


def _arange_out(start: Scalar, end: Scalar, step: Scalar = 1, *, out: torch.Tensor) -> torch.Tensor:
    values = aten.arange.start_step(start, end, step, dtype=out.dtype, device=out.device)
    return memory.resize(out, values.shape).copy_(values)


def _linspace_out(start: Scalar, end: Scalar, steps: int, *, out: torch.Tensor) -> torch.Tensor:
    values = _out_form_handlers[aten.linspace.default]((start, end, steps), {"dtype": out.dtype, "device": out.device})
    return memory.resize(out, values.shape).copy_(values)


def _set_tensor(x: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return memory.set_storage(x, source.untyped_storage(), int(source.storage_offset()), source.shape, source.stride())


_DIRECT: dict[Operator, Callable[..., object]] = {
    aten.empty.memory_format: _empty,
    aten.empty_strided.default: _empty,
    aten.resize_.default: memory.resize,
    aten.set_.default: lambda x: _set_tensor(x, x.new_empty(0)),
    aten.set_.source_Tensor: _set_tensor,
    aten.set_.source_Storage: memory.set_storage,
    aten.set_.source_Storage_storage_offset: memory.set_storage,
    aten.is_set_to.default: private.cpu_kernel(aten.is_set_to.default),
    aten.record_stream.default: lambda x, stream: None,
    aten._local_scalar_dense.default: memory.item,
    aten.arange.start_out: _arange_out,
    aten.linspace.out: _linspace_out,
}


def _calling(function: Callable[..., object]) -> Handler:
    return lambda args, kwargs: function(*args, **kwargs)


def _collect_handlers() -> None:
    for operator, function in private.decompositions():
        name, schema = operator.name(), private.schema(operator)
        is_pure = not schema.is_mutable and all(result.alias_info is None for result in schema.returns)
        if is_pure and not private.is_composite(name, "Implicit"):
            table = _out_form_handlers if private.is_composite(name, "Explicit") else _handlers
            table[operator] = FunctionRecorder(str(operator), partial(_decomposed, operator, function), False, True)
    for operator, function in DECOMPOSITIONS.items():
        if private.schema(operator).is_mutable and operator is not aten._native_batch_norm_legit.default:
            _handlers[operator] = _calling(function)
        else:
            writes = "batch_norm" in operator.name()  # to its statistics, whatever its schema says
            _handlers[operator] = FunctionRecorder(
                str(operator), partial(_decomposed, operator, function), writes, True
            )
    lowered: dict[Operator, LoweringRecorder] = {}
    for operator, lowering in LOWERINGS.items():
        lowered[operator] = LoweringRecorder(operator, lowering)
        if (in_place := in_place_form(operator)) is not None and not private.is_composite(in_place.name(), "Implicit"):
            lowered[in_place] = LoweringRecorder(in_place, lowering)
    _handlers.update(lowered)
    for name, (single, kinds) in _FOREACH.items():
        for suffix, kind in itertools.product(("", "_"), kinds.split()):
            operator, element = overloads(f"_foreach_{name}{suffix}.{kind} {name}{suffix}.{single}")
            recorder = ForeachRecorder(operator, lowered[element])
            _handlers[operator] = partial(adapters.with_new_versions, recorder) if suffix else recorder
    _handlers[aten.copy_.default] = partial(adapters.copy_across_devices, _handlers[aten.copy_.default])
    _handlers[aten.clone.default] = partial(adapters.clone_with_sign, _handlers[aten.clone.default])
    norm = aten.linalg_vector_norm.default
    _handlers[norm] = partial(adapters.norm_with_positive_axes, _handlers[norm])
    for operator in overloads("clamp clamp_ clamp_min clamp_min_ clamp_max clamp_max_"):
        _handlers[operator] = partial(adapters.clamp_within_dtype, operator, _handlers[operator])
    for operator in _INDEXING:
        _handlers[operator] = partial(
            adapters.index_with_positions, private.schema(operator).is_mutable, _handlers[operator]
        )
    _handlers.update({operator: _calling(function) for operator, function in _DIRECT.items()})


def _kernel(handler: Handler) -> Callable[..., object]:
    def kernel(*args: object, **kwargs: object) -> object:
        with lock:
            return handler(args, kwargs)

    return private.hidden_from_dynamo(kernel)


def register() -> None:
    """Add the device to PyTorch."""
    private.add_device(NAME, device_module)
    private.implement_accelerator(device_module, lambda: bool(open_states()))
    _collect_handlers()
    library, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([library, everything])
    for operator, handler in _handlers.items():
        library.impl(operator, _kernel(handler), "PrivateUse1")
    for operator in _VIEWS:
        library.impl(operator, private.hidden_from_dynamo(private.cpu_kernel(operator)), "PrivateUse1")
    everything.fallback(_kernel(_calling(_fallback)), "PrivateUse1")
    # With this, `module.to` moves each parameter in place, so tied weights stay tied and optimisers keep theirs.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _kernel(_calling(_are_plain)), key)


def _are_plain(*tensors: torch.Tensor) -> bool:
    return all(x.layout == torch.strided and x.device.type in ("cpu", "cuda", NAME) for x in tensors)

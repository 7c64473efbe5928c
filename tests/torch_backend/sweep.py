"""Runs every `OpInfo` operator on the CPU and on `ocl`, on variations of its samples and on its error inputs."""

import contextlib
import math
import warnings
import zlib
from functools import partial
from typing import NamedTuple

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils import _pytree
from torch_backend.exemptions import is_excepted
from torch_backend.samples import INFOS


def _plant(x, values, generator):
    """Put some of the values at random places, leaving most of a tensor as it is."""
    flat, count = x.flatten().clone(), min(len(values), -(-x.numel() // 4))
    chosen = torch.tensor(values, dtype=x.dtype)[torch.randperm(len(values), generator=generator)[:count]]
    flat[torch.randperm(x.numel(), generator=generator)[:count]] = chosen
    return flat.reshape(x.shape)


def _with_specials(x, generator):
    return _plant(x, [math.nan, math.inf, -math.inf], generator) if torch.rand((), generator=generator) < 0.7 else x


def _with_extremes(x, generator):
    limits = torch.iinfo(x.dtype)
    if limits.bits >= 32:  # the CPU traps on the least integer divided by -1
        x = x.masked_fill(x == -1, -2)
    return _plant(x, [limits.min, limits.max, limits.min + 1, limits.max - 1], generator)


def _reordered(x, generator):
    """The same values with the axes in another order in memory, which for images is mostly channels last."""
    is_usual = x.ndim > 3 and torch.rand((), generator=generator) < 0.7
    order = [0, *range(2, x.ndim), 1] if is_usual else torch.randperm(x.ndim, generator=generator).tolist()
    return torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x)


def _misshapen(x, generator):
    """With one axis shorter, or with another axis."""
    axis = int(torch.randint(x.ndim + 1, (), generator=generator))
    if axis == x.ndim:
        return torch.stack([x, x])
    return x.narrow(axis, 0, 1 if torch.rand((), generator=generator) < 0.5 else x.shape[axis] - 1).clone()


def _retyped(x, generator):
    others = [
        dtype for dtype in (torch.float64, torch.float16, torch.int64, torch.int32, torch.bool) if dtype != x.dtype
    ]
    return x.to(others[int(torch.randint(len(others), (), generator=generator))])


def _emptied(arguments, generator):
    """The arguments with all the axes of one extent cut to nothing, as for an empty batch. None if there is no axis."""
    tensors = [x for x in _pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    extents = sorted({n for x in tensors for n in x.shape if n > 1})
    if not extents or any(x.layout != torch.strided for x in tensors):
        return None
    extent = extents[int(torch.randint(len(extents), (), generator=generator))]

    def cut(x):
        part = x.detach()[tuple(slice(0 if n == extent else n) for n in x.shape)]
        return part.clone().requires_grad_(x.requires_grad)

    return _pytree.tree_map_only(torch.Tensor, cut, arguments)


class Variation(NamedTuple):
    dtype: torch.dtype
    change: object = lambda x, generator: x  # applied to each tensor of that dtype, and to the outputs' gradients
    spoil: object = None  # applied to one tensor, which often makes the call a bad one
    is_emptied: bool = False


VARIATIONS = {
    **{name: Variation(getattr(torch, name)) for name in ("float32", "float16", "int64", "uint8", "bool")},
    "large float16": Variation(torch.float16, lambda x, generator: x * 32),
    "NaN and infinity": Variation(torch.float32, _with_specials),
    "misshapen": Variation(torch.float32, spoil=_misshapen),
    "retyped": Variation(torch.float32, spoil=_retyped),
    "emptied": Variation(torch.float32, is_emptied=True),
    "reordered": Variation(torch.float32, _reordered),
    **{f"extreme {name}": Variation(getattr(torch, name), _with_extremes) for name in ("int8", "uint8", "int16")},
    **{f"extreme {name}": Variation(getattr(torch, name), _with_extremes) for name in ("int32", "int64")},
}


def _generator(*keys):
    return torch.Generator().manual_seed(zlib.crc32(repr(keys).encode()))


def _chosen(items, most, generator):
    return sorted(torch.randperm(len(items), generator=generator)[:most].tolist())


def _placed(device, dtypes, x):
    if isinstance(x, torch.Tensor):
        return x.detach().to(device, dtypes.get(x.dtype, x.dtype), copy=True).requires_grad_(x.requires_grad)
    if isinstance(x, torch.dtype):
        return dtypes.get(x, x)
    return device if isinstance(x, str | torch.device) and str(x) == "cpu" else x


def _forgotten(error):
    """The error without its frames, whose tensors would keep the failed work waiting."""
    error.__traceback__ = error.__context__ = error.__cause__ = None
    with contextlib.suppress(Exception):
        torch.ocl.synchronize()
    return error


def _outcome(name, arguments, device, weigh=None, dtypes=None):
    """The outputs and then the gradients of a weighted sum of them, each with its strides. Or the error."""
    try:
        arguments = _pytree.tree_map(partial(_placed, device, dtypes or {}), arguments)
        outputs = _pytree.tree_leaves(INFOS[name](arguments[0], *arguments[1], **arguments[2]))
        inputs, ends = (
            [x for x in group if isinstance(x, torch.Tensor) and x.requires_grad]
            for group in (_pytree.tree_leaves(arguments), outputs)
        )
        if inputs and ends:
            weights = [weigh(y.shape).to(device, y.dtype) for y in ends]
            outputs += torch.autograd.grad(ends, inputs, weights, allow_unused=True)
        return [(x.detach().cpu(), x.stride()) if isinstance(x, torch.Tensor) else (x, None) for x in outputs]
    except Exception as error:
        return _forgotten(error)


def _is_missing(outcome):
    """Whether `ocl` says that it lacks the operator, the dtype or the kind of tensor."""
    return isinstance(outcome, Exception) and any(
        text in str(outcome) for text in ("symcl has no aten.", "An ocl tensor cannot be", "SparsePrivateUse1")
    )


def _misses(ours, theirs, exact, has_float16):
    """Where our values are neither the CPU's, nor as near to the CPU's float64 result as rounding explains."""
    if not theirs.is_floating_point():
        return (ours != theirs) & (ours != exact)
    relative = 2e-3 if has_float16 or theirs.dtype == torch.float16 else 1e-4
    rounded = exact.to(theirs.dtype).double()
    ours, theirs, exact = ours.double(), theirs.double(), exact.double()
    # Terms that cancel leave the rounding of their own size, which that of the finite results stands in for.
    sizes = exact[exact.isfinite()].abs()
    floor = relative / 10 * max(1.0, float(sizes.mean()) if len(sizes) else 0)
    # Where the CPU itself rounds between steps, as autograd's formulas do, ours may round the other way.
    noise = ((theirs - exact).abs() - relative / 2 * exact.abs()).nan_to_num(0, 0, 0).clamp(min=0)
    slack = floor + 3 * noise.max() if relative > 1e-4 else floor + 3 * noise
    near = [torch.isclose(ours, x, relative, 0, True) | ((ours - x).abs() <= slack) for x in (theirs, rounded)]
    return ~(near[0] | near[1])


def _differences(found, expected, precise, has_float16):
    """Each way in which the outcomes differ, as a kind and a description."""
    if isinstance(expected, Exception):
        if not isinstance(found, Exception):
            yield (
                "lacking" if "not implemented for" in str(expected) else "accepted",
                f"the CPU raises {expected!r:.200}",
            )
        return
    if isinstance(found, Exception):
        yield "refused", f"{found!r:.300}"
        return
    exacts = expected if isinstance(precise, Exception) or len(precise) != len(expected) else precise
    for n, ((ours, strides), (theirs, wanted), (exact, _)) in enumerate(zip(found, expected, exacts, strict=True)):
        if strides is None or wanted is None:
            if repr(ours) != repr(theirs):
                yield f"values:{n}", f"it is {ours!r:.80}, not {theirs!r:.80}"
        elif (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            yield f"type:{n}", f"it is {ours.dtype} {list(ours.shape)}, not {theirs.dtype} {list(theirs.shape)}"
        elif ours.numel():
            if any(a != b and extent > 1 for a, b, extent in zip(strides, wanted, ours.shape)):
                yield f"strides:{n}", f"the shape {list(ours.shape)} has strides {strides}, not {wanted}"
            exact = exact if isinstance(exact, torch.Tensor) and exact.shape == theirs.shape else theirs
            if (wrong := _misses(ours, theirs, exact, has_float16)).any():
                shown = [x[wrong][:3].tolist() for x in (ours, theirs, exact)]
                kind = "values" if (ours.isfinite() | theirs.isfinite())[wrong].any() else "infinities"
                yield f"{kind}:{n}", "it has {} for {} ({} in float64)".format(*shown)


def _summary(arguments):
    def brief(x):
        return f"{str(x.dtype)[6:]}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

    return str(_pytree.tree_map(brief, arguments))


def _samples(name, dtype):
    info = INFOS[name]
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    try:  # `sample_inputs` would spend most of the time inspecting the stack
        samples = list(info.sample_inputs_func(info, "cpu", dtype, differentiable and dtype.is_floating_point))
    except Exception:
        if dtype in info.supported_dtypes("cpu"):
            raise
        return []
    for sample in samples:  # dropout is random, and only a stable sort defines the order of equal elements
        if name in ("sort", "argsort"):
            sample.args, sample.kwargs = (), dict(zip(("dim", "descending"), sample.args)) | sample.kwargs
            sample.kwargs["stable"] = True
        if "dropout_p" in sample.kwargs:
            sample.kwargs["dropout_p"] = 0.0
        if name.endswith("multi_head_attention_forward"):
            sample.args = (*sample.args[:9], 0.0, *sample.args[10:])
    return [(sample.input, sample.args, sample.kwargs) for sample in samples]


def _spoiled(arguments, spoil, generator):
    """The arguments with one of several tensors changed, and no gradients. None if there are not several."""
    leaves, tree = _pytree.tree_flatten(arguments)
    leaves = [x.detach() if isinstance(x, torch.Tensor) else x for x in leaves]
    places = [
        n for n, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.numel() and x.layout == torch.strided
    ]
    if len(places) < 2:
        return None
    place = places[int(torch.randint(len(places), (), generator=generator))]
    leaves[place] = spoil(leaves[place], generator)
    return _pytree.tree_unflatten(leaves, tree)


def sample_faults(name, variation, most=None, seed=0):
    """For each of up to `most` samples that `ocl` can run, the list of its faults."""
    dtype, change, spoil, is_emptied = VARIATIONS[variation]
    is_arithmetic = isinstance(INFOS[name], UnaryUfuncInfo | BinaryUfuncInfo | ReductionOpInfo)
    if variation in ("extreme int32", "extreme int64") and not is_arithmetic:
        return  # tensors of these dtypes may hold indices and sizes, which the CPU does not always check
    if is_excepted(name, variation, "everything") or (dtype.is_floating_point and dtype not in INFOS[name].dtypes):
        return

    def changed(generator, x):
        if not isinstance(x, torch.Tensor) or x.dtype != dtype or x.layout != torch.strided or not x.numel():
            return x
        return change(x.detach(), generator).requires_grad_(x.requires_grad)

    with warnings.catch_warnings(action="ignore"):
        samples = _samples(name, dtype)
        for number in _chosen(samples, most, _generator(name, variation, seed)):

            def weigh(shape, number=number):
                weights = torch.arange(math.prod(shape)).cos().reshape(shape).half().to(dtype)
                return changed(_generator(name, number, seed, "weights"), weights)

            arguments = _pytree.tree_map(partial(changed, _generator(name, number, seed)), samples[number])
            if spoil and not (arguments := _spoiled(arguments, spoil, _generator(name, number, seed))):
                continue
            if is_emptied and not (arguments := _emptied(arguments, _generator(name, number, seed))):
                continue
            found = _outcome(name, arguments, "ocl", weigh)
            if not _is_missing(found):
                expected = precise = _outcome(name, arguments, "cpu", weigh)
                if dtype.is_floating_point:
                    precise = _outcome(
                        name, arguments, "cpu", weigh, dict.fromkeys((dtype, torch.float16), torch.float64)
                    )
                has_float16 = any(getattr(x, "dtype", None) == torch.float16 for x in _pytree.tree_leaves(arguments))
                yield [
                    f"{name} | {variation} | {kind} | sample {number} {_summary(arguments)}: {text}"
                    for kind, text in _differences(found, expected, precise, has_float16)
                    if not is_excepted(name, variation, kind) and (kind != "refused" or dtype in INFOS[name].dtypes)
                ]


def _sharing_as_before(storages, tensors, x):
    """A tensor on `ocl` with the same strides, which shares memory with the same others."""
    if not isinstance(x, torch.Tensor):
        return _placed("ocl", {}, x)
    key = x.untyped_storage().data_ptr() or id(x), x.dtype
    if key not in storages:
        storages[key] = x.new_empty(0).set_(x.untyped_storage()).to("ocl")
    view = storages[key].as_strided(x.shape, x.stride(), x.storage_offset())
    return tensors.setdefault(id(x), view.detach().requires_grad_(x.requires_grad))


def _error_of(name, arguments, place):
    try:
        arguments = _pytree.tree_map(place, arguments)
        for x in _pytree.tree_leaves(INFOS[name](arguments[0], *arguments[1], **arguments[2])):
            if isinstance(x, torch.Tensor):
                x.cpu()
    except Exception as error:
        return _forgotten(error)


def error_faults(name):
    """For each of an operator's error inputs that `ocl` can run, the list of its faults."""
    if INFOS[name].error_inputs_func is None:
        return
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        for number, case in enumerate(INFOS[name].error_inputs_func(INFOS[name], "cpu")):
            arguments = case.sample_input.input, case.sample_input.args, case.sample_input.kwargs
            found = _error_of(name, arguments, partial(_sharing_as_before, {}, {}))
            expected = _error_of(name, arguments, lambda x: x)
            if expected is not None and not _is_missing(found):
                kind = "accepted" if found is None else "error"
                text = f"input {number} {_summary(arguments)}: {found!r:.200} for {expected!r:.200}"
                is_right = isinstance(found, type(expected)) or is_excepted(name, "errors", kind)
                yield [] if is_right else [f"{name} | errors | {kind} | {text}"]

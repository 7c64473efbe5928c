"""Meta tensors, which have shapes, strides and dtypes but no values, and the kernels that run on them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TypeVar

import torch

from symcl.torch._aten.private import Operator, WithoutOutKernels, composite_kernel, is_structured

_T = TypeVar("_T")
_MATMULS = torch.ops.aten.addmm.default, torch.ops.aten.baddbmm.default


def on_meta(x: _T) -> _T | torch.Tensor:
    """A tensor's stand-in. Anything else stays as it is."""
    if not isinstance(x, torch.Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


@cache
def structured_kernel(operator: Operator) -> Callable[..., object] | None:
    """The kernel that checks a structured operator's arguments and lays out its results with the CPU's own code.

    A plain call on meta tensors would reach a Python imitation of that code, which lets more through.
    """
    if operator is torch.ops.aten.index_add.default:
        return _index_add
    return composite_kernel(operator) if is_structured(operator) else None


def _index_add(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, **kwargs: object) -> object:
    """The meta kernel of `index_add`. PyTorch's takes the first slices, so an empty index is checked as one of 1."""
    kernel = composite_kernel(torch.ops.aten.index_add.default)
    if index.numel() or not source.ndim or source.size(dim) or not x.ndim:
        return kernel(x, dim, index, source, **kwargs)
    row, added = (each.sum(dim, True, dtype=each.dtype) for each in (x, source))
    kernel(row, dim, index.new_zeros(1), added, **kwargs)
    return x.new_empty(x.shape)


def shapes_only(operator: Operator) -> AbstractContextManager[object]:
    """A context for the operator's structured kernel, if only the extents differ from those of a call that passed.

    Having laid out its result, that kernel calls the `out=` form, which on meta tensors is a slow imitation in Python.
    For these operators it finds no more faults in the extents, so it is left out.
    """
    is_checked = torch.Tag.pointwise in operator.tags or operator in _MATMULS
    return WithoutOutKernels() if is_checked and structured_kernel(operator) else nullcontext()


def elementwise_result(*operands: object) -> torch.Tensor:
    """A meta tensor that is laid out as the CPU lays out an elementwise function of these operands."""
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    a, b, c = (torch.empty_strided(x.shape, x.stride(), device="meta") for x in (tensors + tensors[:1] * 2)[:3])
    with WithoutOutKernels():
        return composite_kernel(torch.ops.aten.addcmul.default)(a, b, c)

"""Meta tensors, which have shapes, strides and dtypes but no values, and the kernels that run on them."""

from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch

from symcl.torch._aten.private import Operator, composite_kernel, is_structured

_T = TypeVar("_T")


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
    return composite_kernel(operator) if is_structured(operator) else None


def elementwise_result(*operands: object) -> torch.Tensor:
    """A meta tensor that is laid out as the CPU lays out an elementwise function of these operands."""
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    a, b, c = (torch.empty_strided(x.shape, x.stride(), device="meta") for x in (tensors + tensors[:1] * 2)[:3])
    return composite_kernel(torch.ops.aten.addcmul.default)(a, b, c)

"""Random operators written in terms of the draws in the table."""

from typing import Any

import torch
from torch import Tensor

from symcl.tensor._draw_parameters import integer_range
from symcl.torch import _memory
from symcl.torch._composites import composite
from symcl.torch._layouts import dtype_name


@composite("randperm.generator_out")
def _permutation(n: int, *, generator: Any, out: Tensor) -> Tensor:
    most = integer_range(dtype_name(out.dtype))[1] + 1
    if not 0 <= n <= most:
        raise RuntimeError(f"randperm of {out.dtype} needs an n between 0 and {most}, but got {n}.")
    keys = out.new_empty(n, dtype=torch.int64).random_(generator=generator)
    return _memory.resize(out, [n]).copy_(keys.argsort())


@composite("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """PyTorch's definition compares `p` with uniform values in the dtype of `x`, which may be too coarse."""
    kept = torch.empty_like(x, dtype=torch.bool)
    if train is False or p == 0:
        return x, kept.fill_(True)
    if not x.is_floating_point():
        raise RuntimeError(f"dropout needs floats, but got {x.dtype}.")
    kept.bernoulli_(1 - p)
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept

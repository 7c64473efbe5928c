"""Decompositions of random operators into the draws that have lowerings."""

import torch
from torch import Tensor

from symcl.graph.dtypes import DTYPES
from symcl.torch._aten.dtypes import symcl_dtype
from symcl.torch._decompositions.registry import decomposition
from symcl.torch._lazy import memory


@decomposition("randperm.generator_out")
def _permutation(n: int, *, generator: torch.Generator | None, out: Tensor) -> Tensor:
    most = DTYPES[symcl_dtype(out.dtype)].integer_range[1] + 1
    if not 0 <= n <= most:
        raise RuntimeError(f"randperm of {out.dtype} needs an n between 0 and {most}, but got {n}.")
    keys = out.new_empty(n, dtype=torch.int64).random_(generator=generator)
    return memory.resize(out, [n]).copy_(keys.argsort())


@decomposition("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """PyTorch's decomposition compares `p` with uniform values in the dtype of `x`, which may be too coarse."""
    kept = torch.empty_like(x, dtype=torch.bool)
    if train is False or p == 0:
        return x, kept.fill_(True)
    if not x.is_floating_point():
        raise RuntimeError(f"dropout needs floats, but got {x.dtype}.")
    kept.bernoulli_(1 - p)
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept

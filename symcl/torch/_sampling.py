"""Random operators written in terms of the draws in the table."""

from typing import Any

import torch
from torch import Tensor

from symcl.torch import _memory
from symcl.torch._composites import composite


@composite("random_.from")
def _integers(x: Tensor, low: int, high: int | None, *, generator: Any = None) -> Tensor:
    if high is None:
        exact = 2 / torch.finfo(x.dtype).eps if x.is_floating_point() else None
        high = int(exact or (1 if x.dtype == torch.bool else min(torch.iinfo(x.dtype).max, 2**63 - 2))) + 1
    if low >= high:
        raise RuntimeError(f"random_ needs from < to, but got {low} and {high}.")
    parts = x.new_empty((3, *x.shape), dtype=torch.float32).uniform_(0, 2**21, generator=generator).long()
    return x.copy_((parts[0] << 42 | parts[1] << 21 | parts[2]) % min(high - low, 2**63 - 1) + low)


composite("random_.to")(lambda x, high, **options: _integers(x, 0, high, **options))
composite("random_")(lambda x, **options: _integers(x, 0, None, **options))


@composite("exponential_")
def _exponential(x: Tensor, rate: float = 1.0, *, generator: Any = None) -> Tensor:
    return x.uniform_(generator=generator).log_().div_(-rate)


@composite("randperm.generator_out")
def _permutation(n: int, *, generator: Any, out: Tensor) -> Tensor:
    keys = _integers(out.new_empty(n, dtype=torch.int64), 0, None, generator=generator)
    return _memory.resize(out, [n]).copy_(keys.argsort())


@composite("multinomial")
def _multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Tensor:
    if not bool((weights.isfinite() & (weights >= 0)).all() & (weights.sum(-1) > 0).all()):
        raise RuntimeError("multinomial needs finite weights that are not negative and have a positive sum.")
    # The class whose exponential clock rings first is a sample.
    if replacement or count == 1:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    scores = weights / weights.new_empty(weights.shape).exponential_(generator=generator)
    return scores.argmax(-1) if replacement or count == 1 else scores.topk(count).indices

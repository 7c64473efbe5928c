"""Random draws."""

from typing import Any

import numpy as np

import symcl
import symcl.tensor as T
from symcl.tensor.shared_randomstreams import RandomStreams
from symcl.torch._layouts import Symbolic
from symcl.torch._table.rules import Call, rule, typed, widened


def _draw(call: Call, distribution: str, dtype: str) -> Symbolic:
    """A standard draw whose state is the call's key."""
    draw = getattr(RandomStreams(0), distribution)(size=call.shape, dtype=dtype)
    state = T.cast(call.key, "uint64") * T.constant(np.array([1, 0], "uint64"))
    return symcl.clone(draw, replace={draw.rng: state})


@rule("uniform_", draws=1)
def _uniform(call: Call, x: Symbolic, low: float, high: float, generator: None) -> Symbolic:
    return call.operand(_draw(call, "uniform", call.dtype)) * call.operand(high - low) + call.operand(low)


@rule("normal_", draws=1)
def _normal(call: Call, x: Symbolic, mean: float, deviation: float, generator: None) -> Symbolic:
    return _draw(call, "normal", widened(call.dtype)) * call.operand(deviation) + call.operand(mean)


@rule("bernoulli_.float bernoulli_.Tensor", draws=1)
def _bernoulli(call: Call, x: Symbolic, chance: Any, generator: None) -> Symbolic:
    return _draw(call, "uniform", "float32") < typed(chance, "float32")

"""Random draws. Those of float16 are made in float32."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import symcl.tensor as T
from symcl.graph.constants import as_size, constant
from symcl.tensor import _categories, _sampling
from symcl.torch._layouts import Symbolic
from symcl.torch._table.rules import Call, is_float, rule, widened


def _source(call: Call) -> tuple[_sampling.State, _sampling.Extents]:
    """The generator's state, whose key is the call's, and the sample's extents."""
    return (T.cast(call.key, "uint64"), constant(0, "uint64")), [as_size(n) for n in call.shape]


def _fill(names: str) -> Callable[[Callable[..., Symbolic]], Callable[..., Symbolic]]:
    """A row for an in-place draw from numbers. The meta kernels check few of those, so the CPU's checks them."""

    def check(x: torch.Tensor, *numbers: Any) -> None:
        method = getattr(torch.empty(1, dtype=x.dtype, device="cpu"), names.partition(".")[0])
        method(*numbers[:-1], generator=torch.Generator())

    return rule(names, draws=1, check=check)


def _normal(call: Call, mean: Any, deviation: Any) -> Symbolic:
    return _sampling.standard_normal(*_source(call), widened(call.dtype)) * call.operand(deviation) + call.operand(mean)


@_fill("uniform_")
def _uniform(call: Call, x: Symbolic, low: float, high: float, generator: None) -> Symbolic:
    return _sampling.uniform(*_source(call), constant(low, "float64"), constant(high, "float64"), call.dtype)


@_fill("normal_")
def _normal_of_numbers(call: Call, x: Symbolic, mean: float, deviation: float, generator: None) -> Symbolic:
    return _normal(call, mean, deviation)


@rule("normal.Tensor_Tensor normal.float_Tensor", draws=1)
def _normal_of_tensors(call: Call, mean: Any, deviation: Symbolic, generator: None) -> Symbolic:
    call.require(deviation >= 0, "normal expects all elements of std >= 0.0.", RuntimeError)
    return _normal(call, mean, deviation)


@_fill("log_normal_")
def _log_normal(call: Call, x: Symbolic, mean: float, deviation: float, generator: None) -> Symbolic:
    return T.exp(_normal(call, mean, deviation))


@_fill("exponential_")
def _exponential(call: Call, x: Symbolic, rate: float, generator: None) -> Symbolic:
    sample = _sampling.standard_exponential(*_source(call), widened(call.dtype)) * call.operand(1 / rate)
    # Rounding to float16 must not give 0, whose logarithm would spoil a Gumbel sample.
    return T.maximum(sample, call.operand(2.0**-24)) if call.dtype == "float16" and rate < np.inf else sample


@_fill("cauchy_")
def _cauchy(call: Call, x: Symbolic, median: float, scale: float, generator: None) -> Symbolic:
    return _sampling.standard_cauchy(*_source(call), widened(call.dtype)) * call.operand(scale) + call.operand(median)


@_fill("geometric_")
def _geometric(call: Call, x: Symbolic, chance: float, generator: None) -> Symbolic:
    return _sampling.geometric(*_source(call), chance, call.dtype)


@_fill("bernoulli_.float")
def _bernoulli_of_number(call: Call, x: Symbolic, chance: float, generator: None) -> Symbolic:
    return _sampling.bernoulli(*_source(call), constant(chance, "float64"))


def _floats(name: str, *tensors: torch.Tensor) -> None:
    if not all(x.is_floating_point() for x in tensors):
        raise RuntimeError(f"{name} needs floats, but got {' and '.join(str(x.dtype) for x in tensors)}.")


def _check_bernoulli(x: torch.Tensor, chance: torch.Tensor, generator: None) -> None:
    _floats("bernoulli", chance)
    chance.expand(x.shape)


@rule("bernoulli_.Tensor", draws=1, check=_check_bernoulli)
def _bernoulli_of_tensor(call: Call, x: Symbolic, chance: Symbolic, generator: None) -> Symbolic:
    call.require((chance >= 0) & (chance <= 1), "bernoulli needs chances between 0 and 1.", RuntimeError)
    return _sampling.bernoulli(*_source(call), chance)


@rule("poisson", draws=1, check=lambda mean, generator: _floats("poisson", mean))
def _poisson(call: Call, mean: Symbolic, generator: None) -> Symbolic:
    call.require(mean >= 0, "poisson needs rates that are not negative.", RuntimeError)
    # From here on, the deviation is below the rounding of a float32 and under a billionth of the rate.
    return T.switch(mean < 2.0**62, T.cast(_sampling.poisson(*_source(call), mean), call.dtype), mean)


def _held_exactly(number: int, dtype: str, direction: int) -> int:
    """The first integer from this one on, upwards or downwards, that a float dtype holds."""
    unit = 2 ** max(abs(number).bit_length() - np.finfo(dtype).nmant - 1, 0)
    return -direction * (-direction * number // unit * unit)


def _integers(call: Call, low: int, high: int | None) -> Symbolic:
    """Without `high`, they end where the dtype's integers do; from the least int64, they are all of int64."""
    if high is not None:
        last = high - 1
    elif is_float(call.dtype):
        last = 2**63 - 1 if low == -(2**63) else 2 ** (np.finfo(call.dtype).nmant + 1)
    else:
        last = 1 if call.dtype == "bool" else min(np.iinfo(call.dtype).max, 2**63 - 1)
    if is_float(call.dtype):  # so that rounding stays in the range
        low, last = _held_exactly(low, call.dtype, 1), _held_exactly(last, call.dtype, -1)
    return T.cast(_sampling.integers(*_source(call), constant(low, "int64"), constant(last, "int64")), "int64")


_fill("random_")(lambda call, x, generator: _integers(call, 0, None))
_fill("random_.to")(lambda call, x, high, generator: _integers(call, 0, high))
_fill("random_.from")(lambda call, x, low, high, generator: _integers(call, low, high))


def _check_multinomial(weights: torch.Tensor, count: int, replacement: bool, generator: None) -> None:
    _floats("multinomial", weights)
    if weights.ndim not in (1, 2) or not weights.shape[-1]:
        raise RuntimeError(f"multinomial needs a vector or matrix of weights, but got shape {list(weights.shape)}.")
    if count <= 0 or (count > weights.shape[-1] and not replacement):
        raise RuntimeError(
            f"multinomial cannot draw {count} of {weights.shape[-1]} categories with replacement={replacement}."
        )


@rule("multinomial", draws=1, check=_check_multinomial)
def _multinomial(call: Call, weights: Symbolic, count: int, replacement: bool, generator: None) -> Symbolic:
    message = "multinomial needs finite weights that are not negative and have a positive sum."
    call.require(_categories.are_valid(weights), message, RuntimeError)
    state, shape = _source(call)
    return _categories.choices(state, T.shape_padleft(weights, 2 - weights.ndim), as_size(count), replacement).reshape(
        shape
    )

"""Lowerings of random draws. Those of a narrow float are made in its compute dtype."""

from collections.abc import Callable

import numpy as np
import torch

import symcl.tensor as T
from symcl.graph.constants import as_size, constant
from symcl.graph.dtypes import DTYPES, is_float, is_narrow_float, widened_dtype
from symcl.tensor import TensorVariable
from symcl.tensor.shared_randomstreams import _categories, _sampling
from symcl.torch._aten.arguments import Scalar
from symcl.torch._lowerings.registry import LoweringContext, Operand, lowering
from symcl.torch._lowerings.symbols import Symbolic, operands_of


def _source(ctx: LoweringContext) -> tuple[_sampling.StreamState, _sampling.Extents]:
    """The generator's state, whose key is the call's, and the sample's extents."""
    assert ctx.key is not None
    return (T.cast(ctx.key, "uint64"), constant(0, "uint64")), list(map(as_size, operands_of(ctx.shape)))


def _fill(names: str) -> Callable[[Callable[..., TensorVariable]], Callable[..., TensorVariable]]:
    """Register an in-place draw from numbers. The meta kernels check few of those, so the CPU's checks them."""

    def validate(x: torch.Tensor, *numbers: Scalar | None) -> None:
        method = getattr(torch.empty(1, dtype=x.dtype, device="cpu"), names.partition(".")[0])
        method(*numbers[:-1], generator=torch.Generator())

    return lowering(names, draws=1, validate=validate)


def _normal(ctx: LoweringContext, mean: Operand, deviation: Operand) -> TensorVariable:
    return _sampling.standard_normal(*_source(ctx), widened_dtype(ctx.dtype)) * ctx.operand(deviation) + ctx.operand(
        mean
    )


@_fill("uniform_")
def _uniform(ctx: LoweringContext, x: TensorVariable, low: float, high: float, generator: None) -> TensorVariable:
    return _sampling.uniform(*_source(ctx), constant(low, "float64"), constant(high, "float64"), ctx.dtype)


@_fill("normal_")
def _normal_of_numbers(
    ctx: LoweringContext, x: TensorVariable, mean: float, deviation: float, generator: None
) -> TensorVariable:
    return _normal(ctx, mean, deviation)


@lowering("normal.Tensor_Tensor normal.float_Tensor", draws=1)
def _normal_of_tensors(
    ctx: LoweringContext, mean: Operand, deviation: TensorVariable, generator: None
) -> TensorVariable:
    ctx.require(deviation >= 0, "normal expects all elements of std >= 0.0.", RuntimeError)
    return _normal(ctx, mean, deviation)


@_fill("log_normal_")
def _log_normal(
    ctx: LoweringContext, x: TensorVariable, mean: float, deviation: float, generator: None
) -> TensorVariable:
    return T.exp(_normal(ctx, mean, deviation))


@_fill("exponential_")
def _exponential(ctx: LoweringContext, x: TensorVariable, rate: float, generator: None) -> TensorVariable:
    sample = _sampling.standard_exponential(*_source(ctx), widened_dtype(ctx.dtype)) * ctx.operand(1 / rate)
    if not is_narrow_float(ctx.dtype) or rate == np.inf:
        return sample
    # Rounding to a narrow float must not give 0, whose logarithm would spoil a Gumbel sample.
    return T.maximum(sample, ctx.operand(DTYPES[ctx.dtype].smallest_normal * DTYPES[ctx.dtype].eps))


@_fill("cauchy_")
def _cauchy(ctx: LoweringContext, x: TensorVariable, median: float, scale: float, generator: None) -> TensorVariable:
    return _sampling.standard_cauchy(*_source(ctx), widened_dtype(ctx.dtype)) * ctx.operand(scale) + ctx.operand(median)


@_fill("geometric_")
def _geometric(ctx: LoweringContext, x: TensorVariable, chance: float, generator: None) -> TensorVariable:
    return _sampling.geometric(*_source(ctx), float(chance), ctx.dtype)


@_fill("bernoulli_.float")
def _bernoulli_of_number(ctx: LoweringContext, x: TensorVariable, chance: float, generator: None) -> TensorVariable:
    """A symbolic chance gives the very draws that a constant one does. The host works out its threshold."""
    if not isinstance(chance, Symbolic):
        return _sampling.bernoulli(*_source(ctx), constant(chance, "float64"))
    bits = _sampling.random_bits(*_source(ctx))
    if 2.0**-7 <= chance <= 1 - 2.0**-7:
        return _sampling.bit_field(bits, 33, 31) < chance.apply(round, chance * 2.0**31).variable("int32")
    return _sampling.bit_field(bits, 2, 62) < (chance * 2.0**62).variable("int64")


def _floats(name: str, *tensors: torch.Tensor) -> None:
    if not all(x.is_floating_point() for x in tensors):
        raise RuntimeError(f"{name} needs floats, but got {' and '.join(str(x.dtype) for x in tensors)}.")


def _validate_bernoulli(x: torch.Tensor, chance: torch.Tensor, generator: None) -> None:
    _floats("bernoulli", chance)
    chance.expand(x.shape)


@lowering("bernoulli_.Tensor", draws=1, validate=_validate_bernoulli)
def _bernoulli_of_tensor(
    ctx: LoweringContext, x: TensorVariable, chance: TensorVariable, generator: None
) -> TensorVariable:
    ctx.require((chance >= 0) & (chance <= 1), "bernoulli needs chances between 0 and 1.", RuntimeError)
    return _sampling.bernoulli(*_source(ctx), chance)


@lowering("poisson", draws=1, validate=lambda mean, generator: _floats("poisson", mean))
def _poisson(ctx: LoweringContext, mean: TensorVariable, generator: None) -> TensorVariable:
    ctx.require(mean >= 0, "poisson needs rates that are not negative.", RuntimeError)
    # From here on, the deviation is below the rounding of a float32 and under a billionth of the rate.
    return T.switch(mean < 2.0**62, T.cast(_sampling.poisson(*_source(ctx), mean), ctx.dtype), mean)


def _held_exactly(number: int, dtype: str, direction: int) -> int:
    """The first integer from this one on, upwards or downwards, that a float dtype holds."""
    unit = 2 ** max(abs(number).bit_length() - DTYPES[dtype].fraction_bits - 1, 0)
    return -direction * (-direction * number // unit * unit)


def _integers(ctx: LoweringContext, low: int, high: int | None) -> TensorVariable:
    """Without `high`, they end where the dtype's integers do; from the least int64, they are all of int64."""
    if high is not None:
        last = high - 1
    elif is_float(ctx.dtype) and low == -(2**63):
        last = 2**63 - 1
    else:
        last = min(DTYPES[ctx.dtype].integer_range[1], 2**63 - 1)
    if is_float(ctx.dtype):  # so that rounding stays in the range
        low, last = _held_exactly(low, ctx.dtype, 1), _held_exactly(last, ctx.dtype, -1)
    return T.cast(_sampling.integers(*_source(ctx), constant(low, "int64"), constant(last, "int64")), "int64")


_fill("random_")(lambda ctx, x, generator: _integers(ctx, 0, None))
_fill("random_.to")(lambda ctx, x, high, generator: _integers(ctx, 0, high))
_fill("random_.from")(lambda ctx, x, low, high, generator: _integers(ctx, low, high))


def _validate_multinomial(weights: torch.Tensor, count: int, replacement: bool, generator: None) -> None:
    _floats("multinomial", weights)
    if weights.ndim not in (1, 2) or not weights.shape[-1]:
        raise RuntimeError(f"multinomial needs a vector or matrix of weights, but got shape {list(weights.shape)}.")
    if count <= 0 or (count > weights.shape[-1] and not replacement):
        raise RuntimeError(
            f"multinomial cannot draw {count} of {weights.shape[-1]} categories with replacement={replacement}."
        )


@lowering("multinomial", draws=1, validate=_validate_multinomial)
def _multinomial(
    ctx: LoweringContext, weights: TensorVariable, count: int, replacement: bool, generator: None
) -> TensorVariable:
    message = "multinomial needs finite weights that are not negative and have a positive sum."
    ctx.require(_categories.are_valid(weights), message, RuntimeError)
    state, shape = _source(ctx)
    return _categories.choices(state, T.shape_padleft(weights, 2 - weights.ndim), as_size(count), replacement).reshape(
        shape
    )

"""Samplers, which turn a generator's state into samples. They are elementwise wherever possible, so that draws fuse.

Both front ends draw through these functions, and check the parameters first. Constant parameters may be float64
on any device, because their arithmetic is done here.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from symcl.graph.constants import constant
from symcl.graph.core import Constant, Variable
from symcl.graph.dtypes import DTYPES, is_float, is_narrow_float, widened_dtype
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.views import Iota, element_count, reshape
from symcl.tensor.static_values import known_value

StreamState: TypeAlias = Variable | tuple[Variable, Variable]  # the key and the number of calls so far, as uint64
Extents: TypeAlias = Sequence[Variable]


def constant_folded(x: Variable) -> Variable:
    """`x` as a constant, if its value is known."""
    value = known_value(x)
    return x if value is None else constant(value)


def in_dtype(x: Variable, dtype: str) -> Variable:
    """A cast that converts constants at once, so that a float64 one asks nothing of the device."""
    return constant(x.data.astype(dtype)) if isinstance(x, Constant) else cast(x, dtype)


def sampling_dtype(dtype: str) -> str:
    """The float dtype in which a sample or a parameter of this dtype is computed. Integers ask for no float64."""
    return widened_dtype(dtype) if is_float(dtype) else "float32"


def for_sampling(x: Variable) -> Variable:
    """`x` in its `sampling_dtype`."""
    return cast(x, sampling_dtype(x.dtype))


# Bits and integers


def positions(shape: Extents) -> Variable:
    """Each element's number, in row-major order."""
    return reshape(Iota()(element_count(shape)), shape)


def random_bits(state: StreamState, shape: Extents, half: str = "low") -> Variable:
    """64 bits for each position. The "high" half is independent of the "low" one."""
    return elementwise(f"philox_{half}", positions(shape), state[1], state[0])


def bit_field(bits: Variable, start: int, count: int) -> Variable:
    """`count` of the bits, as a signed integer that is not negative."""
    field = elementwise("right_shift", bits, constant(start, "uint64")) & constant(2**count - 1, "uint64")
    return cast(field, "int32" if count < 32 else "int64")


def uniform_below(state: StreamState, shape: Extents, span: Variable) -> Variable:
    """Equally likely uint64 values below the span. A span of 0 stands for 2 ** 64."""
    return elementwise("scale_bits", random_bits(state, shape), random_bits(state, shape, "high"), span)


def integers(state: StreamState, shape: Extents, low: Variable, high: Variable) -> Variable:
    """Integers from `low` to `high`, both included, as uint64 that wrap to the right value in any dtype."""
    low, high = in_dtype(low, "uint64"), in_dtype(high, "uint64")
    return low + uniform_below(state, shape, high - low + constant(1, "uint64"))


# Floats


def _fraction(bits: Variable, start: int, count: int, dtype: str) -> Variable:
    return (cast(bit_field(bits, start, count), dtype) + constant(0.5, dtype)) * constant(2.0**-count, dtype)


def _fine_fraction(bits: Variable, start: int, dtype: str) -> Variable:
    """A fraction above 0 from 62 bits. Small ones keep their precision, and so reach the tails; large ones round."""
    coarse = cast(bit_field(bits, start + 31, 31), dtype)  # in two parts, because few CPUs convert 64 bits quickly
    return (coarse + _fraction(bits, start, 31, dtype)) * constant(2.0**-31, dtype)


def _tail(bits: Variable, dtype: str) -> tuple[Variable, Variable]:
    """A uniform value as its distance from the nearer of 0 and 1, and whether that is 1."""
    return _fine_fraction(bits, 1, dtype) * constant(0.5, dtype), bit_field(bits, 63, 1) > 0


def unit_uniform(state: StreamState, shape: Extents, dtype: str) -> Variable:
    """Uniform float32 or float64 values that are never 0 or 1. Both use the leading bits."""
    count = DTYPES[dtype].fraction_bits
    return _fraction(random_bits(state, shape), 64 - count, count, dtype)


def _rounded_down(x: Variable, dtype: str) -> Variable:
    """`x` in a narrower float dtype, rounded towards minus infinity."""
    nearest, row = cast(cast(x, dtype), x.dtype), DTYPES[dtype]
    # Between 0.6 and 1.2 ulps, so the difference rounds to the next value down.
    smallest_subnormal = row.smallest_normal * row.eps
    gap = elementwise("maximum", abs(nearest) * constant(0.6 * row.eps, x.dtype), constant(smallest_subnormal, x.dtype))
    return cast(elementwise("switch", nearest > x, nearest - gap, nearest), dtype)


def _lower_bound(low: Variable, high: Variable, dtype: str) -> Variable:
    """`low` in the dtype of `high`. A constant is rounded up, where that leaves the range a value."""
    nearest = in_dtype(low, dtype)
    if not (isinstance(low, Constant) and isinstance(nearest, Constant) and isinstance(high, Constant)):
        return nearest
    above = np.nextafter(nearest.data, high.data)
    return constant(np.where((nearest.data < low.data) & (above < high.data), above, nearest.data))


def uniform(state: StreamState, shape: Extents, low: Variable, high: Variable, dtype: str) -> Variable:
    """Floats from `low` up to but not including `high`."""
    wide, high = widened_dtype(dtype), in_dtype(high, dtype)
    low, high = in_dtype(_lower_bound(low, high, dtype), wide), in_dtype(high, wide)
    scale = constant_folded(
        elementwise("switch", elementwise("isinf", high - low), constant(2, wide), constant(1, wide))
    )
    x = (
        unit_uniform(state, shape, wide) * constant_folded(high / scale - low / scale) + constant_folded(low / scale)
    ) * scale
    # Rounding gives each end half the share of the floats between, so `low` takes both.
    x = elementwise("switch", elementwise("eq", x, high), low, x)
    return _rounded_down(x, dtype) if is_narrow_float(dtype) else x


def standard_normal(state: StreamState, shape: Extents, dtype: str) -> Variable:
    """Normal float32 or float64 values, by the Box-Muller transform."""
    count = 52 if dtype == "float64" else 31
    radius = _fine_fraction(random_bits(state, shape), 2, dtype)
    angle = _fraction(random_bits(state, shape, "high"), 64 - count, count, dtype) * constant(2 * math.pi, dtype)
    return elementwise("sqrt", elementwise("log", radius) * -2) * elementwise("cos", angle)


def truncated_normal(state: StreamState, shape: Extents, dtype: str) -> Variable:
    """Standard normal float32 or float64 values between -2 and 2."""
    centred = (unit_uniform(state, shape, dtype) * 2 - 1) * constant(math.erf(math.sqrt(2)), dtype)
    return (elementwise("erfinv", centred) * constant(math.sqrt(2), dtype)).clip(-2, 2)


def standard_exponential(state: StreamState, shape: Extents, dtype: str) -> Variable:
    """Exponential float32 or float64 values above 0, as fine near 0 as in the tail."""
    tail, is_upper = _tail(random_bits(state, shape), dtype)
    return -elementwise("switch", is_upper, elementwise("log1p", -tail), elementwise("log", tail))


def standard_cauchy(state: StreamState, shape: Extents, dtype: str) -> Variable:
    """Cauchy float32 or float64 values."""
    tail, is_upper = _tail(random_bits(state, shape), dtype)
    size = elementwise("inv", elementwise("tan", tail * constant(math.pi, dtype)))
    return elementwise("switch", is_upper, size, -size)


# Counts


def bernoulli(state: StreamState, shape: Extents, p: Variable) -> Variable:
    """Bool values that are true with the chance `p`, however near that is to 0 or 1."""
    bits, p = random_bits(state, shape), constant_folded(for_sampling(p))
    if isinstance(p, Constant) and (np.abs(p.data - 0.5) <= 0.5 - 2.0**-7).all():
        # Dropout's chances need only one word, which spares the generator some multiplications.
        return bit_field(bits, 33, 31) < constant(np.rint(p.data * 2.0**31), "int32")
    p = elementwise("switch", p > 0, elementwise("minimum", p, 1), 0)  # so that the cast is defined
    return bit_field(bits, 2, 62) < constant_folded(cast(p * constant(2.0**62, p.dtype), "int64"))


def geometric(state: StreamState, shape: Extents, p: float, dtype: str) -> Variable:
    """The number of trials up to the first success. An integer dtype that is too narrow gives its largest value."""
    wide, rate = sampling_dtype(dtype), -math.log1p(-p)
    # A float has too few digits to tell long waits apart. Their last bits are as good as uniform, so they are drawn.
    spare = 0 if is_float(dtype) else min(max(-math.frexp(rate)[1] - 12, 0), 62)
    blocks = standard_exponential(state, shape, wide) * constant(1 / (rate * 2**spare), wide)
    if is_float(dtype):
        return elementwise("floor", blocks) + 1
    blocks = cast(elementwise("minimum", blocks, constant(2.0 ** (63 - spare), wide)), "uint64")
    last_bits = random_bits(state, shape, "high") & constant(2**spare - 1, "uint64")
    trials = blocks * constant(2**spare, "uint64") + last_bits + constant(1, "uint64")
    return elementwise("minimum", trials, constant(min(DTYPES[dtype].max, 2**63 - 1), "uint64"))


def _fixed_point(x: Variable) -> tuple[Variable, Variable]:
    """The whole part and 64 bits of fraction of a number between 0 and 2 ** 64."""
    if not is_float(x.dtype):
        return in_dtype(x, "uint64"), constant(0, "uint64")
    x = for_sampling(x)
    whole = elementwise("floor", x)
    return constant_folded(cast(whole, "uint64")), constant_folded(
        cast((x - whole) * constant(2.0**64, x.dtype), "uint64")
    )


def poisson(state: StreamState, shape: Extents, mean: Variable) -> Variable:
    """Poisson int64 counts."""
    return elementwise("poisson_count", random_bits(state, shape), *_fixed_point(mean))


def rare_successes(bits: Variable, n: Variable, p: Variable) -> Variable:
    """Binomial int64 counts from random bits, for a float32 or float64 chance of at most one half."""
    return elementwise("binomial_count", bits, n, *_fixed_point(p * constant(2.0**64, p.dtype)))


def binomial(state: StreamState, shape: Extents, n: Variable, p: Variable) -> Variable:
    """Binomial int64 counts."""
    n, p = in_dtype(n, "int64"), for_sampling(p)
    count = rare_successes(random_bits(state, shape), n, elementwise("minimum", p, 1 - p))
    return elementwise("switch", constant_folded(p > 0.5), n - count, count)

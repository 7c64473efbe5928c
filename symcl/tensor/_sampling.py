"""From a generator's state to samples, elementwise in the position wherever possible, so that draws fuse."""

import math
from collections.abc import Sequence

from symcl.graph import random  # noqa: F401 (it adds its rows to the scalar table)
from symcl.graph.constants import constant
from symcl.graph.core import Variable
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.reductions import Reduce
from symcl.graph.ops.running import Cumulative
from symcl.graph.ops.slicing import shift
from symcl.graph.ops.sorting import ArgSort
from symcl.graph.ops.views import Iota, element_count, pad_right, reshape, restore_axes

_FRACTION_BITS = {"float16": 10, "float32": 23, "float64": 52}
_EXACT_VARIANCE = 4096  # beyond it, a corrected normal is within 1e-5 of a count's distribution function


def random_bits(state: Variable, shape: Sequence[Variable], half: str = "low") -> Variable:
    """64 bits for each position. `state` holds the key and the number of calls so far."""
    positions = reshape(Iota()(element_count(shape)), shape)
    return elementwise(f"philox_{half}", positions, state[1], state[0])


def _bit_field(bits: Variable, start: int, count: int) -> Variable:
    field = elementwise("right_shift", bits, constant(start, "uint64")) & constant(2**count - 1, "uint64")
    return cast(field, "int32" if count < 32 else "int64")


def _fraction(bits: Variable, start: int, count: int, dtype: str) -> Variable:
    return (cast(_bit_field(bits, start, count), dtype) + constant(0.5, dtype)) * constant(2.0**-count, dtype)


def unit_uniform(state: Variable, shape: Sequence[Variable], dtype: str) -> Variable:
    """Uniform floats that are never 0 or 1. All dtypes use the leading bits, so they agree up to rounding."""
    count = _FRACTION_BITS[dtype]
    return _fraction(random_bits(state, shape), 64 - count, count, dtype)


def standard_normal(state: Variable, shape: Sequence[Variable], dtype: str) -> Variable:
    """Normal float32 or float64 values, by the Box-Muller transform."""
    count = 52 if dtype == "float64" else 31  # small fractions keep all 31 bits, which lengthens the tails
    radius = _fraction(random_bits(state, shape), 64 - count, count, dtype)
    turn = _fraction(random_bits(state, shape, "high"), 64 - count, count, dtype)
    angle = turn * constant(2 * math.pi, dtype)
    return elementwise("sqrt", elementwise("log", radius) * -2) * elementwise("cos", angle)


def normal_quantile(centred: Variable) -> Variable:
    """The standard normal quantile of `(centred + 1) / 2`."""
    return elementwise("erfinv", centred) * constant(math.sqrt(2), centred.dtype)


def counts(state: Variable, shape: Sequence[Variable], mean: Variable, p: Variable) -> Variable:
    """Binomial int64 counts with this mean and a chance `p` of at most one half. Where `p` is 0 they are Poisson."""
    u, variance = unit_uniform(state, shape, "float32"), cast(mean * (1 - p), "float32")
    p, narrow = cast(p, "float32"), variance <= _EXACT_VARIANCE
    a = elementwise("switch", narrow & (mean > 0), cast(mean, "float32") / (1 - p), 0)
    exact = elementwise("count_quantile", u, a, elementwise("switch", a > 0, p / (1 - p), 0))
    # The Cornish-Fisher expansion. The mean's whole part is added as an integer, so large counts can still be odd.
    z, whole = normal_quantile(u * 2 - 1), elementwise("floor", mean)
    offset = cast(mean - whole, "float32") + z * elementwise("sqrt", variance) + (1 - 2 * p) * (z * z - 1) / 6
    wide = cast(whole, "int64") + cast(elementwise("round_half_to_even", offset), "int64")
    return elementwise("switch", narrow, cast(exact, "int64"), wide)


def category_counts(
    state: Variable, shape: Sequence[Variable], trials: Variable, most: Variable, weights: Variable, dtype: str
) -> Variable:
    """How often each category along the last axis of `weights` comes up in `trials` draws, which is at most `most`."""
    upper = Cumulative(weights.ndim - 1, "sum")(weights)
    lower, total = shift(upper, upper.ndim - 1, 0), upper[..., -1]
    points = pad_right(
        unit_uniform(state, [*shape, most], weights.dtype) * pad_right(total, upper.ndim), len(shape) + 2
    )
    lower, upper = (restore_axes(bound, [bound.ndim - 1]) for bound in (lower, upper))
    hits = (lower <= points) & (points < upper)
    if trials.ndim:
        hits = hits & pad_right(Iota()(most) < pad_right(trials, trials.ndim + 1), trials.ndim + 2)
    return Reduce((len(shape),), "sum", dtype, "int32")(hits)


def weighted_order(state: Variable, shape: Sequence[Variable], weights: Variable) -> Variable:
    """The order of drawing without replacement along the last axis: that in which exponential clocks ring."""
    return ArgSort(len(shape) - 1)(-elementwise("log", unit_uniform(state, shape, weights.dtype)) / weights)

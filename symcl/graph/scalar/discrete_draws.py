"""Rows of the scalar table that draw Poisson and binomial counts, exactly and in constant expected time.

Both distributions are log-concave, so once they have halved over a width, they at least halve over each further one.
A candidate comes from such a staircase around the mode and is accepted or rejected; about half are accepted. Counts
and means are 64-bit integers, and only distances from the mean are floats, so float32 serves at every size.
The probabilities take the saddle-point form of Loader (2000), in which nothing cancels.
"""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from symcl.graph.scalar.c_source import CExpression, Helper
from symcl.graph.scalar.function import ScalarFunction
from symcl.graph.scalar.philox import PHILOX_HIGH, PHILOX_LOW, Words, mul_hi, philox
from symcl.graph.scalar.type_rules import Signature

_Floats: TypeAlias = NDArray[np.floating]
_Counts: TypeAlias = NDArray[np.int64]

_ATTEMPTS = 256  # all of them fail with a chance below 1e-25


def stair_width(variance: _Floats) -> Words:
    """A distance from the mode over which the probability at least halves."""
    return (np.sqrt(variance) * np.float32(1.2) + np.float32(1.8)).astype("uint64")


def _surprisal(count: Words, mean: _Floats, excess: _Floats) -> _Floats:
    """Minus the logarithm of the count's Poisson probability, up to a term in the mean. `excess` is count - mean."""
    k, mean, excess = (x.astype("float64") for x in (count, mean, excess))
    scale, r, v = np.maximum(mean, 1), 1 / (k * k), excess / (k + mean)
    stirling = (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r / 1680))) / k
    stirling = np.where(k == 1, 0.08106147, np.where(k == 2, 0.04134070, stirling))
    series = excess * v + 2 * k * v**3 * np.polyval([1 / 13, 1 / 11, 1 / 9, 1 / 7, 1 / 5, 1 / 3], v * v)
    deviance = np.where(np.abs(v) < 0.25, series, k * np.log(k / mean) - excess)
    return np.where(k == 0, mean - np.log(2 * math.pi * scale) / 2, stirling + deviance + np.log(k / scale) / 2)


def _count(key: Words, whole: Words, fraction: Words, n: Words, chance: Words) -> _Counts:
    """`count_of` below, for arrays."""
    arrays = np.broadcast_arrays(key, whole, fraction, n, chance)
    key, whole, fraction, n, chance = (x.ravel() for x in arrays)
    part, p = (x.astype("float32") * np.float32(2.0**-64) for x in (fraction, chance))
    mean, failures = whole.astype("float32") + part, (n - whole).astype("float32") - part
    mode, width = whole + (fraction > ~chance), stair_width(mean * (1 - p))

    def surprisal(k: Words, at: NDArray[np.intp] | slice) -> _Floats:
        excess = (k - whole[at]).view("int64").astype("float32") - part[at]
        return _surprisal(k, mean[at], excess) + np.where(n[at] > 0, _surprisal(n[at] - k, failures[at], -excess), 0)

    result, at = mode.copy(), np.flatnonzero(mean > 0)
    least = surprisal(mode, slice(None))
    for attempt in range(_ATTEMPTS):
        if not at.size:
            break
        height, bits = philox(np.array(attempt, "uint64"), np.zeros((), "uint64"), key[at])
        stair = (31 - np.frexp((bits >> 32) & 0x7FFFFFFF)[1]).astype("uint64")
        place = (bits & 0xFFFFFFFF) * width[at]
        distance, is_left = stair * width[at] + (place >> 32), (bits >> 63 == 1) & (mode[at] > 0)
        k = np.where(is_left, mode[at] - 1 - distance, mode[at] + distance)
        accepted = np.where(is_left, distance < mode[at], (n[at] == 0) | (k <= n[at]))
        accepted &= place & 0xFFFFFFFF >= 2**32 % width[at]
        accepted &= (height + 0.5) * 0.5 ** (64 + stair) < np.exp(least[at] - surprisal(k, at))
        result[at[accepted]], at = k[accepted], at[~accepted]
    return result.view("int64").reshape(arrays[0].shape)


def _poisson(key: Words, whole: Words, fraction: Words) -> _Counts:
    return _count(key, whole, fraction, np.zeros((), "uint64"), np.zeros((), "uint64"))


def _binomial(key: Words, n: Words, high: Words, low: Words) -> _Counts:
    rest = mul_hi(n, low)
    return _count(key, mul_hi(n, high) + (n * high > ~rest), n * high + rest, n, high)


# fmt: off
_COUNT_SURPRISAL = Helper("""
float count_surprisal(float k, float mean, float excess) {
    const float scale = fmax(mean, 1.0f);
    if (k == 0) return mean - 0.5f * log(6.2831853f * scale);
    const float r = 1 / (k * k), v = excess / (k + mean), s = v * v;
    const float stirling = k == 1 ? 0.08106147f : k == 2 ? 0.04134070f
        : (1.0f / 12 - r * (1.0f / 360 - r * (1.0f / 1260 - r * (1.0f / 1680)))) / k;
    const float odd = 1.0f / 3 + s * (0.2f + s * (1.0f / 7 + s * (1.0f / 9 + s * (1.0f / 11 + s * (1.0f / 13)))));
    const float deviance = fabs(v) < 0.25f ? excess * v + 2 * k * v * s * odd : k * log(k / mean) - excess;
    return stirling + deviance + 0.5f * log(k / scale);
}""")

# With `n` trials the count is binomial: the product of two Poisson probabilities, for the successes and the failures.
# An `n` of 0 means Poisson.
_COUNT_SURPRISALS = Helper("""
float count_surprisals(ulong k, ulong whole, float part, ulong n) {
    const float excess = (float)(long)(k - whole) - part, own = count_surprisal(k, (float)whole + part, excess);
    return n ? own + count_surprisal(n - k, (float)(n - whole) - part, -excess) : own;
}""", calls=(_COUNT_SURPRISAL,))

# It takes the mean in fixed point. Dropping the places below `2 ** 32 % width` leaves each count of a stair equally
# many (Lemire, 2019).
_COUNT_OF = Helper("""
long count_of(ulong key, ulong whole, ulong fraction, ulong n, ulong chance) {
    if (!(whole | fraction)) return 0;
    const float part = (float)fraction * 0x1p-64f, variance = ((float)whole + part) * (1 - (float)chance * 0x1p-64f);
    const ulong mode = whole + (fraction > ~chance);
    const uint width = max(convert_uint_sat(sqrt(variance) * 1.2f + 1.8f), 1u), spare = (0u - width) % width;
    const float least = count_surprisals(mode, whole, part, n);
    for (ulong attempt = 0; attempt < $ATTEMPTS; attempt++) {
        const ulong height = philox_low_ulong(attempt, 0, key), bits = philox_high_ulong(attempt, 0, key);
        const int stair = clz((uint)(bits >> 32) & 0x7FFFFFFFu) - 1, is_left = bits >> 63 && mode;
        const ulong place = (bits & 0xFFFFFFFFUL) * width, distance = (ulong)stair * width + (place >> 32);
        const ulong k = is_left ? mode - 1 - distance : mode + distance;
        if ((uint)place < spare || (is_left ? distance >= mode : n && k > n)) continue;
        const float level = ((float)height + 0.5f) * 0x1p-64f / (float)(1u << stair);
        if (level < exp(least - count_surprisals(k, whole, part, n))) return k;
    }
    return mode;
}""", calls=(PHILOX_LOW, PHILOX_HIGH, _COUNT_SURPRISALS)).instantiated(T="ulong", ATTEMPTS=str(_ATTEMPTS))

_BINOMIAL_COUNT = Helper("""
long binomial_count(ulong key, ulong n, ulong high, ulong low) {
    const ulong rest = mul_hi(n, low);
    return count_of(key, mul_hi(n, high) + (n * high > ~rest), n * high + rest, n, high);
}""", calls=(_COUNT_OF,))
# fmt: on


def _count_quantile(u: _Floats, a: _Floats, b: _Floats) -> _Floats:
    u, a, b = np.broadcast_arrays(u, a, b)
    mode = np.floor((a + b) / (1 + b))
    first, least = mode, np.ones_like(a)
    while (moving := (first > 0) & (least > 1e-9)).any():
        least, first = np.where(moving, least * first / (a - b * (first - 1)), least), first - moving
    goal = np.full_like(a, np.inf)
    for _ in range(2):
        k, weight, total = first, least, least
        while (moving := (total < goal) & ((k < mode) | (weight > 1e-9))).any():
            weight = np.where(moving, weight * (a - b * k) / (k + 1), weight)
            k, total = k + moving, np.where(moving, total + weight, total)
        goal = u * total
    return k


# The quantile `u` of the counts with P(k + 1) / P(k) = (a - b k) / (k + 1): Poisson if b is 0, else binomial.
# It walks down from the mode to where weights are negligible, then up twice: to sum them all, and to reach the
# share `u` of that sum. That takes about 30 terms per standard deviation, and the mode must be below 2 ** 24.
_COUNT_QUANTILE = Helper("""
$T count_quantile_$T($T u, $T a, $T b) {
    const $T mode = floor((a + b) / (1 + b));
    $T first = mode, least = 1, goal = INFINITY, k = 0;
    for (; first > 0 && least > 1e-9f; first -= 1) least = least * first / (a - b * (first - 1));
    for (int pass = 0; pass < 2; pass++) {
        $T weight = least, total = least;
        for (k = first; total < goal && (k < mode || weight > 1e-9f); k += 1) {
            weight = weight * (a - b * k) / (k + 1);
            total += weight;
        }
        goal = u * total;
    }
    return k;
}""")


def _signature(*dtypes: str) -> Signature:
    return ("uint64",) * len(dtypes), "int64"


# fmt: off
ROWS = (
    # The operands are 64 random bits, and the whole part and the fraction of the mean.
    ScalarFunction("poisson_count", 3, _signature, _poisson,
                   CExpression("count_of({0}, {1}, {2}, 0, 0)", (_COUNT_OF,)), costly=True),
    # The operands are 64 random bits, the number of trials, and the halves of a chance of at most 1/2 in 128 bits.
    ScalarFunction("binomial_count", 4, _signature, _binomial,
                   CExpression("binomial_count({0}, {1}, {2}, {3})", (_BINOMIAL_COUNT,)), costly=True),
    # Pickles of format 1 draw their counts with this row.
    ScalarFunction("count_quantile", 3, lambda *_: (("float32",) * 3, "float32"), _count_quantile,
                   CExpression("count_quantile_{T}({0}, {1}, {2})", (_COUNT_QUANTILE,)), costly=True),
)
# fmt: on

"""Rows of the scalar table for random numbers: the Philox4x32-10 generator, and the quantiles of counts.

Philox (Salmon, Moraes, Dror and Shaw, 2011) hashes a 128-bit counter under a 64-bit key. Its rows take the counter's
low and high halves and the key as uint64, and give one half of the result. Stored states rely on these bits.
"""

from typing import Any

import numpy as np

from symcl.graph.scalars import FUNCTIONS, ScalarFunction


def philox(low: Any, high: Any, key: Any) -> tuple[Any, Any]:
    """The low and high halves of the hash, for Python integers or uint64 arrays."""
    word = 0xFFFFFFFF
    c0, c1, c2, c3, k0, k1 = low & word, low >> 32, high & word, high >> 32, key & word, key >> 32
    for _ in range(10):
        p, q = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (q >> 32) ^ c1 ^ k0, q & word, (p >> 32) ^ c3 ^ k1, p & word
        k0, k1 = (k0 + 0x9E3779B9) & word, (k1 + 0xBB67AE85) & word
    return c0 | c1 << 32, c2 | c3 << 32


# Each word sits in a ulong, so that one text serves scalars and vectors. Compilers see the masks and narrow it.
_PHILOX = """
$T NAME_$T($T low, $T high, $T key) {
    const ulong word = 0xFFFFFFFFUL;
    $T c0 = low & word, c1 = low >> 32, c2 = high & word, c3 = high >> 32, k0 = key & word, k1 = key >> 32;
    #pragma unroll
    for (int i = 0; i < 10; i++) {
        const $T p = c0 * 0xD2511F53UL, q = c2 * 0xCD9E8D57UL;
        c0 = (q >> 32) ^ c1 ^ k0, c1 = q & word, c2 = (p >> 32) ^ c3 ^ k1, c3 = p & word;
        k0 = (k0 + 0x9E3779B9UL) & word, k1 = (k1 + 0xBB67AE85UL) & word;
    }
    return RESULT;
}"""


def _philox_row(name: str, half: int, result: str) -> None:
    call = name + "_{T}({0}, {1}, {2})"
    FUNCTIONS[name] = ScalarFunction(
        name,
        3,
        lambda *_: (("uint64",) * 3, "uint64"),
        lambda *operands: philox(*operands)[half],
        call,
        vector=call,
        support=_PHILOX.replace("NAME", name).replace("RESULT", result),
        costly=True,
    )


_philox_row("philox_low", 0, "c0 | c1 << 32")
_philox_row("philox_high", 1, "c2 | c3 << 32")


def _count_quantile(u: Any, a: Any, b: Any) -> Any:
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
# share `u` of that sum. That takes about 30 steps per standard deviation, and the mode must be below 2 ** 24.
FUNCTIONS["count_quantile"] = ScalarFunction(
    "count_quantile",
    3,
    lambda *_: (("float32",) * 3, "float32"),
    _count_quantile,
    "count_quantile_{T}({0}, {1}, {2})",
    support="""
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
}""",
    costly=True,
)

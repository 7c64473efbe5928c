"""Rows of the scalar table for random numbers: the Philox4x32-10 generator, and integers in a range.

Philox (Salmon, Moraes, Dror and Shaw, 2011) hashes a 128-bit counter under a 64-bit key. Its rows take the counter's
low and high halves and the key as uint64, and give one half of the result. Stored states rely on these bits.
"""

from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from symcl.graph.scalar.c_source import CExpression, Helper
from symcl.graph.scalar.function import ScalarFunction
from symcl.graph.scalar.type_rules import Signature

Words: TypeAlias = NDArray[np.integer]  # uint64, but NumPy's stubs make that signed beside a Python integer
_Word = TypeVar("_Word", int, Words)


def philox(low: _Word, high: _Word, key: _Word) -> tuple[_Word, _Word]:
    """The low and high halves of the hash, for Python integers or uint64 arrays."""
    word = 0xFFFFFFFF
    c0, c1, c2, c3, k0, k1 = low & word, low >> 32, high & word, high >> 32, key & word, key >> 32
    for _ in range(10):
        p, q = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (q >> 32) ^ c1 ^ k0, q & word, (p >> 32) ^ c3 ^ k1, p & word
        k0, k1 = (k0 + 0x9E3779B9) & word, (k1 + 0xBB67AE85) & word
    return c0 | c1 << 32, c2 | c3 << 32


# Each word sits in a ulong, so that one text serves scalars and vectors. Compilers see the masks and narrow it.
_PHILOX = Helper("""
$T $NAME_$T($T low, $T high, $T key) {
    const ulong word = 0xFFFFFFFFUL;
    $T c0 = low & word, c1 = low >> 32, c2 = high & word, c3 = high >> 32, k0 = key & word, k1 = key >> 32;
    #pragma unroll
    for (int i = 0; i < 10; i++) {
        const $T p = c0 * 0xD2511F53UL, q = c2 * 0xCD9E8D57UL;
        c0 = (q >> 32) ^ c1 ^ k0, c1 = q & word, c2 = (p >> 32) ^ c3 ^ k1, c3 = p & word;
        k0 = (k0 + 0x9E3779B9UL) & word, k1 = (k1 + 0xBB67AE85UL) & word;
    }
    return $RESULT;
}""")
PHILOX_LOW = _PHILOX.instantiated(NAME="philox_low", RESULT="c0 | c1 << 32")
PHILOX_HIGH = _PHILOX.instantiated(NAME="philox_high", RESULT="c2 | c3 << 32")


def _signature(*dtypes: str) -> Signature:
    return ("uint64",) * 3, "uint64"


def _philox_row(name: str, half: int, helper: Helper) -> ScalarFunction:
    call = CExpression(name + "_{T}({0}, {1}, {2})", (helper,))
    return ScalarFunction(
        name, 3, _signature, lambda *operands: philox(*operands)[half], call, vector=call, costly=True
    )


def mul_hi(a: Words, b: Words) -> Words:
    """The high half of the 128-bit product, as OpenCL's function of this name gives it."""
    word = 0xFFFFFFFF
    a0, a1, b0, b1 = a & word, a >> 32, b & word, b >> 32
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + ((a0 * b1 + (middle & word)) >> 32)


def _scale_bits(high: Words, low: Words, span: Words) -> Words:
    carry = high * span > ~mul_hi(low, span)
    return np.where(span == 0, high, mul_hi(high, span) + carry)


ROWS = (
    _philox_row("philox_low", 0, PHILOX_LOW),
    _philox_row("philox_high", 1, PHILOX_HIGH),
    # The whole part of `span` times the 128-bit fraction whose halves are given. A span of 0 stands for 2 ** 64.
    # Random bits give every integer below the span the same chance, to one part in 2 ** 64.
    ScalarFunction(
        "scale_bits", 3, _signature, _scale_bits, "{2} ? mul_hi({0}, {2}) + ({0} * {2} > ~mul_hi({1}, {2})) : {0}"
    ),
)

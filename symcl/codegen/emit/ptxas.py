"""Workarounds for miscompilations of integers by ptxas, NVIDIA's assembler. All were seen with driver 580 on sm_90.

Elsewhere the helpers compile to nothing.
"""

from symcl.graph.dtypes import DTYPES
from symcl.graph.scalar.c_source import Helper
from symcl.graph.shapes.integers import surely_nonnegative
from symcl.opt.ir.values import Call, IndexValue, Literal, Register, Value

_PERMUTED = """$T $NAME($T x) {
#ifdef __NV_CL_C_VERSION
    int wide = x;
    asm("prmt.b32 %0, %0, 0, $BYTES;" : "+r"(wide));
    return wide;
#else
    return x;
#endif
}"""
_ORDERING = frozenset({"lt", "le", "gt", "ge", "maximum", "minimum", "sgn"})

# It widens a negated short as if that could not wrap (llvm/llvm-project#160482). Extending the sign by hand mends it.
WRAP_SHORT = Helper(_PERMUTED).instantiated(T="short", NAME="wrap_short", BYTES="0x9910")

# When it fuses two maxima or minima into VIMNMX3, it can drop an operand's negation (pytorch/pytorch#190973). LLVM
# makes both from many spellings, so whatever is ordered goes through an identity that neither compiler looks into.
OPAQUE = Helper(_PERMUTED).instantiated(T="int", NAME="opaque", BYTES="0x3210")


def may_lose_negation(call: Call, operand: Value) -> bool:
    """Whether the operand must go through `OPAQUE`."""
    row = DTYPES[operand.dtype]
    if call.function.name not in _ORDERING or row.kind not in "iu" or row.bits > 32:
        return False
    is_position = isinstance(operand, IndexValue) and surely_nonnegative(operand.integer)
    return not (is_position or isinstance(operand, Literal | Register))


def may_lose_lanes(dtype: str) -> bool:
    """Whether it can lose the odd lanes of a vector of this dtype that all of a warp's work-items load."""
    return DTYPES[dtype].compute in ("int16", "uint16")

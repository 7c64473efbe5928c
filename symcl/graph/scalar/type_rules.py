"""The type rules of scalar functions. Each takes the operands' dtypes, and gives a `Signature`."""

from typing import TypeAlias

from symcl.configuration import config
from symcl.graph.dtypes import is_float, is_narrow_float, upcast

Signature: TypeAlias = tuple[tuple[str, ...], str]  # what the operands are cast to, and the result's dtype


def promoted(*dtypes: str) -> Signature:
    """The operands and the result all have the promoted dtype."""
    return (upcast(*dtypes),) * len(dtypes), upcast(*dtypes)


def numeric(*dtypes: str) -> Signature:
    """Like `promoted`, but some operand must be a number."""
    if upcast(*dtypes) == "bool":
        raise TypeError("This arithmetic is not defined for bool. Use ^ or ~, or cast with .astype('int8').")
    return promoted(*dtypes)


def bool_as_int(*dtypes: str) -> Signature:
    """Like `promoted`, with bool taken as int8."""
    return promoted(*("int8" if dtype == "bool" else dtype for dtype in dtypes))


def floating(*dtypes: str) -> Signature:
    """A function of floats. It computes in a narrow float only if an operand is one, and else in float32 or wider."""
    dtype = upcast(*dtypes) if is_narrow_float(upcast(*dtypes)) else upcast("float32", *dtypes)
    return (dtype,) * len(dtypes), dtype


def division(*dtypes: str) -> Signature:
    """True division, in which integers give floatX."""
    return promoted(*dtypes) if is_float(upcast(*dtypes)) else ((config.floatX,) * 2, config.floatX)


def comparison(*dtypes: str) -> Signature:
    """A bool from promoted operands."""
    return promoted(*dtypes)[0], "bool"


def float_predicate(dtype: str) -> Signature:
    """A bool from one float."""
    return (dtype if is_float(dtype) else "float32",), "bool"


def bitwise(*dtypes: str) -> Signature:
    """Like `promoted`, for integers and bool only."""
    if is_float(upcast(*dtypes)):
        raise TypeError(f"Bitwise operations need integers or bool, not {' and '.join(dtypes)}. Compare or cast first.")
    return promoted(*dtypes)


def shift(*dtypes: str) -> Signature:
    """Like `bitwise`, with bool taken as int8."""
    return bool_as_int(*bitwise(*dtypes)[0])


def selection(condition: str, *dtypes: str) -> Signature:
    """A bool that selects among promoted operands."""
    return ("bool", *promoted(*dtypes)[0]), upcast(*dtypes)

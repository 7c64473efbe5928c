"""Loads, stores and rounding of narrow floats, built from their rows of the dtype table."""

from functools import cache

from symcl.graph.dtypes import DTYPES, Conversion
from symcl.graph.scalar.c_source import Helper


def _conversion(dtype: str) -> Conversion:
    conversion = DTYPES[dtype].conversion
    assert conversion
    return conversion


def load(dtype: str, place: str, lanes: int | str = "", is_aligned: bool = False) -> str:
    """The C expression that loads and widens."""
    return _conversion(dtype).loading(place, lanes, is_aligned)


def store(dtype: str, value: str, offset: str, place: str, lanes: int | str = "", is_aligned: bool = False) -> str:
    """The C expression that rounds and stores."""
    return _conversion(dtype).storing(value, offset, place, lanes, is_aligned)


@cache
def rounding(dtype: str) -> Helper:
    """`round_to_<dtype>`, which gives the nearest float that the dtype holds."""
    place = f"({DTYPES[dtype].c_type} *)&bits"
    return Helper(f"""float round_to_{dtype}(float x) {{
    {DTYPES[_conversion(dtype).bits_dtype].c_type} bits;
    {store(dtype, "x", "0", place)};
    return {load(dtype, place)};
}}""")


@cache
def vector_access(dtype: str, lanes: int, is_aligned: bool) -> tuple[Helper, Helper]:
    """`load_<dtype>x<lanes>` and `store_<dtype>x<lanes>`, which move the bits whole and convert a private copy.

    PoCL's own crash unless the whole vector is aligned, and NVIDIA's would move each element separately.
    """
    c_type, word = DTYPES[dtype].c_type, DTYPES[_conversion(dtype).bits_dtype].c_type
    if is_aligned:
        read, write = f"*(global const {word}{lanes} *)place", f"*(global {word}{lanes} *)place = bits"
    else:
        read, write = (
            f"vload{lanes}(0, (global const {word} *)place)",
            f"vstore{lanes}(bits, 0, (global {word} *)place)",
        )
    loading = f"""float{lanes} load_{dtype}x{lanes}(global const {c_type} *place) {{
    const {word}{lanes} bits = {read};
    return {load(dtype, f"(const {c_type} *)&bits", lanes, is_aligned)};
}}"""
    storing = f"""void store_{dtype}x{lanes}(float{lanes} x, global {c_type} *place) {{
    {word}{lanes} bits;
    {store(dtype, "x", "0", f"({c_type} *)&bits", lanes, is_aligned)};
    {write};
}}"""
    return Helper(loading, inline=True), Helper(storing, inline=True)

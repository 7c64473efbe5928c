"""Products with a logarithm that are zero where the factor is, as entropies need."""

import symcl.graph.scalar.special  # noqa: F401 (adds the rows that are named below)
from symcl.tensor.maths import ElementwiseFunction

__all__ = ["xlogx", "xlogy0"]

xlogx = ElementwiseFunction("xlogx", "`x * log(x)`, or 0 where `x` is 0.", module=__name__)
xlogy0 = ElementwiseFunction("xlogy0", "`x * log(y)`, or 0 where `x` is 0.", module=__name__)

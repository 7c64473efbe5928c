"""Products with a logarithm that are zero where the factor is, as entropies need."""

from symcl.tensor.maths import ElementwiseFunction

__all__ = ["xlogx", "xlogy0"]

xlogx = ElementwiseFunction("xlogx", "`x * log(x)`, or 0 where `x` is 0.", module=__name__)
xlogy0 = ElementwiseFunction("xlogy0", "`x * log(y)`, or 0 where `x` is 0.", module=__name__)

"""OpenCL C as records: the expression for a scalar function, and the helper functions that it calls."""

from collections.abc import Iterable
from dataclasses import dataclass

EPSILON = "(sizeof($T) == 4 ? ($T)6e-8 : ($T)1.2e-16)"  # the rounding error of a helper's type


@dataclass(frozen=True)
class Helper:
    """One definition at file level. A program holds each once, after those that it calls.

    In a row of the scalar table, `$T` stands for the operands' type and `$W` for the type in which integers wrap.
    Float literals are written `($T)0.5`, so that one text serves float and double.
    """

    source: str
    calls: tuple["Helper", ...] = ()
    inline: bool = False  # otherwise a CPU calls it, since a copy for each lane would take long to compile

    def instantiated(self, **parameters: str) -> "Helper":
        """This helper and those that it calls, with each `$NAME` replaced.

        Unlike with `string.Template`, a name may run on into the text after it, as in a user's vector type `$T2`.
        """
        source = self.source.strip()
        for name, text in parameters.items():
            source = source.replace(f"${name}", text)
        return Helper(source, tuple(helper.instantiated(**parameters) for helper in self.calls), self.inline)


@dataclass(frozen=True)
class CExpression:
    """A format string for one C expression, with the helpers that it calls, in the order of their definition."""

    text: str
    helpers: tuple[Helper, ...] = ()


def float_initialiser(values: Iterable[float]) -> str:
    """The initialiser of an array of `$T`."""
    return "{" + ", ".join(f"($T){value!r}" for value in values) + "}"

"""OpenCL C as records: the expression for a scalar function, and the helper functions that it calls."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Helper:
    """One definition at file level. A program holds each once, after those that it calls.

    In a row of the scalar table, `$T` stands for the operands' type and `$W` for the type in which integers wrap.
    """

    source: str
    calls: tuple["Helper", ...] = ()
    inline: bool = False  # otherwise a CPU calls it, since a copy for each lane would take long to compile

    def instantiated(self, **parameters: str) -> "Helper":
        """This helper and those that it calls, with each `$NAME` replaced."""
        source = self.source.strip()
        for name, text in parameters.items():
            source = source.replace(f"${name}", text)
        return Helper(source, tuple(helper.instantiated(**parameters) for helper in self.calls), self.inline)


@dataclass(frozen=True)
class CExpression:
    """A format string for one C expression, with the helpers that it calls."""

    text: str
    helpers: tuple[Helper, ...] = ()

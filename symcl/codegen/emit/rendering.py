"""The Jinja2 environment. A template's name is its path under `symcl/codegen`."""

from functools import cache
from types import ModuleType
from typing import cast

import jinja2

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("symcl.codegen", "."),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


def render(template: str, /, **context: object) -> str:
    """The text of a template."""
    return _ENVIRONMENT.get_template(f"{template}.cl.j2").render(context)


@cache
def macros(template: str) -> ModuleType:
    """The macros of a template that needs no context, as functions."""
    return cast(ModuleType, _ENVIRONMENT.get_template(f"{template}.cl.j2").module)


def indented(text: str) -> str:
    """The lines indented by their braces, since macros that call one another cannot know how deep they are.

    This is for people to read. It changes only white space, so a brace in a comment could do no more than misalign.
    """
    lines, depth = [], 0
    for line in filter(None, map(str.strip, text.splitlines())):
        lines.append("    " * (depth - line.startswith("}")) + line)
        depth += line.count("{") - line.count("}")
    return "\n".join(lines)

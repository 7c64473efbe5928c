"""The generator of docs/api.md, from the docstrings of the public modules: `python scripts/write_api.py [other path]`.

The page is the list of what every later release must keep, so read its diff. The tests fail while it is out of date.
"""

import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

PAGE = Path(__file__).resolve().parent.parent / "docs" / "api.md"

# An object that several modules export is described under the first of them.
MODULES = [
    "symcl",
    "symcl.compile",
    "symcl.gradient",
    "symcl.ifelse",
    "symcl.optim",
    "symcl.printing",
    "symcl.saving",
    "symcl.errors",
    "symcl.tensor",
    "symcl.tensor.extra_ops",
    "symcl.tensor.nnet",
    "symcl.tensor.nnet.abstract_conv",
    "symcl.tensor.nnet.bn",
    "symcl.tensor.nnet.conv",
    "symcl.tensor.nnet.nnet",
    "symcl.tensor.shared_randomstreams",
    "symcl.tensor.sharedvar",
    "symcl.tensor.signal",
    "symcl.tensor.signal.pool",
    "symcl.tensor.signal.conv",
    "symcl.tensor.signal.downsample",
    "symcl.tensor.xlogx",
    "symcl.compat",
    "symcl.distributed",
    "symcl.torch",
]

# The compiler's own packages use these, so they have no underscore.
PRIVATE_MEMBERS = {"constant_class", "variable_class", "with_inputs"}
# Users get instances of these from functions, and their constructors are private.
PRIVATE_CONSTRUCTORS = {"BuildError", "DeviceArray", "Function", "SharedVariable", "TensorSharedVariable"}

INTRODUCTION = """\
# API reference

<!-- Written by scripts/write_api.py from the docstrings. Edit those, and run it again. -->

Every name on this page, and whatever the other pages describe, keeps working in later releases. All other modules are
private, among them `symcl.graph`, `opt`, `codegen`, `linker` and `inspection`. Import a name from a module that lists
it here, not from the file that defines it. Signatures leave out the type annotations, which the package ships.
"""


class Undocumented(Exception):
    """A public name has no docstring."""


def docstring(name: str, value: object) -> str:
    """An object's own docstring. A class does not inherit one here, and an instance may use its class's."""
    text = value.__doc__ if inspect.isclass(value) else inspect.getdoc(value)
    if not text:
        raise Undocumented(f"{name} is public, so it needs a docstring.")
    return inspect.cleandoc(text)


def signature(value: Callable[..., object], is_method: bool = False) -> str:
    """The parameters and their defaults; of an overloaded function, those of its implementation.

    Annotations are left out: they would name private types, and differ between Python versions.
    """
    parameters = list(inspect.signature(value).parameters.values())[is_method:]
    plain = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return re.sub(r"<[^<>]*>", "...", str(plain))


def is_ours(value: object) -> bool:
    return (getattr(value, "__module__", None) or "").startswith("symcl")


def describe_value(name: str, value: object) -> tuple[str, str]:
    """What follows a name in its heading, and its description."""
    from symcl.tensor import TensorType

    if isinstance(value, list):
        return "", f"The list `{value}`."
    if isinstance(value, TensorType):
        return "", f"The `TensorType` of {value.dtype} with that name's broadcast pattern. Call it for a new variable."
    if inspect.isclass(value):
        is_shown = is_ours(value.__init__) and value.__name__ not in PRIVATE_CONSTRUCTORS
        return signature(value.__init__, True) if is_shown else "", docstring(name, value)
    return signature(value) if callable(value) else "", docstring(name, value)


def entry(heading: str, text: str) -> str:
    """A list item. Lines of the form `parameter: meaning` become a list inside it, or Markdown would join them."""
    parameter = re.compile(r"^(?: {4})?([a-z_]\w*): ", re.MULTILINE)
    if len(parameter.findall(text)) > 1:
        text = parameter.sub(r"- `\1`: ", text)
    return f"- {heading}\\\n{textwrap.indent(text, '  ')}"


def members(name: str, owner: type, described: dict[object, str]) -> Iterator[str]:
    """An entry for each method and property that no earlier class has, then the classes that have the rest."""
    inherited: dict[str, None] = {}
    for member in sorted(set(dir(owner)) - PRIVATE_MEMBERS):
        home = next(base for base in owner.__mro__ if member in vars(base))
        value = getattr(owner, member)
        is_property = inspect.isdatadescriptor(value) or inspect.ismethoddescriptor(value)
        if member.startswith("_") or not is_ours(home) or inspect.ismemberdescriptor(value):
            continue
        if not (is_property or callable(value)):
            continue  # plain attributes are described by their class
        first = described.setdefault((home, member), name)
        if first != name:
            inherited[first] = None
            continue
        takes_self = inspect.isfunction(value) and not isinstance(vars(home)[member], staticmethod)
        parameters = "" if is_property else signature(value, takes_self)
        yield entry(f"`.{member}{parameters}`", docstring(f"{name}.{member}", value))
    if inherited:
        yield f"- Also the members listed under {', '.join(f'`{base}`' for base in inherited)}."


def section(module: ModuleType, described: dict[object, str]) -> str:
    """One module. Names with the same signature and description share an entry."""
    groups: dict[tuple[str, str], list[str]] = {}
    elsewhere: dict[str, list[str]] = {}
    exported = {name: getattr(module, name) for name in sorted(module.__all__, key=lambda name: (name.lower(), name))}
    # Base classes come first, so that they own the members that they define.
    classes = sorted(filter(inspect.isclass, exported.values()), key=lambda value: len(value.__mro__))
    listed = {value: list(members(value.__name__, value, described)) for value in classes if id(value) not in described}
    for name, value in exported.items():
        if isinstance(value, ModuleType):
            if value.__name__ not in MODULES:
                raise Undocumented(f"{module.__name__} exports {value.__name__}, so it needs a row in MODULES.")
        elif (home := described.setdefault(id(value), module.__name__)) != module.__name__:
            elsewhere.setdefault(home, []).append(f"`{name}`")
        else:
            parameters, text = describe_value(f"{module.__name__}.{name}", value)
            text = "\n".join([text, *listed.get(value, [])]) if inspect.isclass(value) else text
            groups.setdefault((parameters, text), []).append(name)
    entries = [
        entry(", ".join(f"**`{name}`**" for name in names) + (parameters and f" `{parameters}`"), text)
        for (parameters, text), names in groups.items()
    ]
    others = [f"From [`{home}`](#{anchor(home)}): {', '.join(names)}." for home, names in elsewhere.items()]
    parts = [f"## {module.__name__}", docstring(module.__name__, module), "\n".join(entries), *others]
    return "\n\n".join(filter(None, parts))


def anchor(module: str) -> str:
    return module.replace(".", "")


def page() -> str:
    """The text of docs/api.md."""
    described: dict[object, str] = {}
    contents = "\n".join(f"- [`{name}`](#{anchor(name)})" for name in MODULES)
    sections = [section(importlib.import_module(name), described) for name in MODULES]
    return "\n\n".join([INTRODUCTION.strip(), contents, *sections]) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1] if sys.argv[1:] else PAGE).write_text(page(), "utf-8")

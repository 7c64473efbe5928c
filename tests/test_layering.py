"""The import rules of docs/architecture.md, including imports inside functions."""

import ast
import importlib.util
from pathlib import Path

import pytest

PACKAGE = Path(__file__).resolve().parent.parent / "symcl"
LEAVES = {"configuration", "errors", "flag_text"}
MAY_IMPORT = {
    "errors": set(),
    "flag_text": set(),
    "configuration": set(),
    "graph": set(),
    "tensor": {"graph"},
    "opt": {"graph"},
    "codegen": {"graph", "opt"},
    "linker": {"graph", "opt", "codegen"},
}
READ_NO_FLAGS = {"opt", "codegen"}  # their results are cached under a key that holds only what they are given
LIBRARY_OWNERS = {"pyopencl": "linker", "jinja2": "codegen"}
# Theano's `Variable.eval` compiles a function, so it imports the top level when it is called.
EXCEPTIONS = {("tensor/variable.py", "symcl")}


def imported_names(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


def violations(path, source):
    """The forbidden imports of a file, whose path is relative to the package."""
    layer = Path(path.parts[0]).stem
    found = []
    for line, name in imported_names(source, ".".join(("symcl", *path.parent.parts))):
        root, part, *_ = [*name.split("."), ""]
        if root == "symcl":
            allowed = layer not in MAY_IMPORT or part in MAY_IMPORT[layer] | LEAVES | {layer}
            allowed &= layer not in READ_NO_FLAGS or name not in ("symcl.configuration", "symcl.configuration.config")
        else:
            allowed = LIBRARY_OWNERS.get(root, layer) == layer
        if not allowed and (path.as_posix(), name) not in EXCEPTIONS:
            found.append(f"symcl/{path}:{line} imports {name}")
    return found


def test_each_package_imports_only_the_layers_below_it():
    files = sorted(PACKAGE.rglob("*.py"))
    assert {Path(file.relative_to(PACKAGE).parts[0]).stem for file in files} >= MAY_IMPORT.keys()
    assert [text for file in files for text in violations(file.relative_to(PACKAGE), file.read_text("utf-8"))] == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("graph/core.py", "import symcl"),
        ("graph/core.py", "def f():\n    from symcl import tensor"),
        ("graph/ops/views.py", "from ...opt import fusion"),
        ("opt/scheduling/fusion.py", "from symcl.codegen.kernels import emit"),
        ("codegen/pointwise/maps.py", "from symcl.configuration import config"),
        ("cli.py", "import pyopencl.array"),
        ("linker/launch/plan.py", "from jinja2 import Template"),
    ],
)
def test_the_check_sees_each_spelling_of_a_forbidden_import(path, source):
    assert len(violations(Path(path), source)) == 1

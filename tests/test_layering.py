"""The import rules of docs/architecture.md. Imports inside functions count too."""

import ast
import importlib.util
from functools import cache
from pathlib import Path

import networkx as nx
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
# Each subpackage may import only those before it.
ORDER = {
    "graph": ["shapes", "scalar", "ops", "analysis", "interpreter", "rewriting", "autodiff"],
    "opt": ["rewrites", "ir", "lowering", "scheduling"],
    "codegen": ["emit", "pointwise", "reduction", "matmul", "winograd", "library"],
    "linker": ["opencl", "planning", "launch", "autotune", "execution"],
    "torch": ["_aten", "_values", "_lowerings", "_lazy", "_decompositions", "_device"],
}
READ_NO_FLAGS = {"opt", "codegen"}  # their results are cached under a key that holds only what they are given
LIBRARY_OWNERS = {"pyopencl": ("linker", "opencl"), "jinja2": ("codegen", "emit")}


def imports(tree, package, is_typing=False):
    """The line and full name of each import, and whether only a type checker sees it."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name, is_typing) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}", is_typing) for alias in node.names)
        elif not isinstance(node, ast.expr):
            is_guard = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
            yield from imports(node, package, is_typing or is_guard)


def imports_of(path, source):
    return list(imports(ast.parse(source), ".".join(("symcl", *path.parent.parts))))


@cache
def sources():
    """The text of each file, by its path relative to the package."""
    return {file.relative_to(PACKAGE): file.read_text("utf-8") for file in sorted(PACKAGE.rglob("*.py"))}


def violations(path, source):
    layer, own = (*path.with_suffix("").parts, "")[:2]
    order, found = ORDER.get(layer, []), []
    for line, name, is_typing in imports_of(path, source):
        root, part, subpackage, *_ = [*name.split("."), "", ""]
        if root == "symcl":
            allowed = layer not in MAY_IMPORT or part in MAY_IMPORT[layer] | LEAVES | {layer}
            allowed &= layer not in READ_NO_FLAGS or name not in ("symcl.configuration", "symcl.configuration.config")
            if part == layer and own in order and subpackage in order:
                allowed &= is_typing or order.index(subpackage) <= order.index(own)
        else:
            allowed = LIBRARY_OWNERS.get(root, (layer, own)) == (layer, own)
        # So that a type checker knows `T.grad` and its kin, which `_hooks.py` adds.
        allowed |= is_typing and (path.as_posix(), part) == ("tensor/__init__.py", "gradient")
        if not allowed:
            found.append(f"symcl/{path}:{line} imports {name}")
    return found


def cycles(files):
    """The import cycles in any folder, among its subpackages and modules, that a subpackage is part of."""
    modules = {path.with_suffix("").parts for path in files}
    graph = nx.DiGraph()
    for path, source in files.items():
        importer = path.with_suffix("").parts
        for _, name, is_typing in imports_of(path, source):
            root, *parts = name.split(".")
            if root == "symcl" and not is_typing:
                prefixes = [tuple(parts[:n]) for n in range(len(parts), -1, -1)]
                imported = next(m for prefix in prefixes for m in (prefix, (*prefix, "__init__")) if m in modules)
                level = next((n for n, (a, b) in enumerate(zip(importer, imported)) if a != b), None)
                if level is not None:
                    graph.add_edge(importer[: level + 1], imported[: level + 1])
    components = [part for part in nx.strongly_connected_components(graph) if len(part) > 1 and not part <= modules]
    return [sorted(map("/".join, part)) for part in components]


def test_each_part_imports_only_those_below_it():
    for package, order in ORDER.items():
        assert {file.parent.name for file in (PACKAGE / package).glob("*/__init__.py")} == set(order)
    assert {Path(path.parts[0]).stem for path in sources()} >= MAY_IMPORT.keys()
    assert [text for path, source in sources().items() for text in violations(path, source)] == []


def test_no_package_is_on_an_import_cycle():
    assert cycles(sources()) == []


def test_only_the_heuristics_ask_for_the_family_of_a_device():
    compiler = {path: text for path, text in sources().items() if path.parts[0] in ("opt", "codegen")}
    words = ("is_cpu", '"wgmma"', "nvidia_capability", "amd_architecture")
    asking = {path.as_posix() for path, text in compiler.items() if any(word in text for word in words)}
    assert asking == {"opt/target.py", "opt/heuristics.py", "opt/atoms.py"}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("graph/core.py", "import symcl"),
        ("graph/core.py", "def f():\n    from symcl import tensor"),
        ("graph/ops/views.py", "from ...opt import passes"),
        ("graph/ops/views.py", "from symcl.graph.autodiff.reverse import backpropagate"),
        ("opt/passes.py", "if TYPE_CHECKING:\n    from symcl.codegen.emit import kernel"),
        ("codegen/generate.py", "from symcl.configuration import config"),
        ("linker/link.py", "import pyopencl.array"),
        ("linker/launch/plan.py", "from jinja2 import Template"),
    ],
)
def test_the_check_sees_each_spelling_of_a_forbidden_import(path, source):
    assert len(violations(Path(path), source)) == 1


def test_the_check_sees_a_cycle_through_different_modules_of_a_package():
    files = {"top.py": "from symcl.part.low import x", "part/low.py": "", "part/high.py": "def f():\n import symcl.top"}
    assert cycles({Path(path): source for path, source in files.items()}) == [["part", "top"]]

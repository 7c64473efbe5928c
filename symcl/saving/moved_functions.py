"""The migration for pickles that hold a public function by a path that it has left.

`pickle` stores a function as its module and name, and looks those up with no call to us. So the old paths must resolve.
"""

import importlib
import sys
from functools import partial
from types import ModuleType

# For each module that format 1 names, its functions that have moved, and the public module that has them.
_MOVED = {
    "symcl.compat.importing": (("install",), "symcl.compat"),
    "symcl.compile.mode": (("get_default_mode", "get_mode"), "symcl.compile"),
    "symcl.graph.comparison": (("equal_computations", "is_same_graph"), "symcl"),
}


def _look_up(module: str, name: str) -> object:
    names, home = _MOVED[module]
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(importlib.import_module(home), name)


def register() -> None:
    """Make the old paths resolve. A module that is gone gets an empty one in its place."""
    for module in _MOVED:
        vars(sys.modules.setdefault(module, ModuleType(module)))["__getattr__"] = partial(_look_up, module)

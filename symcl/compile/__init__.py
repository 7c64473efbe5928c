"""`function`, which compiles a graph into a callable, with its input and output options and its modes."""

from symcl.compile.function import Function, function
from symcl.compile.io import In, Out
from symcl.compile.mode import Mode
from symcl.compile.mode_names import get_default_mode, get_mode
from symcl.compile.monitoring import DebugMode, MonitorMode, NanGuardMode
from symcl.graph.core import SharedVariable

__all__ = [
    "DebugMode",
    "Function",
    "In",
    "Mode",
    "MonitorMode",
    "NanGuardMode",
    "Out",
    "SharedVariable",
    "function",
    "get_default_mode",
    "get_mode",
]

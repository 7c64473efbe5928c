"""Compiling graphs into functions."""

from symcl.compile.function import Function, function
from symcl.compile.io import In, Out
from symcl.compile.mode import Mode, get_default_mode, get_mode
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

"""The table of ATen operators that are lowered directly onto symcl's operations."""

from symcl.torch._table import draws, movement, networks, pointwise, pooling, reductions, resizing  # noqa: F401
from symcl.torch._table.rules import RULES, Call, Rule

__all__ = ["RULES", "Call", "Rule"]

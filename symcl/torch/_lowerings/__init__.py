"""Lowerings of ATen operators to symcl's operations. Importing this package registers them all."""

from symcl.torch._lowerings import draws, movement, networks, pointwise, pooling, reductions, resizing  # noqa: F401
from symcl.torch._lowerings.registry import LOWERINGS

__all__ = ["LOWERINGS"]

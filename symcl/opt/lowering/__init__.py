"""Lowering: with shapes bound, each primitive becomes tensors defined by formulas."""

# These register their rules.
from symcl.opt.lowering import convolution, indexing, matmul, prefix_scans, reductions, views  # noqa: F401
from symcl.opt.lowering.context import Lowering

__all__ = ["Lowering"]

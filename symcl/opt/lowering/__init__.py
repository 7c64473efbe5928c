"""Lowering: with shapes bound, each primitive becomes tensors of the loop IR."""

# These register their rules.
from symcl.opt.lowering import convolution, indexing, matmul, prefix_scans, reductions, views  # noqa: F401

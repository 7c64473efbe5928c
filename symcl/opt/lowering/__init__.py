"""Lowering: with shapes bound, each primitive becomes tensors defined by formulas."""

from symcl.opt.lowering import convolution, indexing, products, reductions, views  # noqa: F401 (they register rules)
from symcl.opt.lowering.context import Lowering

__all__ = ["Lowering"]

"""Reduction kernels, and reductions fused into the epilogues of other kernels."""

"""Matmul kernels. Through index maps they also serve the three passes of a convolution (implicit GEMM).

A, the left operand, is M x K, and B is K x N. On a GPU, `schedules.py` ranks the tilings; `cpu.py` serves CPUs.
"""

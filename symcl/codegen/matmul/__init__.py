"""Matmul kernels. Through index maps they also serve the three passes of a convolution."""

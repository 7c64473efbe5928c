"""Kernels for the transforms of Winograd convolutions."""

"""Pooling, and convolution of single-channel images."""

from symcl.tensor.signal import conv, downsample, pool

__all__ = ["conv", "downsample", "pool"]

"""Launching: a plan spec bound to a device's kernels and buffers."""

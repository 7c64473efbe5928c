"""Scheduling: which tensors are materialised, in which layout, by which kernel and in which order."""

"""Lazy tracing: calls on `ocl` tensors are recorded, checked, and later compiled together into one symcl function."""

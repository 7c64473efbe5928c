"""Workarounds for faults in drivers and libraries. Each module names its fault, and the version that ends it."""

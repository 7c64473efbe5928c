"""Workarounds for faults in drivers."""

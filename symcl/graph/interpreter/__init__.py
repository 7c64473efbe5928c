"""The reference interpreter, which evaluates graphs with NumPy."""

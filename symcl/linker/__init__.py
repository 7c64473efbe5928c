"""Running: devices, the program cache, memory, plans, the tuner and the interpreter. This package is private."""

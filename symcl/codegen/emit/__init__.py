"""The parts of a kernel: statements, expressions, parameters and helper functions."""

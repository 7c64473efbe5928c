"""What all kernels are made of: statements, expressions, parameters and helper functions."""

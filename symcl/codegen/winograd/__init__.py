"""Kernels for the transforms of Winograd convolutions."""

from symcl.codegen.winograd import output_transform, transform  # noqa: F401  (they register their generators)

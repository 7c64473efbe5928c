"""Library kernels: fixed algorithms over whole arrays, with which nothing fuses."""

from symcl.codegen.library import prefix_scan, segment_sum, sorting  # noqa: F401  (they register their generators)

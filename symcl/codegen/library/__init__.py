"""Library kernels: fixed algorithms over whole arrays and updates in place, after which nothing fuses."""

from symcl.codegen.library import prefix_scan, segment_sum, sorting, updates  # noqa: F401  (they register their generators)

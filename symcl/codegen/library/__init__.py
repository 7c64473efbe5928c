"""Library kernels: fixed algorithms over whole arrays, with which nothing fuses."""

"""Access to the OpenCL API: pyopencl, and the optional C extension that launches kernels."""

"""The OpenCL runtime: drivers, devices, buffers and programs. Only this package imports pyopencl."""

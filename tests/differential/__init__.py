"""Random graphs, run on a device and compared with the NumPy interpreter."""

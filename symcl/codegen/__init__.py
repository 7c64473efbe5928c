"""The code generator, which writes each fused group as OpenCL C. This package is private.

Python decides, and Jinja2 holds the skeletons.
"""

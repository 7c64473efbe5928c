"""Each fused group becomes OpenCL C: Python decides, and Jinja2 holds the skeletons. This package is private."""

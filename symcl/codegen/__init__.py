"""Code generation: each fused group becomes OpenCL C. Python makes the decisions and Jinja2 holds the skeletons."""

"""Symbolic shapes: integer algebra for extents and indices, and the shape environment with its guards."""

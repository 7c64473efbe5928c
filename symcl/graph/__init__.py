"""The graph: types, variables, primitive operations and walks over them. This package is private."""

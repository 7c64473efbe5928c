"""The graph: types, variables, primitive operations and walks over them. Nothing here is public."""

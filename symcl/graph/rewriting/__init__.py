"""The rewrite engine, and the rewrites that differentiation needs as well as the optimiser."""

"""Graph rewrites, stages, lowering, layout and fusion. This package is private."""

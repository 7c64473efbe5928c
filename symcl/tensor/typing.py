"""Type aliases for annotating code that builds expressions. A result is a `TensorVariable`."""

from symcl.graph.typing import Axes, Axis, DTypeLike, IndexLike, IntLike, PartialShape, ShapeLike, TensorLike

__all__ = ["Axes", "Axis", "DTypeLike", "IndexLike", "IntLike", "PartialShape", "ShapeLike", "TensorLike"]

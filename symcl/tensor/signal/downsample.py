"""The older home and signature of pooling."""

from symcl.graph.core import Variable
from symcl.tensor.signal.pool import max_pool_2d_same_size, pool_2d
from symcl.tensor.typing import ShapeLike, TensorLike

__all__ = ["max_pool_2d", "max_pool_2d_same_size"]


def max_pool_2d(
    input: TensorLike,
    ds: ShapeLike,
    ignore_border: bool | None = None,
    st: ShapeLike | None = None,
    padding: ShapeLike = (0, 0),
    mode: str = "max",
) -> Variable:
    """`pool_2d` with windows of `ds` and a stride of `st`."""
    return pool_2d(input, ds, ignore_border, st, padding, mode)

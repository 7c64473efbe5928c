"""Covariance matrices."""

from symcl.graph.core import Variable
from symcl.graph.ops.views import extents, pad_left
from symcl.tensor import maths
from symcl.tensor.contractions import dot
from symcl.tensor.reductions import as_real
from symcl.tensor.shapes import join, squeeze
from symcl.tensor.typing import TensorLike


def _as_rows(value: TensorLike, rowvar: bool) -> Variable:
    x = as_real(value)
    if x.ndim not in (1, 2):
        raise ValueError(f"cov needs a vector or a matrix, but got a {x.type}.")
    return pad_left(x if rowvar else x.T, 2)


def cov(
    m: TensorLike,
    y: TensorLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: TensorLike | None = None,
    aweights: TensorLike | None = None,
) -> Variable:
    """NumPy's `cov`: the covariances of the rows of `m` and `y`, or of their columns if `rowvar` is false."""
    rows = join(0, *(_as_rows(x, rowvar) for x in (m, y) if x is not None))
    ddof = int(not bias) if ddof is None else ddof
    given = [maths.cast(w, rows.dtype) for w in (fweights, aweights) if w is not None]
    if not given:
        weighted = centred = rows - rows.mean(1, keepdims=True)
        divisor = maths.cast(extents(rows)[1] - ddof, rows.dtype)
    else:
        weights = maths.mul(*given)
        total = weights.sum()
        centred = rows - (rows * weights).sum(1, keepdims=True) / total
        weighted = centred * weights
        divisor = total - (ddof if aweights is None else ddof * (weights * given[-1]).sum() / total)
    return squeeze(dot(centred, weighted.T) / maths.maximum(divisor, 0))

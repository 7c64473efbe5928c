"""Scaled dot-product attention."""

import math

from symcl.graph.core import Variable
from symcl.graph.dtypes import is_float, is_narrow_float
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.views import Iota, extents, pad_left, pad_right
from symcl.tensor.conversion import as_tensor_variable, widened
from symcl.tensor.nnet._arguments import as_floats, coefficient
from symcl.tensor.nnet.activations import softmax
from symcl.tensor.typing import TensorLike


def attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    mask: TensorLike | None = None,
    causal: bool = False,
    scale: TensorLike | None = None,
) -> Variable:
    """`softmax(query @ key.T * scale) @ value` over the last two axes, which are (positions, features).

    `scale` defaults to `1 / sqrt(features)`. `mask` broadcasts against (..., queries, keys): a float one is added
    to the scores, and any other is true where a query may attend. With `causal`, query `i` sees keys 0 to `i`.
    A query that may attend to nothing gives zeros.
    """
    query, key, value = as_floats(query, key, value)
    if min(query.ndim, key.ndim, value.ndim) < 2:
        ranks = f"{query.ndim}, {key.ndim} and {value.ndim}"
        raise TypeError(f"query, key and value need the axes (..., positions, features), but have {ranks} axes.")
    # Scores can be too large for a narrow float. The matmuls still take narrow operands, and the weights fit.
    query, key = widened(query), widened(key)
    if scale is None:
        scale = elementwise("rsqrt", cast(extents(query)[-1], query.dtype))
    scores = (query @ key.swapaxes(-1, -2)) * coefficient(scale, query)

    def weighted_values(scores: Variable) -> Variable:
        return (cast(softmax(scores), value.dtype) if is_narrow_float(value.dtype) else softmax(scores)) @ value

    allowed, minus_infinity = None, coefficient(-math.inf, scores)
    if causal:
        allowed = pad_right(Iota()(extents(query)[-2]), 2) >= Iota()(extents(key)[-2])
    if mask is None:
        return weighted_values(scores if allowed is None else elementwise("switch", allowed, scores, minus_infinity))
    mask = pad_left(as_tensor_variable(mask), scores.ndim)
    unmasked = elementwise("neq", mask, -math.inf if is_float(mask.dtype) else 0)
    allowed = unmasked if allowed is None else allowed & unmasked
    if is_float(mask.dtype):
        scores = scores + cast(mask, scores.dtype)
    # A row of -inf would put NaN in the softmax, and from there in the gradient of every key.
    attends = allowed.any(axis=-1, keepdims=True)
    hidden = elementwise("switch", attends, minus_infinity, 0)
    return elementwise("switch", attends, weighted_values(elementwise("switch", allowed, scores, hidden)), 0)

"""Activation functions."""

import math
from typing import Literal, overload

import numpy as np

from symcl.graph.core import Array, Variable
from symcl.graph.interpreter.evaluation import evaluate
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.softmax import Softmax
from symcl.graph.ops.views import pad_left
from symcl.graph.scalar.rectifiers import RECTIFIERS
from symcl.tensor.conversion import as_axis, as_tensor_variable
from symcl.tensor.maths import ElementwiseFunction
from symcl.tensor.nnet._arguments import as_floats, coefficient
from symcl.tensor.typing import Axis, TensorLike

sigmoid = ElementwiseFunction("sigmoid", "`1 / (1 + exp(-x))`.", module="symcl.tensor.nnet")
softplus = ElementwiseFunction("softplus", "`log(1 + exp(x))`, without overflow.", module="symcl.tensor.nnet")


def ultra_fast_sigmoid(x: TensorLike) -> Variable:
    """`sigmoid`, which devices compute fast enough to need no approximation."""
    return sigmoid(x)


def hard_sigmoid(x: TensorLike) -> Variable:
    """`0.2 * x + 0.5`, clipped to [0, 1]."""
    (x,) = as_floats(x)
    return elementwise("minimum", elementwise("maximum", x * coefficient(0.2, x) + coefficient(0.5, x), 0), 1)


def softsign(x: TensorLike) -> Variable:
    """`x / (1 + abs(x))`."""
    (x,) = as_floats(x)
    return x / (1 + abs(x))


@overload
def relu(x: Array | np.generic, alpha: Literal[0] = 0, grad_at_zero: float = 0.5) -> Array: ...  # type: ignore[overload-overlap]
@overload
def relu(x: TensorLike, alpha: TensorLike = 0, grad_at_zero: float = 0.5) -> Variable: ...
def relu(x: TensorLike, alpha: TensorLike = 0, grad_at_zero: float = 0.5) -> Variable | Array:
    """`x` where it is positive, else `alpha * x`. NaN stays NaN.

    `grad_at_zero` places the gradient at 0 between the two slopes: 0 takes the left one (as PyTorch does), 1 the
    right one, and 0.5 their mean (as Theano does). As in Theano, a NumPy array with no `alpha` gives a NumPy array.
    """
    if grad_at_zero not in RECTIFIERS:
        raise ValueError(f"grad_at_zero must be 0, 0.5 or 1, but got {grad_at_zero!r}.")
    is_numpy = isinstance(x, np.ndarray | np.generic) and x.dtype != object
    (x,) = as_floats(x)
    positive = elementwise(RECTIFIERS[grad_at_zero], x)
    if isinstance(alpha, int | float) and alpha == 0:
        return evaluate([positive], {})[0] if is_numpy else positive
    return positive - coefficient(alpha, x) * elementwise(RECTIFIERS[1 - grad_at_zero], -x)


def elu(x: TensorLike, alpha: TensorLike = 1) -> Variable:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    (x,) = as_floats(x)
    # The minimum keeps an overflow out of the branch not chosen, and so out of derivatives of every order.
    return elementwise("switch", x > 0, x, coefficient(alpha, x) * elementwise("expm1", elementwise("minimum", x, 0)))


def selu(x: TensorLike) -> Variable:
    """The scaled `elu` of self-normalising networks."""
    result = elu(x, 1.6732632423543772)
    return result * coefficient(1.0507009873554805, result)


def gelu(x: TensorLike, approximate: str = "none") -> Variable:
    """`x` times the standard normal distribution function at `x`. `approximate="tanh"` gives GPT-2's form."""
    (x,) = as_floats(x)
    if approximate == "none":
        return x * coefficient(0.5, x) * elementwise("erfc", x * coefficient(-math.sqrt(0.5), x))
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and does not cancel.
        slope = 2 * math.sqrt(2 / math.pi)
        return x * sigmoid(x * (coefficient(slope, x) + coefficient(slope * 0.044715, x) * (x * x)))
    raise ValueError(f"approximate must be 'none' or 'tanh', but got {approximate!r}.")


def silu(x: TensorLike) -> Variable:
    """`x * sigmoid(x)`, also called swish."""
    (x,) = as_floats(x)
    return x * sigmoid(x)


def _softmax(c: TensorLike, axis: Axis | None, logarithm: bool) -> Variable:
    (x,) = as_floats(c)
    if axis is None and x.ndim == 1:
        x = pad_left(x, 2)
    return Softmax(as_axis(-1 if axis is None else axis, x.ndim), logarithm)(x)


def softmax(c: TensorLike, axis: Axis | None = None) -> Variable:
    """`exp(c)` scaled to sum to 1 along `axis`, by default the last.

    As in Theano, a vector becomes a matrix of one row; name the axis to keep it a vector.
    """
    return _softmax(c, axis, logarithm=False)


def logsoftmax(c: TensorLike, axis: Axis | None = None) -> Variable:
    """The logarithm of `softmax`, without overflow."""
    return _softmax(c, axis, logarithm=True)


def softmax_with_bias(x: TensorLike, b: TensorLike) -> Variable:
    """`softmax(x + b)`."""
    return softmax(as_tensor_variable(x) + b)

"""Batch and layer normalisation."""

from collections.abc import Sequence

from symcl.graph.core import Variable
from symcl.graph.dtypes import is_narrow_float, widened_dtype
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.modifiers import GradientModifier
from symcl.graph.ops.reductions import Moments
from symcl.graph.ops.views import dimshuffle, element_count, extents, rebroadcast, restore_axes
from symcl.tensor.conversion import as_axes, as_tensor_variable, widened
from symcl.tensor.nnet._arguments import as_floats, coefficient
from symcl.tensor.typing import Axes, TensorLike

__all__ = ["batch_normalization", "batch_normalization_test", "batch_normalization_train"]


def _batch_axes(axes: str | Sequence[int], x: Variable) -> tuple[int, ...]:
    if isinstance(axes, str):
        if axes not in ("per-activation", "spatial"):
            raise ValueError(f"axes must be 'per-activation', 'spatial' or a tuple of axes, but got {axes!r}.")
        axes = (0, *range(2, x.ndim)) if axes == "spatial" else (0,)
    if not len(axes):
        raise ValueError("Batch normalisation needs at least one axis to normalise over.")
    return as_axes(axes, x.ndim)


def _aligned(value: TensorLike, x: Variable, axes: tuple[int, ...], name: str) -> Variable:
    """A parameter, which lacks `axes` or has extent 1 on them, ready to broadcast against `x`."""
    parameter = widened(*as_floats(value))
    if parameter.ndim == x.ndim:
        return rebroadcast(parameter, [flag or axis in axes for axis, flag in enumerate(parameter.broadcastable)])
    if parameter.ndim == x.ndim - len(axes):
        return restore_axes(parameter, axes)
    raise ValueError(
        f"{name} must have the input's {x.ndim} axes, or the {x.ndim - len(axes)} that are left without {axes}, "
        f"but has {parameter.ndim}."
    )


def _inverse_deviation(variance: Variable, epsilon: TensorLike) -> Variable:
    if isinstance(epsilon, int | float) and epsilon < 0:
        raise ValueError(f"epsilon cannot be negative, but got {epsilon}.")
    return elementwise("rsqrt", variance + coefficient(epsilon, variance))


def _as_stored(result: Variable, x: Variable) -> Variable:
    """A narrow float is widened for the arithmetic alone."""
    return cast(result, x.dtype) if is_narrow_float(x.dtype) else result


def batch_normalization(
    inputs: TensorLike, gamma: TensorLike, beta: TensorLike, mean: TensorLike, std: TensorLike, mode: str = "low_mem"
) -> Variable:
    """`(inputs - mean) * (gamma / std) + beta`. Both modes, "low_mem" and "high_mem", compile alike."""
    if mode not in ("low_mem", "high_mem"):
        raise ValueError(f"mode must be 'low_mem' or 'high_mem', but got {mode!r}.")

    def normalised(x: Variable, scale: Variable) -> Variable:
        return (x - mean) * (scale / std) + beta

    x, scale = as_tensor_variable(inputs), as_tensor_variable(gamma)
    result = normalised(x, scale)
    if not is_narrow_float(result.dtype):
        return result
    wide = widened_dtype(result.dtype)
    return cast(normalised(cast(x, wide), cast(scale, wide)), result.dtype)


def batch_normalization_train(
    inputs: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    axes: str | Sequence[int] = "per-activation",
    epsilon: TensorLike = 1e-4,
    running_average_factor: TensorLike = 0.1,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
) -> tuple[Variable, ...]:
    """Normalise by the batch's own statistics. Returns `(output, mean, 1 / sqrt(variance + epsilon))`.

    `axes` is "per-activation" (axis 0), "spatial" (all but axis 1) or a tuple. The parameters lack those axes or
    have extent 1 on them, and the statistics come back shaped like `gamma`. Given `running_mean` and `running_var`,
    their next values follow; each moves `running_average_factor` of the way to the batch's mean and unbiased variance.
    An infinite element makes its channel's mean NaN, like its variance.
    """
    if (running_mean is None) != (running_var is None):
        raise ValueError("Give both running_mean and running_var, or neither.")
    (stored,) = as_floats(inputs)
    x, axes = widened(stored), _batch_axes(axes, stored)
    mean, variance = (restore_axes(moment, axes) for moment in Moments(axes)(x))
    inverse = _inverse_deviation(variance, epsilon)
    scale = _aligned(gamma, x, axes, "gamma") * inverse
    # The gradient reaches the mean through a zero that is added once per channel, and not through each element.
    # So the backward pass sums just two things over the batch: the gradient, and its product with `x - centre`.
    centre = GradientModifier("zero")(mean)
    output = (x - centre) * scale + (_aligned(beta, x, axes, "beta") - (mean - centre) * scale)

    def shaped_like(statistic: Variable, model: Variable) -> Variable:
        return statistic if model.ndim == x.ndim else dimshuffle(statistic, [a for a in range(x.ndim) if a not in axes])

    results = [_as_stored(output, stored), *(shaped_like(s, as_tensor_variable(gamma)) for s in (mean, inverse))]
    if running_mean is not None and running_var is not None:
        count = element_count(extents(x)[axis] for axis in axes)
        unbiased = variance * (cast(count, x.dtype) / cast(elementwise("maximum", count - 1, 1), x.dtype))
        factor = coefficient(running_average_factor, x)
        for name, value, batch in (("running_mean", running_mean, mean), ("running_var", running_var, unbiased)):
            (old,) = as_floats(value)
            new = shaped_like(_aligned(old, x, axes, name) * (1 - factor) + batch * factor, old)
            results.append(rebroadcast(cast(new, old.dtype), old.broadcastable))
    return tuple(results)


def batch_normalization_test(
    inputs: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    mean: TensorLike,
    var: TensorLike,
    axes: str | Sequence[int] = "per-activation",
    epsilon: TensorLike = 1e-4,
) -> Variable:
    """Normalise by given statistics. The arguments are those of `batch_normalization_train`."""
    (stored,) = as_floats(inputs)
    x, axes = widened(stored), _batch_axes(axes, stored)
    scale = _aligned(gamma, x, axes, "gamma") * _inverse_deviation(_aligned(var, x, axes, "var"), epsilon)
    return _as_stored((x - _aligned(mean, x, axes, "mean")) * scale + _aligned(beta, x, axes, "beta"), stored)


def layer_norm(
    x: TensorLike,
    gamma: TensorLike | None = None,
    beta: TensorLike | None = None,
    axis: Axes = -1,
    epsilon: TensorLike = 1e-5,
) -> Variable:
    """Give `x` mean 0 and variance 1 over one or more axes, then scale by `gamma` and add `beta`.

    The parameters have just those axes, or else broadcast against `x`.
    """
    (stored,) = as_floats(x)
    x, axes = widened(stored), as_axes(axis, stored.ndim)
    others = [a for a in range(x.ndim) if a not in axes]

    def aligned(value: TensorLike) -> Variable:
        parameter = coefficient(value, x)
        return restore_axes(parameter, others) if parameter.ndim == len(axes) else parameter

    mean, variance = (restore_axes(moment, axes) for moment in Moments(axes)(x))
    result = (x - mean) * _inverse_deviation(variance, epsilon)
    if gamma is not None:
        result = result * aligned(gamma)
    return _as_stored(result if beta is None else result + aligned(beta), stored)

"""The parameters of random draws. Known values are checked at once and cost a call nothing; others, by each call."""

import numpy as np

from symcl.configuration import config
from symcl.graph.constants import constant
from symcl.graph.core import Constant, Variable
from symcl.graph.dtypes import DTYPES, dtype_name, is_float, upcast, widened_dtype
from symcl.graph.ops.assertions import asserted
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.modifiers import GradientModifier
from symcl.tensor.conversion import as_tensor_variable, checked
from symcl.tensor.shared_randomstreams import _categories
from symcl.tensor.shared_randomstreams._sampling import constant_folded
from symcl.tensor.typing import DTypeLike, TensorLike

_NO_GRADIENT = GradientModifier(
    "undefined",
    ("A random draw has no gradient for its parameters. Scale and shift a standard draw, or use consider_constant.",),
)


def parameter(value: TensorLike) -> Variable:
    """A parameter as a variable, which is a constant if its value is known. A Python float keeps all its digits."""
    x = constant(value, "float64") if isinstance(value, float) else constant_folded(as_tensor_variable(value))
    return _NO_GRADIENT(x) if is_float(x.dtype) and not isinstance(x, Constant) else x


def required(x: Variable, holds: Variable, rule: str) -> Variable:
    """`x`, behind a ValueError that states the rule unless the condition holds everywhere."""
    holds = constant_folded(holds)
    if not isinstance(holds, Constant):
        return asserted(x, holds, ValueError, f"{rule}.")
    if not holds.data.all():
        raise ValueError(f"{rule}, but got {x.data!s:.80}." if isinstance(x, Constant) else f"{rule}.")
    return x


def _within(x: Variable, least: int, most: int, rule: str) -> Variable:
    """`x`, required to lie between two integers. Those that its dtype already ensures cost nothing."""
    if is_float(x.dtype):
        return required(x, (x >= least) & (x <= constant(most, widened_dtype(x.dtype))), rule)
    lowest, highest = integer_range(x.dtype)
    if least <= lowest and highest <= most:
        return x
    return required(
        x, (x >= constant(max(least, lowest), x.dtype)) & (x <= constant(min(most, highest), x.dtype)), rule
    )


def bounded(x: Variable, name: str, most: int) -> Variable:
    """A parameter that must lie between 0 and `most`."""
    return _within(x, 0, most, f"{name} must lie between 0 and {most}")


def integer_range(dtype: DTypeLike) -> tuple[int, int]:
    """The ends of the run of integers that a dtype holds exactly."""
    return DTYPES[dtype_name(dtype)].integer_range


def within_integers(x: Variable, name: str, dtype: DTypeLike) -> Variable:
    """An integer parameter that the sample's dtype must hold exactly."""
    least, most = integer_range(dtype)
    return _within(x, least, most, f"For a sample of {dtype_name(dtype)}, {name} must lie between {least} and {most}")


def within_dtype(x: Variable, name: str, dtype: str) -> Variable:
    """A parameter that, if it is known, must be finite in the sample's float dtype."""
    if not isinstance(x, Constant):
        return x
    return required(x, abs(x) <= constant(DTYPES[dtype].max, dtype), f"{name} must be finite in {dtype}")


def checked_to_fit(counts: Variable, dtype: DTypeLike, bound: Variable | None) -> Variable:
    """int64 counts, behind a check that they do not overflow the dtype, unless a known bound ensures it."""
    dtype = dtype_name(dtype)
    most = int(DTYPES[dtype].max)
    if most >= 2**63 - 1 or (isinstance(bound, Constant) and (bound.data <= most).all()):
        return counts
    return required(counts, counts <= most, f"A count is too large for {dtype}. Use a wider dtype")


def float_dtype(dtype: DTypeLike | None, *parameters: TensorLike) -> str:
    """The dtype of a continuous sample."""
    given = [as_tensor_variable(x).dtype for x in parameters]
    chosen = upcast(config.floatX, *given) if dtype is None else dtype_name(dtype)
    if not is_float(chosen):
        raise TypeError(f"This distribution needs a float dtype, but got {chosen}. See random_integers.")
    return chosen


def probabilities(value: TensorLike, name: str, distinct: Variable | None = None) -> Variable:
    """Weights along a last axis. For draws without replacement, each row must have `distinct` of them above 0."""
    x = parameter(value)
    if x.ndim == 0:
        raise TypeError("The probabilities need an axis of categories, but got a scalar.")
    rule = f"Each distribution in {name} must be finite, not negative and not all 0"
    too_few = f"Without replacement, size cannot exceed the number of entries of {name} above 0"
    if not isinstance(x, Constant):
        valid = required(x, _categories.are_valid(x), rule)
        return valid if distinct is None else required(valid, (valid > 0).sum(-1) >= distinct, too_few)
    data = x.data.astype("float64")
    required(x, constant((np.isfinite(data) & (data >= 0)).all(-1) & data.any(-1)), rule)
    # Scaled first, so that a narrower dtype turns no weight into 0 or infinity.
    dtype = widened_dtype(config.floatX)
    scaled = np.maximum(data / data.max(-1, keepdims=True, initial=0), DTYPES[dtype].smallest_normal)
    weights = constant(np.where(data > 0, scaled, 0), dtype)
    if distinct is None or not data.size:
        return weights
    enough = elementwise("le", distinct, int(np.count_nonzero(data, -1).min()))
    return (
        required(weights, enough, too_few)
        if isinstance(constant_folded(enough), Constant)
        else checked(weights, f"{too_few}.", enough)
    )

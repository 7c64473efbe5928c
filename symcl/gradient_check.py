"""The numerical side of `verify_grad`: central differences, and their comparison. This module is private."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from symcl.errors import GradientError
from symcl.graph.core import Array
from symcl.graph.dtypes import DTYPES, is_float

_DEFAULTS = {2: (1e-1, 5e-2), 4: (1e-3, 1e-2), 8: (1e-6, 1e-4)}  # the step and the tolerance, by a float's size


def default_step_and_tolerance(dtypes: Iterable[str]) -> tuple[float, float]:
    """Those that suit the narrowest float among the dtypes."""
    return _DEFAULTS[min(DTYPES[dtype].itemsize for dtype in dtypes if is_float(dtype))]


def checked_points(pt: Sequence[ArrayLike]) -> list[Array]:
    """Copies of the arrays at which to differentiate, which must be floats."""
    if not isinstance(pt, list | tuple) or not pt:
        raise TypeError(f"verify_grad needs a list of arrays, one for each argument, but got {pt!r:.80}.")
    points = [np.array(point) for point in pt]
    for position, point in enumerate(points):
        if not is_float(point.dtype.name):
            raise TypeError(f"verify_grad needs floats, but input {position} is {point.dtype}. Fix it inside `fun`.")
    return points


def central_differences(
    run: Callable[..., list[Array]], points: list[Array], position: int, step: float, pools: list[Array]
) -> Array:
    """For each pool of weights, the estimated gradient of one input."""
    point = points[position]
    estimates = np.zeros((len(pools), *point.shape))
    for index in np.ndindex(point.shape):
        above, below = point.copy(), point.copy()
        # Far from zero, a fixed step would be lost in rounding.
        reach = max(step, 4 * float(np.spacing(abs(point[index]))))
        above[index], below[index] = point[index] + reach, point[index] - reach
        high, low = (run(*points[:position], moved, *points[position + 1 :]) for moved in (above, below))
        for row, (a, b) in enumerate(zip(high, low)):
            with np.errstate(invalid="ignore"):  # an infinity that stays put, as in masked logits, has no slope
                change = np.where(a == b, 0, a.astype("float64") - b)
            if not np.isfinite(change).all():
                raise GradientError(
                    f"Output {row} is not finite when element {index} of input {position} moves by {reach:g}. "
                    "Choose a point inside the function's domain, or a smaller eps."
                )
            slopes = change.ravel() / (float(above[index]) - float(below[index]))
            estimates[(slice(None), *index)] += [slopes @ np.resize(pool[row], slopes.size) for pool in pools]
    return estimates


def assert_agreement(position: int, symbolic: Array, numeric: Array, abs_tol: float, rel_tol: float) -> None:
    """Raise `GradientError`, naming the worst element, unless the two gradients of an input agree."""
    if symbolic.shape != numeric.shape:
        raise GradientError(f"Input {position} has shape {numeric.shape}, but its gradient has {symbolic.shape}.")
    with np.errstate(all="ignore"):
        absolute = np.abs(symbolic - numeric)
        relative = absolute / np.maximum(np.abs(symbolic) + np.abs(numeric), 1e-8)
    wrong = ~((absolute <= abs_tol) | (relative <= rel_tol))
    if wrong.any():
        badness = np.where(wrong, np.nan_to_num(absolute, nan=np.inf), -1)
        worst = tuple(map(int, np.unravel_index(badness.argmax(), wrong.shape)))
        raise GradientError(
            f"The gradient of input {position} disagrees with finite differences in {wrong.sum()} of {wrong.size} "
            f"elements. The worst is at {worst}: symbolic {symbolic[worst]:.6g}, numeric {numeric[worst]:.6g}; "
            f"absolute error {absolute[worst]:.3g} (tolerance {abs_tol:g}), "
            f"relative error {relative[worst]:.3g} (tolerance {rel_tol:g})."
        )

"""Checking symbolic gradients against finite differences. This module is private: `symcl.gradient` exports it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symcl.errors import GradientError
from symcl.graph.core import Array, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.interpreter.eager import without_test_values
from symcl.graph.types import TensorType

# For each dtype, the default step and tolerance.
_DEFAULTS = {"float16": (1e-1, 5e-2), "float32": (1e-3, 1e-2), "float64": (1e-6, 1e-4)}
_WEIGHTS = 4093  # a prime, so that the rows of a larger output get different weights


@without_test_values()
def verify_grad(
    fun: Callable[..., Any],
    pt: Sequence[Any],
    n_tests: int = 2,
    rng: Any = None,
    eps: float | None = None,
    out_type: Any = None,
    abs_tol: float | None = None,
    rel_tol: float | None = None,
    mode: Any = None,
    cast_to_output_type: bool = False,
    no_debug_ref: bool = True,
) -> None:
    """Raise `GradientError` unless the gradient of `fun` at the float arrays `pt` agrees with central differences.

    `fun` takes one variable for each array and returns a variable or a list of them. Each of the `n_tests` weighs the
    outputs with new random numbers from `rng` (a NumPy generator of either kind; by default a seeded one).

    An element fails if it is not finite, or if its error exceeds both `abs_tol` and `rel_tol`. These and the step `eps`
    default to suit the least precise dtype among the inputs, the outputs and `out_type`. One function is compiled, in
    `mode`. `cast_to_output_type` and `no_debug_ref` are accepted for Theano's sake and change nothing.
    """
    points = _checked_points(pt)
    if n_tests < 1 or not (eps is None or eps > 0):
        raise ValueError(f"verify_grad needs a positive n_tests and eps, but got {n_tests} and {eps}.")
    inputs = [TensorType(p.dtype, [n == 1 for n in p.shape])(f"input {i}") for i, p in enumerate(points)]
    made = fun(*inputs)
    outputs = list(made) if isinstance(made, list | tuple) else [made]
    if not outputs or not all(isinstance(output, Variable) for output in outputs):
        raise TypeError(f"verify_grad needs a function that returns symbolic variables, but got {made!r:.80}.")
    dtypes = {x.dtype for x in inputs + outputs} | ({np.dtype(out_type).name} if out_type else set())
    step, tolerance = next(defaults for dtype, defaults in _DEFAULTS.items() if dtype in dtypes)
    tolerances = (tolerance if abs_tol is None else abs_tol, tolerance if rel_tol is None else rel_tol)

    run = _compiled(inputs, outputs, mode)
    rng = np.random.default_rng(0) if rng is None else rng
    pools = [rng.uniform(0.5, 1.5, (len(outputs), _WEIGHTS)).astype("float32") for _ in range(n_tests)]
    symbolic = [run(*points, pool)[len(outputs) :] for pool in pools]
    for position in range(len(points)):
        numeric = _differences(lambda *at: run(*at, pools[0])[: len(outputs)], points, position, eps or step, pools)
        for gradients, estimate in zip(symbolic, numeric):
            _compare(position, gradients[position], estimate, *tolerances)


def _checked_points(pt: Sequence[Any]) -> list[Array]:
    if not isinstance(pt, list | tuple) or not pt:
        raise TypeError(f"verify_grad needs a list of arrays, one for each argument, but got {pt!r:.80}.")
    points = [np.array(point) for point in pt]
    for position, point in enumerate(points):
        if not is_float(point.dtype.name):
            raise TypeError(f"verify_grad needs floats, but input {position} is {point.dtype}. Fix it inside `fun`.")
    return points


def _compiled(inputs: list[Variable], outputs: list[Variable], mode: Any) -> Callable[..., list[Array]]:
    """A function of the inputs and a pool of weights that gives the outputs, then the gradients of their weighted sum.

    Weights are dealt out from the pool in turn, because the outputs' shapes are not known before the first call.
    """
    from symcl import function, tensor  # the top level imports this module first
    from symcl.gradient import Lop

    pool = tensor.fmatrix("weights")
    weights = [pool[i][tensor.arange(y.size) % _WEIGHTS].reshape(y.shape, y.ndim) for i, y in enumerate(outputs)]
    gradients = Lop(outputs, inputs, weights, disconnected_inputs="ignore")
    return function([*inputs, pool], outputs + gradients, mode=mode, on_unused_input="ignore", no_default_updates=True)


def _differences(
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


def _compare(position: int, symbolic: Array, numeric: Array, abs_tol: float, rel_tol: float) -> None:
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

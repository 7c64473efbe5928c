"""Random numbers in expressions.

Each draw has its own state, a shared variable that advances at every call of a function that uses the draw. The
generator is Philox4x32-10, so a seed gives the same draws on every device, up to the rounding of float functions.
"""

import secrets
from collections.abc import Sequence
from numbers import Integral

import numpy as np

from symcl.graph.constants import as_size, constant
from symcl.graph.core import Array, Constant, Variable
from symcl.graph.dtypes import dtype_name, is_float, widened_dtype
from symcl.graph.ops.elementwise import cast
from symcl.graph.ops.indexing import take_along_axis
from symcl.graph.ops.sorting import ArgSort
from symcl.graph.ops.views import element_count, extents, pad_left, rebroadcast, reshape
from symcl.graph.scalar.philox import philox
from symcl.tensor.conversion import as_integer, as_shape, as_tensor_variable, checked, sizes_equal
from symcl.tensor.shared_randomstreams import _categories, _sampling
from symcl.tensor.shared_randomstreams._draw_parameters import (
    bounded,
    checked_to_fit,
    float_dtype,
    integer_range,
    parameter,
    probabilities,
    required,
    within_dtype,
    within_integers,
)
from symcl.tensor.shared_randomstreams._random_state import RandomState, Seed, key_from, new_state
from symcl.tensor.shared_randomstreams._sampling import in_dtype
from symcl.tensor.typing import DTypeLike, IntLike, ShapeLike, TensorLike

__all__ = ["MRG_RandomStreams", "RandomStreams"]

_TRUNCATED_DEVIATION = 0.8796256610342398  # of a standard normal cut off at two deviations
_MOST_TRIALS = 2**63 - 1


def _shape(size: ShapeLike | None, ndim: int | None, *parameters: Variable) -> list[Variable]:
    """The sample's extents: `size`, or else those to which the parameters broadcast."""
    rank = max((x.ndim for x in parameters), default=0)
    if size is None:
        aligned = [pad_left(x, max(rank, ndim or 0)) for x in parameters] or [pad_left(as_size(0), ndim or 0)]
        owners = [next((x for x in aligned if not x.broadcastable[a]), aligned[0]) for a in range(aligned[0].ndim)]
        return [extents(x)[axis] for axis, x in enumerate(owners)]
    shape = as_shape(size, ndim)
    if any(isinstance(extent, Constant) and extent.data < 0 for extent in shape):
        raise ValueError(f"A sample's extents cannot be negative, but got size={size!r}.")
    if len(shape) < rank:
        raise ValueError(f"size has {len(shape)} entries, but a parameter of the distribution has {rank} axes.")
    return shape


def _checked_indices(x: Variable, count: Variable, dtype: DTypeLike) -> Variable:
    """`x`, which holds numbers below `count`, behind a check that the dtype tells them all apart."""
    most = integer_range(dtype)[1]
    message = f"{dtype_name(dtype)} cannot number more than {most + 1} elements. Use a wider dtype."
    return checked(x, message, count <= most + 1) if most < 2**53 else x


class _Streams:
    """The base of both kinds of stream: seeding, and the distributions that they share.

    `size` is a tuple of integers or integer scalars, or a shape such as `x.shape`; without it, the sample has the
    parameters' shape. `ndim` is needed only for a shape vector of unknown length. A draw's `rng` is its state (the
    key and the number of calls), and its `update` is the pair that advances it.
    """

    # Theano's MRG_RandomStreams takes any `std` or `p` that a call computes. Checks would make dropout wait.
    _checks_variables = True

    def __init__(self, seed: Seed | None) -> None:
        self.state_updates: list[tuple[RandomState, Variable]] = []
        self.default_instance_seed = secrets.randbits(64) if seed is None else seed
        self.seed()

    def seed(self, seed: Seed | None = None) -> None:
        """Restart all of this object's draws from a seed, by default the one that it was made with."""
        self.rstate = key_from(self.default_instance_seed if seed is None else seed)
        for number, (state, _) in enumerate(self.state_updates):
            state.set_value(self._initial_state(number))

    def updates(self) -> list[tuple[RandomState, Variable]]:
        """The state of each draw, with its next value."""
        return list(self.state_updates)

    def _initial_state(self, number: int) -> Array:
        return np.array([philox(number, 0, self.rstate)[0], 0], "uint64")

    def _new_state(self) -> RandomState:
        number = len(self.state_updates)
        state = new_state(self._initial_state(number), f"random_state{number}")
        self.state_updates.append((state, state.default_update))
        return state

    def _draw(self, state: RandomState, sample: Variable, dtype: DTypeLike, shape: Sequence[Variable] = ()) -> Variable:
        pattern = [isinstance(n, Constant) and n.data == 1 for n in shape] + [False] * (sample.ndim - len(shape))
        draw = rebroadcast(cast(sample, dtype_name(dtype)), pattern)
        draw.rng = draw.rstate = state
        draw.update = (state, state.default_update)
        return draw

    def _uniform(
        self, size: ShapeLike | None, low: TensorLike, high: TensorLike, ndim: int | None, dtype: DTypeLike | None
    ) -> Variable:
        dtype = float_dtype(dtype, low, high)
        low, high = within_dtype(parameter(low), "low", dtype), within_dtype(parameter(high), "high", dtype)
        shape, state = _shape(size, ndim, low, high), self._new_state()
        return self._draw(state, _sampling.uniform(state, shape, low, high, dtype), dtype, shape)

    def _normal(
        self,
        size: ShapeLike | None,
        avg: TensorLike,
        std: TensorLike,
        ndim: int | None,
        dtype: DTypeLike | None,
        cut: float | None = None,
    ) -> Variable:
        """With `cut`, the standard draw is truncated at two deviations and then divided by it."""
        dtype, avg, std = float_dtype(dtype, avg, std), parameter(avg), parameter(std)
        if isinstance(std, Constant) or self._checks_variables:
            std = required(std, ~(std < 0), "std cannot be negative")
        shape, state, wide = _shape(size, ndim, avg, std), self._new_state(), widened_dtype(dtype)
        if cut is None:
            z = _sampling.standard_normal(state, shape, wide)
        else:
            z = _sampling.truncated_normal(state, shape, wide) / constant(cut, wide)
        return self._draw(state, z * in_dtype(std, wide) + in_dtype(avg, wide), dtype, shape)

    def _binomial(
        self, size: ShapeLike | None, n: TensorLike, p: TensorLike, ndim: int | None, dtype: DTypeLike
    ) -> Variable:
        n, p = bounded(parameter(n), "n", _MOST_TRIALS), parameter(p)
        is_single = isinstance(n, Constant) and n.ndim == 0 and n.data == 1
        if isinstance(p, Constant) or self._checks_variables or not is_single:
            p = bounded(p, "p", 1)
        shape, state = _shape(size, ndim, n, p), self._new_state()
        if is_single:
            return self._draw(state, _sampling.bernoulli(state, shape, p), dtype, shape)
        return self._draw(state, checked_to_fit(_sampling.binomial(state, shape, n, p), dtype, n), dtype, shape)

    def _multinomial(
        self, size: ShapeLike | None, n: TensorLike, pvals: TensorLike, ndim: int | None, dtype: DTypeLike
    ) -> Variable:
        n, weights = in_dtype(bounded(parameter(n), "n", _MOST_TRIALS), "int64"), probabilities(pvals, "pvals")
        shape, state = _shape(size, ndim, n, weights.sum(-1)), self._new_state()
        return self._draw(state, checked_to_fit(_categories.counts(state, shape, n, weights), dtype, n), dtype, shape)


class RandomStreams(_Streams):
    """A source of random draws. Without a seed, it takes one from the operating system."""

    def __init__(self, seed: Seed | None = None) -> None:
        super().__init__(seed)

    def uniform(
        self,
        size: ShapeLike | None = None,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Variable:
        """Floats from `low` up to but not including `high`."""
        return self._uniform(size, low, high, ndim, dtype)

    def normal(
        self,
        size: ShapeLike | None = None,
        avg: TensorLike = 0.0,
        std: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Variable:
        """Normal floats."""
        return self._normal(size, avg, std, ndim, dtype)

    def binomial(
        self,
        size: ShapeLike | None = None,
        n: TensorLike = 1,
        p: TensorLike = 0.5,
        ndim: int | None = None,
        dtype: DTypeLike = "int64",
        prob: TensorLike | None = None,
    ) -> Variable:
        """The number of successes in `n` trials with the chance `p`, whose old name is `prob`."""
        return self._binomial(size, n, p if prob is None else prob, ndim, dtype)

    def poisson(
        self,
        size: ShapeLike | None = None,
        lam: TensorLike | None = None,
        ndim: int | None = None,
        dtype: DTypeLike = "int64",
    ) -> Variable:
        """Poisson counts with the mean `lam`, by default 1."""
        mean = bounded(parameter(1 if lam is None else lam), "lam", 2**62)
        shape, state = _shape(size, ndim, mean), self._new_state()
        most = constant(mean.data * 2.0 + 100) if isinstance(mean, Constant) else None  # beyond any sample
        return self._draw(state, checked_to_fit(_sampling.poisson(state, shape, mean), dtype, most), dtype, shape)

    def random_integers(
        self,
        size: ShapeLike | None = None,
        low: TensorLike = 0,
        high: TensorLike = 1,
        ndim: int | None = None,
        dtype: DTypeLike = "int64",
    ) -> Variable:
        """Integers from `low` to `high`, both included."""
        low, high = parameter(low), parameter(high)
        if is_float(low.dtype) or is_float(high.dtype):
            raise TypeError(f"low and high must be integers, but got {low.dtype} and {high.dtype}. See uniform.")
        wide = "uint64" if dtype_name(dtype) == "uint64" else "int64"
        low, high = (in_dtype(within_integers(x, name, dtype), wide) for x, name in ((low, "low"), (high, "high")))
        low = required(low, low <= high, "low cannot exceed high")
        shape, state = _shape(size, ndim, low, high), self._new_state()
        return self._draw(state, cast(_sampling.integers(state, shape, low, high), wide), dtype, shape)

    def multinomial(
        self,
        size: ShapeLike | None = None,
        n: TensorLike = 1,
        pvals: TensorLike = (0.5, 0.5),
        ndim: int | None = None,
        dtype: DTypeLike = "int64",
    ) -> Variable:
        """How often each category comes up in `n` draws, along a new last axis. `pvals` is scaled to sum to 1."""
        return self._multinomial(size, n, pvals, ndim, dtype)

    def permutation(
        self, size: ShapeLike | None = None, n: IntLike = 1, ndim: int | None = None, dtype: DTypeLike = "int64"
    ) -> Variable:
        """Permutations of `range(n)`, along a new last axis."""
        shape, state, n = _shape(size, ndim), self._new_state(), as_integer(n, "n")
        order = ArgSort(len(shape))(_sampling.random_bits(state, [*shape, n]))
        return self._draw(state, _checked_indices(order, n, dtype), dtype, shape)

    def shuffle_row_elements(self, input: TensorLike) -> Variable:
        """`input` shuffled along its last axis, each row on its own. The result's `permutation` is the order."""
        x = as_tensor_variable(input)
        if x.ndim == 0:
            raise TypeError("Shuffling needs an array with at least one axis, but got a scalar.")
        order = self.permutation(extents(x)[:-1], extents(x)[-1])
        shuffled = take_along_axis(x, order, x.ndim - 1)
        shuffled.permutation = order
        return shuffled

    def choice(
        self,
        size: ShapeLike | None = None,
        a: TensorLike = 2,
        replace: bool = True,
        p: TensorLike | None = None,
        ndim: int | None = None,
        dtype: DTypeLike = "int64",
    ) -> Variable:
        """Elements of the vector `a`, or of `range(a)`, with the probabilities `p` or else equal ones.

        Elements of a float vector keep their dtype.
        """
        pool = as_tensor_variable(a)
        if pool.ndim > 1 or (p is not None and as_tensor_variable(p).ndim != 1):
            raise TypeError("choice needs an integer or a vector for a, and a vector for p.")
        shape, state = _shape(size, ndim), self._new_state()
        count, wanted = extents(pool)[0] if pool.ndim else as_integer(pool, "a"), element_count(shape)
        if p is not None:
            weights = probabilities(p, "p", None if replace else wanted)
            weights = checked(
                weights, "p must have one entry for each element of a.", sizes_equal(extents(weights)[0], count)
            )
            index = _categories.choices(state, pad_left(weights, 2), wanted, replace)
        elif replace:
            index = cast(_sampling.uniform_below(state, [wanted], count), "int64")
            index = checked(index, "There are no elements to choose from.", (count > 0) | sizes_equal(wanted, 0))
        else:
            index = ArgSort(0)(_sampling.random_bits(state, [count]))[:wanted]
            index = checked(index, "Without replacement, size cannot exceed the number of elements.", wanted <= count)
        index = reshape(index, shape)
        if pool.ndim == 0:
            return self._draw(state, _checked_indices(index, count, dtype), dtype, shape)
        if is_float(pool.dtype):
            return self._draw(state, pool[index], pool.dtype, shape)
        return self._draw(state, within_integers(_sampling.constant_folded(pool), "a", dtype)[index], dtype, shape)


class MRG_RandomStreams(_Streams):
    """The signatures of Theano's class of this name, on the generator of `RandomStreams`. `nstreams` has no effect."""

    _checks_variables = False

    def __init__(self, seed: Seed | None = 12345) -> None:
        if isinstance(seed, Integral) and seed == 0:
            raise ValueError("The seed of MRG_RandomStreams cannot be 0.")
        super().__init__(seed)

    def uniform(
        self,
        size: ShapeLike,
        low: TensorLike = 0.0,
        high: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: DTypeLike | None = None,
        nstreams: IntLike | None = None,
    ) -> Variable:
        """Floats from `low` up to but not including `high`."""
        return self._uniform(size, low, high, ndim, dtype)

    def normal(
        self,
        size: ShapeLike,
        avg: TensorLike = 0.0,
        std: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: DTypeLike | None = None,
        nstreams: IntLike | None = None,
        truncate: bool = False,
    ) -> Variable:
        """Normal floats. With `truncate` they lie within `2 * std` of `avg`, so their deviation is below `std`."""
        return self._normal(size, avg, std, ndim, dtype, 1 if truncate else None)

    def truncated_normal(
        self,
        size: ShapeLike,
        avg: TensorLike = 0.0,
        std: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: DTypeLike | None = None,
        nstreams: IntLike | None = None,
    ) -> Variable:
        """Truncated normal floats, widened so that their deviation is `std`."""
        return self._normal(size, avg, std, ndim, dtype, _TRUNCATED_DEVIATION)

    def binomial(
        self,
        size: ShapeLike | None = None,
        n: TensorLike = 1,
        p: TensorLike = 0.5,
        ndim: int | None = None,
        dtype: DTypeLike = "int64",
        nstreams: IntLike | None = None,
    ) -> Variable:
        """The number of successes in `n` trials with the chance `p`."""
        return self._binomial(size, n, p, ndim, dtype)

    def multinomial(
        self,
        size: ShapeLike | None = None,
        n: TensorLike = 1,
        pvals: TensorLike | None = None,
        ndim: int | None = None,
        dtype: DTypeLike = "int64",
        nstreams: IntLike | None = None,
    ) -> Variable:
        """How often each category along the last axis of `pvals` comes up in `n` draws."""
        if pvals is None:
            raise TypeError("multinomial needs pvals, with one distribution in each row.")
        return self._multinomial(size, n, pvals, ndim, dtype)

    def choice(
        self,
        size: ShapeLike = 1,
        a: TensorLike | None = None,
        replace: bool = True,
        p: TensorLike | None = None,
        ndim: int | None = None,
        dtype: DTypeLike = "int64",
        nstreams: IntLike | None = None,
    ) -> Variable:
        """`size` column numbers for each row of the matrix `p`, drawn with that row's probabilities."""
        if a is not None or p is None or as_tensor_variable(p).ndim != 2:
            raise TypeError("This choice takes a matrix p and no a. RandomStreams.choice draws from a vector.")
        size = as_integer(size, "size")
        weights, state = probabilities(p, "p", None if replace else size), self._new_state()
        index = _categories.choices(state, weights, size, replace)
        return self._draw(state, _checked_indices(index, extents(weights)[1], dtype), dtype)

    def multinomial_wo_replacement(
        self,
        size: ShapeLike | None = None,
        n: IntLike = 1,
        pvals: TensorLike | None = None,
        ndim: int | None = None,
        dtype: DTypeLike = "int64",
        nstreams: IntLike | None = None,
    ) -> Variable:
        """The old name of `choice(size=n, replace=False, p=pvals)`."""
        return self.choice(n, None, False, pvals, ndim, dtype)

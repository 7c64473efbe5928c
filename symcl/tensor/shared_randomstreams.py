"""Random numbers in expressions.

Each draw has its own state, a shared variable that advances at every call of a function that uses the draw. The
generator is Philox4x32-10, so a seed gives the same draws on every device, up to the rounding of float functions.
"""

import math
import secrets
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from symcl.configuration import config
from symcl.graph.constants import as_size, constant
from symcl.graph.core import Constant, Variable
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.indexing import take_along_axis
from symcl.graph.ops.modifiers import GradientRule
from symcl.graph.ops.running import Cumulative
from symcl.graph.ops.sorting import ArgSort, SearchSorted
from symcl.graph.ops.views import element_count, extents, pad_left, rebroadcast, reshape
from symcl.graph.random import philox
from symcl.graph.types import dtype_name, is_float, upcast
from symcl.tensor import _sampling
from symcl.tensor._random_state import key_from, new_state
from symcl.tensor.conversion import as_integer, as_shape, as_tensor_variable, checked, same
from symcl.tensor.known import known_value

__all__ = ["MRG_RandomStreams", "RandomStreams"]

_NO_GRADIENT = GradientRule(
    "undefined",
    ("A random draw has no gradient for its parameters. Scale and shift a standard draw, or use consider_constant.",),
)
_TRUNCATED_DEVIATION = 0.8796256610342398  # of a standard normal cut off at two deviations


def _parameter(value: Any, name: str, least: float = -math.inf, most: float = math.inf) -> Variable:
    """A parameter as a variable. Its range is checked where its value is known."""
    x = as_tensor_variable(value)
    if not isinstance(x, Constant):
        return _NO_GRADIENT(x) if is_float(x.dtype) else x
    if not np.all((least <= x.data) & (x.data <= most)):
        raise ValueError(f"{name} must lie between {least} and {most}, but got {value!r:.80}.")
    return x


def _in_dtype(x: Variable, dtype: str) -> Variable:
    """Constants are converted at once, so that a float64 one asks nothing of the device."""
    return constant(x.data, dtype) if isinstance(x, Constant) else cast(x, dtype)


def _chance(x: Variable) -> Variable:
    return _in_dtype(x, upcast(config.floatX, "float32"))


def _float_dtype(dtype: Any, *parameters: Variable) -> str:
    chosen = upcast(config.floatX, *(x.dtype for x in parameters)) if dtype is None else dtype_name(dtype)
    if not is_float(chosen):
        raise TypeError(f"This distribution needs a float dtype, but got {chosen}. See random_integers.")
    return chosen


def _shape(size: Any, ndim: int | None, *parameters: Variable) -> list[Variable]:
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


def _leading(weights: Variable) -> Variable:
    """Something with the shape of `weights` less its last axis."""
    if weights.ndim == 0:
        raise TypeError("The probabilities need an axis of categories, but got a scalar.")
    return weights[..., 0]


class _Streams:
    """Seeding, and the distributions that both classes have.

    `size` is a tuple of integers or integer scalars, or a shape such as `x.shape`; without it, the sample has the
    parameters' shape. `ndim` is needed only for a shape vector of unknown length. A draw's `rng` is its state (the
    key and the number of calls), and its `update` is the pair that advances it.
    """

    def __init__(self, seed: Any) -> None:
        self.state_updates: list[tuple[Variable, Variable]] = []
        self.default_instance_seed = secrets.randbits(64) if seed is None else seed
        self.seed()

    def seed(self, seed: Any = None) -> None:
        """Restart all of this object's draws from a seed, by default the one that it was made with."""
        self.rstate = key_from(self.default_instance_seed if seed is None else seed)
        for number, (state, _) in enumerate(self.state_updates):
            state.set_value(self._initial_state(number))

    def updates(self) -> list[tuple[Variable, Variable]]:
        """The state of each draw, with its next value."""
        return list(self.state_updates)

    def _initial_state(self, number: int) -> Any:
        return np.array([philox(number, 0, self.rstate)[0], 0], "uint64")

    def _new_state(self) -> Variable:
        number = len(self.state_updates)
        state = new_state(self._initial_state(number), f"random_state{number}")
        self.state_updates.append((state, state.default_update))
        return state

    def _draw(self, state: Variable, sample: Variable, dtype: Any, shape: Sequence[Variable] = ()) -> Variable:
        pattern = [isinstance(n, Constant) and n.data == 1 for n in shape] + [False] * (sample.ndim - len(shape))
        draw: Any = rebroadcast(cast(sample, dtype_name(dtype)), pattern)
        draw.rng = draw.rstate = state
        draw.update = (state, state.default_update)
        return draw

    def _uniform(self, size: Any, low: Any, high: Any, ndim: int | None, dtype: Any) -> Variable:
        low, high = _parameter(low, "low"), _parameter(high, "high")
        dtype, shape, state = _float_dtype(dtype, low, high), _shape(size, ndim, low, high), self._new_state()
        low, high = _in_dtype(low, dtype), _in_dtype(high, dtype)
        return self._draw(state, _sampling.unit_uniform(state, shape, dtype) * (high - low) + low, dtype, shape)

    def _normal(
        self, size: Any, avg: Any, std: Any, ndim: int | None, dtype: Any, cut: float | None = None
    ) -> Variable:
        """With `cut`, the standard draw is truncated at two deviations and then divided by it."""
        avg, std = _parameter(avg, "avg"), _parameter(std, "std", 0)
        dtype, shape, state = _float_dtype(dtype, avg, std), _shape(size, ndim, avg, std), self._new_state()
        wide = upcast(dtype, "float32")
        if cut is None:
            z = _sampling.standard_normal(state, shape, wide)
        else:
            centred = (_sampling.unit_uniform(state, shape, wide) * 2 - 1) * constant(math.erf(math.sqrt(2)), wide)
            z = _sampling.normal_quantile(centred).clip(-2, 2) / constant(cut, wide)
        return self._draw(state, z * _in_dtype(std, wide) + _in_dtype(avg, wide), dtype, shape)

    def _binomial(self, size: Any, n: Any, p: Any, ndim: int | None, dtype: Any) -> Variable:
        n, p = _parameter(n, "n", 0), _chance(_parameter(p, "p", 0, 1))
        shape, state = _shape(size, ndim, n, p), self._new_state()
        if n.ndim == 0 and known_value(n) == 1:
            return self._draw(state, _sampling.unit_uniform(state, shape, p.dtype) < p, dtype, shape)
        rarer, trials = elementwise("minimum", p, 1 - p), cast(n, "int64")
        count = elementwise("minimum", _sampling.counts(state, shape, cast(n, p.dtype) * rarer, rarer), trials)
        return self._draw(state, elementwise("switch", rarer < p, trials - count, count), dtype, shape)

    def _multinomial(self, size: Any, n: Any, pvals: Any, ndim: int | None, dtype: Any) -> Variable:
        n, weights = _in_dtype(_parameter(n, "n", 0), "int64"), _chance(_parameter(pvals, "pvals", 0))
        shape, state = _shape(size, ndim, n, _leading(weights)), self._new_state()
        most = as_integer(n.max() if n.ndim else n)
        return self._draw(state, _sampling.category_counts(state, shape, n, most, weights, "int32"), dtype, shape)


class RandomStreams(_Streams):
    """A source of random draws. Without a seed, it takes one from the operating system."""

    def __init__(self, seed: Any = None) -> None:
        super().__init__(seed)

    def uniform(
        self, size: Any = None, low: Any = 0.0, high: Any = 1.0, ndim: int | None = None, dtype: Any = None
    ) -> Variable:
        """Floats between `low` and `high`."""
        return self._uniform(size, low, high, ndim, dtype)

    def normal(
        self, size: Any = None, avg: Any = 0.0, std: Any = 1.0, ndim: int | None = None, dtype: Any = None
    ) -> Variable:
        """Normal floats."""
        return self._normal(size, avg, std, ndim, dtype)

    def binomial(
        self,
        size: Any = None,
        n: Any = 1,
        p: Any = 0.5,
        ndim: int | None = None,
        dtype: Any = "int64",
        prob: Any = None,
    ) -> Variable:
        """The number of successes in `n` trials with the chance `p`, whose old name is `prob`."""
        return self._binomial(size, n, p if prob is None else prob, ndim, dtype)

    def poisson(self, size: Any = None, lam: Any = None, ndim: int | None = None, dtype: Any = "int64") -> Variable:
        """Poisson counts with the mean `lam`, by default 1."""
        mean = _chance(_parameter(1 if lam is None else lam, "lam", 0, 2**62))
        shape, state = _shape(size, ndim, mean), self._new_state()
        return self._draw(state, _sampling.counts(state, shape, mean, constant(0, mean.dtype)), dtype, shape)

    def random_integers(
        self, size: Any = None, low: Any = 0, high: Any = 1, ndim: int | None = None, dtype: Any = "int64"
    ) -> Variable:
        """Integers from `low` to `high`, both included."""
        low, high = as_tensor_variable(low), as_tensor_variable(high)
        if is_float(low.dtype) or is_float(high.dtype):
            raise TypeError(f"low and high must be integers, but got {low.dtype} and {high.dtype}. See uniform.")
        if (reversed_range := known_value(high < low)) is not None and reversed_range.any():
            raise ValueError(f"low cannot exceed high, but got {low} and {high}.")
        shape, state, low = _shape(size, ndim, low, high), self._new_state(), cast(low, "int64")
        bits, span = _sampling.random_bits(state, shape), cast(cast(high, "int64") - low + 1, "uint64")
        offset = elementwise("switch", span, bits % span, bits)  # a span of 2 ** 64 has wrapped to 0
        return self._draw(state, low + cast(offset, "int64"), dtype, shape)

    def multinomial(
        self, size: Any = None, n: Any = 1, pvals: Any = (0.5, 0.5), ndim: int | None = None, dtype: Any = "int64"
    ) -> Variable:
        """How often each category comes up in `n` draws, along a new last axis. `pvals` is scaled to sum to 1."""
        return self._multinomial(size, n, pvals, ndim, dtype)

    def permutation(self, size: Any = None, n: Any = 1, ndim: int | None = None, dtype: Any = "int64") -> Variable:
        """Permutations of `range(n)`, along a new last axis."""
        shape, state = _shape(size, ndim), self._new_state()
        order = ArgSort(len(shape))(_sampling.random_bits(state, [*shape, as_integer(n, "n")]))
        return self._draw(state, order, dtype, shape)

    def shuffle_row_elements(self, input: Any) -> Variable:
        """`input` shuffled along its last axis, each row on its own. The result's `permutation` is the order."""
        x = as_tensor_variable(input)
        if x.ndim == 0:
            raise TypeError("Shuffling needs an array with at least one axis, but got a scalar.")
        order = self.permutation(extents(x)[:-1], extents(x)[-1])
        shuffled: Any = take_along_axis(x, order, x.ndim - 1)
        shuffled.permutation = order
        return shuffled

    def choice(
        self,
        size: Any = None,
        a: Any = 2,
        replace: bool = True,
        p: Any = None,
        ndim: int | None = None,
        dtype: Any = "int64",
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
            weights = _chance(_parameter(p, "p", 0))
            weights = checked(weights, "p must have one entry for each element of a.", same(extents(weights)[0], count))
        if not replace:
            order = (
                ArgSort(0)(_sampling.random_bits(state, [count]))
                if p is None
                else _sampling.weighted_order(state, [count], weights)
            )
            order = checked(order, "Without replacement, size cannot exceed the number of elements.", wanted <= count)
            index = reshape(order[:wanted], shape)
        elif p is None:
            index = cast(_sampling.random_bits(state, shape) % cast(count, "uint64"), "int64")
            index = checked(index, "There are no elements to choose from.", (count > 0) | same(wanted, 0))
        else:
            bounds = Cumulative(0, "sum")(weights)
            index = SearchSorted("right")(bounds, _sampling.unit_uniform(state, shape, weights.dtype) * bounds[-1])
        return self._draw(
            state, pool[index] if pool.ndim else index, pool.dtype if is_float(pool.dtype) else dtype, shape
        )


class MRG_RandomStreams(_Streams):
    """The signatures of Theano's class of this name, on the generator of `RandomStreams`. `nstreams` has no effect."""

    def __init__(self, seed: Any = 12345) -> None:
        if isinstance(seed, Integral) and seed == 0:
            raise ValueError("The seed of MRG_RandomStreams cannot be 0.")
        super().__init__(seed)

    def uniform(
        self,
        size: Any,
        low: Any = 0.0,
        high: Any = 1.0,
        ndim: int | None = None,
        dtype: Any = None,
        nstreams: Any = None,
    ) -> Variable:
        """Floats between `low` and `high`."""
        return self._uniform(size, low, high, ndim, dtype)

    def normal(
        self,
        size: Any,
        avg: Any = 0.0,
        std: Any = 1.0,
        ndim: int | None = None,
        dtype: Any = None,
        nstreams: Any = None,
        truncate: bool = False,
    ) -> Variable:
        """Normal floats. With `truncate` they lie within `2 * std` of `avg`, so their deviation is below `std`."""
        return self._normal(size, avg, std, ndim, dtype, 1 if truncate else None)

    def truncated_normal(
        self,
        size: Any,
        avg: Any = 0.0,
        std: Any = 1.0,
        ndim: int | None = None,
        dtype: Any = None,
        nstreams: Any = None,
    ) -> Variable:
        """Truncated normal floats, widened so that their deviation is `std`."""
        return self._normal(size, avg, std, ndim, dtype, _TRUNCATED_DEVIATION)

    def binomial(
        self,
        size: Any = None,
        n: Any = 1,
        p: Any = 0.5,
        ndim: int | None = None,
        dtype: Any = "int64",
        nstreams: Any = None,
    ) -> Variable:
        """The number of successes in `n` trials with the chance `p`."""
        return self._binomial(size, n, p, ndim, dtype)

    def multinomial(
        self,
        size: Any = None,
        n: Any = 1,
        pvals: Any = None,
        ndim: int | None = None,
        dtype: Any = "int64",
        nstreams: Any = None,
    ) -> Variable:
        """How often each category along the last axis of `pvals` comes up in `n` draws."""
        if pvals is None:
            raise TypeError("multinomial needs pvals, with one distribution in each row.")
        return self._multinomial(size, n, pvals, ndim, dtype)

    def choice(
        self,
        size: Any = 1,
        a: Any = None,
        replace: bool = True,
        p: Any = None,
        ndim: int | None = None,
        dtype: Any = "int64",
        nstreams: Any = None,
    ) -> Variable:
        """`size` column numbers for each row of the matrix `p`, drawn with that row's probabilities."""
        if a is not None or p is None or as_tensor_variable(p).ndim != 2:
            raise TypeError("This choice takes a matrix p and no a. RandomStreams.choice draws from a vector.")
        weights, size, state = _chance(_parameter(p, "p", 0)), as_integer(size, "size"), self._new_state()
        rows, columns = extents(weights)
        if replace:
            bounds = Cumulative(1, "sum")(weights).dimshuffle(0, "x", 1)
            points = _sampling.unit_uniform(state, [rows, size], weights.dtype) * bounds[:, :, -1]
            return self._draw(state, (bounds <= points.dimshuffle(0, 1, "x")).sum(axis=2), dtype)
        weights = checked(weights, "Without replacement, size cannot exceed the number of columns.", size <= columns)
        return self._draw(state, _sampling.weighted_order(state, [rows, columns], weights)[:, :size], dtype)

    def multinomial_wo_replacement(
        self,
        size: Any = None,
        n: Any = 1,
        pvals: Any = None,
        ndim: int | None = None,
        dtype: Any = "int64",
        nstreams: Any = None,
    ) -> Variable:
        """The old name of `choice(size=n, replace=False, p=pvals)`."""
        return self.choice(n, None, False, pvals, ndim, dtype)

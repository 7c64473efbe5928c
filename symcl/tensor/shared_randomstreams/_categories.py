"""Categorical and multinomial samplers, whose float weights lie along a last axis.

The weights become integers, whose prefix sums are exact. So each category's chance is as accurate as its weight,
however many there are, and one of weight 0 never comes up. Invalid weights give valid indices, for callers to refuse.
"""

from symcl.graph.constants import as_size, constant
from symcl.graph.core import Constant, Variable
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.indexing import Gather
from symcl.graph.ops.prefix_scans import Cumulative
from symcl.graph.ops.reductions import MaxWithIdentity, Reduce
from symcl.graph.ops.sorting import ArgSort, SearchSorted
from symcl.graph.ops.views import Iota, broadcast, element_count, extents, pad_left, pad_right, reshape, restore_axes
from symcl.tensor.conversion import checked
from symcl.tensor.loops.scanning import scan
from symcl.tensor.shared_randomstreams import _sampling
from symcl.tensor.shared_randomstreams._sampling import Extents, StreamState

_FEW_TRIALS = 64  # up to this many are drawn one by one


def _along_last(kind: str, x: Variable, dtype: str) -> Variable:
    """A sum or maximum that keeps its axis."""
    axes = (x.ndim - 1,)
    reduction = MaxWithIdentity if kind == "max" else Reduce
    return restore_axes(reduction(axes, kind, dtype, dtype)(x), axes)


def are_valid(weights: Variable) -> Variable:
    """For each row, whether its weights are finite, not negative and not all 0."""
    is_bad = ~(weights >= 0) | elementwise("isinf", weights)
    return ~is_bad.any(-1) & (weights > 0).any(-1)


def _integer_weights(weights: Variable, parts: Variable | None = None) -> Variable:
    """int64 in proportion to the weights. Each row adds up to about 2 ** 62, or that over `parts`."""
    weights = _sampling.for_sampling(weights)
    dtype = weights.dtype
    relative = weights / _along_last("max", weights, dtype)  # whose sum cannot overflow
    relative = elementwise("switch", (relative > 0) & (relative < 2), relative, 0)
    total = elementwise("maximum", _along_last("sum", relative, dtype), 1)
    return cast(
        relative * (constant(2.0**62, dtype) / (total if parts is None else total * cast(parts, dtype))), "int64"
    )


def _points(state: StreamState, shape: Extents, totals: Variable) -> Variable:
    return cast(_sampling.uniform_below(state, shape, totals), "int64")


def choices(state: StreamState, weights: Variable, count: Variable, replace: bool) -> Variable:
    """`count` int64 categories for each row of a matrix. Without replacement, there must be as many columns."""
    rows, columns = extents(weights)
    is_single = isinstance(count, Constant) and count.data == 1
    if not replace and not is_single:
        message = "Without replacement, size cannot exceed the number of categories."
        return checked(_order(state, weights), message, count <= columns)[:, :count]
    if is_single:
        shares = _integer_weights(weights)
        points = _points(state, [rows, count], _along_last("sum", shares, "int64"))
        found = _along_last("sum", Cumulative(1, "sum")(shares) <= points, "int64")
    else:
        # One table holds all the rows, so that one search serves them.
        shares = _integer_weights(weights, rows)
        bounds = Cumulative(0, "sum")(reshape(shares, [rows * columns]))
        totals = _along_last("sum", shares, "int64")
        points = Cumulative(0, "sum")(totals) - totals + _points(state, [rows, count], totals)
        found = SearchSorted("right")(bounds, points) - pad_right(Iota()(rows) * columns, 2)
    return elementwise("maximum", elementwise("minimum", found, columns - 1), 0)


def _order(state: StreamState, weights: Variable) -> Variable:
    """The order of drawing without replacement: an exponential race. Weights of 0 come last."""
    weights, shape = _sampling.for_sampling(weights), extents(weights)
    times = elementwise("log", _sampling.standard_exponential(state, shape, weights.dtype)) - elementwise(
        "log", weights
    )
    times = elementwise("switch", abs(times) < 1023, times, 1023)
    # Among millions of floats many are equal. Random bits below them keep the sort from favouring the first.
    ties = _sampling.bit_field(_sampling.random_bits(state, shape, "high"), 0, 28)
    return ArgSort(weights.ndim - 1)(cast(times * constant(2.0**24, times.dtype), "int64") * 2**28 + ties)


def counts(state: StreamState, shape: Extents, trials: Variable, weights: Variable) -> Variable:
    """How often each category comes up, as int64. The trials and the rows of weights broadcast to `shape`."""
    shares = _integer_weights(pad_left(weights, len(shape) + 1))
    upper = Cumulative(len(shape), "sum")(shares)
    if not (isinstance(trials, Constant) and trials.ndim == 0 and trials.data <= _FEW_TRIALS):
        return _counts_by_halves(state, shape, trials, upper, _sampling.for_sampling(weights).dtype)
    points = pad_right(_points(state, [*shape, trials], _along_last("sum", shares, "int64")), len(shape) + 2)
    lower, upper = (restore_axes(bound, [len(shape)]) for bound in (upper - shares, upper))
    return Reduce((len(shape),), "sum", "int64", "int32")((lower <= points) & (points < upper))


def _counts_by_halves(state: StreamState, shape: Extents, trials: Variable, upper: Variable, dtype: str) -> Variable:
    """A binomial draw splits the trials of a block of categories between its halves, until each block is one.

    Every category holds the count of its block, and repeats the block's draw. The time does not grow with the trials.
    """
    size, rank = extents(upper)[-1], upper.ndim
    table, rows = reshape(upper, [element_count(extents(upper))]), extents(upper)[:-1]
    table_rows, sample_rows = (pad_right(_sampling.positions(lead) * size, rank) for lead in (rows, shape))
    place, key, calls = pad_left(Iota()(size), rank), state[0], state[1]

    def before(end: Variable) -> Variable:
        last = elementwise("minimum", end, size) - 1
        return elementwise("switch", last < 0, 0, Gather((0,))(table, table_rows + elementwise("maximum", last, 0)))

    def split(half: Variable, count: Variable) -> Variable:
        start = place & -(2 * half)
        middle = start + half
        left, right = before(middle) - before(start), before(middle + half) - before(middle)
        chance = cast(elementwise("minimum", left, right), dtype) / cast(elementwise("maximum", left + right, 1), dtype)
        bits = elementwise("philox_low", sample_rows + middle, calls, key)
        rarer = _sampling.rare_successes(bits, count, chance)
        return elementwise("switch", elementwise("eq", place < middle, left < right), rarer, count - rarer)

    halves = constant([2**power for power in range(61, -1, -1)], "int64")
    levels = elementwise("maximum", (halves < size).sum(), as_size(1))
    first = broadcast(pad_right(pad_left(trials, rank - 1), rank), [*shape, size])
    return scan(split, sequences=halves[-levels:], outputs_info=first)[0][-1]

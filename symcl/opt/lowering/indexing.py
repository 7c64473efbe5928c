"""Rules for gathering, scattering, sorting and searching, and for the checks that kernels make."""

from collections.abc import Sequence

from symcl.graph.core import Apply
from symcl.graph.dtypes import widened_dtype
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.indexing import Gather, Scatter, out_of_range
from symcl.graph.ops.sorting import ArgSort, SearchSorted
from symcl.graph.shapes.integers import Integer, Shape, extreme, flatten, product, symbols_of
from symcl.opt.ir.library import BinarySearch, LibraryCall, MergeRuns, SegmentSum, SortRuns
from symcl.opt.ir.tensors import Map, Source, Tensor, axes_of
from symcl.opt.ir.updates import SortedWrites, written
from symcl.opt.ir.values import (
    ALWAYS,
    Checked,
    Convert,
    IndexCheck,
    Read,
    Value,
    call,
    choose,
    convert,
    fits,
    index_value,
    integer_of,
    literal,
    split_position,
)
from symcl.opt.lowering.context import (
    Lowering,
    converted,
    define,
    lowers,
    read,
    read_broadcast,
    reshaped,
    stored,
    transposed,
)
from symcl.opt.lowering.updates import pays_in_place, updated
from symcl.opt.lowering.views import neutral, with_unit_axes

_LEAST_RUN = 32  # keys that are sorted by counting, before the merges


def _position_dtype(extent: Integer) -> str:
    return "int32" if fits(extent, "int32") else "int64"


def _source_of(lowering: Lowering, index: Value, extent: Integer) -> Source | None:
    """The input or constant whose elements the index only copies, through casts that keep any valid index."""
    while True:
        if isinstance(index, Convert) and fits(-extent, index.dtype) and fits(extent, index.dtype):
            index = index.operand
        elif isinstance(index, Read) and isinstance(index.tensor, Map):
            index = index.tensor.body
        elif isinstance(index, Read) and isinstance(index.tensor, Source):
            return None if index.tensor in lowering.states else index.tensor  # the host sees only a state's first value
        else:
            return None


def _checked(lowering: Lowering, node: Apply, index: Tensor, axis: int, extent: Integer) -> Tensor:
    """The indices as positions from the start, from a kernel that reports any that is out of range."""
    key = (Checked, read(index, index.axes), index.shape, extent)
    if key not in lowering.shared:
        check = IndexCheck(len(lowering.checks), axis, extent, node, _source_of(lowering, key[1], extent))
        body = Checked(_position_dtype(extent), key[1], check)
        lowering.checks[check] = lowering.shared[key] = Map(index.shape, body.dtype, body, materialised=True, node=node)
    return lowering.shared[key]


def _positions(lowering: Lowering, op: Gather | Scatter, node: Apply, region: Shape) -> list[Tensor]:
    """Each index as positions from the start: a formula that the host proved in range, or checked by a kernel."""
    x, shape_env = lowering.tensors[node.inputs[0]], lowering.shape_env
    results: list[Tensor] = []
    for axis, variable in zip(op.axes, op.indices(node), strict=True):
        index, extent = with_unit_axes(lowering, lowering.tensors[variable], region[: variable.ndim]), x.shape[axis]
        formula = lowering.host.integers.get(variable, integer_of(read(index, index.axes)))
        if formula is not None:
            low, high = extreme(formula, False), extreme(formula, True)
            if shape_env.at_least(low, -extent) and shape_env.at_least(extent - 1, high):
                if shape_env.at_least(low, 0) or not shape_env.at_least(high, 0):
                    start = 0 if shape_env.at_least(low, 0) else extent
                    results.append(Map(index.shape, "int64", index_value(formula + start)))
                    continue
            elif low == high:
                raise IndexError(out_of_range(axis, shape_env.value(extent), shape_env.value(low)))
        if extent == 0:
            raise IndexError(out_of_range(axis, 0))
        results.append(_checked(lowering, node, index, axis, extent))
    return results


@lowers(Assert)
def _assert(lowering: Lowering, op: Assert, node: Apply, shape: Shape) -> Tensor:
    (x, holds), shape_env = lowering.operands(node), lowering.shape_env
    if node.inputs[1] not in lowering.host.computable:
        # A failure is the index 1 into an axis of extent 1, so the status word and its readers serve both.
        _checked(lowering, node, define((), lambda: convert(call("invert", read(holds, ())), "int32")), 0, 1)
    elif shape_env.equal(shape_env.integer(node.inputs[1]), 0):
        raise op.failure()
    return x


def _nothing(lowering: Lowering, op: Gather | Scatter, node: Apply, region: Shape) -> Tensor | None:
    """An empty tensor if the region is empty. Whatever indices there are must still be in range."""
    region = tuple(extent if lowering.shape_env.at_least(extent, 1) else 0 for extent in region)
    if 0 not in region:
        return None
    if 0 not in region[: node.inputs[-1].ndim]:
        _positions(lowering, op, node, region)
    return define(region, lambda *i: literal(0, lowering.dtype(node.outputs[0].dtype)))


def look_up(x: Tensor, position: Sequence[Integer | Value]) -> Value:
    """One element, where some of the position may be computed."""
    fixed, lookups = split_position(position)
    return Read(x.dtype, x, fixed, ALWAYS, lookups) if lookups else read(x, fixed)


def _without_transposition(x: Tensor) -> tuple[Tensor, list[int]]:
    """The tensor behind a transposed view, and its axis for each of the view's, so that a look-up needs no copy."""
    value = read(x, x.axes)
    if isinstance(value, Read) and 1 not in x.shape and sorted(map(str, value.position)) == sorted(map(str, x.axes)):
        return value.tensor, [value.position.index(axis) for axis in x.axes]
    return x, list(range(len(x.shape)))


def _just_written(lowering: Lowering, op: Gather, node: Apply) -> Tensor | None:
    """`values`, if the node reads back an `x[i] = values` of the same stage, for scalar indices."""
    x, *indices = node.inputs
    if x.owner is None or x.owner.op != Scatter(op.axes, add=False) or isinstance(lowering.tensors[x], Source):
        return None
    return lowering.tensors[x.owner.inputs[1]] if x.owner.inputs[2:] == indices and not indices[0].ndim else None


@lowers(Gather)
def _gather(lowering: Lowering, op: Gather, node: Apply, shape: Shape) -> Tensor:
    if empty := _nothing(lowering, op, node, shape):
        return empty
    positions, rank = _positions(lowering, op, node, shape), node.inputs[1].ndim
    if written_values := _just_written(lowering, op, node):
        values = with_unit_axes(lowering, written_values, shape)
        return define(shape, lambda *i: read_broadcast(values, i))
    x, places = _without_transposition(lowering.operands(node)[0])

    def body(*i: Integer) -> Value:
        chosen = {axis: read_broadcast(index, i[:rank]) for axis, index in zip(op.axes, positions, strict=True)}
        others = iter(i[rank:])
        position = [chosen[axis] if axis in chosen else next(others) for axis in range(len(places))]
        return look_up(x, [position[places.index(axis)] for axis in range(len(places))])

    return define(shape, body)


@lowers(Scatter)
def _scatter(lowering: Lowering, op: Scatter, node: Apply, shape: Shape) -> Tensor:
    x, values = lowering.operands(node)[:2]
    region, rank = op.region(node, lowering.shape_env), node.inputs[2].ndim
    if _nothing(lowering, op, node, region):
        return x
    values = with_unit_axes(lowering, values, region)
    positions = dict(zip(op.axes, _positions(lowering, op, node, region), strict=True))
    own = axes_of(region[:rank])
    formulas = {axis: integer_of(read_broadcast(index, own)) for axis, index in positions.items()}
    in_place = pays_in_place(lowering, node, product(region))

    def target(*i: Integer) -> list[Integer | Value]:
        columns = iter(i[rank:])
        return [read_broadcast(positions[a], i[:rank]) if a in positions else next(columns) for a in range(len(shape))]

    if not all(i == 0 or i in formulas.values() for i in own):
        writes = _sorted_writes(lowering, x, positions, region[:rank])
        if in_place or 2 * lowering.estimate(product(region)) <= lowering.estimate(x.size):
            return updated(x, region, target, lambda *i: read_broadcast(values, i), op.add, writes)
        return _dense_scatter(x, values, op.axes, region, writes, op.add)
    if in_place:
        return updated(x, region, target, lambda *i: read_broadcast(values, i), op.add)

    def body(*i: Integer) -> Value:
        """Some index counts along each axis of the region, as in `x[arange(n), y]`, so only one write can land here."""
        counters = [None if j == 0 else next(a for a, formula in formulas.items() if formula == j) for j in own]
        write = [0 if axis is None else i[axis] for axis in counters]
        inside = [extent - 1 - j for j, extent in zip(write, region, strict=False)]
        old = read(x, i)
        new = read_broadcast(values, [*write, *(j for a, j in enumerate(i) if a not in positions)])
        otherwise = neutral(old) if op.add else old
        for axis, index in positions.items():
            place = read_broadcast(index, write)
            if (formula := integer_of(place)) is None:
                new = call("switch", call("eq", place, index_value(i[axis], place.dtype)), new, otherwise)
            elif symbols_of(formula - i[axis]) or formula != i[axis]:
                inside += [formula - i[axis], i[axis] - formula]
        return written(old, choose(inside, new, otherwise), op.add)

    return define(shape, body)


def _sorted_writes(lowering: Lowering, x: Tensor, positions: dict[int, Tensor], shape: Shape) -> SortedWrites:
    """The writes sorted by target. Those to one target are then taken in order, so every run gives the same."""
    extents, writes = [x.shape[axis] for axis in positions], product(shape)
    dtype = _position_dtype(product(extents) + 1)

    def target_of(*i: Integer) -> Value:
        result, *places = (convert(read_broadcast(index, i), dtype) for index in positions.values())
        for extent, place in zip(extents[1:], places, strict=True):
            result = call("add", call("mul", result, index_value(extent, dtype)), place)
        return result

    targets = define(shape, target_of)
    if (key := (SortedWrites, targets.body, shape)) not in lowering.shared:  # as for an optimiser's several tables
        lowering.shared[key] = _sorting_order(lowering, stored(reshaped(targets, (writes,))), writes)
    order = lowering.shared[key]
    assert isinstance(order, LibraryCall)
    return SortedWrites(len(shape), order.arrays["keys"], order)


def _dense_scatter(
    x: Tensor, values: Tensor, axes: Sequence[int], region: Shape, sorted_writes: SortedWrites, add: bool
) -> Tensor:
    """A scatter with about as many writes as targets, or more. Each target searches for its own."""
    (rank, keys, order), extents = sorted_writes, [x.shape[axis] for axis in axes]
    targets, writes, inner = product(extents), product(region[:rank]), product(region[rank:])
    in_order = define((writes,), lambda p: look_up(keys, [read(order, (p,))]))
    starts = _search(in_order, define((targets + 1,), lambda t: index_value(t, keys.dtype)), "left")
    rows = reshaped(define(region, lambda *i: read_broadcast(values, i)), (writes, inner))
    if add:
        inputs = {"starts": starts, "order": order, "values": stored(converted(rows, widened_dtype(x.dtype)))}
        sums = SegmentSum((targets, inner), widened_dtype(x.dtype), inputs, {"inner": inner}, targets * inner)

    def body(*i: Integer) -> Value:
        target = flatten([i[axis] for axis in axes], extents)
        column = flatten([j for axis, j in enumerate(i) if axis not in axes], region[rank:])
        if add:
            return written(read(x, i), read(sums, (target, column)), True)
        first, end = read(starts, (target,)), read(starts, (target + 1,))
        last = look_up(order, [call("maximum", call("sub", end, 1), 0)])
        return call("switch", call("gt", end, first), look_up(rows, [last, column]), read(x, i))

    return define(x.shape, body)


def _search(sequence: Tensor, values: Tensor, side: str) -> Tensor:
    inputs = {
        name: stored(converted(x, widened_dtype(x.dtype))) for name, x in (("keys", sequence), ("values", values))
    }
    length = sequence.shape[0]
    dtype = _position_dtype(length)
    return BinarySearch(values.shape, dtype, inputs, {"length": length}, values.size, side)


@lowers(SearchSorted)
def _search_sorted(lowering: Lowering, op: SearchSorted, node: Apply, shape: Shape) -> Tensor:
    sequence, values = lowering.operands(node)
    return define(shape, lambda *i: index_value(0)) if 0 in sequence.shape else _search(sequence, values, op.side)


def _first_run(lowering: Lowering, keys: Tensor, length: Integer) -> int:
    """How many keys to sort by counting. That is quadratic, but each doubling spares the launch of a merge."""
    run, heuristics = _LEAST_RUN, lowering.heuristics
    longest = heuristics.comparisons_for_launch * lowering.target.compute_units // lowering.estimate(keys.size)
    while run < min(lowering.estimate(length), longest):
        run *= 2
    return run


def _sorting_order(lowering: Lowering, keys: Tensor, length: Integer) -> Tensor:
    """A stable merge sort of each line along the last axis of stored keys."""
    limit = length if isinstance(length, int) else 1023
    while not lowering.shape_env.at_least(limit, length):
        limit = limit * 64 + 63  # spare merges only copy, and let one plan serve many lengths
    dtype, run = _position_dtype(length), _first_run(lowering, keys, length)
    order: Tensor = SortRuns(keys.shape, dtype, {"keys": keys}, {"length": length, "run": run}, keys.size)
    while run < limit:
        inputs = {"keys": keys, "order": order}
        order = MergeRuns(keys.shape, dtype, inputs, {"length": length, "run": run}, keys.size)
        run *= 2
    return order


@lowers(ArgSort)
def _arg_sort(lowering: Lowering, op: ArgSort, node: Apply, shape: Shape) -> Tensor:
    (x,) = lowering.operands(node)
    last = [*(axis for axis in range(len(shape)) if axis != op.axis), op.axis]
    order = _sorting_order(lowering, stored(converted(transposed(x, last), widened_dtype(x.dtype))), shape[op.axis])
    return transposed(order, [last.index(axis) for axis in range(len(shape))])

"""Simplification of views and extents. A node is dropped only if every check that it makes is still made."""

from symcl.graph.constants import constant_size
from symcl.graph.core import Apply, Constant, Variable
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.indexing import Scatter
from symcl.graph.ops.prefix_scans import Cumulative
from symcl.graph.ops.reductions import Moments, Reduce
from symcl.graph.ops.slicing import SetSlice, Slice
from symcl.graph.ops.softmax import Softmax
from symcl.graph.ops.sorting import ArgSort
from symcl.graph.ops.views import Broadcast, DimShuffle, Extent, Rebroadcast, Reshape, ShapeCheck, dimshuffle
from symcl.graph.rewriting.engine import Rewriter, rule_for
from symcl.graph.rewriting.patterns import MAX_MATCH_DEPTH


@rule_for(DimShuffle)
def compose_dimshuffles(node: Apply, graph: Rewriter) -> Variable | None:
    """Two dimshuffles are one, or none."""
    assert isinstance(node.op, DimShuffle)
    (x,), order = node.inputs, node.op.new_order
    if x.owner is not None and isinstance(x.owner.op, DimShuffle):
        inner = x.owner.op.new_order
        return dimshuffle(x.owner.inputs[0], [axis if isinstance(axis, str) else inner[axis] for axis in order])
    return x if order == tuple(range(x.ndim)) else None


@rule_for(Rebroadcast)
def compose_rebroadcasts(node: Apply, graph: Rewriter) -> Variable | None:
    """A change of pattern that changes nothing, or whose checks the next one repeats."""
    (x,), pattern = node.inputs, node.outputs[0].broadcastable
    if x.broadcastable == pattern:
        return x
    if x.owner is None or not isinstance(x.owner.op, Rebroadcast):
        return None
    (inner,) = x.owner.inputs
    flags = zip(inner.broadcastable, x.broadcastable, pattern)
    return inner if all(before or after or not between for before, between, after in flags) else None


def _extent_source(extent: Variable) -> tuple[Variable, int] | None:
    """The array and axis whose extent this is."""
    node = extent.owner
    return (node.inputs[0], node.op.axis) if node is not None and isinstance(node.op, Extent) else None


def _adds_no_error(extent: Variable, beside: Variable) -> bool:
    """Whether finding an extent can raise no error that finding the one `beside` it would not."""
    if isinstance(extent, Constant):
        return int(extent.data) >= 0
    source_axis, other = _extent_source(extent), _extent_source(beside)
    return source_axis is not None and (
        source_axis[0].owner is None or (other is not None and source_axis[0] is other[0])
    )


def _unchecked_source(x: Variable, axis: int) -> tuple[Variable, int] | None:
    """An input with an axis of the same extent, if the node between them accepts every shape."""
    node = x.owner
    if node is None:
        return None
    op = node.op
    if isinstance(op, Elemwise):
        arrays = {y for y in node.inputs if y.owner is not None or not all(y.broadcastable)}
        return (arrays.pop(), axis) if len(arrays) == 1 else None
    if isinstance(op, DimShuffle):
        source = op.new_order[axis]
        return None if isinstance(source, str) else (node.inputs[0], source)
    if isinstance(op, Moments) or (isinstance(op, Reduce) and op.kind in ("sum", "prod")):
        return node.inputs[0], [a for a in range(node.inputs[0].ndim) if a not in op.axes][axis]
    return (node.inputs[0], axis) if isinstance(op, ArgSort | Cumulative | Softmax) else None


def _earliest_source(x: Variable, axis: int) -> tuple[Variable, int]:
    for _ in range(MAX_MATCH_DEPTH):
        if (source := _unchecked_source(x, axis)) is None:
            break
        x, axis = source
    return x, axis


@rule_for(Extent)
def lift_extent(node: Apply, graph: Rewriter) -> Variable | None:
    """Take the extent from an earlier array, so that a shape does not keep a computation in the graph."""
    assert isinstance(node.op, Extent)
    (x,), axis = node.inputs, node.op.axis
    if x.owner is not None and isinstance(x.owner.op, Broadcast):
        value, *shape = x.owner.inputs
        is_fill = value.owner is None and all(value.broadcastable)
        return shape[axis] if is_fill and all(_adds_no_error(extent, shape[axis]) for extent in shape) else None
    if _unchecked_source(x, axis) is None:
        return None
    x, axis = _earliest_source(x, axis)
    # Stopping short of a long chain's start keeps the pass linear.
    return Extent(axis)(x) if _unchecked_source(x, axis) is None else None


def _has_extent(x: Variable, axis: int, extent: Variable) -> bool:
    """Whether the axis surely has this extent, and `x` makes every check that finding the extent would."""
    if x.broadcastable[axis]:
        return constant_size(extent) == 1
    source_axis = _extent_source(extent)
    for _ in range(MAX_MATCH_DEPTH):
        if (x, axis) == source_axis:
            return True
        node = x.owner
        if node is None:
            return False
        if isinstance(node.op, Broadcast) and node.inputs[1 + axis] is extent:
            return True
        if isinstance(node.op, Scatter | SetSlice):
            x = node.inputs[0]
        elif (source := _unchecked_source(x, axis)) is not None:
            x, axis = source
        else:
            return False
    return False


@rule_for(Broadcast, Reshape)
def drop_noop_resize(node: Apply, graph: Rewriter) -> Variable | None:
    """Broadcasting or reshaping an array to its own shape."""
    x, *shape = node.inputs
    return x if x.ndim == len(shape) and all(_has_extent(x, *pair) for pair in enumerate(shape)) else None


@rule_for(Assert, ShapeCheck)
def drop_passed_check(node: Apply, graph: Rewriter) -> Variable | None:
    """A check whose conditions are all constants that hold."""
    x, *conditions = node.inputs
    return x if all(isinstance(condition, Constant) and condition.data for condition in conditions) else None


@rule_for(Slice)
def drop_whole_slice(node: Apply, graph: Rewriter) -> Variable | None:
    """x[:], x[0:] and x[::1]."""
    assert isinstance(node.op, Slice)
    defaults = [default for flags in node.op.given for default, flag in zip((0, None, 1), flags) if flag]
    bounds = [constant_size(bound) for bound in node.inputs[1:]]
    return node.inputs[0] if None not in defaults and bounds == defaults else None

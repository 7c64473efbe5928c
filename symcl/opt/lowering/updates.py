"""The choice between an update's two forms: a formula for the whole array, which fuses, or a write in place."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from symcl.graph.core import Apply, Variable
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.indexing import Scatter
from symcl.graph.ops.slicing import SetSlice
from symcl.graph.ops.views import Broadcast, DimShuffle, Extent, Rebroadcast, Reshape, ShapeCheck
from symcl.graph.shapes.integers import Integer, Shape
from symcl.opt.ir.anchors import Anchor
from symcl.opt.ir.tensors import Source, Tensor, reduction_axes
from symcl.opt.ir.updates import Copy, SortedWrites, Update
from symcl.opt.ir.values import Read, Value, split_position
from symcl.opt.lowering.context import Lowering, read
from symcl.opt.partition import Stage
from symcl.opt.rewrites.updates import adds_zero_or_nan

_LEAST_SPARED = 2**14  # elements that an update must leave untouched, to be worth a launch of its own
_VIEWS = (Assert, Broadcast, DimShuffle, Rebroadcast, Reshape, ShapeCheck)


def _is_update(node: Apply) -> bool:
    return isinstance(node.op, SetSlice | Scatter) or adds_zero_or_nan(node)


def donated_chains(stage: Stage, donated: Mapping[int, int]) -> dict[Apply, int]:
    """The updates that lead, through views, from a donated input to its output, each with the length of its chain."""
    lengths: dict[Apply, int] = {}
    inputs = set(stage.inputs)
    for output, source in donated.items():
        x, chain = stage.outputs[output], []
        while x not in inputs and (node := x.owner) and (_is_update(node) or isinstance(node.op, _VIEWS)):
            chain += [node] * _is_update(node)
            x = node.inputs[0]
        if x is stage.inputs[source]:
            lengths |= dict.fromkeys(chain, len(chain))
    return lengths


def last_readers(stage: Stage) -> set[Apply]:
    """The updates that alone need the values of the array that they change."""
    updates = list(filter(_is_update, stage.nodes))
    readers = [node for node in stage.nodes if not isinstance(node.op, Extent)] if updates else []
    uses = Counter([*stage.outputs, *(x for node in readers for x in node.inputs)])

    def is_unshared(x: Variable) -> bool:
        while uses[x] == 1 and x.owner and isinstance(x.owner.op, _VIEWS):
            x = x.owner.inputs[0]
        return uses[x] <= 1

    return {node for node in updates if is_unshared(node.inputs[0])}


def pays_in_place(lowering: Lowering, node: Apply, elements: Integer) -> bool:
    """Whether the node should write just so many elements, because the rest are in memory that it can take over."""
    if node not in lowering.donated_chains and node not in lowering.last_readers:
        return False
    x = lowering.tensors[node.inputs[0]]
    element = read(x, x.axes)
    if not isinstance(element, Read) or element.tensor.size != x.size or "in_place" in lowering.setting.excluding:
        return False
    holder, links = element.tensor, lowering.donated_chains.get(node)
    if links and isinstance(holder, Update):
        return True  # a formula here would cut the earlier updates off from the input
    # What takes an epilogue gets the formula for nothing.
    is_final = isinstance(holder, Anchor) and not holder.epilogue_hook(lowering.target)
    is_free = isinstance(holder, Source) if links else is_final
    return is_free and lowering.estimate(x.size) >= (links or 1) * (2 * lowering.estimate(elements) + _LEAST_SPARED)


def updated(
    x: Tensor,
    region: Shape,
    position: Callable[..., Sequence[Integer | Value]],
    value: Callable[..., Value],
    add: bool,
    sorted_writes: SortedWrites | None = None,
    condition: Value | None = None,
) -> Update:
    """An update of a copy of `x`, from functions of one index for each axis of the region."""
    point, copy = reduction_axes(region), Copy(x.shape, x.dtype, read(x, x.axes), materialised=True)
    fixed, lookups = split_position(position(*point))
    return Update(
        x.shape, x.dtype, region, fixed, lookups, value(*point), add, sorted_writes, condition, overwrites=copy
    )

"""Layout assignment: the order of each tensor's axes in memory, and which copies between orders are needed.

A matmul states the order that suits it. Everything else follows the largest thing that it reads, so a network
turns channels-last at its first convolution and stays so. Inputs and outputs are row-major.
"""

from symcl.graph.shapes.integers import coefficient_of, flatten, symbol_of
from symcl.opt.ir.anchors import Anchor
from symcl.opt.ir.expansion import Expander
from symcl.opt.ir.strides import stride_estimate
from symcl.opt.ir.tensors import Map, Reduction, Setting, Source, Tensor, address_of, tensor_order
from symcl.opt.ir.values import Read, reads
from symcl.opt.scheduling.state import StageIR


def _followed_order(tensor: Tensor, weights: dict[Tensor, int], setting: Setting) -> tuple[tuple[int, ...], int]:
    """The order of the weightiest read, and that weight: how many elements in memory stand behind it."""
    plain = tuple(range(len(tensor.shape)))
    candidates = [read for read in reads(tensor.bodies) if not read.lookups]
    if not candidates:
        return plain, 0
    best = max(
        candidates, key=lambda r: (weights[r.tensor], list(r.tensor.order or ()) != sorted(r.tensor.order or ()))
    )
    if best.position == tensor.axes and best.tensor.order:
        return best.tensor.order, weights[best.tensor]
    strides = {a: stride_estimate(address_of(best), i, setting) for a, i in enumerate(tensor.axes) if i != 0}
    moving = iter(sorted((axis for axis in strides if strides[axis]), key=lambda axis: -strides[axis]))
    return tuple(next(moving) if strides.get(axis) else axis for axis in plain), weights[best.tensor]


def _same_memory(copy: Tensor) -> Tensor | None:
    """The tensor that already holds exactly what a row-major copy would."""
    body = copy.body if isinstance(copy, Map) else None
    if not isinstance(body, Read) or body.lookups or body.mask or body.tensor.offset != 0:
        return None
    source = body.tensor
    if source.size != copy.size or (isinstance(source, Source) and source.by_value):
        return None
    return source if address_of(body) == flatten(copy.axes, copy.shape) else None


def _suits(copy: Tensor | None) -> bool:
    """Whether the source of a relayout has the wanted axis innermost already."""
    if not isinstance(copy, Map) or copy.wanted_order is None or not isinstance(body := copy.body, Read):
        return False
    inner = next((copy.axes[axis] for axis in reversed(copy.wanted_order) if copy.shape[axis] != 1), None)
    return inner is None or coefficient_of(address_of(body), symbol_of(inner)) == 1


def _settle_relayout(copy: Map, setting: Setting) -> None:
    """Keep the copy only if it is needed."""
    if _suits(copy) or _suits(copy.spared_by) or "layout" in setting.excluding:
        for source in copy.sources:
            source.materialised = True
    else:
        copy.order, copy.materialised = copy.wanted_order, True


def choose_layouts(stage: StageIR) -> None:
    """Set every `order` and `materialised`, and drop each result's row-major copy if its source can serve.

    In a loop's body, each result keeps memory of its own that no input or other result shares.
    """
    copies, setting, distinct = stage.results, stage.setting, stage.changing is not None
    weights: dict[Tensor, int] = {}
    holders: dict[Tensor, Tensor] = {}
    tensors = tensor_order([*copies, *stage.checks])
    for tensor in tensors:
        weights[tensor] = setting.estimate(tensor.size)
        if isinstance(tensor, Anchor):
            tensor.replace_arrays(lambda array: _holder(array, holders))
        if isinstance(tensor, Map) and tensor.wanted_order is not None:
            _settle_relayout(tensor, setting)
        if tensor.overwrites:
            tensor.order = tensor.overwrites.order
        if tensor.order is None and isinstance(tensor, Map | Reduction) and "layout" not in setting.excluding:
            tensor.order, weight = _followed_order(tensor, weights, setting)
            weights[tensor] = min(weights[tensor], weight)
        for read in reads(tensor.bodies):
            is_relayout = isinstance(read.tensor, Map) and read.tensor.wanted_order is not None
            if read.lookups or (isinstance(tensor, Anchor) and not (tensor.inlines_operands or is_relayout)):
                read.tensor.materialised = True
    _drop_relayouts(tensors)
    results: dict[Tensor, None] = {}
    stage.results = []
    for copy in copies:
        holder = _same_memory(copy)
        if holder is None or (distinct and (isinstance(holder, Source) or holder in results)):
            holder = copy
        holder.materialised = True
        results[holder] = None
        stage.results.append(holder)
    stage.sort_tensors()


def _holder(tensor: Tensor, holders: dict[Tensor, Tensor]) -> Tensor:
    if tensor not in holders:
        holders[tensor] = _same_memory(tensor) or tensor
        holders[tensor].materialised = True
    return holders[tensor]


def _drop_relayouts(tensors: list[Tensor]) -> None:
    """Let formulas read through the copies that were not needed."""
    dropped = {t for t in tensors if isinstance(t, Map) and t.wanted_order is not None and not t.materialised}
    expand = Expander(dropped.__contains__)
    for tensor in tensors:
        if not dropped.isdisjoint(tensor.sources):
            tensor.rewrite(expand)

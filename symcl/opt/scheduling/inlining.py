"""Inlining: decides which tensors are materialised, and writes the others into the formulas of their readers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from symcl.graph.shapes.integers import extreme, product
from symcl.opt.ir.anchors import Anchor
from symcl.opt.ir.expansion import Expander
from symcl.opt.ir.tensors import Map, Reduction, Setting, Source, Tensor
from symcl.opt.ir.values import MOST_DIVISION_DEPTH, Call, Choose, Read, Value, division_depth, walk
from symcl.opt.scheduling.groups import CACHED, Group, Member
from symcl.opt.scheduling.state import StageIR

_MOST_OPERATIONS = 192  # in one materialised tensor, to bound compile time and registers
_CHEAP_OPERATIONS = 16  # worth doing again in another kernel to save a trip through memory
_TRIVIAL_OPERATIONS = 3  # worth doing again for each element that a broadcast reaches
_FEW_TAPS = 4  # more loads than this for one element cost more than a trip through memory
_FEW_VISITS = 2.5  # to each element, as by windows that just overlap; a cheap formula is then still worth repeating


@dataclass(frozen=True)
class _Cost:
    """The cost of evaluating one element in a reader."""

    operations: int
    costly: bool
    loaded: frozenset[Tensor]
    divisions: int = 0  # how deeply they may nest in its indices
    taps: int = 1  # the size of the largest window that it goes through


def most_arguments(setting: Setting) -> int:
    """How many tensors one kernel may touch, leaving room for sizes and scratch."""
    return min(setting.target.max_argument_bytes // 8 - 32, 224)


def is_pointwise(tensor: Tensor) -> bool:
    """Whether each element has a formula without loops."""
    return isinstance(tensor, Map) or (isinstance(tensor, Reduction) and tensor.unrolled)


def _visits(reader: Tensor, read: Read, setting: Setting) -> float:
    """How often the reader comes to each element, as through a broadcast or overlapping windows."""
    if read.position == reader.axes:
        return 1
    reached = product(extreme(place, True) - extreme(place, False) + 1 for place in read.position)
    return setting.estimate(reader.iterations) / max(setting.estimate(reached), 1)


def _masked_values(tensor: Tensor) -> list[Value]:
    """Its values as expansion will see them: an element that is read under two masks is expanded twice."""
    values = walk(tensor.bodies)
    return walk(map(Expander(), tensor.bodies)) if any(isinstance(v, Choose) for v in values) else values


def inline(stage: StageIR) -> None:
    """Give each materialised tensor a group of its own, whose formula reads only such tensors."""
    materialised, stage.reasons = _choose_materialised(stage.tensors, stage.setting)
    kept = set(materialised)
    expand = Expander(lambda tensor: is_pointwise(tensor) and tensor not in kept)
    stage.groups = {tensor: _group_of(tensor, expand) for tensor in materialised}


def _group_of(tensor: Tensor, expand: Expander) -> Group:
    address = tensor.address(tensor.axes)
    if is_pointwise(tensor):
        return Group(tensor.shape, (), [Member(tensor, address, expand.element(tensor))])
    if isinstance(tensor, Reduction):
        member = Member(tensor, address, expand(tensor.body), tensor.reducer, tensor.result)
        return Group(tensor.shape, tensor.reduction_shape, [member])
    assert isinstance(tensor, Anchor)
    tensor.rewrite(expand)
    return Group(tensor.shape, (), [Member(tensor, address)], tensor)


def _choose_materialised(tensors: Sequence[Tensor], setting: Setting) -> tuple[list[Tensor], dict[Tensor, str]]:
    """Those to materialise among tensors given in order, and why each pointwise one is not inlined."""
    values = {tensor: _masked_values(tensor) for tensor in tensors}
    uses: Counter[Tensor] = Counter()
    visits: dict[Tensor, float] = {}
    for tensor in tensors:
        for read in values[tensor]:
            if isinstance(read, Read) and is_pointwise(read.tensor):
                uses[read.tensor] += 1
                visits[read.tensor] = max(visits.get(read.tensor, 1), _visits(tensor, read, setting))

    costs: dict[Tensor, _Cost] = {}  # of the tensors that are inlined so far
    reasons: dict[Tensor, str] = {}
    for tensor in tensors:
        cost = _cost(tensor, values[tensor], costs)
        while cost.operations > _MOST_OPERATIONS or len(cost.loaded) > most_arguments(setting) // 2:
            inlined = [source for source in tensor.sources if source in costs and costs[source].operations > 1]
            if not inlined:
                break
            largest = max(inlined, key=lambda source: costs[source].operations)
            reasons[largest] = "its reader's kernel would grow too large"
            del costs[largest]
            cost = _cost(tensor, values[tensor], costs)
        if is_pointwise(tensor):
            reason = _reason_to_store(tensor, cost, uses[tensor], visits.get(tensor, 1), setting)
            if reason:
                reasons[tensor] = reason
            else:
                costs[tensor] = cost
    return [tensor for tensor in tensors if tensor not in costs and not isinstance(tensor, Source)], reasons


def _cost(tensor: Tensor, values: Sequence[Value], costs: dict[Tensor, _Cost]) -> _Cost:
    calls = [value for value in values if isinstance(value, Call)]
    parts = [costs.get(v.tensor) or _Cost(0, False, frozenset([v.tensor])) for v in values if isinstance(v, Read)]
    operations = max(len(calls), 1) + sum(part.operations for part in parts)
    taps = max((part.taps for part in parts), default=1)
    if isinstance(tensor, Reduction) and tensor.unrolled:
        count = product(tensor.reduction_shape)
        assert isinstance(count, int)
        operations, taps = operations * count, taps * count
    costly = any(value.function.costly for value in calls) or any(part.costly for part in parts)
    divisions = max(map(division_depth, values), default=0) + max((part.divisions for part in parts), default=0)
    return _Cost(operations, costly, frozenset().union(*(part.loaded for part in parts)), divisions, taps)


def _is_large(source: Tensor, tensor: Tensor, setting: Setting) -> bool:
    return 8 * setting.estimate(source.nbytes) > setting.estimate(tensor.nbytes)


def _reason_to_store(tensor: Tensor, cost: _Cost, uses: int, visits: float, setting: Setting) -> str:
    repeated = visits > 1.5
    if tensor.materialised:
        return "it is a result, or a matmul or a look-up needs it in memory"
    if "fusion" in setting.excluding:
        return "the pass 'fusion' is off"
    if cost.divisions > MOST_DIVISION_DEPTH:
        return "its indices have been through too many reshapes"
    arrays = sum(_is_large(source, tensor, setting) for source in cost.loaded)
    is_light = visits <= _FEW_VISITS and arrays == 1
    affordable = _CHEAP_OPERATIONS if is_light else _TRIVIAL_OPERATIONS
    if repeated and (cost.costly or cost.operations > affordable) and cost.loaded:
        return "a broadcast or a window would compute it many times"
    is_loaded_often = (visits > _FEW_VISITS and arrays > 1) or (uses > 1 and arrays > _FEW_TAPS)
    if is_loaded_often and setting.estimate(tensor.size) > CACHED:
        return "its readers would load several arrays in place of one, again and again"
    if (uses > 1 or repeated) and cost.costly:
        return "it has several readers and a costly function"
    if uses > 1:
        traffic = sum(
            min(setting.estimate(source.nbytes), setting.estimate(tensor.nbytes) * 8) for source in cost.loaded
        )
        is_long = cost.operations > _CHEAP_OPERATIONS or cost.taps > _FEW_TAPS
        if is_long or traffic > 2.25 * setting.estimate(tensor.nbytes) + 4096:
            return "it has several readers, and computing it again costs more than loading it"
    return ""

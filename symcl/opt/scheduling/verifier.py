"""The loop IR's verifier: what holds after lowering, and what each later pass adds."""

from collections import Counter
from collections.abc import Iterable, Sequence

import networkx as nx

from symcl.graph.analysis.verifier import VerificationError
from symcl.graph.dtypes import DTYPES, INTEGER_DTYPES, STORAGE_DTYPES
from symcl.graph.shapes.integers import Integer, symbols_of
from symcl.opt.ir.anchors import Anchor
from symcl.opt.ir.tensors import Map, Source, Tensor, address_of, integers_in, tensor_order
from symcl.opt.ir.updates import Update
from symcl.opt.ir.values import Call, Choose, Read, Register, Value, reads, walk
from symcl.opt.scheduling.donation import can_overwrite
from symcl.opt.scheduling.groups import Group
from symcl.opt.scheduling.inlining import is_pointwise
from symcl.opt.scheduling.state import StageIR


def _require(holds: object, tensor: Tensor, invariant: str) -> None:
    if not holds:
        name = f"{type(tensor).__name__} of {tensor.dtype} {tensor.shape}, lowered from {tensor.node!r:.200}"
        raise VerificationError(f"Invalid {name}: {invariant}.")


def _tensors(stage: StageIR) -> list[Tensor]:
    return tensor_order(x for x in (*stage.checks, *stage.results) if 0 not in x.shape)


def _verify_values(owner: Tensor, values: Sequence[Value], indices: Iterable[Integer], has_float64: bool) -> None:
    for value in values:
        is_known = value.dtype in DTYPES or value.dtype in STORAGE_DTYPES
        _require(is_known and (has_float64 or value.dtype != "float64"), owner, "the device lacks a dtype")
        _require(not isinstance(value, Register), owner, "only code generation may use registers")
        if isinstance(value, Read):
            _require(value.dtype == value.tensor.dtype, owner, "a read must have its tensor's dtype")
            _require(len(value.position) == len(value.tensor.shape), owner, "a read needs an index for each axis")
            is_integer = all(place.dtype in INTEGER_DTYPES for _, place in value.lookups)
            _require(is_integer, owner, "a computed position must be an integer")
        elif isinstance(value, Call):
            _require(len(value.operands) == value.function.arity, owner, f"{value.function} has the wrong arity")
        elif isinstance(value, Choose):
            _require(
                value.dtype == value.inside.dtype == value.outside.dtype, owner, "a choice's sides differ in dtype"
            )
    used = {symbol for integer in integers_in(values) for symbol in symbols_of(integer) if symbol.extent is not None}
    free = used.difference(*map(symbols_of, indices))
    _require(not free, owner, f"its formula uses loop indices that are not its own: {free}")


def verify_tensors(stage: StageIR) -> None:
    """From lowering on: the tensors form a DAG, and each formula is well typed and closed over its loop indices."""
    defined: set[Tensor] = set()
    for tensor in _tensors(stage):
        _require(defined.issuperset(tensor.sources), tensor, "it is on a cycle")
        defined.add(tensor)
        _require(0 not in tensor.shape, tensor, "an empty tensor must not be read")
        is_permutation = tensor.order is None or sorted(tensor.order) == list(range(len(tensor.shape)))
        _require(is_permutation, tensor, "its order must be a permutation of its axes")
        if isinstance(tensor, Map):
            _require(tensor.body.dtype == tensor.dtype, tensor, "its formula has another dtype")
        _verify_values(tensor, walk(tensor.bodies), tensor.loop_indices, stage.setting.target.float64)


def verify_layouts(stage: StageIR) -> None:
    """From layout on: results are row-major, and whatever is indexed in memory is materialised."""
    verify_tensors(stage)

    def is_in_memory(tensor: Tensor) -> bool:
        return tensor.materialised or not is_pointwise(tensor)

    for result in stage.results:
        _require(is_in_memory(result), result, "a result must be materialised")
    for tensor in _tensors(stage):
        needs_all = isinstance(tensor, Anchor) and not tensor.inlines_operands
        indexed = tensor.sources if needs_all else [read.tensor for read in reads(tensor.bodies) if read.lookups]
        _require(all(map(is_in_memory, indexed)), tensor, "what an anchor or a look-up reads must be materialised")


def _verify_group(group: Group, has_float64: bool) -> None:
    own: dict[Tensor, Integer] = {}
    for member in group.members:
        _verify_values(member.tensor, member.values, [*group.axes, *group.reduction_axes], has_float64)
        for read in member.reads:
            if read.tensor in group.tensors:
                _require(read.tensor in own, member.tensor, "it must come after the members that it reads")
                is_same = not read.lookups and address_of(read) == own[read.tensor]
                _require(is_same, member.tensor, "it may read another member only at that one's own position")
        _require(bool(member.body) != (member.tensor is group.anchor), member.tensor, "only an anchor has no formula")
        own[member.tensor] = member.address
    if group.anchor:
        _require(group.tensors[0] is group.anchor and not group.reduces, group.anchor, "an anchor must lead its group")


def verify_inlined(stage: StageIR) -> None:
    """From inlining on: each group reads only inputs, constants and earlier groups."""
    defined: set[Tensor] = set()
    for tensor, group in stage.groups.items():
        _verify_group(group, stage.setting.target.float64)
        _require(all(x in defined or isinstance(x, Source) for x in group.sources), tensor, "no group has its source")
        if group.runs_once:
            is_invariant = all(stage.groups[x].runs_once for x in group.sources if x in defined)
            _require(is_invariant, tensor, "it runs once, but reads what changes from step to step")
        defined.add(tensor)
    for tensor in stage.wanted:
        _require(tensor in defined or isinstance(tensor, Source) or 0 in tensor.shape, tensor, "no group computes it")


def _with_epilogue(group: Group) -> list[Group]:
    return [group, group.reduction_epilogue.group] if group.reduction_epilogue else [group]


def verify_fused(stage: StageIR) -> None:
    """From fusion on: the groups form a DAG, compute each tensor once, and store whatever is needed outside them."""
    dag = stage.graph.dag
    if not nx.is_directed_acyclic_graph(dag):
        raise VerificationError("Fusion made a cycle of groups.")
    parts = [(part, group) for group in dag for part in _with_epilogue(group)]
    counts = Counter(tensor for part, _ in parts for tensor in part.tensors)
    producers = {tensor: group for part, group in parts for tensor in part.stored}
    for tensor in stage.groups:
        _require(counts[tensor] == 1, tensor, "exactly one group must compute it")
        _require(tensor in producers or tensor not in stage.wanted, tensor, "a result must be stored")
    for part, group in parts:
        _verify_group(part, stage.setting.target.float64)
        for source in group.sources:
            if not isinstance(source, Source):
                _require(source in producers, source, "another group reads it, so it must be stored")
                _require(dag.has_edge(producers[source], group), source, "the graph lacks an edge to its reader")


def verify_launches(stage: StageIR) -> None:
    """At the end: each group is in one launch, after those that it reads, and a loop's invariant ones come first."""
    dag, numbers = stage.graph.dag, {group: n for n, launch in enumerate(stage.launches) for group in launch}
    if Counter(group for launch in stage.launches for group in launch) != Counter(iter(dag)):
        raise VerificationError("Each group must be in exactly one launch.")
    for producer, reader in dag.edges:
        _require(numbers[producer] < numbers[reader], reader.tensors[0], "its launch must follow its sources'")
    last_once = max((numbers[group] for group in dag if group.runs_once), default=-1)
    for launch in stage.launches:
        for group in launch:
            _require(
                len(launch) == 1 or not (group.anchor or group.reduces), group.tensors[0], "only maps share launches"
            )
            _require(group.runs_once or numbers[group] > last_once, group.tensors[0], "invariant groups come first")
    _verify_overwrites(stage, numbers)


def _verify_overwrites(stage: StageIR, numbers: dict[Group, int]) -> None:
    """No value is overwritten while something still needs it, and no input before all checks have run."""
    writers = {tensor: group for group in numbers for part in _with_epilogue(group) for tensor in part.tensors}
    readers: dict[Tensor, list[Group]] = {}
    for group in numbers:
        for source in group.sources:
            readers.setdefault(source, []).append(group)
    taken, wanted, heirs = Counter(x.overwrites for x in writers), stage.wanted, stage.heirs
    last_check = max((numbers[writers[check]] for check in stage.checks if check in writers), default=-1)
    for tensor, group in writers.items():
        if (old := tensor.overwrites) is None:
            continue
        _require((old.size, old.dtype) == (tensor.size, tensor.dtype), tensor, "it must fit the memory that it takes")
        _require(taken[old] == 1 and old not in wanted, tensor, "it overwrites what another tensor or an output needs")
        is_last = all(numbers[other] < numbers[group] for other in readers.get(old, ()) if other is not group)
        _require(is_last, tensor, "its launch must follow those that read what it overwrites")
        if isinstance(tensor, Update):
            is_own = all(tensor.is_own_element(read) for read in reads(tensor.bodies) if read.tensor is old)
        else:
            is_own = can_overwrite(group, tensor, old, stage)
        _require(is_own, tensor, "it may read what it overwrites only at the element that it writes")
        if isinstance(old, Source):
            _require(old in heirs and heirs[old].storage is old, tensor, "an overwritten input must end as its output")
            _require(last_check < numbers[group], tensor, "every check must come before an input is overwritten")
        else:
            _require(not writers[old].runs_once, tensor, "what each step overwrites must be made at each step")

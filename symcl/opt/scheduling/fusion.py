"""Fusion: joins materialised tensors into groups, each of which becomes one kernel."""

from symcl.graph.shapes.integers import product
from symcl.opt.ir.expansion import Binding, Expander
from symcl.opt.ir.tensors import Tensor, axes_of
from symcl.opt.scheduling.alignment import alignments, column_alignments
from symcl.opt.scheduling.fusibility import why_not_fused
from symcl.opt.scheduling.group_graph import GroupGraph
from symcl.opt.scheduling.groups import Group, ReductionEpilogue
from symcl.opt.scheduling.state import StageIR

_SIBLINGS_TRIED = 4
_LAUNCH_BOUND = 2**18  # elements below which a map's launch costs more than its work
_LEAST_FOR_EPILOGUE = 2**20  # elements; a smaller reduction takes no longer than the kernel that would finish it


class _Fuser:
    """A greedy fuser, which tries each new group with its producers and then with its siblings."""

    def __init__(self, stage: StageIR) -> None:
        self._setting, self._graph, self._wanted = stage.setting, stage.graph, stage.wanted
        self._readers: dict[Tensor, list[Tensor]] = {}
        self._move = Expander()

    def add(self, group: Group) -> None:
        """Add a group of one tensor, and fuse it with whichever neighbours it can."""
        (tensor,), sources, graph, estimate = group.tensors, group.sources, self._graph, self._setting.estimate
        graph.add(group, [*sources, *group.after])
        produced = sorted((source for source in sources if source in graph.group_of), key=lambda t: -graph.rank[t])
        large = [source for source in sources if 4 * estimate(source.size) >= self._volume(group) or not group.shape]
        siblings = [reader for source in large for reader in self._readers.get(source, [])[-_SIBLINGS_TRIED:]]
        for source in sources:
            self._readers.setdefault(source, []).append(tensor)
        if "fusion" in self._setting.excluding:
            return
        tried: set[Group] = set()
        for neighbour in produced + siblings:
            other, own = graph.group_of[neighbour], graph.group_of[tensor]
            if other is not own and other not in tried:
                tried.add(other)
                reason = self._try_to_fuse(other, own)
                if reason and neighbour in produced:
                    own.unfused.append((neighbour, reason))

    def _volume(self, group: Group) -> int:
        return self._setting.estimate(product(group.shape + group.reduction_shape))

    def _try_to_fuse(self, first: Group, second: Group) -> str:
        """Fuse the groups, or say why not. The host keeps its loop nest, and the guest is rewritten in it."""
        graph, setting = self._graph, self._setting
        if first.runs_once != second.runs_once:
            return "it is the same at every step of the loop"
        host, guest = (second, first) if (second.anchor or second.reduces) and not first.reduces else (first, second)
        if guest.anchor or (host.anchor and (guest.reduces or not host.anchor.epilogue_hook(setting.target))):
            return "each needs a kernel of its own kind"
        is_welcome = graph.dag.has_edge(host, guest) or self._volume(guest) <= _LAUNCH_BOUND
        if host.anchor and (graph.dag.has_edge(guest, host) or not is_welcome):
            return "a matmul reads its operands many times, so they are stored"
        if host.anchor and "epilogue_fusion" in setting.excluding:
            return "the pass 'epilogue_fusion' is off"
        if graph.has_indirect_path(host, guest) or graph.has_indirect_path(guest, host):
            return "another kernel must run between them"
        reason = "their shapes or positions differ"
        for binding in alignments(host, guest):
            fused = self._fused(host, guest, binding)
            reason = why_not_fused(fused, setting)
            if not reason:
                host.members = fused.members
                host.unfused += guest.unfused
                graph.contract(host, guest)
                break
        return reason

    def _fused(self, host: Group, guest: Group, binding: Binding) -> Group:
        members = host.members + [member.moved(self._move, binding) for member in guest.members]
        members.sort(key=lambda member: -1 if member.tensor is host.anchor else self._graph.rank[member.tensor])
        return Group(host.shape, host.reduction_shape, members, host.anchor)

    def try_as_epilogue(self, guest: Group) -> None:
        """Fuse a finished reduction into the epilogue of an anchor whose columns it reduces, if there is one."""
        graph, is_float32 = self._graph, all(part.dtype == "float32" for part in guest.state)
        if not is_float32 or self._volume(guest) < _LEAST_FOR_EPILOGUE or any(guest.pass_numbers().values()):
            return
        for host in sorted(graph.dag.predecessors(guest), key=lambda group: -graph.level[group]):
            hook = host.anchor.epilogue_hook(self._setting.target) if host.anchor else None
            is_free = not host.reduction_epilogue and host.runs_once == guest.runs_once
            if not (hook and hook.takes_reductions and is_free) or graph.has_indirect_path(host, guest):
                continue
            for binding in column_alignments(host, [axes_of(host.shape)[axis] for axis in hook.m_axes], guest):
                if not why_not_fused(self._fused(host, guest, binding), self._setting, len(guest.state)):
                    read = {x for other in graph.dag.successors(host) if other is not guest for x in other.sources}
                    spared = frozenset(x for x in host.stored if x not in read and x not in self._wanted)
                    host.reduction_epilogue = ReductionEpilogue(guest, binding, spared)
                    graph.contract(host, guest)
                    return


def fuse(stage: StageIR) -> None:
    """Build the graph of groups, each around at most one anchor or one shape of reduction, and record why not more."""
    stage.graph = graph = GroupGraph(stage.tensors)
    fuser = _Fuser(stage)
    for group in stage.groups.values():
        fuser.add(group)
    stored = stage.wanted.union(*(group.sources for group in graph.dag))
    for group in graph.dag:
        group.stored = stored.intersection(group.tensors)
        group.unfused += [(source, stage.reasons[source]) for source in group.sources if source in stage.reasons]


def fuse_reduction_epilogues(stage: StageIR) -> None:
    """Fuse column reductions, such as batch-norm statistics, into the epilogues of their producers."""
    if stage.setting.target.heuristics.fuses_reduction_epilogues:
        fuser = _Fuser(stage)
        for group in [group for group in stage.graph.dag if group.reduces]:
            fuser.try_as_epilogue(group)

"""The order of the launches, which frees memory early and lets small maps share launches."""

import heapq
from collections.abc import Callable

import networkx as nx

from symcl.graph.shapes.integers import product
from symcl.opt.ir.tensors import Setting, Source, Tensor
from symcl.opt.scheduling.groups import MOST_VALUES, Group
from symcl.opt.scheduling.inlining import most_arguments
from symcl.opt.scheduling.state import StageIR

_SMALL = 2**22  # elements of a map that may wait to share a launch
_MOST_GROWTH = 4  # a Winograd transform takes up to three times what it frees, and the matmul after it frees that


def _memory_saving_order(graph: "nx.DiGraph[Group]", rank: Callable[[Group], int], setting: Setting) -> list[Group]:
    """By rank, except that a group which frees a fair share of the memory that it takes runs as soon as it can.

    Otherwise every weight gradient would wait for the whole backward pass, and hold on to its two operands.
    """
    sources = {group: [t for t in group.sources if not isinstance(t, Source)] for group in graph}
    readers: dict[Tensor, set[Group]] = {}
    for group, tensors in sources.items():
        for tensor in tensors:
            readers.setdefault(tensor, set()).add(group)
    waiting = {group: graph.in_degree(group) for group in graph}
    by_rank = {rank(group): group for group in graph}
    ready: list[tuple[bool, int]] = []

    def offer(group: Group) -> None:
        freed = sum(setting.estimate(t.nbytes) for t in sources[group] if len(readers[t]) == 1)
        taken = sum(setting.estimate(t.nbytes) for t in group.stored)
        heapq.heappush(ready, (_MOST_GROWTH * freed <= taken and not group.overwrites, rank(group)))

    for group in graph:
        if not waiting[group]:
            offer(group)
    order: dict[Group, None] = {}
    while ready:
        group = by_rank[heapq.heappop(ready)[1]]
        if group in order:
            continue
        order[group] = None
        for tensor in sources[group]:
            readers[tensor].remove(group)
            if len(readers[tensor]) == 1 and not waiting[last := next(iter(readers[tensor]))]:
                offer(last)
        for later in graph.successors(group):
            waiting[later] -= 1
            if not waiting[later]:
                offer(later)
    return list(order)


def is_small_map(group: Group, setting: Setting) -> bool:
    """Whether the group may wait to share a launch."""
    return not (group.anchor or group.reduces) and setting.estimate(product(group.shape)) <= _SMALL


def _packs(groups: list[Group], setting: Setting) -> list[list[Group]]:
    packs: list[list[Group]] = []
    arguments = values = 0
    for group in groups:
        needed = len(group.stored) + len(group.sources) + len(group.sizes)
        size = sum(len(member.values) for member in group.members)
        if not packs or arguments + needed > most_arguments(setting) or values + size > MOST_VALUES:
            packs.append([])
            arguments = values = 0
        packs[-1].append(group)
        arguments, values = arguments + needed, values + size
    return packs


def order_launches(stage: StageIR) -> None:
    """Put the groups into launches."""
    stage.launches = _launches(stage.graph.dag, lambda group: stage.graph.rank[group.tensors[0]], stage.setting)


def _launches(graph: "nx.DiGraph[Group]", rank: Callable[[Group], int], setting: Setting) -> list[list[Group]]:
    """The groups in order. Small maps that depend on no kernel, or that no kernel depends on, share launches."""
    once = {group for group in graph if group.runs_once}
    if 0 < len(once) < len(graph):
        parts = graph.subgraph(once), graph.subgraph(graph.nodes - once)
        return [launch for part in parts for launch in _launches(part, rank, setting)]
    order = _memory_saving_order(graph, rank, setting)
    small = [group for group in order if is_small_map(group, setting)]
    if not setting.excluding.isdisjoint({"fusion", "launch_packing"}):
        small = []
    first = [group for group in small if not graph.in_degree(group) and graph.out_degree(group)]
    last = [group for group in small if not (graph.out_degree(group) or "late_packing" in setting.excluding)]
    packed = {*first, *last}
    return [*_packs(first, setting), *([group] for group in order if group not in packed), *_packs(last, setting)]

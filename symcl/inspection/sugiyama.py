"""A small layered (Sugiyama) graph layout, for machines without Graphviz.

networkx's own layouts know neither the widths of boxes nor the routing of edges between layers.
"""

import itertools
import math
from collections.abc import Hashable
from typing import TypeAlias

import networkx as nx

Node: TypeAlias = Hashable

GAP = 14  # pixels between boxes
_SWEEPS = 8


def layers(graph: nx.MultiDiGraph) -> tuple[nx.DiGraph, list[list[Node]]]:
    """The graph with a dummy node wherever edges from one node cross a layer, and its layers from the top."""
    levels = {node: -depth for depth, nodes in enumerate(nx.topological_generations(graph.reverse())) for node in nodes}
    layered = nx.DiGraph()
    layered.add_nodes_from(graph)
    for start, end, edge in graph.edges(data=True):
        below, is_inner = end, "inner" in edge
        for level in range(levels[end] - 1, levels[start] - 1, -1):
            above = (start, is_inner, level) if level > levels[start] else start
            is_known = above in layered
            layered.add_edge(above, below, inner=is_inner, position=edge.get("position", math.inf))
            levels[above], below = level, above
            if is_known:
                break
    by_level = itertools.groupby(sorted(layered, key=levels.__getitem__), levels.__getitem__)
    return layered, [list(row) for _, row in by_level]


def _spread(wanted: list[float], widths: list[float]) -> list[float]:
    """Centres in this order that do not overlap, near the wanted ones: the mean of pushing right and pushing left."""
    gaps = [(left + right) / 2 + GAP for left, right in itertools.pairwise(widths)]
    right, left = list(wanted), list(wanted)
    for number, gap in enumerate(gaps):
        right[number + 1] = max(right[number + 1], right[number] + gap)
    for number, gap in reversed(list(enumerate(gaps))):
        left[number] = min(left[number], left[number + 1] - gap)
    return [(one + other) / 2 for one, other in zip(left, right, strict=True)]


def barycentres(layered: nx.DiGraph, rows: list[list[Node]], widths: dict[Node, float]) -> dict[Node, float]:
    """Each node's x coordinate. Sweeps up and down move it toward the mean of its neighbours, and reorder `rows`."""
    centres = dict.fromkeys(layered, 0.0)
    for sweep in range(_SWEEPS + 1):
        neighbours = layered.predecessors if sweep % 2 else layered.successors
        for row in rows if sweep % 2 else reversed(rows):
            near = {node: [centres[other] for other in neighbours(node)] or [centres[node]] for node in row}
            wanted = {node: sum(places) / len(places) for node, places in near.items()}
            row.sort(key=wanted.__getitem__)
            centres.update(zip(row, _spread([wanted[n] for n in row], [widths[n] for n in row]), strict=True))
    return centres


def ports(layered: nx.DiGraph, xs: dict[Node, int], widths: dict[Node, float]) -> dict[tuple[Node, Node], int]:
    """The x coordinate at which each edge ends. Operands arrive in their order from left to right."""
    places: dict[tuple[Node, Node], int] = {}
    for node in layered:
        edges = sorted(layered.in_edges(node, data="position"), key=lambda edge: edge[2])
        gap = min(GAP, widths[node] / 2 / max(len(edges), 1))
        places |= {edge[:2]: round(xs[node] + (n - (len(edges) - 1) / 2) * gap) for n, edge in enumerate(edges)}
    return places

"""Draws an exported graph: as Graphviz source, or as SVG with a layout of our own for machines without Graphviz."""

import itertools
import math
import shutil
import subprocess
from html import escape
from typing import Any

import networkx as nx

from symcl.inspection.layout import printable

_KERNEL_COLOURS = ("#cfe3f7", "#fde0c2", "#d3edcf", "#f8d2d8", "#e0d7f3", "#f6efb8", "#c9ece9", "#e8dacd")
_CHARACTER, _BOX_HEIGHT, _ROW_HEIGHT, _GAP = 7.3, 26, 58, 14  # pixels
_SWEEPS = 8


def _colour(node: dict[str, Any]) -> str:
    """A node that several kernels compute takes the colour of the first."""
    if node["kernels"]:
        return _KERNEL_COLOURS[(int(node["kernels"].split()[0]) - 1) % len(_KERNEL_COLOURS)]
    return "#ffffff" if node["kind"] == "operation" else "#eeeeee"


def _label(node: dict[str, Any], with_type: bool) -> str:
    typed = with_type and node["kind"] in ("input", "shared", "output") and node["type"] not in node["label"]
    return printable(node["label"]) + f" {node['type'].removeprefix('TensorType')}" * typed


def _quoted(text: str) -> str:
    return '"' + printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + '"'


def dot_source(graph: Any, with_types: bool) -> str:
    """Graphviz source, in which each kernel is a cluster."""
    lines = ["digraph {", 'graph [fontname="sans-serif", fontsize=11, labeljust=l, newrank=true, ranksep=0.25];']
    lines.append("edge [fontsize=9, arrowsize=0.7];")
    lines.append('node [fontname="sans-serif", fontsize=11, height=0.3, style=filled, fillcolor="#eeeeee"];')
    for number, node in graph.nodes(data=True):
        first, *others = node["kernels"].split() or [""]
        label = _label(node, with_types) + f" (also {', '.join(others)})" * bool(others)
        style = f"ellipse, fillcolor=white, tooltip={_quoted(node['line'])}" if node["kind"] == "operation" else "box"
        line = f"n{number} [label={_quoted(label)}, shape={style}];"
        cluster = f'subgraph cluster_{first} {{ label="kernel {first}"; bgcolor="{_colour(node)}"; {line} }}'
        lines.append(cluster if first else line)
    for start, end, edge in graph.edges(data=True):
        label = edge.get("position", "") if graph.in_degree(end) > 1 else ""
        lines.append(f'n{start} -> n{end} [label="{label}"{", style=dashed" * ("inner" in edge)}];')
    return "\n  ".join(lines) + "\n}\n"


def _layered(graph: Any) -> tuple[Any, list[list[Any]]]:
    """The graph with a bend wherever edges from one node cross a row, and its rows."""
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
    gaps = [(left + right) / 2 + _GAP for left, right in itertools.pairwise(widths)]
    right, left = list(wanted), list(wanted)
    for number, gap in enumerate(gaps):
        right[number + 1] = max(right[number + 1], right[number] + gap)
    for number, gap in reversed(list(enumerate(gaps))):
        left[number] = min(left[number], left[number + 1] - gap)
    return [(one + other) / 2 for one, other in zip(left, right, strict=True)]


def _centres(layered: Any, rows: list[list[Any]], widths: dict[Any, float]) -> dict[Any, float]:
    """Each node moves toward its neighbours, in sweeps up and down."""
    centres = dict.fromkeys(layered, 0.0)
    for sweep in range(_SWEEPS + 1):
        neighbours = layered.predecessors if sweep % 2 else layered.successors
        for row in rows if sweep % 2 else reversed(rows):
            near = {node: [centres[other] for other in neighbours(node)] or [centres[node]] for node in row}
            wanted = {node: sum(places) / len(places) for node, places in near.items()}
            row.sort(key=wanted.__getitem__)
            centres.update(zip(row, _spread([wanted[n] for n in row], [widths[n] for n in row]), strict=True))
    return centres


def _arrivals(layered: Any, xs: dict[Any, int], widths: dict[Any, float]) -> dict[tuple[Any, Any], int]:
    """Where each edge ends. Operands arrive in their order from left to right."""
    places: dict[tuple[Any, Any], int] = {}
    for node in layered:
        edges = sorted(layered.in_edges(node, data="position"), key=lambda edge: edge[2])
        gap = min(_GAP, widths[node] / 2 / max(len(edges), 1))
        places |= {edge[:2]: round(xs[node] + (n - (len(edges) - 1) / 2) * gap) for n, edge in enumerate(edges)}
    return places


def svg_source(graph: Any, with_types: bool) -> str:
    """An SVG image, in which each kernel has a colour and its operations bear its number."""
    layered, rows = _layered(graph)
    labels = {
        number: _label(node, with_types) + f" [{node['kernels']}]" * bool(node["kernels"])
        for number, node in graph.nodes(data=True)
    }
    widths = {node: len(labels[node]) * _CHARACTER + 18 if node in labels else 0.0 for node in layered}
    centres = _centres(layered, rows, widths)
    left = min((centres[node] - widths[node] / 2 for node in layered), default=0) - _GAP
    xs = {node: round(centre - left) for node, centre in centres.items()}
    ys = {node: _BOX_HEIGHT + number * _ROW_HEIGHT for number, row in enumerate(rows) for node in row}
    width = round(max((xs[node] + widths[node] / 2 for node in layered), default=0)) + _GAP
    height, half, parts = max(ys.values(), default=0) + _BOX_HEIGHT, _BOX_HEIGHT // 2, []
    for (above, below), x in _arrivals(layered, xs, widths).items():
        start, middle, y = xs[above], (ys[above] + ys[below]) // 2, ys[below] - half
        steps = f"M{start},{ys[above] - half}V{ys[above] + half}C{start},{middle} {x},{middle} {x},{y}"
        dashes = ' stroke-dasharray="4 3"' * layered.edges[above, below]["inner"]
        parts.append(f'<path d="{steps}" fill="none" stroke="#777"{dashes}/>')
        parts += [f'<path d="M{x},{y}l-3.5,-6h7z" fill="#777"/>'] * (below in labels)
    for number, node in graph.nodes(data=True):
        x, y, wide, radius = xs[number], ys[number], round(widths[number]), half if node["kind"] == "operation" else 2
        parts.append(
            f"<g><title>{escape(printable(node['type'] + ', ' + node['line']))}</title>"
            f'<rect x="{x - wide // 2}" y="{y - half}" width="{wide}" height="{_BOX_HEIGHT}" rx="{radius}" '
            f'fill="{_colour(node)}" stroke="#555"/><text x="{x}" y="{y + 4}">{escape(labels[number])}</text></g>'
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="monospace" font-size="12" text-anchor="middle">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(parts)}</svg>\n'
    )


class Drawing(bytes):
    """An SVG image, which a notebook shows."""

    def _repr_svg_(self) -> str:
        return self.decode()

    def __repr__(self) -> str:
        return "<symcl drawing: a notebook shows it, and pydotprint(..., outfile) saves it>"


def image(graph: Any, format: str, with_types: bool) -> bytes:
    """The bytes of an image file."""
    if format in ("dot", "gv"):
        return dot_source(graph, with_types).encode()
    if not shutil.which("dot"):
        if format == "svg":
            return svg_source(graph, with_types).encode()
        raise RuntimeError(f"Drawing a {format} needs Graphviz's `dot` program. Install it, or write an .svg file.")
    drawn = subprocess.run(["dot", f"-T{format}"], input=dot_source(graph, with_types).encode(), capture_output=True)
    if drawn.returncode:
        raise RuntimeError(f"Graphviz could not draw a {format}: {drawn.stderr.decode(errors='replace')}")
    return drawn.stdout

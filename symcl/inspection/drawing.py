"""Drawings of an exported graph: Graphviz source and its images, or SVG for machines without Graphviz."""

import shutil
import subprocess
from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, tostring

import networkx as nx

from symcl.inspection.formatting import printable
from symcl.inspection.sugiyama import GAP, barycentres, layers, ports

_KERNEL_COLOURS = ("#cfe3f7", "#fde0c2", "#d3edcf", "#f8d2d8", "#e0d7f3", "#f6efb8", "#c9ece9", "#e8dacd")
_FONT = {"font-family": "monospace", "font-size": "12", "text-anchor": "middle"}
_CHARACTER_WIDTH, _BOX_HEIGHT, _ROW_HEIGHT = 7.3, 26, 58  # pixels


def _colour(node: Mapping[str, str]) -> str:
    """A node that several kernels compute takes the colour of the first."""
    if node["kernels"]:
        return _KERNEL_COLOURS[(int(node["kernels"].split()[0]) - 1) % len(_KERNEL_COLOURS)]
    return "#ffffff" if node["kind"] == "operation" else "#eeeeee"


def _label(node: Mapping[str, str], with_type: bool) -> str:
    typed = with_type and node["kind"] in ("input", "shared", "output") and node["type"] not in node["label"]
    return printable(node["label"]) + f" {node['type'].removeprefix('TensorType')}" * typed


def _quoted(text: str) -> str:
    return '"' + printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + '"'


def dot_source(graph: nx.MultiDiGraph, with_types: bool) -> str:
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


def _add(parent: Element, tag: str, **attributes: object) -> Element:
    return SubElement(parent, tag, {name: str(value) for name, value in attributes.items()})


def svg_source(graph: nx.MultiDiGraph, with_types: bool) -> str:
    """An SVG image, in which each kernel has a colour and its operations bear its number."""
    layered, rows = layers(graph)
    labels = {
        number: _label(node, with_types) + f" [{node['kernels']}]" * bool(node["kernels"])
        for number, node in graph.nodes(data=True)
    }
    widths = {node: len(labels[node]) * _CHARACTER_WIDTH + 18 if node in labels else 0.0 for node in layered}
    centres = barycentres(layered, rows, widths)
    left = min((centres[node] - widths[node] / 2 for node in layered), default=0) - GAP
    xs = {node: round(centre - left) for node, centre in centres.items()}
    ys = {node: _BOX_HEIGHT + number * _ROW_HEIGHT for number, row in enumerate(rows) for node in row}
    width = round(max((xs[node] + widths[node] / 2 for node in layered), default=0)) + GAP
    height, half = max(ys.values(), default=0) + _BOX_HEIGHT, _BOX_HEIGHT // 2
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", width=str(width), height=str(height))
    svg.attrib |= {"viewBox": f"0 0 {width} {height}", **_FONT}
    _add(svg, "rect", width="100%", height="100%", fill="white")
    for (above, below), x in ports(layered, xs, widths).items():
        start, middle, y = xs[above], (ys[above] + ys[below]) // 2, ys[below] - half
        curve = f"M{start},{ys[above] - half}V{ys[above] + half}C{start},{middle} {x},{middle} {x},{y}"
        path = _add(svg, "path", d=curve, fill="none", stroke="#777")
        if layered.edges[above, below]["inner"]:
            path.set("stroke-dasharray", "4 3")
        if below in labels:
            _add(svg, "path", d=f"M{x},{y}l-3.5,-6h7z", fill="#777")
    for number, node in graph.nodes(data=True):
        x, y, wide, radius = xs[number], ys[number], round(widths[number]), half if node["kind"] == "operation" else 2
        box = _add(svg, "g")
        _add(box, "title").text = printable(f"{node['type']}, {node['line']}")
        place = {"x": x - wide // 2, "y": y - half, "width": wide, "height": _BOX_HEIGHT}
        _add(box, "rect", **place, rx=radius, fill=_colour(node), stroke="#555")
        _add(box, "text", x=x, y=y + 4).text = labels[number]
    return tostring(svg, encoding="unicode") + "\n"


class Drawing(bytes):
    """An SVG image, which a notebook shows."""

    def _repr_svg_(self) -> str:
        return self.decode()

    def __repr__(self) -> str:
        return "<symcl drawing: a notebook shows it, and pydotprint(..., outfile) saves it>"


def image(graph: nx.MultiDiGraph, format: str, with_types: bool) -> bytes:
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

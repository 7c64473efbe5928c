"""Drawings, and the export to networkx."""

import io
from itertools import combinations
from xml.etree import ElementTree

import networkx as nx
import pytest
from support.targets import numbers

import symcl
import symcl.tensor as T
from symcl.printing import pydotprint, to_networkx

x, v = T.fmatrix("x"), T.fvector("v")
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def without_graphviz(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: None)


def labelled(graph):
    return {node["label"]: node for _, node in graph.nodes(data=True)}


def test_the_export_has_operands_in_order_and_inner_graphs():
    graph = to_networkx(symcl.scan(lambda row, state: T.sin(state - row), x, v * v)[0])
    number = {node["label"]: n for n, node in graph.nodes(data=True)}
    assert nx.is_directed_acyclic_graph(graph) and graph.number_of_edges(number["v"], number["mul"]) == 2
    operands = {position: graph.nodes[n]["label"] for n, _, position in graph.in_edges(number["sub"], data="position")}
    assert operands[1] == "scan: x[t]" and graph.edges[number["sin"], number["scan"], 0] == {"inner": True}
    assert "T.sin(state - row)" in labelled(graph)["sin"]["line"]
    nx.write_graphml(graph, io.BytesIO())


def test_a_called_function_is_drawn_with_its_kernels(without_graphviz):
    y = T.dot(T.log(1 + T.exp(x)), x.T)
    f = symcl.function([x], T.tanh(y))
    assert {"log", "exp"} <= labelled(to_networkx(y)).keys() and labelled(to_networkx(f))["softplus"]["kernels"] == ""
    f(numbers(16, 8))
    nodes, last = labelled(to_networkx(f)), str(len(f._runner.kernels()))
    assert nodes["tanh"]["kernels"] == last == nodes["dot"]["kernels"]
    assert nodes["softplus"]["kernels"] == "1"
    assert pydotprint(f, format="dot", return_image=True).decode().count(f'label="kernel {last}"') == 2
    assert f"tanh [{last}]" in pydotprint(f)._repr_svg_()


def test_a_compact_drawing_leaves_out_sizes_but_not_the_inputs_that_give_them(without_graphviz):
    start, total = T.iscalar("start"), symcl.shared(numbers(4), "total")
    f = symcl.function([x, start], updates={total: total + (x[start:] * total).reshape((-1, x.shape[1])).sum(0)})

    def labels(**options):
        image = pydotprint(f, format="svg", return_image=True, var_with_name_simple=True, **options)
        return {text.text for text in ElementTree.fromstring(image).iter(f"{SVG}text")}

    assert labels() == {"x", "start", "cast_int64", "slice", "total", "mul", "reshape", "sum", "add", "next total"}
    assert labels(compact=False) - labels() == {"extent", "dimshuffle", "-1"}


def test_the_layered_layout_keeps_boxes_apart_and_names_as_text(without_graphviz, tmp_path):
    w = T.fmatrix("</text><script>&\x00")
    pydotprint(symcl.grad(T.tanh(T.dot(x, w) + v).var(), [w, v]), tmp_path / "graph.svg", var_with_name_simple=True)
    image = ElementTree.parse(tmp_path / "graph.svg").getroot()
    assert "</text><script>&\\x00" in [text.text for text in image.iter(f"{SVG}text")]
    boxes = [[int(r.get(key)) for key in ("x", "y", "width")] for r in image.iterfind(f"{SVG}g/{SVG}rect")]
    assert len(boxes) > 15 and all(0 <= left <= int(image.get("width")) - width for left, _, width in boxes)
    assert all(a[1] != b[1] or a[0] + a[2] <= b[0] or b[0] + b[2] <= a[0] for a, b in combinations(boxes, 2))


def test_a_drawing_grows_linearly_with_a_deep_graph(without_graphviz):
    y = v
    for _ in range(600):
        y = y * y + v
    assert len(pydotprint(y)) < 1200 * 1000

"""Graphs as text, and `Print`."""

import numpy as np
import pytest

import symcl
import symcl.tensor as T
from symcl.printing import Print, debugprint, pydotprint

x, m = T.fvector("x"), T.fmatrix("m")


def test_pp_writes_a_formula():
    assert symcl.pp(T.dscalar("ds") ** 2 + 1) == "((ds ** TensorConstant{2}) + TensorConstant{1})"
    assert symcl.pp(-T.tanh(T.dot(m.T, x))) == "(-tanh(dot(m.T, x)))"


@pytest.mark.parametrize(
    "y",
    [
        T.dot(m, m.T),
        T.tensordot(m, m + m, [0, 0]),
        T.einsum("ij,jk->ki", m, m * m),
        T.einsum("ij,ij->i", m, m - x),
        T.einsum("j,ij->i", x, m),
        (m + m)[1:, ::-2].sum(0),
        m[:2].argmax(1) + m.shape[0],
        m[T.argmin(x)].max(),
    ],
    ids=symcl.pp,
)
def test_numpy_reads_a_formula_as_it_is_meant(y):
    values = {"m": np.float32([[1, 5, 3], [8, 2, 4], [6, 9, 7]]), "x": np.float32([3, 1, 2])}
    text = symcl.pp(y).replace("TensorConstant{", "").replace("}", "")
    expected = symcl.function([m, x], y, device="numpy", on_unused_input="ignore")(**values)
    np.testing.assert_array_equal(eval(text, vars(np) | values), expected)


def test_text_grows_linearly_with_a_deep_graph_that_shares_its_parts():
    y = x
    for _ in range(3000):
        y = y * y
    assert len(symcl.pp(y)) < 3000 * 100
    lines = debugprint(y, file="str").splitlines()
    assert len(lines) == 6001 and max(map(len, lines)) < 150


def test_debugprint_lists_each_node_s_inputs_once(capsys):
    e = T.exp(x)
    e.name = "e"
    debugprint(e + e)
    assert capsys.readouterr().out.splitlines() == [
        "Elemwise{add} [id 0]",
        " |Elemwise{exp} [id 1] 'e'",
        " | |x [id 2]",
        " |Elemwise{exp} [id 1] 'e'",
    ]
    assert debugprint(e, depth=1, print_type=True, file="str") == f"Elemwise{{exp}} [id 0] <{x.type}> 'e'\n"


def test_debugprint_shows_the_loops_of_a_function():
    sums = symcl.scan(lambda item, total: T.tanh(total + item), x, T.zeros((), "float32"))[0]
    outer, inner = debugprint(symcl.function([x], sums), file="str").split("Inner graph")
    assert "tanh" in inner and "tanh" not in outer and "Subgraph" not in outer


def test_print_runs_at_every_call_and_passes_gradients(capsys):
    shown = Print("x is", attrs=["shape", "sum"])(x * 2)
    step = symcl.function([x], [symcl.grad((shown**2).sum(), x), Print("constant")(T.constant(7))])
    assert [step([1, 2])[0].tolist(), step([3])[0].tolist()] == [[8, 16], [24]]
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if "x is" in line] == [
        "x is shape = (2,)",
        "x is sum = 6.0",
        "x is shape = (1,)",
        "x is sum = 6.0",
    ]
    assert lines.count("constant __str__ = 7") == 2


def test_a_drawing_keeps_names_as_text(tmp_path):
    pydotprint(T.exp(T.fvector('a"]\\')), tmp_path / "graph.dot", var_with_name_simple=True)
    text = (tmp_path / "graph.dot").read_text()
    assert r'[label="a\"]\\", shape=box]' in text and text.count("->") == 2


def test_an_image_needs_graphviz(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="Graphviz"):
        pydotprint(x + 1, tmp_path / "graph.png")

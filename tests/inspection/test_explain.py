"""`Function.explain`."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest
from support.targets import numbers

import symcl
import symcl.tensor as T
from symcl.ifelse import ifelse

x, v = T.fmatrix("x"), T.fvector("v")


def test_kernels_come_with_expressions_lines_reasons_and_source():
    w = symcl.shared(numbers(24, 16), "w")
    hidden = T.tanh(T.dot(x, w) + v)
    hidden.name = "hidden"
    mode = symcl.Mode().excluding("launch_packing")  # a GPU would put the update beside the matmul
    f = symcl.function([x, v], [hidden, hidden.sum(0)], mode=mode, updates={w: w * 2}, name="layer")
    report = f.explain(numbers(40, 24), v=numbers(16))
    text, kernels = str(report), f._runner.kernels()
    assert text.startswith(f"The function 'layer' on {f.device}: {len(kernels)} kernels, 0 host steps")
    assert re.findall(r"(?m)^ +\d+\. (\w+):", text) == [kernel.name for kernel in kernels]
    matmul, total = text.split("hidden = tanh(dot(x, w) + v)")
    assert "40 x 16, K = 24" in matmul.splitlines()[-2]
    assert total.splitlines()[1].endswith(": hidden = T.tanh(T.dot(x, w) + v)")
    number = re.findall(r"(?m)^ +(\d+)\. ", matmul)[-1]
    assert f"not fused with kernel {number}: " in total.split("= sum(hidden, axis=0)")[1]
    assert all(kernel.text in report.source for kernel in kernels)
    f.device.build(report.source, ("-w",))
    least = 4 * (40 * 24 + 2 * 24 * 16 + 2 * 16 + 40 * 16)
    assert least <= report.peak_bytes <= 3 * least
    np.testing.assert_array_equal(w.get_value(), numbers(24, 16))


def test_a_matmul_is_written_once_and_a_sort_after_its_operand():
    square = T.dot(x, x.T)
    f = symcl.function([x], T.tanh(square) * square)
    assert len(re.findall(r"t\d = dot\(x, x.T\)", str(f.explain(numbers(8, 4))))) == 1
    text = str(symcl.function([v], T.exp(v).argsort()).explain(numbers(8)))
    assert re.search(r"(t\d) = exp\(v\)(?s:.*)= arg_sort\(\1\)", text) and text.count("= arg_sort") == 1


def test_a_notebook_s_cell_is_not_named_by_its_file():
    scope = {"v": v}
    exec(compile("y = v * 2", "/tmp/ipykernel_12/345.py", "exec"), scope)
    assert "from a cell, line 1" in str(symcl.function([v], scope["y"]).explain([1]))


def test_loops_branches_and_host_steps_are_shown_as_they_ran():
    @symcl.as_op([T.fvector], [T.fvector])
    def backwards(array):
        return array[::-1]

    last = symcl.scan(lambda row, state: T.sin(state + row), x, v)[0][-1]
    flag = T.bscalar("flag")
    f = symcl.function([x, v, flag], ifelse(flag, backwards(last), T.cos(last)))
    taken, other = (str(f.explain(numbers(3, 4), numbers(4), choice)) for choice in (1, 0))
    assert re.search(r"loop, queued(?s:.*)\n {7}\d\. (?s:.*)= sin\(t\d+\[step - 1\] \+ x\[step\]\)", taken)
    assert "1 host step," in taken and "backwards" in taken and "cos(t" not in taken and "false: not taken" in taken
    assert "0 host steps" in other and "cos(t" in other and "true: not taken" in other


def test_names_are_never_markup_or_terminal_codes():
    name = '<script>alert("&")</script>\x1b[2J'
    y = T.fvector(name)
    f = symcl.function([y], T.exp(y), name=name, profile=True)
    for report in (f.explain(numbers(5)), f(numbers(5)) is None or f.profile):
        tags, texts, parser = [], [], HTMLParser()
        parser.handle_starttag, parser.handle_data = lambda tag, attributes, seen=tags: seen.append(tag), texts.append
        parser.feed(report._repr_html_())
        assert "script" not in tags and 'exp(<script>alert("&")</script>\\x1b[2J)' in "".join(texts)
        assert "\x1b" not in str(report)


def test_the_interpreter_has_steps_but_no_kernels():
    report = symcl.function([v], T.exp(v).sum(), device="numpy").explain([1, 2])
    assert "no kernels, 2 steps" in str(report) and "t2 = sum(t1)" in str(report) and report.source == ""


def test_arguments_are_checked_as_in_a_call():
    f = symcl.function([v], v + 1)
    with pytest.raises(TypeError, match=r"Missing a value for input 0 \(v\)"):
        f.explain()
    with pytest.raises(TypeError, match=r"Input 0 \(v\)"):
        f.explain(numbers(2, 2))

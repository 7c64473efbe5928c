"""The chart of docs/performance.md."""

from collections import Counter
from xml.etree import ElementTree

import pytest

from benchmarks import chart

PAGE = """
## A card

| Work | symcl, ms | Peer | Ratio |
|---|---|---|---|
| `u*v` | 1 | One | **2.5** |
| Both | 1 / 2 | Two | 0.5 / 1.9 to 2.0 |

## Other

| Value | Ratio |
|---|---|
| x | y |
"""


def texts(path):
    return Counter(element.text for element in ElementTree.parse(path).iterfind(".//{*}text"))


def test_tables_of_ratios_are_read():
    rows = [
        chart.Result("u*v", "One", "2.5", ((2.5, 2.5),)),
        chart.Result("Both", "Two", "0.5 / 1.9 to 2.0", ((0.5, 0.5), (1.9, 2.0))),
    ]
    assert chart.read_results(PAGE) == {"A card": rows}
    with pytest.raises(ValueError, match="not 'fast', in\n. `u"):
        chart.read_results(PAGE.replace("2.5", "fast"))


def test_the_chart_shows_the_figures_of_the_page(tmp_path):
    chart.draw(chart.read_results(chart.PAGE.read_text()), tmp_path / "new.svg")
    assert texts(chart.PAGE.with_suffix(".svg")) == texts(tmp_path / "new.svg"), "Run `python -m benchmarks.chart`."

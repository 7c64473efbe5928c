"""Draw docs/performance.svg from the tables of docs/performance.md: `python -m benchmarks.chart`.

Each table with the columns Work, Peer and Ratio becomes a panel under its section's heading. A ratio is a number, a
range ("1.89 to 2.01"), or several of these with slashes between them, which share a row.
"""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"

_FASTER, _SLOWER, _GREY = "#2b6cb0", "#dd6b20", "#666666"
_ROW_INCHES = 0.3


@dataclass(frozen=True)
class Result:
    """A row of a table. `spans` holds the least and greatest value of each ratio in it."""

    work: str
    peer: str
    ratio: str
    spans: tuple[tuple[float, float], ...]


def _spans(ratio: str, line: str) -> tuple[tuple[float, float], ...]:
    try:
        ends = [[float(end) for end in part.split(" to ")] for part in ratio.split("/")]
    except ValueError:
        raise ValueError(f"Expected a ratio such as 2.1, 1.9 to 2.0 or 1.8 / 1.7, not {ratio!r}, in\n{line}") from None
    return tuple((min(part), max(part)) for part in ends)


def read_results(page: str) -> dict[str, list[Result]]:
    """The rows of the page's tables of ratios, by heading."""
    panels: dict[str, list[Result]] = {}
    heading, columns = "", None
    for line in page.splitlines():
        if line.startswith("#"):
            heading = line.lstrip("# ")
        if not line.startswith("|"):
            columns = None
            continue
        cells = [re.sub(r"`|^\*\*|\*\*$", "", cell.strip()) for cell in line.strip().strip("|").split("|")]
        if columns is None:
            columns = cells
        elif {"Work", "Peer", "Ratio"} <= set(columns) and cells[0].strip("-: "):
            row = dict(zip(columns, cells, strict=True))
            ratio = row["Ratio"].replace("*", "")
            panels.setdefault(heading, []).append(Result(row["Work"], row["Peer"], ratio, _spans(ratio, line)))
    return panels


def _draw_panel(axes: Axes, heading: str, results: list[Result]) -> None:
    for row, result in enumerate(results):
        height = 0.7 / len(result.spans)
        for place, (least, greatest) in enumerate(result.spans):
            middle = row - 0.35 + (place + 0.5) * height
            colour = _FASTER if least >= 1 else _SLOWER
            axes.barh(middle, least - 1, 0.9 * height, left=1, color=colour)
            if greatest > least:
                axes.barh(middle, greatest - least, 0.9 * height, left=least, color=colour, alpha=0.4)
        end = max(1, *(greatest for _, greatest in result.spans))
        axes.annotate(result.ratio, (end, row), (4, 0), textcoords="offset points", va="center")
        peer = textwrap.fill(result.peer, 28)
        axes.text(1.02, row, peer, transform=axes.get_yaxis_transform(), va="center", color=_GREY, linespacing=0.95)
    axes.set_yticks(range(len(results)), [textwrap.fill(result.work, 56) for result in results], linespacing=0.95)
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_title(heading, loc="left", fontweight="bold")
    axes.set_title("against", loc="right", x=1.02, ha="left", color=_GREY, fontsize="medium")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", color="#e2e2e2")
    axes.set_axisbelow(True)
    axes.tick_params(length=0, labelbottom=True)
    axes.spines[:].set_visible(False)


def draw(panels: dict[str, list[Result]], path: Path) -> None:
    """Write the chart. The scale is logarithmic, so that twice as fast and twice as slow are equally long."""
    counts = [len(results) for results in panels.values()]
    ratios = [end for results in panels.values() for result in results for span in result.spans for end in span]
    # Text stays text and no date is stored, so that the file changes only with the figures.
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "symcl"}):
        figure = Figure((10, _ROW_INCHES * sum(counts) + 0.7 * len(counts) + 0.4), layout="constrained")
        figure.get_layout_engine().set(w_pad=0.15, h_pad=0.1)
        column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=counts)[:, 0]
        for axes, (heading, results) in zip(column, panels.items()):
            _draw_panel(axes, heading, results)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlim(min(1, *ratios) / 1.2, max(1, *ratios) * 1.6)
        axes.set_xlabel("The peer's time over symcl's: right of 1, symcl is faster")
        figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(read_results(PAGE.read_text()), PAGE.with_suffix(".svg"))

"""Text and HTML formatting that the reports share."""

import os
from collections.abc import Sequence
from html import escape

from symcl.graph.source_info import Origin

# Colours are translucent greys, so that light and dark themes both work. Jupyter's own rules, which right-align table
# cells, are more specific than these.
_STYLE = """<style>
.symcl table {border-collapse: collapse; font-size: 13px; margin: 4px 0; table-layout: auto !important}
.symcl td, .symcl th {padding: 4px 8px; text-align: left !important; vertical-align: top; border-top: 1px solid #8884}
.symcl td.number, .symcl th.number {text-align: right !important; white-space: nowrap}
.symcl code {padding: 0 !important; background: none !important}
.symcl code, .symcl pre {font: 12px monospace; white-space: pre-wrap; overflow-wrap: anywhere}
.symcl pre {background: #8881 !important; padding: 6px !important; margin: 4px 0 !important}
.symcl .note, .symcl summary {opacity: 0.7; font-size: 12px}
.symcl summary {cursor: pointer; display: list-item}
</style>"""


def duration(seconds: float) -> str:
    """A time as people read it."""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.{1 if seconds * scale >= 10 else 2}f} {unit}"


def origin_text(origin: Origin) -> str:
    """The user's line, without the file's folder."""
    return str(origin).removeprefix(os.path.join(os.path.dirname(origin.filename), ""))


def aligned(rows: Sequence[Sequence[str]], numbers: int = 0) -> list[str]:
    """The lines of a table whose first `numbers` columns are right-aligned."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    justify = [str.rjust if position < numbers else str.ljust for position in range(len(widths))]
    return ["  ".join(pad(cell, width) for pad, cell, width in zip(justify, row, widths)).rstrip() for row in rows]


def printable(text: str) -> str:
    """The text with control characters spelt out, since a name may hold any."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def html_lines(code: Sequence[str], notes: Sequence[str]) -> str:
    """Lines of code, then fainter notes. All text is escaped here."""
    lines = [f"<div><code>{escape(printable(line))}</code></div>" for line in code]
    return "".join(lines + [f'<div class="note">{escape(printable(note))}</div>' for note in notes])


def html_report(heading: Sequence[str], rows: Sequence[str]) -> str:
    """A table under lines of plain text."""
    title, *rest = (escape(printable(line)) for line in heading)
    lines = "".join(f"<div>{line}</div>" for line in (f"<b>{title}</b>", *rest))
    return f'{_STYLE}<div class="symcl">{lines}<table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'

"""The times of a function's kernels and host steps, as a table and as a trace."""

import atexit
import json
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from typing import NamedTuple, TextIO, TypeAlias

from symcl.errors import SymclError
from symcl.inspection.formatting import aligned, duration, html_lines, html_report, printable
from symcl.linker.reporting import counted

_MAX_SPANS = 200_000
_ROWS_SHOWN = 30
_COLUMNS = ("total", "share", "runs", "each", "GB/s", "GFLOP/s", "of limit")
Limits: TypeAlias = Callable[[], tuple[float, float]]  # measures the roofline: peak bytes and FLOPs in a second


class ProfileRow(NamedTuple):
    """One kernel or host step. `seconds`, `bytes` and `flops` are totals over its `runs`."""

    name: str
    on_device: bool
    expressions: tuple[str, ...]
    lines: tuple[str, ...]
    runs: int
    seconds: float
    bytes: int
    flops: int
    share_of_limit: float | None


@dataclass(frozen=True, eq=False)
class Activity:
    """A timed activity: a kernel, which has `limits`, a host step, or a container of those, which is not `listed`."""

    name: str
    expressions: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()
    limits: Limits | None = None
    listed: bool = True


class _Totals(NamedTuple):
    """The sums over all runs of one activity."""

    runs: int = 0
    seconds: float = 0.0
    bytes: int = 0
    flops: int = 0


CALL, COMPILE = Activity("call", listed=False), Activity("compile", listed=False)
_unread: dict["Profile", None] = {}


class Profile:
    """The costs of a function's calls so far. It prints as a table, and shows as HTML in a notebook."""

    def __init__(self, title: str) -> None:
        self._title, self._lock = title, threading.RLock()
        self._totals: dict[Activity, _Totals] = {}
        self._spans: deque[tuple[Activity, float, float, int, int]] = deque(maxlen=_MAX_SPANS)
        self._was_read = False

    def _add(self, activity: Activity, start: float, seconds: float, moved: int = 0, flops: int = 0) -> None:
        with self._lock:
            old = self._totals.get(activity, _Totals())
            self._totals[activity] = _Totals(old.runs + 1, old.seconds + seconds, old.bytes + moved, old.flops + flops)
            self._spans.append((activity, start, seconds, moved, flops))
            if not self._was_read:
                _unread[self] = None

    def _mark_read(self) -> None:
        self._was_read = True
        _unread.pop(self, None)

    def reset(self) -> None:
        """Forget the calls so far, such as a first one that compiled."""
        with self._lock:
            self._totals.clear()
            self._spans.clear()

    @property
    def rows(self) -> list[ProfileRow]:
        """Each kernel and host step, the most costly first."""
        self._mark_read()
        with self._lock:
            totals = [(activity, numbers) for activity, numbers in self._totals.items() if activity.listed]
        rows = []
        for activity, (runs, seconds, moved, flops) in totals:
            share = None
            if activity.limits and seconds:
                bandwidth, rate = activity.limits()
                share = max(moved / bandwidth, flops / rate) / seconds
            described = activity.name, activity.limits is not None, activity.expressions, activity.lines
            rows.append(ProfileRow(*described, runs, seconds, moved, flops, share))
        return sorted(rows, key=lambda row: -row.seconds)

    def _heading(self, rows: list[ProfileRow]) -> list[str]:
        (calls, seconds, *_), (_, compiling, *_) = (
            self._totals.get(activity, _Totals()) for activity in (CALL, COMPILE)
        )
        lines = [f"Profile of {self._title}: {counted(calls, 'call')} in {duration(seconds)}"]
        kernels, host = (sum(row.seconds for row in rows if row.on_device == side) for side in (True, False))
        parts = {"kernels": kernels, "host steps": host, "compiling": compiling}
        parts["copies, launching and waiting"] = max(seconds - sum(parts.values()), 0)
        if calls:
            lines.append("; ".join(f"{name} {duration(part)}" for name, part in parts.items() if part).capitalize())
        if limits := {activity.limits() for activity in list(self._totals) if activity.limits}:
            rates = " or ".join(f"{rate / 1e9:,.0f}" for rate in sorted({rate for _, rate in limits}))
            lines.append(f"Measured limits: {max(limits)[0] / 1e9:,.0f} GB/s, {rates} GFLOP/s")
        return lines

    def _table(self) -> tuple[list[str], list[tuple[list[str], ProfileRow]]]:
        """The heading, and the figures of the rows that are shown."""
        rows = self.rows
        whole, table, heading = sum(row.seconds for row in rows) or 1, [], self._heading(rows)
        for row in rows[:_ROWS_SHOWN]:
            figures = [duration(row.seconds), f"{row.seconds / whole:.1%}", str(row.runs)]
            figures.append(duration(row.seconds / row.runs))
            if row.share_of_limit is not None:
                figures += [f"{n / row.seconds / 1e9:,.1f}" for n in (row.bytes, row.flops)]
                figures.append(f"{row.share_of_limit:.0%}")
            table.append((figures + [""] * (len(_COLUMNS) - len(figures)), row))
        if rest := rows[_ROWS_SHOWN:]:
            heading.append(f"Not shown: {counted(len(rest), 'row')}, with {sum(r.seconds for r in rest) / whole:.1%}")
        return heading, table

    def __repr__(self) -> str:
        heading, table = self._table()
        cells = [[*_COLUMNS, ""]] if table else []
        for figures, row in table:
            text = "; ".join(row.expressions)
            cells.append([*figures, f"{row.name}  {text if len(text) <= 90 else text[:87] + '...'}"])
            cells += [[""] * len(_COLUMNS) + [f"  {line}"] for line in row.lines[:2]]
        return "\n".join(map(printable, heading + aligned(cells, len(_COLUMNS))))

    def _repr_html_(self) -> str:
        heading, table = self._table()
        rows = ["".join(f'<th class="number">{name}</th>' for name in _COLUMNS) + "<th></th>"]
        for figures, row in table:
            text = f"<div><b>{escape(printable(row.name))}</b></div>{html_lines(row.expressions, row.lines)}"
            rows.append("".join(f'<td class="number">{figure}</td>' for figure in figures) + f"<td>{text}</td>")
        return html_report(heading, rows)

    def summary(self, file: TextIO | None = None) -> None:
        """Print the table, by default to stderr."""
        print(self, file=file or sys.stderr)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the latest 200,000 events as a Chrome trace, which Perfetto and chrome://tracing open."""
        self._mark_read()
        with self._lock:
            spans = sorted(self._spans, key=lambda span: (span[1], -span[2]))
        labels = [("process_name", 1, self._title), ("thread_name", 1, "host"), ("thread_name", 2, "device")]
        events = [{"ph": "M", "name": kind, "pid": 1, "tid": tid, "args": {"name": name}} for kind, tid, name in labels]
        for activity, start, seconds, moved, flops in spans:
            details: dict[str, object] = {"expressions": activity.expressions, "lines": activity.lines}
            details |= {"bytes": moved, "flops": flops} if activity.limits else {}
            times = {"ts": round((start - spans[0][1]) * 1e6, 3), "dur": round(seconds * 1e6, 3)}
            place = {"pid": 1, "tid": 2 if activity.limits else 1}
            events.append({"ph": "X", "name": activity.name, **place, **times, "args": details})
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)


@atexit.register
def _print_unread() -> None:
    """Print the profiles that nobody has read, as Theano does at exit."""
    for profile in list(_unread):
        try:
            profile.summary()
        except SymclError as error:
            print(f"symcl cannot print a profile: {error}", file=sys.stderr)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unread.clear)

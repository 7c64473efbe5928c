"""Reports on compilation: the reason for a recompile, for the log, and progress bars, for a terminal."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from symcl.configuration import config
from symcl.graph.shapes.integers import Expression, Integer

if TYPE_CHECKING:
    from tqdm import tqdm

QUIET_SECONDS = 2.0  # work that is over sooner shows no progress
_TICK_SECONDS = 0.25


def counted(number: int, noun: str) -> str:
    """A number with its noun."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # there is no stderr, or it is closed
        return False


@contextlib.contextmanager
def progress(description: str, total: int | None = None, is_long: bool = False) -> Iterator["tqdm | None"]:
    """A tqdm bar, or a clock if there is no total. It is None unless stderr is a terminal, and is erased at the end.

    Work that `is_long` shows at once: PoCL's code generation holds up all of Python's threads, the clock's too.
    """
    if config.verbose or not _on_terminal():  # the log would tear through the bar
        yield None
        return
    from tqdm import tqdm

    layout = "{desc} [{elapsed}]" if total is None else "{desc} |{bar}| {n_fmt}/{total_fmt} [{elapsed}]"
    done, delay = threading.Event(), 0 if is_long else QUIET_SECONDS
    with tqdm(desc=f"symcl: {description}", total=total, bar_format=layout, leave=False, delay=delay) as bar:
        bar.miniters = 0

        def tick() -> None:  # the caller spends its time in the driver, where it cannot move the clock
            while not done.wait(_TICK_SECONDS):
                bar.update(0)

        ticker = threading.Thread(target=tick, name="symcl-progress")
        with contextlib.suppress(RuntimeError):  # no thread can start at exit
            ticker.start()
        try:
            yield bar
        finally:
            done.set()
            if ticker.is_alive():
                ticker.join()


def recompile_reason(names: Sequence[str], old: Sequence[Integer], new: Sequence[Integer], sizes: Sequence[int]) -> str:
    """Why a plan for the pattern `old` does not serve these sizes, and what the one for `new` does about that."""
    seen: dict[Integer, tuple[str, int]] = {}
    changes = []
    for name, wanted, size in zip(names, old, sizes, strict=True):
        if isinstance(wanted, int):
            changes += [f"{name} changed from {wanted} to {size}"] * (wanted != size)
        elif not wanted.low <= size <= wanted.high:
            changes.append(f"{name} is {size}, outside the range from {wanted.low} to {wanted.high}")
        elif seen.setdefault(wanted, (name, size))[1] != size:
            changes.append(f"{name} is no longer equal to {seen[wanted][0]}")
    reason = "; ".join(changes[:4]) or "a value that decides a shape, or the place of a scalar argument, has changed"
    freed = [
        f"{name} from {now.low} to {now.high}"
        for name, before, now in zip(names, old, new, strict=True)
        if isinstance(now, Expression) and before != now
    ]
    return reason + (f". The new kernels take any {', '.join(freed[:4])}" if freed else "")

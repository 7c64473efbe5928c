"""Source locations: the line of the user's program that made each node, for error messages."""

import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# What a call can raise because of the shapes and values that it is given.
CALL_ERRORS = (IndexError, RuntimeError, ValueError, ZeroDivisionError)


class Origin(NamedTuple):
    """A source location in the user's program."""

    filename: str
    line: int

    def __str__(self) -> str:
        text = linecache.getline(self.filename, self.line).strip()
        is_cell = os.path.basename(os.path.dirname(self.filename)).startswith("ipykernel_")  # its name is a hash
        return f"{'a cell' if is_cell else self.filename}, line {self.line}" + (f": {text}" if text else "")


_inherited: ContextVar[Origin | None] = ContextVar("origin", default=None)
_origin = lru_cache(1024)(Origin)  # the nodes of one line share an object, so the cycle collector has fewer to visit


def current_origin() -> Origin | None:
    """The innermost caller outside symcl, unless `made_by` names another line."""
    if origin := _inherited.get():
        return origin
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return _origin(frame.f_code.co_filename, frame.f_lineno) if frame else None


def is_origin_inherited() -> bool:
    """Whether `made_by` is in force, so that new nodes are the compiler's and not the user's."""
    return _inherited.get() is not None


class made_by:  # a class, since a generator's overhead would be paid for each node
    """Attribute new nodes to `origin`: a gradient or a rewrite belongs to the line that it derives from."""

    __slots__ = ("_origin", "_token")

    def __init__(self, origin: Origin | None) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = _inherited.set(self._origin)

    def __exit__(self, *error: object) -> None:
        _inherited.reset(self._token)


def located(message: str, origin: Origin | None) -> str:
    """The message followed by the user's line."""
    return f"{message}\nThe expression was made at {origin}" if origin else message


@contextmanager
def blame(origin: Origin | None) -> Iterator[None]:
    """Add the user's line to an error from a shape rule or a check of values."""
    try:
        yield
    except (*CALL_ERRORS, AssertionError) as error:
        if len(error.args) == 1 and isinstance(error.args[0], str) and "was made at" not in error.args[0]:
            error.args = (located(error.args[0], origin),)
        raise

"""Lets an error in a backward hook, or in a checkpoint's recomputation, reach the caller.

Autograd unwinds from one with Python's error indicator still set, and a destructor on the way asks the device guard for
its type. No call of Python can succeed in that state, so the process would abort. During a backward pass, the guard
therefore first hands any such error to `sys.excepthook`. It runs no Python code otherwise, where Ctrl-C could raise.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

from symcl.torch import _private

_hand_over = ctypes.PYFUNCTYPE(None)(("PyErr_Print", ctypes.pythonapi))  # which does nothing if there is no error
_careful_type = map({None: _private.DEVICE_TYPE}.__getitem__, iter(_hand_over, 0)).__next__
_lock = threading.Lock()
_passes: dict[int, list[list[BaseException]]] = {}  # for each thread, the errors of each of its nested passes
_usual_hook = sys.excepthook


def _keep(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
    if passes := _passes.get(threading.get_ident()):
        passes[-1].append(error)
    else:
        _usual_hook(kind, error, traceback)


def _begin(errors: list[BaseException]) -> None:
    global _usual_hook
    with _lock:
        if sys.excepthook is not _keep:
            _usual_hook, sys.excepthook = sys.excepthook, _keep
        _private.guard.type_ = _careful_type
        _passes.setdefault(threading.get_ident(), []).append(errors)


def _end() -> None:
    with _lock:
        if passes := _passes.pop(threading.get_ident(), [])[:-1]:
            _passes[threading.get_ident()] = passes
        if not _passes:
            _private.guard.__dict__.pop("type_", None)
            if sys.excepthook is _keep:
                sys.excepthook = _usual_hook


def _guarded(run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        errors: list[BaseException] = []
        try:
            _begin(errors)
            return run(*args, **kwargs)
        except Exception:
            if not errors:
                raise
        finally:
            _end()
        raise errors.pop()  # in place of the engine's complaint that its error has vanished

    return wrapper


def register() -> None:
    """Guard every backward pass."""
    _private.wrap_backward(_guarded)

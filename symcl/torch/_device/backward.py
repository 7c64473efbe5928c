"""The guard around backward passes through `ocl` tensors. Other passes go straight to autograd's engine.

Such a pass stays on the caller's thread. Autograd has no thread for `ocl:1` and up, nor for `ocl:0` if it ran before
that was added, and NVIDIA's driver has crashed on launches from a second thread.

And an error in a backward hook, or in a checkpoint's recomputation, must reach the caller. Autograd unwinds from one
with Python's error indicator still set, and a destructor on the way asks the device guard for its type. No call of
Python can succeed in that state, so the process would abort. During the pass, the device guard therefore first hands
any such error to `sys.excepthook`. It runs no Python code otherwise, where Ctrl-C could raise.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from functools import wraps
from types import TracebackType

import torch
from torch.autograd.graph import GradientEdge

from symcl.torch._aten import private
from symcl.torch._lazy import memory
from symcl.torch._lazy.device_state import NAME

_hand_over = ctypes.PYFUNCTYPE(None)(("PyErr_Print", ctypes.pythonapi))  # which does nothing if there is no error
_careful_type = map({None: private.DEVICE_TYPE}.__getitem__, iter(_hand_over, 0)).__next__
_lock = threading.Lock()
_passes: dict[int, list[list[BaseException]]] = {}  # for each thread, the errors of each of its nested passes
_usual_hook = sys.excepthook


def _keep(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if passes := _passes.get(threading.get_ident()):
        passes[-1].append(error)
    else:
        _usual_hook(kind, error, traceback)


def _begin(errors: list[BaseException]) -> None:
    global _usual_hook
    with _lock:
        if sys.excepthook is not _keep:
            _usual_hook, sys.excepthook = sys.excepthook, _keep
        private.guard.type_ = _careful_type
        _passes.setdefault(threading.get_ident(), []).append(errors)


def _end() -> None:
    with _lock:
        if passes := _passes.pop(threading.get_ident(), [])[:-1]:
            _passes[threading.get_ident()] = passes
        if not _passes:
            private.guard.__dict__.pop("type_", None)
            if sys.excepthook is _keep:
                sys.excepthook = _usual_hook


@private.hidden_from_dynamo
def _reaches_ocl(roots: Sequence[torch.Tensor | GradientEdge]) -> bool:
    """Whether a backward pass from these outputs has a gradient on `ocl`."""
    if any(isinstance(x, torch.Tensor) and memory.is_ours(x) for x in roots):
        return True
    pending = [x.node if isinstance(x, GradientEdge) else getattr(x, "grad_fn", None) for x in roots]
    seen = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if any(device.type == NAME for device in private.gradient_devices(node)):
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return False


@private.hidden_from_dynamo
def _run_guarded(run: Callable[..., object], *args: object, **kwargs: object) -> object:
    errors: list[BaseException] = []
    try:
        _begin(errors)
        with torch.autograd.set_multithreading_enabled(False):
            return run(*args, **kwargs)
    except Exception:
        if not errors:
            raise
    finally:
        _end()
    raise errors.pop()  # in place of the engine's complaint that its error has vanished


def _guarded(run: Callable[..., object]) -> Callable[..., object]:
    @wraps(run)
    def wrapper(roots: Sequence[torch.Tensor | GradientEdge], *args: object, **kwargs: object) -> object:
        return _run_guarded(run, roots, *args, **kwargs) if _reaches_ocl(roots) else run(roots, *args, **kwargs)

    return private.hidden_from_dynamo(wrapper, with_callees=False)


def register() -> None:
    """Wrap the entry to autograd's engine. Any hook that PyTorch offers would run after a thread has been chosen."""
    private.wrap_backward(_guarded)

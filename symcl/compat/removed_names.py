"""Names that Python, NumPy and setuptools have removed, but that Theano's programs, Lasagne and Keras 2 still use.

`install(legacy=True)` restores them. docs/theano.md lists the same ones.
"""

import collections
import collections.abc
import importlib.metadata
import importlib.util
import inspect
import sys
import time
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


class ArgSpec(NamedTuple):
    """A function's positional parameters."""

    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[object, ...] | None


def _getargspec(function: Callable[..., object]) -> ArgSpec:
    full = inspect.getfullargspec(function)
    return ArgSpec(full.args, full.varargs, full.varkw, full.defaults)


class _Casts:
    """The table behind `numpy.cast[dtype](value)`."""

    def __getitem__(self, dtype: DTypeLike) -> Callable[[ArrayLike], np.ndarray]:
        return lambda value: np.asarray(value).astype(dtype)


_ABSTRACT_CLASSES = (
    "Callable Container Hashable Iterable Iterator Mapping MutableMapping MutableSequence MutableSet Sequence Set Sized"
)

REMOVED: dict[ModuleType, dict[str, object]] = {
    collections: {name: getattr(collections.abc, name) for name in _ABSTRACT_CLASSES.split()},
    inspect: {"ArgSpec": ArgSpec, "getargspec": _getargspec},
    time: {"clock": time.process_time},
    np: {
        **dict.fromkeys(("Inf", "Infinity", "PINF", "infty"), np.inf),
        **dict.fromkeys(("NAN", "NaN"), np.nan),
        "NINF": -np.inf,
        "complex": complex,
        "float": float,
        "float_": np.float64,
        "int": int,
        "object": object,
        "str": str,
        "alltrue": np.all,
        "asscalar": lambda array: array.item(),
        "cast": _Casts(),
        "cumproduct": np.cumprod,
        "product": np.prod,
        "round_": np.round,
        "sometrue": np.any,
    },
}


def _pkg_resources() -> ModuleType:
    """As much of the module as a library needs to look up its own version."""
    module = ModuleType("pkg_resources", _pkg_resources.__doc__)
    vars(module).update(
        DistributionNotFound=importlib.metadata.PackageNotFoundError,
        get_distribution=lambda name: SimpleNamespace(project_name=name, version=importlib.metadata.version(name)),
    )
    return module


def restore_removed_names() -> None:
    """Put back each name that is missing. Those that exist stay as they are."""
    for module, names in REMOVED.items():
        for name, value in names.items():
            vars(module).setdefault(name, value)
    if "pkg_resources" not in sys.modules and importlib.util.find_spec("pkg_resources") is None:
        sys.modules["pkg_resources"] = _pkg_resources()

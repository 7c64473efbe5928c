"""Theano's test values: each variable is evaluated as it is made, so that a mistake shows at its own line."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakSet

import numpy as np

from symcl.configuration import config
from symcl.errors import SymclWarning
from symcl.graph.core import Apply, Array, Constant, SharedVariable, Variable
from symcl.graph.interpreter.evaluation import evaluate_node
from symcl.graph.source_info import is_origin_inherited, located
from symcl.graph.traversal import postorder

_suspended: ContextVar[bool] = ContextVar("test values suspended", default=False)
_attempted: WeakSet[Apply] = WeakSet()


@contextmanager
def without_test_values() -> Iterator[None]:
    """Make variables without computing test values, as the compiler must with placeholders of its own."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def get_test_value(variable: object) -> Array:
    """The value of a constant, a shared variable or an array, or else the variable's `tag.test_value`."""
    if not isinstance(variable, Variable):
        return np.asarray(variable)
    if isinstance(variable, Constant):
        return variable.data
    if isinstance(variable, SharedVariable):
        with variable.borrowed_storage() as stored:
            return np.array(stored)
    if not hasattr(variable.tag, "test_value"):
        raise AttributeError(f"{variable} has no test value. Set its tag.test_value.")
    value = np.asarray(variable.tag.test_value)
    fits = value.ndim == variable.ndim and all(n == 1 for n, flag in zip(value.shape, variable.broadcastable) if flag)
    if not fits or not (np.can_cast(value.dtype, variable.dtype, "same_kind") or value.dtype.kind in "iu"):
        found = f"{value.dtype} of shape {value.shape}"
        raise TypeError(
            located(f"The test value of {variable} must be a {variable.type}, not {found}.", variable.origin)
        )
    return value.astype(variable.dtype, copy=False)


def compute_test_values(node: Apply) -> None:
    """Give the node's outputs test values, or report a missing one as `config.compute_test_value` says."""
    if _suspended.get():
        return
    complete_test_values(node.inputs)
    missing = _evaluate(node)
    if missing is None or config.compute_test_value == "ignore" or is_origin_inherited():
        return
    message = located(f"Cannot compute the test value of {node.op}: {missing}", node.origin)
    if config.compute_test_value == "raise":
        raise ValueError(message)
    warnings.warn(message, SymclWarning, stacklevel=2)


def complete_test_values(variables: Iterable[Variable]) -> None:
    """Compute what is missing where nodes were made without calling their operations, as `grad` and `clone` do."""
    if config.compute_test_value != "off" and not _suspended.get():
        for node in postorder(_unevaluated_owners(variables), lambda node: _unevaluated_owners(node.inputs)):
            _evaluate(node)


def _unevaluated_owners(variables: Iterable[Variable]) -> list[Apply]:
    return [x.owner for x in variables if x.owner and x.owner not in _attempted and not hasattr(x.tag, "test_value")]


def _evaluate(node: Apply) -> AttributeError | None:
    """Compute the node's test values, or else say which input has none."""
    _attempted.add(node)
    try:
        values = [get_test_value(variable) for variable in node.inputs]
    except AttributeError as error:
        return error
    with without_test_values():
        results = evaluate_node(node, values)
    for output, result in zip(node.outputs, results, strict=True):
        output.tag.test_value = result
    return None

"""The reader of the pickle format, in which each part is a call of `restore` with a version, a kind and plain data."""

import importlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from symcl.compile.aliases import SharedAlias
from symcl.compile.definition import FunctionDefinition
from symcl.compile.function import Function
from symcl.compile.io import In, Out
from symcl.compile.mode import Mode
from symcl.compile.monitoring import DebugMode, MonitorMode, NanGuardMode
from symcl.compile.ops import FromFunctionOp
from symcl.configuration import KEPT_FLAGS, compile_flags
from symcl.graph.core import Apply, Array, Op, Variable
from symcl.graph.ops.control import Subgraph
from symcl.graph.scalar.table import FUNCTIONS
from symcl.graph.shapes.dims import Dim
from symcl.graph.shapes.integers import product, total, unknown
from symcl.graph.types import TensorType
from symcl.opt.passes import ALL
from symcl.printing import Print
from symcl.saving.names import FORMAT, OPERATIONS, SHARED, STREAMS
from symcl.tensor.loops import OrderedUpdates

Entry = TypeVar("Entry")


def restore(version: int, kind: str, *data: object) -> object:
    """The object that one part of a pickle describes."""
    if version > FORMAT:
        raise pickle.UnpicklingError(
            f"This pickle has format {version}, but this symcl reads formats up to {FORMAT}. Upgrade symcl."
        )
    return _known(_KINDS, kind, "kind of object")(*data)


restore.__module__ = "symcl.saving"


def _known(table: Mapping[str, Entry], name: str, what: str) -> Entry:
    if name not in table:
        raise pickle.UnpicklingError(f"This pickle holds the {what} {name!r}, which is from a later symcl. Upgrade it.")
    return table[name]


def _operation(name: str, fields: dict[str, object]) -> Op:
    operation = _known(OPERATIONS, name, "operation")
    for field in fields:
        _known(getattr(operation, "__dataclass_fields__", {}), field, f"{name} option")
    return operation(**fields)


def _node(
    op: Op, inputs: list[Variable | tuple[Apply, int]], types: list[TensorType], names: list[str | None]
) -> Apply:
    variables = [x[0].outputs[x[1]] if isinstance(x, tuple) else x for x in inputs]
    return Apply(op, variables, [output_type(name) for output_type, name in zip(types, names, strict=True)])


def _shared(kind: str, type: TensorType, value: Array, name: str | None, options: dict[str, Any]) -> Variable:
    variable = _known(SHARED, kind, "kind of shared variable")(type, None, name, options["device"])
    variable.set_value(np.asarray(value))
    variable.strict, variable.allow_downcast = options["strict"], options["allow_downcast"]
    return variable


def _attributes(target: object, tags: dict[str, object], attributes: dict[str, object]) -> dict[str, object]:
    if isinstance(target, Variable) and tags:
        vars(target.tag).update(tags)
    vars(target).update(attributes)
    return {}  # pickle takes this as the target's state, with nothing left to set


def _mode(kind: str, options: dict[str, Any], excluded: list[str]) -> Mode:
    kinds: dict[str, type[Mode]] = {
        "plain": Mode,
        "debug": DebugMode,
        "monitor": MonitorMode,
        "nan_guard": NanGuardMode,
    }
    mode = _known(kinds, kind, "mode")(**options)
    mode.excluded = ALL.intersection(excluded)  # a pass may have gone since
    return mode


def _function(parts: dict[str, Any]) -> Function:
    definition = FunctionDefinition(parts["inputs"], parts["outputs"], dict(parts["updates"]), parts["layout"])
    kept = parts.get("flags", {})
    for name in kept:
        _known(dict.fromkeys(KEPT_FLAGS), name, "flag")
    return Function(definition, parts["mode"], compile_flags().with_kept(kept), parts["name"], parts["device"])


def _dim(terms: list[tuple[int, list[tuple[str, int, int, int]]]]) -> Dim:
    return Dim._of(total(coefficient * product(unknown(*x) for x in factors) for coefficient, factors in terms))


def _all_reduce(label: str) -> Op:
    from symcl.distributed._all_reduce import AllReduce  # importing it joins the MPI job, if there is one

    return AllReduce(label)


_KINDS: dict[str, Callable[..., object]] = {
    "nothing": lambda: None,
    "type": TensorType,
    "input": lambda type, name: type(name),
    "constant": lambda type, value, name: TensorType.constant_class(type, value, name),
    "shared": _shared,
    "alias": SharedAlias,
    "node": _node,
    "after": lambda earlier, last: last,
    "output": lambda dump_start, node, index: node.outputs[index],
    "attributes": _attributes,
    "operation": _operation,
    "scalar_function": lambda name: _known(FUNCTIONS, name, "scalar function"),
    "subgraph": lambda inputs, outputs: Subgraph(tuple(inputs), tuple(outputs)),
    "print": Print,
    "all_reduce": _all_reduce,
    "python_op": FromFunctionOp,
    "global": lambda module, name: getattr(importlib.import_module(module), name),
    "streams": lambda name: object.__new__(_known(STREAMS, name, "kind of random stream")),
    "updates": OrderedUpdates,
    "in": lambda options: In(**options, autoname=False),
    "dim": _dim,
    "out": lambda variable, on_device: Out(variable, on_device=on_device),
    "mode": _mode,
    "function": _function,
}

"""Writes the stored form: reducers that describe symcl's objects to `pickle` without naming their classes.

Pickle would follow a graph by recursion. So a variable first lists the nodes behind it, each after its inputs, and
pickle then finds every input in its memo. The memo also keeps the identity of everything that is pickled together.
"""

import copyreg
import dataclasses
import pickle
import threading
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from symcl import tensor
from symcl.compile.aliases import SharedAlias
from symcl.compile.function import Function
from symcl.compile.io import In, Out
from symcl.compile.mode import Mode
from symcl.compile.monitoring import DebugMode, MonitorMode, NanGuardMode
from symcl.compile.ops import FromFunctionOp, Print
from symcl.graph.core import Apply, Constant, SharedVariable, Variable
from symcl.graph.ops.control import Control, Subgraph
from symcl.graph.scalar.table import FUNCTIONS, ScalarFunction
from symcl.graph.traversal import postorder
from symcl.graph.types import TensorType
from symcl.saving.names import FORMAT, OPERATIONS, SHARED, STREAMS
from symcl.saving.restoring import restore
from symcl.tensor.loops import OrderedUpdates

Reduced: TypeAlias = tuple[Any, ...]

_OPERATION_NAMES = {operation: name for name, operation in OPERATIONS.items()}
_SHARED_NAMES = {kind: name for name, kind in SHARED.items()}
_STREAM_NAMES = {streams: name for name, streams in STREAMS.items()}
# A variable's other attributes are stored by name: `default_update`, a draw's `rng`, and whatever users attach.
_DESCRIBED = {"type", "owner", "index", "name", "tag", "data", "storage", "device", "strict", "allow_downcast"}
_TRANSIENT = {"origin", "_compiled", "_taken_from", "_sources", "_is_comparison"}


def _described(kind: str, *data: Any) -> Reduced:
    return restore, (FORMAT, kind, *data)


class _Part:
    """A piece of a description, worked out when the pickler reaches it."""

    def __init__(self, describe: Callable[[], Reduced]) -> None:
        self._describe = describe

    def __reduce__(self) -> Reduced:
        return self._describe()


class _Place:
    """A device, which `deepcopy` keeps and a pickle leaves out, so that it loads anywhere."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def __reduce__(self) -> Reduced:
        return _described("nothing")

    def __deepcopy__(self, memo: object) -> Any:
        return self._device


class _Record:
    """Stands for one node for as long as any pickler's memo holds it."""

    def __init__(self, node: Apply) -> None:
        self.node = node
        self.written_in: object = None

    def __reduce__(self) -> Reduced:
        node, self.written_in = self.node, _progress.session
        if type(node.op).__module__.startswith("symcl.") and type(node.op) not in copyreg.dispatch_table:
            raise pickle.PicklingError(f"{node.op} is internal to the compiler. Pickle the graph that it came from.")
        inputs = [(_record(x.owner), x.index) if x.owner else x for x in node.inputs]
        return _described("node", node.op, inputs, [x.type for x in node.outputs], [x.name for x in node.outputs])


class _Progress(threading.local):
    """What the pickler at work in this thread has written. It only spares listing a node twice."""

    def __init__(self) -> None:
        self.records: WeakValueDictionary[int, _Record] = WeakValueDictionary()
        self.session = object()


_progress = _Progress()


def _start_session() -> Reduced:
    _progress.session = object()
    return _described("nothing")


_SESSION = _Part(_start_session)  # each pickler describes it once, before its first node


def _record(node: Apply) -> _Record:
    return _progress.records.get(id(node)) or _progress.records.setdefault(id(node), _Record(node))


def _unwritten(variables: Iterable[Variable]) -> list[_Record]:
    records = (_record(x.owner) for x in variables if x.owner)
    return [record for record in records if record.written_in is not _progress.session]


def _needs(record: _Record) -> list[_Record]:
    op = record.node.op
    inner = [x for graph in op.subgraphs for x in graph.outputs] if isinstance(op, Control) else []
    return _unwritten([*record.node.inputs, *inner])


def _variable(x: Variable) -> Reduced:
    if node := x.owner:
        ordered = _Part(lambda: _described("after", postorder(_unwritten([x]), _needs), _record(node)))
        made = _described("output", _SESSION, ordered, x.index)
    elif isinstance(x, SharedAlias):
        made = _described("alias", x.original, x.name)
    elif isinstance(x, SharedVariable):
        options = {"strict": x.strict, "allow_downcast": x.allow_downcast, "device": _Place(x.device)}
        made = _described("shared", _SHARED_NAMES[type(x)], x.type, np.asarray(x.storage), x.name, options)
    elif isinstance(x, Constant):
        made = _described("constant", x.type, x.data, x.name)
    else:
        made = _described("input", x.type, x.name)
    skipped = _DESCRIBED | _TRANSIENT | ({"original"} if isinstance(x, SharedAlias) else set())
    attributes = {name: value for name, value in vars(x).items() if name not in skipped}
    return _with_attributes(made, x, dict(vars(x.tag)), attributes)


def _with_attributes(made: Reduced, target: Any, tags: dict[str, Any], attributes: dict[str, Any]) -> Reduced:
    """These are set after the object exists, because they may refer back to it."""
    return (*made, _Part(lambda: _described("attributes", target, tags, attributes))) if tags or attributes else made


def _node(node: Apply) -> Reduced:
    return getattr, (node.outputs[0], "owner")


def _operation(op: Any) -> Reduced:
    fields = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
    return _described("operation", _OPERATION_NAMES[type(op)], fields)


def _scalar_function(row: ScalarFunction) -> Reduced:
    if FUNCTIONS.get(row.name) is not row:
        raise pickle.PicklingError(f"The scalar function {row} is not in symcl's table, so it has no stored name.")
    return _described("scalar_function", row.name)


def _python_op(op: FromFunctionOp) -> Reduced:
    name = op.global_name()
    return _described("global", *name) if name else _described("python_op", op.function, op.itypes, op.otypes)


def _streams(streams: Any) -> Reduced:
    return _with_attributes(_described("streams", _STREAM_NAMES[type(streams)]), streams, {}, dict(vars(streams)))


def _input(spec: In) -> Reduced:
    names = ("variable", "name", "value", "update", "strict", "allow_downcast", "implicit")
    return _described("in", {name: getattr(spec, name) for name in names})


def _mode(mode: Mode) -> Reduced:
    names: tuple[str, ...]
    if isinstance(mode, NanGuardMode):
        kind, names = "nan_guard", ("nan_is_error", "inf_is_error", "big_is_error")
    elif isinstance(mode, MonitorMode):
        kind, names = "monitor", ("pre_func", "post_func")
    else:
        kind, names = "debug" if isinstance(mode, DebugMode) else "plain", ("linker",)
    return _described(
        "mode", kind, {name: getattr(mode, name) for name in (*names, "optimizer")}, sorted(mode.excluded)
    )


def _function(function: Function) -> Reduced:
    definition = function._definition
    parts = {
        "inputs": definition.inputs,
        "outputs": definition.outputs,
        "updates": list(definition.updates.items()),
        "layout": definition.layout,
        "mode": _Part(lambda: _mode(function._mode)),
        "flags": function._flags.kept(),
        "name": function.name,
        "device": _Place(function.device),
    }
    return _described("function", parts)


def register() -> None:
    """Make `pickle` and `copy.deepcopy` use the stored form."""
    reducers: dict[Any, Callable[[Any], Reduced]] = {
        TensorType: lambda type: _described("type", type.dtype, type.broadcastable),
        **dict.fromkeys((tensor.TensorVariable, tensor.TensorConstant, SharedAlias, *SHARED.values()), _variable),
        Apply: _node,
        **dict.fromkeys(OPERATIONS.values(), _operation),
        ScalarFunction: _scalar_function,
        Subgraph: lambda graph: _described("subgraph", graph.inputs, graph.outputs),
        Print: lambda op: _described("print", op.message, op.attrs, op.global_fn),
        FromFunctionOp: _python_op,
        **dict.fromkeys(STREAMS.values(), _streams),
        OrderedUpdates: lambda updates: _described("updates", list(updates.items())),
        In: _input,
        Out: lambda spec: _described("out", spec.variable, spec.on_device),
        **dict.fromkeys((Mode, DebugMode, MonitorMode, NanGuardMode), _mode),
        Function: _function,
    }
    for kind, reducer in reducers.items():
        copyreg.pickle(kind, reducer)
    # A model may hold one of our functions, as a Lasagne layer holds conv2d. Pickle names it by `__module__`.
    for module in (tensor.nnet, tensor):
        for name in module.__all__:
            function = getattr(module, name)
            if isinstance(function, FunctionType) and function.__qualname__ == name:
                function.__module__ = module.__name__

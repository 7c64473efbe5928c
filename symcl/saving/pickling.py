"""The writer of the pickle format: reducers that describe symcl's objects without naming their classes.

Pickle would follow a graph by recursion. So a variable first lists the nodes behind it, each after its inputs, and
pickle then finds every input in its memo. The memo also keeps the identity of everything that is pickled together.
"""

import copyreg
import dataclasses
import pickle
import threading
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

import symcl.tensor as T
from symcl.compile.aliases import SharedAlias
from symcl.compile.function import Function
from symcl.compile.io import In, Out
from symcl.compile.mode import Mode
from symcl.compile.monitoring import DebugMode, MonitorMode, NanGuardMode
from symcl.compile.ops import FromFunctionOp
from symcl.graph.core import Apply, Constant, Op, SharedVariable, Variable
from symcl.graph.ops.collectives import Collective
from symcl.graph.ops.control import Control, Subgraph
from symcl.graph.scalar.function import ScalarFunction
from symcl.graph.scalar.table import FUNCTIONS
from symcl.graph.shapes.dims import Dim
from symcl.graph.shapes.integers import Symbol
from symcl.graph.traversal import postorder
from symcl.graph.types import TensorType
from symcl.printing import Print
from symcl.saving.names import FORMAT, OPERATIONS, SHARED, STREAMS
from symcl.saving.unpickling import restore
from symcl.tensor.loops import OrderedUpdates

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Reduced: TypeAlias = tuple[Any, ...]  # what `__reduce__` returns

_OPERATION_NAMES: dict[type, str] = {operation: name for name, operation in OPERATIONS.items()}
_SHARED_NAMES: dict[type, str] = {kind: name for name, kind in SHARED.items()}
_STREAM_NAMES: dict[type, str] = {streams: name for name, streams in STREAMS.items()}
# A variable's other attributes are stored by name: `default_update`, a draw's `rng`, and whatever users attach.
_STORED_APART = {"type", "owner", "index", "name", "tag", "data", "storage", "device", "strict", "allow_downcast"}
_TRANSIENT = {"origin", "_compiled", "_taken_from", "_sources", "_is_comparison"}


def _stored(kind: str, *data: object) -> Reduced:
    return restore, (FORMAT, kind, *data)


class _Deferred:
    """A part of a description that is computed only when the pickler reaches it."""

    def __init__(self, describe: Callable[[], Reduced]) -> None:
        self._describe = describe

    def __reduce__(self) -> Reduced:
        return self._describe()


class _UnstoredDevice:
    """A device, which `deepcopy` keeps and a pickle leaves out, so that it loads anywhere."""

    def __init__(self, device: object) -> None:
        self._device = device

    def __reduce__(self) -> Reduced:
        return _stored("nothing")

    def __deepcopy__(self, memo: object) -> object:
        return self._device


def _storable(op: Op) -> Op | _Deferred:
    if isinstance(op, Collective):  # it can have no reducer, because importing its class joins the MPI job
        return _Deferred(lambda: _stored("all_reduce", vars(op)["label"]))
    if type(op).__module__.startswith("symcl.") and type(op) not in copyreg.dispatch_table:
        raise pickle.PicklingError(f"{op} is internal to the compiler. Pickle the graph that it came from.")
    return op


class _NodeHandle:
    """The one proxy for a node, which lives for as long as any pickler's memo holds it."""

    def __init__(self, node: Apply) -> None:
        self.node = node
        self.written_in: object = None

    def __reduce__(self) -> Reduced:
        node, self.written_in = self.node, _state.dump
        op = _storable(node.op)
        inputs = [(_handle(x.owner), x.index) if x.owner else x for x in node.inputs]
        return _stored("node", op, inputs, [x.type for x in node.outputs], [x.name for x in node.outputs])


class _PicklerState(threading.local):
    """The node handles of this thread's pickler, and a token for its current dump. They spare listing a node twice."""

    def __init__(self) -> None:
        self.handles: WeakValueDictionary[int, _NodeHandle] = WeakValueDictionary()
        self.dump = object()


_state = _PicklerState()


def _start_dump() -> Reduced:
    _state.dump = object()
    return _stored("nothing")


_DUMP_START = _Deferred(_start_dump)  # each pickler describes it once, before its first node


def _handle(node: Apply) -> _NodeHandle:
    return _state.handles.get(id(node)) or _state.handles.setdefault(id(node), _NodeHandle(node))


def _unwritten(variables: Iterable[Variable]) -> list[_NodeHandle]:
    handles = (_handle(x.owner) for x in variables if x.owner)
    return [handle for handle in handles if handle.written_in is not _state.dump]


def _dependencies(handle: _NodeHandle) -> list[_NodeHandle]:
    op = handle.node.op
    inner = [x for graph in op.subgraphs for x in graph.outputs] if isinstance(op, Control) else []
    return _unwritten([*handle.node.inputs, *inner])


def _variable(x: Variable) -> Reduced:
    if node := x.owner:
        ordered = _Deferred(lambda: _stored("after", postorder(_unwritten([x]), _dependencies), _handle(node)))
        made = _stored("output", _DUMP_START, ordered, x.index)
    elif isinstance(x, SharedAlias):
        made = _stored("alias", x.original, x.name)
    elif isinstance(x, SharedVariable):
        options = {"strict": x.strict, "allow_downcast": x.allow_downcast, "device": _UnstoredDevice(x.device)}
        with x.borrowed_storage() as value:
            made = _stored("shared", _SHARED_NAMES[type(x)], x.type, np.asarray(value), x.name, options)
    elif isinstance(x, Constant):
        made = _stored("constant", x.type, x.data, x.name)
    else:
        made = _stored("input", x.type, x.name)
    skipped = _STORED_APART | _TRANSIENT | ({"original"} if isinstance(x, SharedAlias) else set())
    attributes = {name: value for name, value in vars(x).items() if name not in skipped}
    return _with_attributes(made, x, dict(vars(x.tag)), attributes)


def _with_attributes(made: Reduced, target: object, tags: dict[str, object], attributes: dict[str, object]) -> Reduced:
    """The description with tags and attributes as its state, which is set last because it may refer to the target."""
    return (*made, _Deferred(lambda: _stored("attributes", target, tags, attributes))) if tags or attributes else made


def _node(node: Apply) -> Reduced:
    return getattr, (node.outputs[0], "owner")


def _operation(op: "DataclassInstance") -> Reduced:
    fields = {field.name: getattr(op, field.name) for field in dataclasses.fields(op)}
    return _stored("operation", _OPERATION_NAMES[type(op)], fields)


def _scalar_function(row: ScalarFunction) -> Reduced:
    if FUNCTIONS.get(row.name) is not row:
        raise pickle.PicklingError(f"The scalar function {row} is not in symcl's table, so it has no stored name.")
    return _stored("scalar_function", row.name)


def _python_op(op: FromFunctionOp) -> Reduced:
    name = op.global_name()
    return _stored("global", *name) if name else _stored("python_op", op.function, op.itypes, op.otypes)


def _streams(streams: object) -> Reduced:
    return _with_attributes(_stored("streams", _STREAM_NAMES[type(streams)]), streams, {}, dict(vars(streams)))


def _input(spec: In) -> Reduced:
    names = ("variable", "name", "value", "update", "strict", "allow_downcast", "implicit")
    options = {name: getattr(spec, name) for name in names}
    return _stored("in", options if spec.dynamic is None else {**options, "dynamic": spec.dynamic})


def _dim(dim: Dim) -> Reduced:
    terms = [
        (coefficient, [(x.name, x.low, x.high, x.typical) for x in monomial if isinstance(x, Symbol)])
        for monomial, coefficient in dim._size.terms.items()
    ]
    return _stored("dim", terms)


def _mode(mode: Mode) -> Reduced:
    names: tuple[str, ...]
    if isinstance(mode, NanGuardMode):
        kind, names = "nan_guard", ("nan_is_error", "inf_is_error", "big_is_error")
    elif isinstance(mode, MonitorMode):
        kind, names = "monitor", ("pre_func", "post_func")
    else:
        kind, names = "debug" if isinstance(mode, DebugMode) else "plain", ("linker",)
    return _stored("mode", kind, {name: getattr(mode, name) for name in (*names, "optimizer")}, sorted(mode.excluded))


def _function(function: Function) -> Reduced:
    definition = function._definition
    parts = {
        "inputs": definition.inputs,
        "outputs": definition.outputs,
        "updates": list(definition.updates.items()),
        "layout": definition.structure,
        "mode": _Deferred(lambda: _mode(function._mode)),
        "flags": function._flags.kept(),
        "name": function.name,
        "device": _UnstoredDevice(function.device),
    }
    return _stored("function", parts)


def register() -> None:
    """Make `pickle` and `copy.deepcopy` use the stored form."""
    reducers: dict[type, Callable[[Any], Reduced]] = {
        TensorType: lambda type: _stored("type", type.dtype, type.broadcastable),
        **dict.fromkeys((T.TensorVariable, T.TensorConstant, SharedAlias, *SHARED.values()), _variable),
        Apply: _node,
        **dict.fromkeys(OPERATIONS.values(), _operation),
        ScalarFunction: _scalar_function,
        Subgraph: lambda graph: _stored("subgraph", graph.inputs, graph.outputs),
        Print: lambda op: _stored("print", op.message, op.attrs, op.global_fn),
        FromFunctionOp: _python_op,
        **dict.fromkeys(STREAMS.values(), _streams),
        OrderedUpdates: lambda updates: _stored("updates", list(updates.items())),
        In: _input,
        Dim: _dim,
        Out: lambda spec: _stored("out", spec.variable, spec.on_device),
        **dict.fromkeys((Mode, DebugMode, MonitorMode, NanGuardMode), _mode),
        Function: _function,
    }
    for kind, reducer in reducers.items():
        copyreg.pickle(kind, reducer)
    # A model may hold one of our functions, as a Lasagne layer holds conv2d. Pickle names it by `__module__`.
    for module in (T.nnet, T):
        for name in module.__all__:
            function = getattr(module, name)
            if isinstance(function, FunctionType) and function.__qualname__ == name:
                function.__module__ = module.__name__

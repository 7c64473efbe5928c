"""The plan cache: the plan specs of large stages on disk, so that a later process need not plan them again.

A key describes all that a spec depends on, symcl's own source included. So the stored form is not a stable format: no
other version ever reads it. It is a pickle that may name only the classes in `_PLAN_CLASSES`.
"""

import contextlib
import hashlib
import io
import logging
import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from types import NotImplementedType
from typing import TypeAlias

import numpy as np

from symcl.codegen.emit.sources import HelperSource, KernelSource
from symcl.configuration import IMPORT_TIME
from symcl.graph.core import Constant, Op, Variable
from symcl.graph.dtypes import DTYPES
from symcl.graph.scalar.function import ScalarFunction
from symcl.graph.scalar.table import FUNCTIONS
from symcl.graph.shapes.integers import Division, Expression, Symbol, symbols_of
from symcl.linker.cache import PLAN_PREFIX, disk_cache
from symcl.linker.opencl.driver import DeviceInfo
from symcl.linker.planning.plan_spec import Input, Launch, Output, PlanSpec, StatusCheck
from symcl.opt.host_values import HostExpression
from symcl.opt.partition import Stage
from symcl.opt.request import Request

_logger = logging.getLogger("symcl.cache")
_PACKAGE = Path(__file__).parents[2]
_IMPORTED_FROM = _PACKAGE.resolve()  # a link on the way may later be pointed at another release

# All that an entry can make, apart from built-in containers, numbers, strings and arrays. They are plain data.
_PLAN_CLASSES: tuple[type, ...] = (
    PlanSpec,
    Launch,
    Input,
    Output,
    StatusCheck,
    HostExpression,
    Expression,
    Symbol,
    Division,
)
_PLAN_CLASSES += (KernelSource, HelperSource)

# What is stored outside pickle's own scheme: a part of the stage by its position, or an array's dtype, shape and bytes.
_Reference: TypeAlias = int | tuple[str, tuple[int, ...] | None, bytes]  # a NumPy scalar has no shape


class _Indescribable(Exception):
    """The error for a part of a graph that has no text which would tell it from every other."""


def _source_digest() -> str | None:
    """A digest of symcl's source. None if the files may not hold the code that is running, as after an upgrade."""
    paths = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".j2"))
    try:
        digest = hashlib.sha256(b"\0".join(map(Path.read_bytes, paths))).hexdigest()
        changed = [max(status.st_mtime, status.st_ctime) for status in map(Path.stat, paths)]
    except OSError:
        return None
    is_in_place = Path(__file__) in paths and _PACKAGE.resolve() == _IMPORTED_FROM
    return digest if is_in_place and max(changed) < IMPORT_TIME else None


def _described(value: object) -> object:
    """An operation, a parameter or an array, as something whose `repr` is equal only for equal ones."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float | np.generic | np.ndarray):
        array = np.asarray(value, order="C")
        return type(value).__name__, array.dtype.str, array.shape, hashlib.sha256(array.data).hexdigest()
    if type(value) is tuple:
        return list(map(_described, value))
    if isinstance(value, ScalarFunction):
        if FUNCTIONS.get(value.name) is value:
            return {value.name}
        # Kernels use none of a row's Python functions, and its type rule shows in the types of the nodes.
        return [part for field in fields(ScalarFunction) if not callable(part := getattr(value, field.name))]
    if isinstance(value, Op) and type(value).__module__.startswith("symcl."):
        return type(value), {name: _described(part) for name, part in vars(value).items()}
    raise _Indescribable


def _hash(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()


def _symbol_values(stage: Stage, request: Request) -> list[dict[str, int]]:
    """The values of the symbols that a plan is filed under: first the sizes that it is tuned for, and then all.

    The first leaves out what differs in each run, such as a seed. The second is for a call that fails its guards.
    """
    integers = [integer for x, integer in request.integers.items() if x in stage.needed_on_host]
    sizes = {symbol for row in (*request.shapes, integers) for integer in row for symbol in symbols_of(integer)}
    return [
        {symbol.key: max(value, symbol.typical) for symbol, value in request.symbols.items() if symbol in sizes},
        {f"exactly {symbol.key}": value for symbol, value in request.symbols.items()},
    ]


class CachedPlan:
    """The cache entry for the plan spec of one stage. `settings` must have a `repr` that tells them apart."""

    def __init__(self, stage: Stage, request: Request, info: DeviceInfo, settings: object) -> None:
        self._info, self._digest = info, _source_digest()
        used = [*stage.inputs, *(x for node in stage.nodes for x in (*node.inputs, *node.outputs)), *stage.outputs]
        variables = list(dict.fromkeys(used))
        arrays = [x.data for x in variables if isinstance(x, Constant)]
        # A spec names these by position, and so gets this process's own, with today's lines of the user's source.
        self._parts = [*variables, *stage.nodes, *arrays]
        self._positions = {id(part): position for position, part in enumerate(self._parts)}
        self._keys: list[str] = []  # in the order of search; `store` takes the first that `specs` has not passed
        with contextlib.suppress(_Indescribable):
            parts = self._digest, sys.version, np.__version__, info.identity, settings
            common = _hash([*parts, self._graph(stage, variables), self._call(stage, request)])
            keys = (PLAN_PREFIX + _hash((common, values)) for values in _symbol_values(stage, request))
            self._keys = list(dict.fromkeys(keys)) if self._digest else []

    def _numbers(self, variables: Iterable[Variable]) -> list[int]:
        return [self._positions[id(x)] for x in variables]

    def _graph(self, stage: Stage, variables: list[Variable]) -> object:
        return (
            [(x.dtype, x.broadcastable, isinstance(x, Constant) and _described(x.data)) for x in variables],
            [(_described(node.op), self._numbers(node.inputs), self._numbers(node.outputs)) for node in stage.nodes],
            self._numbers(stage.inputs),
            self._numbers(stage.outputs),
        )

    def _call(self, stage: Stage, request: Request) -> object:
        values = [(request.integers.get(x), _described(request.host_values.get(x))) for x in stage.inputs]
        kinds = [sorted(self._numbers(variables)) for variables in (request.by_value, request.arguments)]
        donated = sorted(request.donated.items())
        return request.shapes, values, kinds, donated

    def specs(self) -> Iterator[PlanSpec]:
        """The stored specs that may serve the request. Their guards decide."""
        while self._keys and (spec := self._load(self._keys[0])):
            yield spec
            del self._keys[0]

    def _load(self, key: str) -> PlanSpec | None:
        data = disk_cache().load(key)
        if data is None:
            return None
        try:
            spec = _PlanUnpickler(data, self._parts).load()
            if not isinstance(spec, PlanSpec):
                raise pickle.UnpicklingError(f"it is a {type(spec).__name__}")
        except Exception as error:  # a malformed pickle can raise almost anything
            _logger.warning("symcl refused a plan in the cache %s, and plans again: %s", disk_cache().path, error)
            return None
        _logger.info("Loaded the plan from the cache")
        return spec

    def store(self, spec: PlanSpec) -> None:
        """Keep a spec for later processes."""
        if self._keys and _source_digest() == self._digest:  # templates are read only when they are first used
            file = io.BytesIO()
            try:
                _PlanPickler(file, self._positions).dump(spec)
            except pickle.PicklingError as error:
                _logger.info("The plan is not cached: %s", error)
                return
            disk_cache().store(self._keys[0], self._info.identity, self._info.model, file.getvalue())


class _PlanPickler(pickle.Pickler):
    """A pickler that writes only what `_PlanUnpickler` reads."""

    def __init__(self, file: io.BytesIO, positions: dict[int, int]) -> None:
        super().__init__(file)
        self._positions = positions

    def persistent_id(self, value: object) -> _Reference | None:
        position = self._positions.get(id(value))
        if position is None and isinstance(value, np.ndarray | np.generic):  # whose own pickles call functions
            return value.dtype.name, value.shape if isinstance(value, np.ndarray) else None, value.tobytes()
        return position

    def reducer_override(self, value: object) -> NotImplementedType:
        kind = value if isinstance(value, type) else type(value)  # built-in data does not come here
        if kind not in _PLAN_CLASSES:
            raise pickle.PicklingError(f"{kind.__qualname__} is not one of the classes of a plan")
        return NotImplemented


class _PlanUnpickler(pickle.Unpickler):
    """An unpickler that imports nothing, and finds no function and no class but those in `_PLAN_CLASSES`."""

    def __init__(self, data: bytes, parts: Sequence[object]) -> None:
        super().__init__(io.BytesIO(data))
        self._parts = parts

    def find_class(self, module: str, name: str) -> type:
        for kind in _PLAN_CLASSES:
            if (kind.__module__, kind.__qualname__) == (module, name):
                return kind
        raise pickle.UnpicklingError(f"{module}.{name} is not one of the classes of a plan")

    def persistent_load(self, reference: _Reference) -> object:
        if isinstance(reference, int):
            return self._parts[reference]
        dtype, shape, data = reference
        values = np.frombuffer(data, DTYPES[dtype].numpy)
        return values[0] if shape is None else values.reshape(shape).copy()

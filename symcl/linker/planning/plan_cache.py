"""Keeps the blueprints of large stages in the disk cache, so that a later process need not plan them again.

A key describes all that a blueprint depends on, symcl's own source included. So the stored form is no format: no
other version ever reads it.
"""

import hashlib
import io
import logging
import pickle
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from symcl.configuration import IMPORT_TIME
from symcl.graph.core import Constant, Op
from symcl.graph.scalar.table import FUNCTIONS, ScalarFunction
from symcl.linker.cache import PLAN_PREFIX, disk_cache
from symcl.linker.opencl.driver import DeviceInfo
from symcl.linker.planning.plan_spec import PlanSpec
from symcl.opt.partition import Stage
from symcl.opt.specialise import Request

_logger = logging.getLogger("symcl.cache")
_PACKAGE = Path(__file__).parents[2]
_IMPORTED_FROM = _PACKAGE.resolve()  # a link on the way may later be pointed at another release


class _Indescribable(Exception):
    """Part of a graph has no text that would tell it from every other."""


def _source_digest() -> str | None:
    """None if the files may not hold the code that is running, as after an upgrade under a live process."""
    paths = sorted(path for path in _PACKAGE.rglob("*") if path.suffix in (".py", ".j2"))
    try:
        digest = hashlib.sha256(b"\0".join(map(Path.read_bytes, paths))).hexdigest()
        changed = [max(status.st_mtime, status.st_ctime) for status in map(Path.stat, paths)]
    except OSError:
        return None
    is_in_place = Path(__file__) in paths and _PACKAGE.resolve() == _IMPORTED_FROM
    return digest if is_in_place and max(changed) < IMPORT_TIME else None


def _described(value: Any) -> Any:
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


class CachedPlan:
    """The place in the cache for the blueprint of one stage. `settings` must have a `repr` that tells them apart."""

    def __init__(self, stage: Stage, request: Request, info: DeviceInfo, settings: Any) -> None:
        self._info, self._digest = info, _source_digest()
        used = [*stage.inputs, *(x for node in stage.nodes for x in (*node.inputs, *node.outputs)), *stage.outputs]
        variables = list(dict.fromkeys(used))
        arrays = [x.data for x in variables if isinstance(x, Constant)]
        # A blueprint names these by position, and so gets this process's own, with today's lines of the user's source.
        self._parts = [*variables, *stage.nodes, *arrays]
        self._positions = {id(part): position for position, part in enumerate(self._parts)}
        try:
            parts = self._digest, sys.version, np.__version__, info.identity, settings
            text = repr([*parts, self._graph(stage, variables), self._call(stage, request)])
            self._key = self._digest and PLAN_PREFIX + hashlib.sha256(text.encode()).hexdigest()
        except _Indescribable:
            self._key = None

    def _numbers(self, variables: Any) -> list[int]:
        return [self._positions[id(x)] for x in variables]

    def _graph(self, stage: Stage, variables: list[Any]) -> Any:
        return (
            [(x.dtype, x.broadcastable, isinstance(x, Constant) and _described(x.data)) for x in variables],
            [(_described(node.op), self._numbers(node.inputs), self._numbers(node.outputs)) for node in stage.nodes],
            self._numbers(stage.inputs),
            self._numbers(stage.outputs),
        )

    def _call(self, stage: Stage, request: Request) -> Any:
        values = [(request.integers.get(x), _described(request.host_values.get(x))) for x in stage.inputs]
        kinds = [sorted(self._numbers(variables)) for variables in (request.by_value, request.arguments)]
        return request.shapes, {symbol.key: value for symbol, value in request.symbols.items()}, values, kinds

    def load(self) -> PlanSpec | None:
        """The stored blueprint, if there is one."""
        data = disk_cache().load(self._key) if self._key else None
        if data is None:
            return None
        _logger.info("Loaded the plan from the cache")
        return _Reader(data, self._parts).load()

    def store(self, spec: PlanSpec) -> None:
        """Keep a blueprint for later processes."""
        if self._key and _source_digest() == self._digest:  # templates are read only when they are first used
            file = io.BytesIO()
            _Writer(file, self._positions).dump(spec)
            disk_cache().store(self._key, self._info.identity, self._info.model, file.getvalue())


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, positions: dict[int, int]) -> None:
        super().__init__(file)
        self._positions = positions

    def persistent_id(self, value: Any) -> int | None:
        return self._positions.get(id(value))


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._parts = parts

    def persistent_load(self, position: int) -> Any:
        return self._parts[position]

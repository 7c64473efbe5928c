"""Scalar values: the expressions that say how one element of a tensor is computed.

Values are interned, so equal ones are the same object and common subexpressions merge by themselves.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from symcl.graph.core import Apply
from symcl.graph.dtypes import DTYPES, INTEGER_DTYPES
from symcl.graph.scalar.function import ScalarFunction
from symcl.graph.scalar.table import FUNCTIONS
from symcl.graph.shapes.integers import Integer, bounds, nesting, surely_nonnegative
from symcl.graph.traversal import postorder

if TYPE_CHECKING:
    from symcl.opt.ir.tensors import Source, Tensor

# Holds where every member is at least zero.
Conditions: TypeAlias = frozenset[Integer]
ALWAYS: Conditions = frozenset()
NEVER: Conditions = frozenset([-1])
MOST_DIVISION_DEPTH = 5  # views that divide their indices more deeply than this are not composed any further


class _Interned(type):
    """A metaclass for hash-consing."""

    _instances: weakref.WeakValueDictionary[tuple[object, ...], object] = weakref.WeakValueDictionary()

    def __call__(cls, *fields: object) -> Any:
        key = (cls, *fields)
        found = _Interned._instances.get(key)
        if found is None:
            found = _Interned._instances[key] = super().__call__(*fields)
        return found


@dataclass(frozen=True, eq=False)
class Value(metaclass=_Interned):
    """A scalar of some dtype."""

    dtype: str

    @property
    def children(self) -> tuple[Value, ...]:
        """The values that this one is computed from."""
        return ()


@dataclass(frozen=True, eq=False)
class Literal(Value):
    """A constant, kept as bytes so that NaN equals itself and -0.0 is not 0.0."""

    data: bytes

    @property
    def number(self) -> np.integer | np.floating | np.bool_:
        """The constant as a NumPy scalar."""
        number: np.integer | np.floating | np.bool_ = np.frombuffer(self.data, self.dtype)[0]
        return number


@dataclass(frozen=True, eq=False)
class IndexValue(Value):
    """A position or a size used as a number."""

    integer: Integer


@dataclass(frozen=True, eq=False)
class Register(Value):
    """A variable that a generator maintains, such as an accumulator."""

    name: str


@dataclass(frozen=True, eq=False)
class Read(Value):
    """One element of a tensor, or zero without touching memory where `mask` fails.

    Each of the `lookups` adds a computed position, known to be in range, along one axis.
    """

    tensor: Tensor
    position: tuple[Integer, ...]
    mask: Conditions
    lookups: tuple[tuple[int, Value], ...]

    @property
    def children(self) -> tuple[Value, ...]:
        return tuple(value for _, value in self.lookups)


@dataclass(frozen=True, eq=False)
class Call(Value):
    """A call of a row of the scalar table, on operands that already have the dtypes it wants."""

    function: ScalarFunction
    operands: tuple[Value, ...]

    @property
    def children(self) -> tuple[Value, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Convert(Value):
    """A cast."""

    operand: Value

    @property
    def children(self) -> tuple[Value, ...]:
        return (self.operand,)


@dataclass(frozen=True, eq=False)
class Choose(Value):
    """A choice by position: `inside` where the conditions hold, else `outside`. Only `inside` may rely on them."""

    conditions: Conditions
    inside: Value
    outside: Value

    @property
    def children(self) -> tuple[Value, ...]:
        return (self.inside, self.outside)


@dataclass(frozen=True, eq=False)
class IndexCheck:
    """A place where a kernel tests a user's index."""

    number: int  # its word in the plan's status buffer
    axis: int
    extent: Integer
    node: Apply
    source: Source | None  # an input or a constant, if the indices are in range whenever all its elements are


@dataclass(frozen=True, eq=False)
class Checked(Value):
    """An index counted from the start. One out of range is reported and replaced by 0."""

    operand: Value
    check: IndexCheck

    @property
    def children(self) -> tuple[Value, ...]:
        return (self.operand,)


def literal(number: float | np.generic, dtype: str) -> Literal:
    """A constant of the dtype."""
    with np.errstate(all="ignore"):
        return Literal(dtype, np.asarray(number).astype(dtype).tobytes())


def index_value(integer: Integer, dtype: str = "int64") -> Value:
    """An integer as a number."""
    return literal(integer, dtype) if isinstance(integer, int) else IndexValue(dtype, integer)


def integer_of(value: Value) -> Integer | None:
    """The integer behind a value that depends on no data."""
    if isinstance(value, Literal) and value.dtype in INTEGER_DTYPES:
        return int(value.number)
    return value.integer if isinstance(value, IndexValue) else None


def split_position(
    position: Sequence[Integer | Value],
) -> tuple[tuple[Integer, ...], tuple[tuple[int, Value], ...]]:
    """The `position` and the `lookups` of an element, of whose indices some may be computed."""
    places = [integer_of(place) if isinstance(place, Value) else place for place in position]
    pairs = enumerate(zip(position, places, strict=True))
    lookups = tuple((axis, value) for axis, (value, place) in pairs if place is None and isinstance(value, Value))
    return tuple(0 if place is None else place for place in places), lookups


def fits(integer: Integer, dtype: str) -> bool:
    """Whether the dtype is an integer type that surely holds the integer."""
    low, high = bounds(integer)
    return dtype in INTEGER_DTYPES and DTYPES[dtype].min <= low and high <= DTYPES[dtype].max


def convert(value: Value, dtype: str) -> Value:
    """The value in another dtype."""
    if value.dtype == dtype:
        return value
    if isinstance(value, Literal):
        return literal(value.number, dtype)
    if isinstance(value, IndexValue) and fits(value.integer, dtype):
        return IndexValue(dtype, value.integer)
    return Convert(dtype, value)


def apply(function: ScalarFunction, dtype: str, operands: Iterable[Value]) -> Value:
    """A call, folded where its operands allow."""
    operands = tuple(operands)
    if function.is_identity:
        return operands[0]
    if function.name == "switch" and isinstance(operands[0], Literal):
        return operands[1] if operands[0].number else operands[2]
    if function.name in ("add", "sub", "mul") and FUNCTIONS[function.name] is function:
        left, right = map(integer_of, operands)
        if left is not None and right is not None:
            result = (
                left + right if function.name == "add" else left - right if function.name == "sub" else left * right
            )
            if fits(result, dtype):
                return index_value(result, dtype)
    return Call(dtype, function, operands)


def call(name: str, *operands: Value | float) -> Value:
    """A row of the table by name. Python numbers take the dtype of the last value."""
    dtype = next(operand.dtype for operand in reversed(operands) if isinstance(operand, Value))
    values = [operand if isinstance(operand, Value) else literal(operand, dtype) for operand in operands]
    return apply(FUNCTIONS[name], FUNCTIONS[name].signature(*(value.dtype for value in values))[1], values)


def conditions(members: Iterable[Integer]) -> Conditions:
    """The conditions without those that surely hold, or NEVER if one surely fails."""
    return _open_conditions(tuple(members))


@lru_cache(maxsize=16384)
def _open_conditions(members: tuple[Integer, ...]) -> Conditions:
    open_ = frozenset(member for member in members if not surely_nonnegative(member))
    return NEVER if any(surely_nonnegative(-member - 1) for member in open_) else open_


def within(position: Integer, extent: Integer) -> list[Integer]:
    """The conditions for `0 <= position < extent`."""
    return [position, extent - 1 - position]


def choose(members: Iterable[Integer], inside: Value, outside: Value | float = 0) -> Value:
    """`inside` where every member is at least zero, else `outside`."""
    otherwise = outside if isinstance(outside, Value) else literal(outside, inside.dtype)
    open_ = conditions(members)
    if not open_ or inside is otherwise:
        return inside
    return otherwise if open_ == NEVER else Choose(inside.dtype, open_, inside, otherwise)


def division_depth(value: Value) -> int:
    """How deeply divisions nest in the value's own positions and conditions."""
    if isinstance(value, Read | Choose):
        return max(map(nesting, value.position if isinstance(value, Read) else value.conditions), default=0)
    return nesting(value.integer) if isinstance(value, IndexValue) else 0


def walk(values: Iterable[Value]) -> list[Value]:
    """The values and all that they are computed from, each after its children."""
    return postorder(values, lambda value: value.children)


def reads(values: Iterable[Value]) -> Iterator[Read]:
    """The distinct reads that the values need."""
    return (value for value in walk(values) if isinstance(value, Read))

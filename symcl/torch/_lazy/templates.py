"""Operations as data: a template, which says what is done, and a vector of the sizes, offsets and numbers in it."""

import enum
import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias, TypeVar, cast
from weakref import WeakValueDictionary

from symcl.tensor import TensorVariable
from symcl.torch._aten.arguments import Scalar
from symcl.torch._aten.layouts import Layout
from symcl.torch._lowerings.registry import ValueCheck
from symcl.torch._lowerings.symbols import is_symbolic

SlotValues: TypeAlias = Sequence[TensorVariable | None]  # None stands for a slot that has never been written
OpLowering: TypeAlias = Callable[[SlotValues, list[ValueCheck]], SlotValues]
# Makes an operation's lowering, which may depend only on what it has passed through the `Parameters`.
OpBuilder: TypeAlias = Callable[["Parameters"], OpLowering]
Value: TypeAlias = int | str  # a float is held as text, so that NaN equals itself and -0.0 differs from 0.0
_Key = TypeVar("_Key", bound=Hashable)


class Role(enum.IntEnum):
    """What a value of the vector is."""

    EXTENT = enum.auto()  # at least 2
    STRIDE = enum.auto()  # at least 2
    OFFSET = enum.auto()  # or any other integer that places or counts elements
    NUMBER = enum.auto()


def decoded(value: Value) -> Scalar:
    """The number that a value of the vector stands for."""
    return float.fromhex(value) if isinstance(value, str) else value


class CheckSummary(NamedTuple):
    """What the analysis of an operation's checks has found that holds for all operations of its template."""

    has_checks: bool  # even if they always held at the sizes that were analysed
    divides: bool  # some of them are symcl's own, of integer divisors
    integers: Mapping[int, tuple[str, list[int]]]  # for each integer result, its dtype and the reads of its formula
    counters: Collection[int]  # those of them that are not worth following
    reads: Collection[int]  # the reads on whose values the checks and the integer results may depend


class Template:
    """What operations that differ only in their vectors share. Equal templates are one object."""

    def __init__(self, roles: Sequence[Role]) -> None:
        self.roles = roles
        self.checks: CheckSummary | None = None


_templates: WeakValueDictionary[Hashable, Template] = WeakValueDictionary()


class Parameters:
    """The way in for all that a lowering depends on. Each method gives back the value to lower with."""

    def fixed(self, setting: _Key) -> _Key:
        """Something that is part of the template."""
        return setting

    def _take(self, value: Value, role: Role) -> Scalar:
        raise NotImplementedError

    def form(self, form: "OpForm") -> OpLowering:
        """An operation that is a part of this one."""
        raise NotImplementedError

    def size(self, size: int) -> int:
        """An integer that places or counts elements."""
        return cast(int, self._take(size, Role.OFFSET))

    def number(self, number: Scalar) -> Scalar:
        """A number to compute with."""
        self.fixed(type(number).__name__)
        return self._take(number.hex() if isinstance(number, float) else number, Role.NUMBER)

    def shape(self, shape: Sequence[int], static_axes: int = 0) -> tuple[int, ...]:
        """Extents. Those of 0 and 1 are part of the template, and so are those of the last `static_axes`."""
        free = len(shape) - static_axes
        kept = self.fixed(tuple([n if n < 2 or axis >= free else None for axis, n in enumerate(shape)]))
        return tuple([cast(int, self._take(n, Role.EXTENT)) if k is None else k for n, k in zip(shape, kept)])

    def layout(self, layout: Layout, static_axes: int = 0) -> Layout:
        """A layout. Its order of axes is part of the template."""
        shape = self.shape(layout.shape, static_axes)
        strides = [stride if n > 1 else 0 for n, stride in zip(layout.shape, layout.strides)]
        self.fixed((layout.dtype, *layout.order))
        kept = self.fixed(tuple([stride if stride < 2 else None for stride in strides]))
        strides = [cast(int, self._take(s, Role.STRIDE)) if k is None else k for s, k in zip(strides, kept)]
        return Layout(shape, tuple(strides), self.size(layout.offset), layout.dtype)


class _Collector(Parameters):
    """Parameters that sort what they are given into a template and a vector, and change nothing."""

    def __init__(self) -> None:
        self.key: list[Hashable] = []
        self.values: list[Value] = []
        self.roles: list[Role] = []

    def fixed(self, setting: _Key) -> _Key:
        self.key.append(setting)
        return setting

    def _take(self, value: Value, role: Role) -> Scalar:
        self.values.append(value)
        self.roles.append(role)
        return decoded(value)

    def layout(self, layout: Layout, static_axes: int = 0) -> Layout:
        result, key, values, roles = _collected(layout, static_axes)
        self.key.append(key)
        self.values += values
        self.roles += roles
        return result

    def form(self, form: "OpForm") -> OpLowering:
        self.key.append(form.template)
        self.values += form.values
        self.roles += form.template.roles
        return form.lower


@lru_cache(4096)  # most operations of a network share a few layouts
def _collected(layout: Layout, static_axes: int) -> tuple[Layout, Hashable, Sequence[Value], Sequence[Role]]:
    collector = _Collector()
    result = Parameters.layout(collector, layout, static_axes)
    return result, tuple(collector.key), collector.values, collector.roles


class _Substitution(Parameters):
    """Parameters that put other values, which may be symbolic, in the places of the vector's."""

    def __init__(self, values: Iterator[Scalar]) -> None:
        self._values = values

    def _take(self, value: Value, role: Role) -> Scalar:
        return next(self._values)

    def form(self, form: "OpForm") -> OpLowering:
        return form.over(self._values)


class OpForm:
    """An operation's template and vector, and its lowering for that vector."""

    def __init__(self, build: OpBuilder, slots: Hashable) -> None:
        collector = _Collector()
        self._build, self.lower, self.values = build, build(collector), tuple(collector.values)
        key = slots, *collector.key
        if (template := _templates.get(key)) is None:
            template = _templates[key] = Template(collector.roles)
        self.template = template

    def over(self, values: Iterator[Scalar]) -> OpLowering:
        """The lowering for a vector that equals this one at this call, which is taken from the start of `values`."""
        own = list(itertools.islice(values, len(self.values)))
        return self._build(_Substitution(iter(own))) if any(map(is_symbolic, own)) else self.lower

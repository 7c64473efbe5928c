"""An operator's arguments and results as nested lists and tuples, and the stand-ins for their tensors and numbers."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from symcl.torch._aten import private
from symcl.torch._aten.layouts import Layout
from symcl.torch._aten.private import Operator

Scalar: TypeAlias = bool | int | float

_SEQUENCES = (list, tuple)


class TensorRef(NamedTuple):
    """A stand-in for a tensor: a layout on one of a call's buffers."""

    buffer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @property
    def layout(self) -> Layout:
        """The layout alone."""
        return Layout(tuple(self.shape), self.strides, self.offset, self.dtype)


class NumberRef(NamedTuple):
    """A stand-in for a Python number that is passed at each run, so that a new value compiles nothing."""

    position: int
    kind: type


def mapped(function: Callable[[Any], object], tree: object) -> Any:
    """Nested lists and tuples, with a function applied to everything else in them."""
    if type(tree) not in (TensorRef, NumberRef) and isinstance(tree, _SEQUENCES):
        parts = [function(part) if type(part) is TensorRef else mapped(function, part) for part in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    return function(tree)


def flattened(tree: object) -> list[Any]:
    """Everything in nested lists and tuples."""
    found: list[Any] = []
    mapped(found.append, tree)
    return found


def tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    """The tensors in nested lists and tuples."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, _SEQUENCES):
            yield from tensors_in(value)


def in_schema_order(operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
    """Every argument of a call, with the defaults filled in."""
    rest = private.schema(operator).arguments[len(args) :]
    return [*args, *(kwargs.get(argument.name, argument.default_value) for argument in rest)]

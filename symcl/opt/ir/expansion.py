"""Substitution in formulas: of loop indices, and of the formulas of the tensors that they read."""

import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeAlias

from symcl.graph.shapes.integers import Integer, Symbol, substitute, symbol_of
from symcl.opt.ir.tensors import Map, Reduction, Tensor, reduction_axes
from symcl.opt.ir.values import (
    ALWAYS,
    NEVER,
    Call,
    Checked,
    Choose,
    Conditions,
    Convert,
    IndexValue,
    Read,
    Value,
    apply,
    choose,
    conditions,
    convert,
    index_value,
    literal,
)

Binding: TypeAlias = Mapping[Symbol, Integer]
_Bindings: TypeAlias = tuple[tuple[Symbol, Integer], ...]
_Task: TypeAlias = tuple[Value, _Bindings, Conditions]


def bind(axes: Sequence[Integer], position: Sequence[Integer]) -> dict[Symbol, Integer]:
    """The replacements that put loop indices at a position."""
    pairs = zip(axes, position, strict=True)
    return {symbol_of(axis): place for axis, place in pairs if not isinstance(axis, int) and axis != place}


class Expander:
    """A memoising substitution, which inlines the tensors that `inlines` accepts and masks reads by their `Choose`s.

    Each of the `replacements` takes the place of a whole value, as it is.
    """

    def __init__(
        self,
        inlines: Callable[[Tensor], bool] = lambda tensor: False,
        replacements: Mapping[Value, Value] | None = None,
    ) -> None:
        self._inlines, self._replacements = inlines, replacements or {}
        self._done: dict[_Task, Value] = {}

    def __call__(self, value: Value, binding: Binding | None = None) -> Value:
        return self._run(self._expand(value, tuple((binding or {}).items()), ALWAYS))

    def element(self, tensor: Tensor) -> Value:
        """The formula of a Map or an unrolled Reduction, in its own axes."""
        return self._run(self._element(tensor, tensor.axes, ALWAYS))

    def _run(self, steps: Generator[_Task, Value, Value]) -> Value:
        """Drive generators from an explicit stack, so that a formula's depth is no limit."""
        stack: list[tuple[_Task | None, Generator[_Task, Value, Value]]] = [(None, steps)]
        result: Value | None = None
        while True:
            task, steps = stack[-1]
            try:
                wanted = next(steps) if result is None else steps.send(result)
            except StopIteration as finished:
                result = finished.value
                assert result is not None
                if task is None:
                    return result
                self._done[task] = result
                stack.pop()
            else:
                result = self._done.get(wanted)
                if result is None:
                    stack.append((wanted, self._expand(*wanted)))

    def _expand(self, value: Value, pairs: _Bindings, mask: Conditions) -> Generator[_Task, Value, Value]:
        if value in self._replacements:
            return self._replacements[value]
        binding = dict(pairs)
        if isinstance(value, Choose):
            own = conditions(substitute(member, binding) for member in value.conditions) - mask
            outside = (yield value.outside, pairs, mask) if own else value.outside
            return outside if own == NEVER else choose(own, (yield value.inside, pairs, mask | own), outside)
        children = []
        for child in value.children:
            children.append((yield child, pairs, mask))
        if isinstance(value, Call):
            return apply(value.function, value.dtype, children)
        if isinstance(value, Convert):
            return convert(children[0], value.dtype)
        if isinstance(value, Checked):
            return Checked(value.dtype, children[0], value.check)
        if isinstance(value, IndexValue):
            return index_value(substitute(value.integer, binding), value.dtype)
        if not isinstance(value, Read):
            return value
        position = tuple(substitute(place, binding) for place in value.position)
        mask = mask | conditions(substitute(member, binding) for member in value.mask)
        if mask >= NEVER:
            return literal(0, value.dtype)
        if not children and self._inlines(value.tensor):
            return (yield from self._element(value.tensor, position, mask))
        lookups = tuple((axis, child) for (axis, _), child in zip(value.lookups, children, strict=True))
        return Read(value.dtype, value.tensor, position, mask, lookups)

    def _element(self, tensor: Tensor, position: Sequence[Integer], mask: Conditions) -> Generator[_Task, Value, Value]:
        binding = bind(tensor.axes, position)
        if isinstance(tensor, Map):
            return (yield tensor.body, tuple(binding.items()), mask)
        assert isinstance(tensor, Reduction) and tensor.unrolled
        state = None
        places = itertools.product(*(range(extent) for extent in tensor.reduction_shape if isinstance(extent, int)))
        for number, place in enumerate(places):
            term = yield (
                tensor.body,
                tuple((binding | bind(reduction_axes(tensor.reduction_shape), place)).items()),
                mask,
            )
            state = tensor.reducer.lift(term, number) if state is None else tensor.reducer.update(state, term, number)
        assert state is not None
        return tensor.reducer.finish(state)[tensor.result]


def moved(value: Value, binding: Binding | None) -> Value:
    """The value with its indices replaced. With None it stays in place, and only its reads get their masks."""
    return Expander()(value, binding) if binding or binding is None else value

"""A call of an operator that has a lowering, as data from which its graph is made for any sizes and numbers."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import symcl.tensor as T
from symcl.tensor import TensorVariable
from symcl.torch._aten import private
from symcl.torch._aten.arguments import NumberRef, TensorRef, flattened, mapped
from symcl.torch._aten.dtypes import SYMCL_DTYPES
from symcl.torch._aten.layouts import Layout
from symcl.torch._aten.private import Operator
from symcl.torch._lazy.templates import OpLowering, Parameters, SlotValues
from symcl.torch._lowerings.registry import LoweringContext, OperatorLowering, ValueCheck
from symcl.torch._lowerings.views import expanded, read, write, zeros


class _View:
    """A tensor among the arguments: a layout on one of the call's buffers, whose own layout is `whole`."""

    def __init__(self, buffer: int, whole: Layout, layout: Layout) -> None:
        self.buffer, self.whole, self.layout = buffer, whole, layout


@cache
def _declared_arguments(operator: Operator) -> list[tuple[str, bool]]:
    """The name of each argument, and whether it is a setting, which chooses what is done: an axis, a step, a flag."""
    return [(x.name, "int" in str(x.type) or "bool" in str(x.type)) for x in private.schema(operator).arguments]


class LoweredCall(NamedTuple):
    """A call's arguments, in the order of the schema and with stand-ins, and the layouts of its buffers and results."""

    lowering: OperatorLowering
    wholes: Sequence[Layout]
    arguments: Sequence[object]
    results: Sequence[Layout | None]
    writes: bool  # to its first argument

    def build(self, parameters: Parameters) -> OpLowering:
        """The lowering, with the sizes and numbers that the parameters give."""
        lowering = self.lowering
        parameters.fixed((lowering.operator, self.writes, len(self.wholes), *(x is None for x in self.results)))
        pairs = zip(self.arguments, _declared_arguments(lowering.operator))
        arguments = [
            self._parameter(parameters, x, name in lowering.sizes, is_setting) for x, (name, is_setting) in pairs
        ]
        results = [x and parameters.layout(x, lowering.static_axes) for x in self.results]
        return partial(self._lower, arguments, results)

    def _parameter(self, parameters: Parameters, value: object, is_size: bool, is_setting: bool) -> object:
        static_axes = self.lowering.static_axes
        if isinstance(value, TensorRef):
            whole, layout = self.wholes[value.buffer], value.layout
            _, is_whole = parameters.fixed((value.buffer, layout == whole))
            whole = parameters.layout(whole, static_axes * is_whole)
            return _View(value.buffer, whole, whole if is_whole else parameters.layout(layout, static_axes))
        if isinstance(value, list | tuple) and not isinstance(value, NumberRef):
            parameters.fixed((list, len(value)))
            return type(value)(self._parameter(parameters, x, is_size, is_setting) for x in value)
        if type(value) is int and is_size:
            return parameters.size(value)
        if isinstance(value, int | float) and not is_setting and not static_axes:
            return parameters.number(value)
        parameters.fixed(repr(value))
        return value

    def _lower(
        self, arguments: list[object], layouts: list[Layout | None], inputs: SlotValues, checks: list[ValueCheck]
    ) -> SlotValues:
        def symbolic(value: object) -> object:
            if isinstance(value, _View):
                return read(inputs[value.buffer], value.whole, value.layout)
            return inputs[len(self.wholes) + value.position] if isinstance(value, NumberRef) else value

        if any(layout and layout.size for layout in self.results):
            operands = [x.layout for x in flattened(arguments) if isinstance(x, _View)]
            context = LoweringContext(layouts[0], inputs[-1] if self.lowering.draws else None, checks, operands)
            values = flattened(self.lowering.lower(context, *mapped(symbolic, arguments)))
        else:
            values = [None] * len(layouts)
        results = [_conformed(x, layout) for x, layout in zip(values, layouts, strict=True) if layout is not None]
        if not self.writes:
            return results
        target = arguments[0]
        assert isinstance(target, _View)
        return [write(inputs[target.buffer], target.whole, target.layout, _conformed(results[0], target.layout))]


def _conformed(x: TensorVariable | None, layout: Layout) -> TensorVariable:
    if x is None or not layout.size:
        return zeros(layout)
    return expanded(T.cast(x, SYMCL_DTYPES[layout.dtype]), layout.shape)

"""The sizes that a function's inputs declare dynamic, followed through its stages, loops and branches.

All that is found here is a proposal. A stage tests it against the real sizes, so a mistake costs a plan and no more.
"""

import math
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from symcl.graph.core import Apply, Primitive, Variable
from symcl.graph.ops.control import Conditional, Control, Loop
from symcl.graph.shapes.dims import LARGEST_SIZE, TYPICAL_SIZE, UNNAMED, declaration_of
from symcl.graph.shapes.integers import Expression, Integer, Symbol, substitute, symbols_of, unknown, value_of
from symcl.graph.traversal import toposort
from symcl.linker.planning.plan_spec import PlanSpec
from symcl.opt.host_values import HostExpression

_Place: TypeAlias = tuple[Variable, int | None]  # an axis, or with None the value of an integer scalar


class DeclaredSizes:
    """For each extent and integer scalar of one function that a declared size decides, its polynomial."""

    def __init__(self) -> None:
        self._symbols: dict[Hashable, Expression] = {}  # by what each stands for
        self._own: set[Symbol] = set()
        self._found: dict[_Place, Expression] = {}  # among the outputs of the stages that have plans
        self._origins: dict[_Place, list[_Place]] = {}  # where the host takes each from, if no stage makes it

    def trace(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        """Learn how the graph passes sizes into and out of its loops, branches and operations on the host."""
        pending = toposort(outputs, inputs) if any(map(declaration_of, inputs)) else []
        while pending:
            node = pending.pop()
            if not isinstance(node.op, Primitive):
                self._link(node)
            if isinstance(node.op, Control):
                pending += [inner for graph in node.op.subgraphs for inner in graph.nodes]

    def _link(self, node: Apply) -> None:
        def alike(x: Variable, origin: Variable, shift: int = 0, with_value: bool = False) -> None:
            for axis in range(max(-shift, 0), x.ndim):
                self._origins.setdefault((x, axis), []).append((origin, axis + shift))
            if with_value and not x.ndim:
                self._origins.setdefault((x, None), []).append((origin, None))

        op = node.op
        if isinstance(op, Loop):
            for number, (x, outer) in enumerate(zip(op.body.inputs, node.inputs[1:], strict=True)):
                alike(x, outer, int(number < op.sequences), with_value=number >= op.sequences + op.states)
            finals, histories = op.split_outputs(node.outputs)
            for x, initial in zip(finals, op.split_inputs(node.inputs[1:])[1], strict=True):
                alike(x, initial)
            for x, row in zip(histories, op.split_outputs(op.body.outputs)[1], strict=True):
                alike(x, row, -1)
                self._origins[x, 0] = [(node.inputs[0], None)]
        elif isinstance(op, Conditional):
            for graph in op.subgraphs:
                for x, origin in zip((*graph.inputs, *node.outputs), (*node.inputs[1:], *graph.outputs), strict=True):
                    alike(x, origin, with_value=True)
        else:  # most operations on the host keep the shape of an input
            for x in node.outputs:
                for origin in node.inputs:
                    if origin.ndim == x.ndim:
                        alike(x, origin)

    def _symbol(self, meaning: Hashable, low: int, high: int, typical: int) -> Expression:
        if meaning not in self._symbols:  # a user's name might be no identifier of C, or one that is taken
            self._symbols[meaning] = unknown(f"dim{len(self._symbols)}", low, high, typical)
            self._own |= self._symbols[meaning].symbols
        return self._symbols[meaning]

    def size(self, variable: Variable, axis: int | None) -> Expression | None:
        """The extent of an axis, or with None the value of a scalar, if it is dynamic."""
        start = variable, axis
        is_choice = False
        pending, seen = [start], {start}
        while pending:
            place = pending.pop()
            if (size := self._found.get(place) or self._declared(place)) is not None:
                # The origins of a choice may differ, or may come to once another branch has run.
                return self._unknown(start) if is_choice else size
            origins = [origin for origin in self._origins.get(place, ()) if origin not in seen]
            is_choice |= len(origins) > 1
            pending += origins
            seen.update(origins)
        return None

    def _declared(self, place: _Place) -> Expression | None:
        dim = declaration_of(place[0]).get(place[1])
        if dim is None:
            return None
        symbols = {
            symbol: self._symbol(place if symbol.name == UNNAMED else symbol, symbol.low, symbol.high, symbol.typical)
            for symbol in sorted(dim._size.symbols)
        }
        size = substitute(dim._size, symbols)
        assert isinstance(size, Expression)
        return size

    def _unknown(self, place: _Place) -> Expression:
        return self._symbol(place, int(place[1] is not None), LARGEST_SIZE, TYPICAL_SIZE)

    def opaque(self, size: Expression) -> Integer:
        """A multiple of one symbol in place of a polynomial, for a stage that cannot tell its unknowns apart."""
        scale = math.gcd(*size.terms.values())
        typical = value_of(size, {symbol: symbol.typical for symbol in size.symbols})
        return scale * self._symbol(size, size.low // scale, min(size.high // scale, 2**62), typical // scale)

    def learn(self, outputs: Sequence[Variable], spec: PlanSpec) -> None:
        """Take note of the sizes of a stage's outputs under its newest plan."""
        if not self._own:
            return
        dynamic = set(self._own)

        def is_dynamic(expression: HostExpression) -> bool:
            return any(not dynamic.isdisjoint(symbols_of(integer)) for integer in expression.integers.values())

        for symbol, expression in spec.derived:  # each may depend on those before it
            dynamic.update([symbol] * is_dynamic(expression))
        for x, (holder, shape) in zip(outputs, spec.outputs, strict=True):
            for axis, extent in enumerate(shape):
                if not dynamic.isdisjoint(symbols_of(extent)):
                    self._note((x, axis), extent)
            if isinstance(holder, HostExpression) and not x.ndim and is_dynamic(holder):
                self._note((x, None), holder.integers.get(x))

    def _note(self, place: _Place, size: Integer | None) -> None:
        if isinstance(size, Expression) and size.symbols <= self._own:
            self._found[place] = size
        else:
            self._found[place] = self._unknown(place)

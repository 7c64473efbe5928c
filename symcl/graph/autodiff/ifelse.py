"""Keeps the gradient of `ifelse` lazy.

The gradient that enters a branch is gated: `ifelse(condition, gradient, zeros)`. Gradient rules are linear, so the
gate can move outside each of them, and the branch's whole backward pass ends up behind it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from symcl.configuration import config
from symcl.graph.core import Apply, Constant, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.control import MAX_NESTING, IfElse
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.views import Broadcast, DimShuffle, Rebroadcast, filled_like
from symcl.graph.rewriting.engine import conform
from symcl.graph.types import TensorType

Gradients = Sequence[Variable | None]


class _Gate(NamedTuple):
    """Lets a value through when the truth of `condition` is `side`, and gives zeros otherwise."""

    condition: Variable
    side: bool

    def around(self, value: Variable, zeros: Variable) -> Variable:
        return IfElse()(self.condition, *((value, zeros) if self.side else (zeros, value)))

    @property
    def is_open(self) -> Variable:
        return elementwise("neq" if self.side else "eq", self.condition, 0)


class _Gated(NamedTuple):
    gate: _Gate
    value: Variable
    zeros: Variable


def is_zero(x: Variable) -> bool:
    """Whether `x` is a constant zero, perhaps repeated."""
    while x.owner and isinstance(x.owner.op, Broadcast | DimShuffle | Rebroadcast):
        x = x.owner.inputs[0]
    return isinstance(x, Constant) and not x.data.any()


def _gated(x: Variable) -> _Gated | None:
    if x.owner and isinstance(x.owner.op, IfElse):
        condition, if_true, if_false = x.owner.inputs
        if is_zero(if_false):
            return _Gated(_Gate(condition, True), if_true, if_false)
        if is_zero(if_true):
            return _Gated(_Gate(condition, False), if_false, if_true)
    return None


def _either(gates: Sequence[_Gate]) -> _Gate:
    condition = gates[0].is_open
    for gate in gates[1:]:
        condition = elementwise("or", condition, gate.is_open)
    return _Gate(condition, True)


def add(left: Variable, right: Variable, depth: int = 0) -> Variable:
    """The sum of two terms of a gradient, which is gated if both are."""
    a, b = _gated(left), _gated(right)
    if a is None or b is None or left.type != right.type or depth > MAX_NESTING:
        return elementwise("add", left, right)
    if a.gate == b.gate:
        return a.gate.around(add(a.value, b.value, depth + 1), a.zeros)
    if a.gate.condition is not b.gate.condition:
        return _either([a.gate, b.gate]).around(elementwise("add", left, right), a.zeros)
    inner_a, inner_b = _gated(a.value), _gated(b.value)
    total = a.gate.around(a.value, b.value)
    if inner_a is None or inner_b is None:
        return total
    # Neither side needs the variable for certain.
    return _Gate(a.gate.around(inner_a.gate.is_open, inner_b.gate.is_open), True).around(total, a.zeros)


def through(node: Apply, given: Gradients, rule: Callable[[Gradients], Gradients]) -> list[Variable | None]:
    """The gradients that `rule` gives for the node's inputs, with the gates that `given` shares moved outside it."""
    gates: list[_Gate] = []
    while len(gates) <= MAX_NESTING:
        parts = {x: part for x in given if x is not None and (part := _gated(x))}
        if not parts or any(x is not None and x not in parts for x in given):
            break
        found = list(dict.fromkeys(part.gate for part in parts.values()))
        if len(found) > 1:
            gates.append(_either(found))
            break
        gates.append(found[0])
        given = [None if x is None else parts[x].value for x in given]
    results = list(rule(given))
    for position, (result, x) in enumerate(zip(results, node.inputs, strict=False)):
        if gates and result is not None and isinstance(result.type, TensorType):
            zeros = filled_like(x, 0, x.dtype if is_float(x.dtype) else config.floatX)
            result = conform(result, zeros.type)
            for gate in reversed(gates):
                result = gate.around(result, zeros)
            results[position] = result
    return results

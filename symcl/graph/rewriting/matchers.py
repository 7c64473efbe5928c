"""Pattern matchers that see through views, gathers, float casts and changes of sign."""

import math
from fractions import Fraction
from typing import NamedTuple

from symcl.graph.core import Apply, Constant, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.indexing import Gather
from symcl.graph.ops.reductions import Reduce
from symcl.graph.ops.slicing import Slice
from symcl.graph.ops.views import Broadcast, DimShuffle, Rebroadcast, Reshape, ShapeCheck
from symcl.graph.rewriting.engine import conform
from symcl.graph.rewriting.patterns import MAX_MATCH_DEPTH, Producer, function_name, operand_of, uniform_value

_VIEWS = (Broadcast, ShapeCheck, DimShuffle, Gather, Rebroadcast, Reshape, Slice)


class ViewChain(NamedTuple):
    """The node that computes a variable's elements, and the views and casts that they then go through."""

    node: Apply | None
    views: list[Apply]

    def reapply(self, variable: Variable) -> Variable:
        """Another variable, passed through the same views and casts."""
        for view in reversed(self.views):
            variable = conform(view.op(conform(variable, view.inputs[0].type), *view.inputs[1:]), view.outputs[0].type)
        return variable

    def operand(self, name: str) -> Variable | None:
        """`x`, as a float, if the node is the named function of `x`."""
        if self.node is None or function_name(self.node) != name:
            return None
        return cast(self.node.inputs[0], self.node.outputs[0].dtype)


def strip_views(variable: Variable, producer: Producer) -> ViewChain:
    """The node behind the views and float casts that give the variable."""
    views: list[Apply] = []
    while (node := producer(variable)) is not None and len(views) < MAX_MATCH_DEPTH and is_float(variable.dtype):
        name = function_name(node)
        if not (isinstance(node.op, _VIEWS) or name.startswith("cast_") or name == "identity"):
            return ViewChain(node, views)
        views.append(node)
        variable = node.inputs[0]
    return ViewChain(None, views)


class UnitOffset(NamedTuple):
    """A sum `one_sign * one + sign * x`, where `one` is an array of ones whose shape still counts."""

    one_sign: int
    one: Variable
    sign: int
    x: Variable


def extract_sign(sign: int, x: Variable, producer: Producer) -> tuple[int, Variable]:
    """The same product of a sign and a variable, with negations moved into the sign."""
    for _ in range(MAX_MATCH_DEPTH):
        node = producer(x) if is_float(x.dtype) else None
        if node is not None and function_name(node) == "neg":
            sign, x = -sign, node.inputs[0]
        elif node is not None and function_name(node) == "mul" and (found := _unit_factors(node, producer)):
            sign, x = sign * found[0][0], found[0][1]
        else:
            break
    return sign, x


def _unit_factors(node: Apply, producer: Producer) -> list[tuple[int, Variable]]:
    """Each factor that is 1 or -1, with the other one."""
    pairs = [(uniform_value(a, producer), b) for a, b in (node.inputs, node.inputs[::-1]) if all(a.broadcastable)]
    return [(int(value), x) for value, x in pairs if value in (1, -1)]


def _constant_addend(node: Apply | None, producer: Producer) -> tuple[float, Variable, int, Variable] | None:
    """A float sum or difference with a finite constant: the signed value, the constant, and the signed other term."""
    if node is None or function_name(node) not in ("add", "sub") or not is_float(node.outputs[0].dtype):
        return None
    terms = [(1, node.inputs[0]), (1 if function_name(node) == "add" else -1, node.inputs[1])]
    for (own_sign, own), (sign, x) in (terms, terms[::-1]):
        if (value := uniform_value(own, producer)) is not None and math.isfinite(value):
            return own_sign * value, own, sign, x
    return None


def match_unit_offset(node: Apply | None, producer: Producer) -> UnitOffset | None:
    """The parts of a float sum or difference with 1 or -1, which may come as two constants."""
    if (outer := _constant_addend(node, producer)) is None:
        return None
    value, one, sign, x = outer
    inner = _constant_addend(producer(x), producer)
    # Exactly, for the tiny constant in log(1 - p + 1e-20) must stay.
    if inner and all(inner[1].broadcastable) and (total := Fraction(value) + sign * Fraction(inner[0])) in (1, -1):
        return UnitOffset(int(total), one, *extract_sign(sign * inner[2], inner[3], producer))
    return UnitOffset(int(value), one, *extract_sign(sign, x, producer)) if value in (1, -1) else None


def negated(x: Variable, producer: Producer) -> Variable:
    """`-x`, without a double negation."""
    inner = operand_of("neg", x, producer)
    return elementwise("neg", x) if inner is None else inner


def structurally_equal(a: Variable, b: Variable, producer: Producer) -> bool:
    """Whether two variables are structurally equal, as far as a few nodes back can show."""
    pending = [(a, b)]
    for _ in range(MAX_MATCH_DEPTH):
        a, b = pending.pop()
        if isinstance(a, Constant) and isinstance(b, Constant) and a is not b:
            if a.type != b.type or a.data.shape != b.data.shape or (a.data != b.data).any():
                return False
        elif a is not b:
            left, right = producer(a), producer(b)
            if left is None or right is None or left.op.has_effects or type(left.op) is not type(right.op):
                return False
            if not (isinstance(left.op, (*_VIEWS, Reduce)) or function_name(left)) or left.op != right.op:
                return False
            if a.type != b.type or len(left.inputs) != len(right.inputs):
                return False
            pending.extend(zip(left.inputs, right.inputs))
        if not pending:
            return True
    return False


def exponent_of(variable: Variable, producer: Producer) -> Variable | None:
    """`x`, if the variable is exp(x) or a view of it."""
    chain = strip_views(variable, producer)
    inner = chain.operand("exp")
    return None if inner is None else chain.reapply(inner)

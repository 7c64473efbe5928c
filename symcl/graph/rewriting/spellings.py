"""Recognising one expression in its several spellings, through views, gathers, float casts and changes of sign."""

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
from symcl.graph.rewriting.patterns import REACH, Producer, function_name, operand_of, uniform_value

_MOVES = (Broadcast, ShapeCheck, DimShuffle, Gather, Rebroadcast, Reshape, Slice)


class Source(NamedTuple):
    """The node that computes a variable's elements, and the views and casts that they then go through."""

    node: Apply | None
    moves: list[Apply]

    def moved(self, variable: Variable) -> Variable:
        """Another variable, sent through the same views and casts."""
        for move in reversed(self.moves):
            variable = conform(move.op(conform(variable, move.inputs[0].type), *move.inputs[1:]), move.outputs[0].type)
        return variable

    def operand(self, name: str) -> Variable | None:
        """`x`, as a float, if the node is the named function of `x`."""
        if self.node is None or function_name(self.node) != name:
            return None
        return cast(self.node.inputs[0], self.node.outputs[0].dtype)


def source_of(variable: Variable, producer: Producer) -> Source:
    moves: list[Apply] = []
    while (node := producer(variable)) is not None and len(moves) < REACH and is_float(variable.dtype):
        name = function_name(node)
        if not (isinstance(node.op, _MOVES) or name.startswith("cast_") or name == "identity"):
            return Source(node, moves)
        moves.append(node)
        variable = node.inputs[0]
    return Source(None, moves)


class Offset(NamedTuple):
    """A sum `one_sign * one + sign * x`, where `one` is an array of ones whose shape still counts."""

    one_sign: int
    one: Variable
    sign: int
    x: Variable


def signed(sign: int, x: Variable, producer: Producer) -> tuple[int, Variable]:
    """The same product of a sign and a variable, with negations moved into the sign."""
    for _ in range(REACH):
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


def _shifted(node: Apply | None, producer: Producer) -> tuple[float, Variable, int, Variable] | None:
    """A float sum or difference with a finite constant: the signed value, the constant, and the signed other term."""
    if node is None or function_name(node) not in ("add", "sub") or not is_float(node.outputs[0].dtype):
        return None
    terms = [(1, node.inputs[0]), (1 if function_name(node) == "add" else -1, node.inputs[1])]
    for (own_sign, own), (sign, x) in (terms, terms[::-1]):
        if (value := uniform_value(own, producer)) is not None and math.isfinite(value):
            return own_sign * value, own, sign, x
    return None


def offset_of(node: Apply | None, producer: Producer) -> Offset | None:
    """The parts of a float sum or difference with 1 or -1, which may come as two constants."""
    if (outer := _shifted(node, producer)) is None:
        return None
    value, one, sign, x = outer
    inner = _shifted(producer(x), producer)
    # Exactly, for the tiny constant in log(1 - p + 1e-20) must stay.
    if inner and all(inner[1].broadcastable) and (total := Fraction(value) + sign * Fraction(inner[0])) in (1, -1):
        return Offset(int(total), one, *signed(sign * inner[2], inner[3], producer))
    return Offset(int(value), one, *signed(sign, x, producer)) if value in (1, -1) else None


def negated(x: Variable, producer: Producer) -> Variable:
    """`-x`, without a double negation."""
    inner = operand_of("neg", x, producer)
    return elementwise("neg", x) if inner is None else inner


def are_same(a: Variable, b: Variable, producer: Producer) -> bool:
    """Whether two variables are one expression, perhaps written out twice."""
    pending = [(a, b)]
    for _ in range(REACH):
        a, b = pending.pop()
        if isinstance(a, Constant) and isinstance(b, Constant) and a is not b:
            if a.type != b.type or a.data.shape != b.data.shape or (a.data != b.data).any():
                return False
        elif a is not b:
            left, right = producer(a), producer(b)
            if left is None or right is None or left.op.has_effects or type(left.op) is not type(right.op):
                return False
            if not (isinstance(left.op, (*_MOVES, Reduce)) or function_name(left)) or left.op != right.op:
                return False
            if a.type != b.type or len(left.inputs) != len(right.inputs):
                return False
            pending.extend(zip(left.inputs, right.inputs))
        if not pending:
            return True
    return False


def exponent_of(variable: Variable, producer: Producer) -> Variable | None:
    """`x`, if the variable is exp(x) or a view of it."""
    source = source_of(variable, producer)
    inner = source.operand("exp")
    return None if inner is None else source.moved(inner)

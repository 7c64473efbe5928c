"""Rewrites that keep values and gradients finite and accurate where the plain spelling overflows or cancels.

They see through views, gathers and float casts. Both `grad` and the optimiser apply them, so each takes a
`producer`, which says how far back it may look.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import NamedTuple

from symcl.graph.constants import constant
from symcl.graph.core import Apply, Constant, Variable
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.indexing import Gather
from symcl.graph.ops.modifiers import GradientRule
from symcl.graph.ops.reductions import PeakOrNothing, Reduce
from symcl.graph.ops.slicing import Slice
from symcl.graph.ops.softmax import Softmax
from symcl.graph.ops.views import Broadcast, Check, DimShuffle, Rebroadcast, Reshape, restore_axes
from symcl.graph.origin import made_by
from symcl.graph.patterns import REACH, Producer, function_name, operand_of, stretched, uniform_value
from symcl.graph.rewriting import Rewriter, conform, rule_for
from symcl.graph.traversal import toposort
from symcl.graph.types import is_float

_MOVES = (Broadcast, Check, DimShuffle, Gather, Rebroadcast, Reshape, Slice)


class _Source(NamedTuple):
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


def _source(variable: Variable, producer: Producer) -> _Source:
    moves: list[Apply] = []
    while (node := producer(variable)) is not None and len(moves) < REACH and is_float(variable.dtype):
        name = function_name(node)
        if not (isinstance(node.op, _MOVES) or name.startswith("cast_") or name == "identity"):
            return _Source(node, moves)
        moves.append(node)
        variable = node.inputs[0]
    return _Source(None, moves)


class _Offset(NamedTuple):
    """A sum `one_sign * one + sign * x`, where `one` is an array of ones whose shape still counts."""

    one_sign: int
    one: Variable
    sign: int
    x: Variable


def _signed(sign: int, x: Variable, producer: Producer) -> tuple[int, Variable]:
    """The same product of a sign and a variable, with negations moved into the sign."""
    for _ in range(REACH):
        node = producer(x) if is_float(x.dtype) else None
        if node is not None and function_name(node) == "neg":
            x = node.inputs[0]
        elif node is not None and function_name(node) == "mul" and (rest := _beside_minus_one(node, producer)):
            x = rest[0]
        else:
            break
        sign = -sign
    return sign, x


def _beside_minus_one(node: Apply, producer: Producer) -> list[Variable]:
    pairs = (node.inputs, node.inputs[::-1])
    return [x for x, factor in pairs if all(factor.broadcastable) and uniform_value(factor, producer) == -1]


def _offset(node: Apply | None, producer: Producer) -> _Offset | None:
    """The parts of a float sum or difference with 1 or -1 on either side."""
    if node is None or function_name(node) not in ("add", "sub") or not is_float(node.outputs[0].dtype):
        return None
    terms = [(1, node.inputs[0]), (1 if function_name(node) == "add" else -1, node.inputs[1])]
    for (one_sign, one), (sign, x) in (terms, terms[::-1]):
        if (value := uniform_value(one, producer)) in (1, -1):
            return _Offset(one_sign * int(value), one, *_signed(sign, x, producer))
    return None


def _negated(x: Variable, producer: Producer) -> Variable:
    inner = operand_of("neg", x, producer)
    return elementwise("neg", x) if inner is None else inner


def _same(a: Variable, b: Variable, producer: Producer) -> bool:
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


# Logarithms


def _log_of_one_plus(sign: int, x: Variable, producer: Producer) -> Variable | None:
    """log(1 + exp(x)) and log(1 - sigmoid(x))."""
    source = _source(x, producer)
    inner = source.operand("exp" if sign > 0 else "sigmoid")
    if inner is None:
        return None
    result = elementwise("softplus", inner)
    return source.moved(result if sign > 0 else elementwise("neg", result))


def _is_shifted(exponent: Variable, producer: Producer) -> bool:
    """Whether a maximum has been subtracted already, by the user or by `_finite_shift`."""
    node = producer(exponent)
    if node is None or function_name(node) != "sub":
        return False
    shift = _source(node.inputs[1], producer).node
    if shift is not None and function_name(shift) == "switch" and function_name(producer(shift.inputs[0])) == "isinf":
        return True
    if shift is not None and isinstance(shift.op, Reduce) and shift.op.kind == "max":
        return _same(shift.inputs[0], node.inputs[0], producer)
    return False


def _finite_shift(peak: Variable) -> Variable:
    """The result does not depend on the shift, so no gradient need pass through it."""
    peak = GradientRule("zero")(peak)
    return elementwise("switch", elementwise("isinf", peak), 0, peak)


def _exponent(variable: Variable, producer: Producer) -> Variable | None:
    """`x`, if the variable is exp(x) or a view of it."""
    source = _source(variable, producer)
    inner = source.operand("exp")
    return None if inner is None else source.moved(inner)


def _log_of_summed_exp(node: Apply, producer: Producer) -> Variable | None:
    """log(exp(x).sum(axes))."""
    if not isinstance(node.op, Reduce) or node.op.kind != "sum":
        return None
    x = _exponent(node.inputs[0], producer)
    if x is None or _is_shifted(x, producer):
        return None
    shift = _finite_shift(PeakOrNothing(node.op.axes, "max", x.dtype, x.dtype)(x))
    total = node.op(elementwise("exp", elementwise("sub", x, restore_axes(shift, node.op.axes))))
    return elementwise("add", shift, elementwise("log", total))


def _log_of_added_exps(node: Apply, producer: Producer) -> Variable | None:
    """log(exp(a) + exp(b) + ...)."""
    pending = list(node.inputs)
    exponents: list[Variable] = []
    while pending and len(pending) + len(exponents) <= REACH:
        term = pending.pop()
        inner = producer(term)
        if inner is not None and function_name(inner) == "add":
            pending.extend(inner.inputs)
        elif (x := _exponent(term, producer)) is not None:
            exponents.append(x)
        else:
            return None
    if pending or all(_is_shifted(x, producer) for x in exponents):
        return None
    shift = _finite_shift(reduce(lambda a, b: elementwise("maximum", a, b), exponents))
    terms = [elementwise("exp", elementwise("sub", x, shift)) for x in exponents]
    return elementwise("add", shift, elementwise("log", reduce(lambda a, b: elementwise("add", a, b), terms)))


def _log_of_mean_exp(node: Apply, producer: Producer) -> Variable | None:
    """log(exp(x).sum(axes) / n)."""
    source = _source(node.inputs[0], producer)
    total = None if source.node is None else _log_of_summed_exp(source.node, producer)
    if total is None:
        return None
    return elementwise("sub", source.moved(total), elementwise("log", cast(node.inputs[1], node.outputs[0].dtype)))


def _log_of(node: Apply, producer: Producer) -> Variable | None:
    """A stable form of the logarithm of the node's output."""
    name, dtype = function_name(node), node.outputs[0].dtype
    if name == "sigmoid":
        return elementwise("neg", elementwise("softplus", _negated(cast(node.inputs[0], dtype), producer)))
    if isinstance(node.op, Softmax) and not node.op.logarithm:
        return Softmax(node.op.axis, logarithm=True)(node.inputs[0])
    if (offset := _offset(node, producer)) and offset.one_sign > 0:
        result = _log_of_one_plus(offset.sign, offset.x, producer)
        if result is None:
            x = cast(offset.x, dtype)
            result = elementwise("log1p", x if offset.sign > 0 else elementwise("neg", x))
        return stretched(result, offset.one)
    if name == "add":
        return _log_of_added_exps(node, producer)
    return _log_of_mean_exp(node, producer) if name == "true_div" else _log_of_summed_exp(node, producer)


def _logarithm(node: Apply, producer: Producer) -> Variable | None:
    source = _source(node.inputs[0], producer)
    result = None if source.node is None else _log_of(source.node, producer)
    if result is None:
        return None
    result, base = source.moved(result), function_name(node).removeprefix("log")
    return elementwise("mul", result, constant(1 / math.log(int(base)), result.dtype)) if base else result


def _log1p(node: Apply, producer: Producer) -> Variable | None:
    return _log_of_one_plus(*_signed(1, node.inputs[0], producer), producer)


# Exponentials


def _exp_minus_one(node: Apply, producer: Producer) -> Variable | None:
    """exp(x) - 1 and 1 - exp(x)."""
    offset = _offset(node, producer)
    if offset is None or offset.sign == offset.one_sign:
        return None
    source = _source(offset.x, producer)
    if (x := source.operand("exp")) is None:
        return None
    result = source.moved(elementwise("expm1", x))
    return stretched(result if offset.sign > 0 else elementwise("sub", 0, result), offset.one)


def _over_one_plus_exp(numerator: Variable | None, denominator: Variable, producer: Producer) -> Variable | None:
    """y / (1 + exp(x)) as a sigmoid; no numerator means 1."""
    source = _source(denominator, producer)
    offset = _offset(source.node, producer)
    if offset is None or offset.one_sign < 0 or offset.sign < 0 or (x := _exponent(offset.x, producer)) is None:
        return None
    if numerator is not None and not source.moves and _same(numerator, offset.x, producer):
        return stretched(elementwise("sigmoid", x), offset.one)
    if numerator is not None and uniform_value(numerator, producer) is None:
        return None  # the numerator may overflow too, and then a product would be no better
    result = source.moved(stretched(elementwise("sigmoid", _negated(x, producer)), offset.one))
    if numerator is None:
        return result
    if uniform_value(numerator, producer) == 1:
        return stretched(result, numerator)
    return elementwise("mul", numerator, result)


def _written_out_softmax(node: Apply, producer: Producer) -> Variable | None:
    """exp(x) / exp(x).sum(axis, keepdims=True)."""
    numerator, denominator = node.inputs
    if operand_of("exp", numerator, producer) is None:
        return None
    total, moves = _source(denominator, producer)
    if total is None or not isinstance(total.op, Reduce) or total.op.kind != "sum" or len(total.op.axes) != 1:
        return None
    if not all(isinstance(move.op, DimShuffle) for move in moves) or not _same(numerator, total.inputs[0], producer):
        return None
    (axis,) = total.op.axes
    places: list[int | str] = [a for a in range(numerator.ndim) if a != axis]
    for move in reversed(moves):
        assert isinstance(move.op, DimShuffle)
        places = [a if isinstance(a, str) else places[a] for a in move.op.new_order]
    if places != ["x" if a == axis else a for a in range(numerator.ndim)]:
        return None
    return Softmax(axis)(_exponent(numerator, producer))


def _quotient(node: Apply, producer: Producer) -> Variable | None:
    result = _over_one_plus_exp(node.inputs[0], node.inputs[1], producer)
    return _written_out_softmax(node, producer) if result is None else result


def _reciprocal(node: Apply, producer: Producer) -> Variable | None:
    x, *power = node.inputs
    if power and not (all(power[0].broadcastable) and uniform_value(power[0], producer) == -1):
        return None
    return _over_one_plus_exp(None, x, producer)


_STABLE_FORMS: dict[str, Callable[[Apply, Producer], Variable | None]] = {
    "log": _logarithm,
    "log2": _logarithm,
    "log10": _logarithm,
    "log1p": _log1p,
    "add": _exp_minus_one,
    "sub": _exp_minus_one,
    "true_div": _quotient,
    "inv": _reciprocal,
    "pow": _reciprocal,
}


def _behind_modifiers(variable: Variable) -> Apply | None:
    while variable.owner is not None and isinstance(variable.owner.op, GradientRule):
        variable = variable.owner.inputs[0]
    return variable.owner


@rule_for(*_STABLE_FORMS)
def stabilise(node: Apply, graph: Rewriter) -> Variable | None:
    """The optimiser's rule. Gradients have been taken by then, so it also sees through their modifiers."""
    return _STABLE_FORMS[function_name(node)](node, _behind_modifiers)


def stable_forms(outputs: Sequence[Variable], barriers: Collection[Variable]) -> dict[Variable, Variable]:
    """A stable equivalent of each variable that has one, found without looking behind a barrier.

    Nothing downstream is copied, so a gradient built on these still refers to the user's own variables.
    """
    forms: dict[Variable, Variable] = {}

    def producer(variable: Variable) -> Apply | None:
        return None if variable in barriers else forms.get(variable, variable).owner

    for node in toposort(outputs):
        find = _STABLE_FORMS.get(function_name(node))
        if find is not None:
            with made_by(node.origin):
                if (form := find(node, producer)) is not None:
                    forms[node.outputs[0]] = conform(form, node.outputs[0].type)
    return forms

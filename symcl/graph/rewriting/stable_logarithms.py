"""Numerically stable forms of logarithms: log1p, softplus, log-sum-exp, log-softmax and their kin."""

import math
import operator
from collections.abc import Callable
from functools import reduce

from symcl.graph.constants import constant
from symcl.graph.core import Apply, Variable
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.modifiers import GradientModifier
from symcl.graph.ops.reductions import MaxWithIdentity, Reduce
from symcl.graph.ops.softmax import Softmax
from symcl.graph.ops.views import pad_left, restore_axes
from symcl.graph.rewriting.matchers import (
    exponent_of,
    extract_sign,
    match_unit_offset,
    negated,
    strip_views,
    structurally_equal,
)
from symcl.graph.rewriting.patterns import MAX_MATCH_DEPTH, Producer, broadcast_with, function_name, uniform_value

_FACTOR_DEPTH = 3  # how many levels of a product are searched


def _log_near_one(whole: Variable, excess: Variable) -> Variable:
    """log(whole), given an `excess` that is `whole - 1` without its cancellation."""
    is_near = elementwise("lt", elementwise("abs", excess), constant(0.5, excess.dtype))
    far = elementwise("log", elementwise("switch", is_near, 1, whole))
    return elementwise("add", far, elementwise("log1p", elementwise("switch", is_near, excess, 0)))


def _log_of_one_minus_exp(x: Variable) -> Variable:
    return _log_near_one(-elementwise("expm1", x), -elementwise("exp", x))


def _log_of_erf(x: Variable) -> Variable:
    return _log_near_one(elementwise("erf", x), -elementwise("erfc", x))


# log(1 + sign * function(x))
_ONE_PLUS: dict[tuple[int, str], Callable[[Variable], Variable]] = {
    (1, "exp"): lambda x: elementwise("softplus", x),
    (-1, "exp"): _log_of_one_minus_exp,
    (-1, "sigmoid"): lambda x: -elementwise("softplus", x),
    (1, "erf"): lambda x: elementwise("log_erfc", -x),
    (-1, "erf"): lambda x: elementwise("log_erfc", x),
    (-1, "erfc"): _log_of_erf,
}
# log(sign * function(x))
_ALONE: dict[tuple[int, str], Callable[[Variable], Variable]] = {
    (1, "expm1"): lambda x: x + _log_of_one_minus_exp(-x),
    (-1, "expm1"): _log_of_one_minus_exp,
    (1, "erf"): _log_of_erf,
    (1, "erfc"): lambda x: elementwise("log_erfc", x),
}


def _lookup(
    forms: dict[tuple[int, str], Callable[[Variable], Variable]], sign: int, x: Variable, producer: Producer
) -> Variable | None:
    chain = strip_views(x, producer)
    form = forms.get((sign, function_name(chain.node)))
    inner = form and chain.operand(function_name(chain.node))
    return None if form is None or inner is None else chain.reapply(form(inner))


def _is_shifted(exponent: Variable, producer: Producer) -> bool:
    """Whether a maximum has been subtracted already, by the user or by `_finite_shift`."""
    node = producer(exponent)
    if node is None or function_name(node) != "sub":
        return False
    shift = strip_views(node.inputs[1], producer).node
    if shift is not None and function_name(shift) == "switch" and function_name(producer(shift.inputs[0])) == "isinf":
        return True
    if shift is not None and isinstance(shift.op, Reduce) and shift.op.kind == "max":
        return structurally_equal(shift.inputs[0], node.inputs[0], producer)
    return False


def _finite_shift(maximum: Variable) -> Variable:
    """The result does not depend on the shift, so no gradient need pass through it."""
    maximum = GradientModifier("zero")(maximum)
    return elementwise("switch", elementwise("isinf", maximum), 0, maximum)


def _log_of_summed_exp(node: Apply, producer: Producer) -> Variable | None:
    """log(exp(x).sum(axes))."""
    if not isinstance(node.op, Reduce) or node.op.kind != "sum":
        return None
    x = exponent_of(node.inputs[0], producer)
    if x is None or _is_shifted(x, producer):
        return None
    shift = _finite_shift(MaxWithIdentity(node.op.axes, "max", x.dtype, x.dtype)(x))
    total = node.op(elementwise("exp", elementwise("sub", x, restore_axes(shift, node.op.axes))))
    return elementwise("add", shift, elementwise("log", total))


def _log_of_added_exps(node: Apply, producer: Producer) -> Variable | None:
    """log(exp(a) + exp(b) + ...)."""
    pending = list(node.inputs)
    exponents: list[Variable] = []
    while pending and len(pending) + len(exponents) <= MAX_MATCH_DEPTH:
        term = pending.pop()
        inner = producer(term)
        if inner is not None and function_name(inner) == "add":
            pending.extend(inner.inputs)
        elif (x := exponent_of(term, producer)) is not None:
            exponents.append(x)
        else:
            return None
    if pending or all(_is_shifted(x, producer) for x in exponents):
        return None
    if len(exponents) == 2:
        a, b = exponents
        high, low = elementwise("switch", a >= b, a, b), elementwise("switch", a >= b, b, a)
        return high + elementwise("softplus", low - elementwise("switch", elementwise("isinf", high), 0, high))
    shift = _finite_shift(reduce(lambda a, b: elementwise("maximum", a, b), exponents))
    terms = [elementwise("exp", elementwise("sub", x, shift)) for x in exponents]
    return elementwise("add", shift, elementwise("log", reduce(lambda a, b: elementwise("add", a, b), terms)))


def _log_of_mean_exp(node: Apply, producer: Producer) -> Variable | None:
    """log(exp(x).sum(axes) / n)."""
    chain = strip_views(node.inputs[0], producer)
    total = None if chain.node is None else _log_of_summed_exp(chain.node, producer)
    if total is None:
        return None
    return elementwise("sub", chain.reapply(total), elementwise("log", cast(node.inputs[1], node.outputs[0].dtype)))


def _without_one(node: Apply, producer: Producer) -> Variable | None:
    """x + y + ..., if the node is a sum of 1 and several terms that are not constants."""
    total, ones = node.outputs[0], 0
    terms: list[tuple[int, Variable]] = []
    pending = [(1, total)]
    while pending and len(pending) + len(terms) + ones <= MAX_MATCH_DEPTH:
        sign, x = pending.pop()
        inner = node if x is total else producer(x)
        if inner is not None and function_name(inner) in ("add", "sub") and x.dtype == total.dtype:
            pending += [(sign if function_name(inner) == "add" else -sign, inner.inputs[1]), (sign, inner.inputs[0])]
        elif (value := uniform_value(x, producer)) is None:
            terms.append((sign, x))
        elif value == sign:
            ones += 1
        else:
            return None
    if pending or ones != 1 or len(terms) < 2:
        return None
    return reduce(operator.add, (cast(x, total.dtype) if sign > 0 else -cast(x, total.dtype) for sign, x in terms))


def _log_of_factor(x: Variable, dtype: str, producer: Producer, depth: int) -> Variable | None:
    """A stable form of log(x), if `x` cannot be negative."""
    if (value := uniform_value(x, producer)) is not None:
        return broadcast_with(pad_left(constant(math.log(value), dtype), x.ndim), x) if 0 < value < math.inf else None
    chain = strip_views(x, producer)
    if chain.node is None:
        return None
    name, offset = function_name(chain.node), match_unit_offset(chain.node, producer)
    if offset and offset.one_sign > 0:
        found = _lookup(_ONE_PLUS, offset.sign, offset.x, producer)
        is_bounded = function_name(strip_views(offset.x, producer).node) in ("sigmoid", "erf") or offset.sign > 0
        result = broadcast_with(found, offset.one) if found is not None and is_bounded else None
    elif name == "exp":
        result = chain.operand(name)
    elif name in ("sigmoid", "erfc") or isinstance(chain.node.op, Softmax):
        result = _log_of(chain.node, producer)
    else:
        result = _log_of_product(chain.node, producer, depth - 1)
    return None if result is None else cast(chain.reapply(result), dtype)


def _log_of_product(node: Apply, producer: Producer, depth: int) -> Variable | None:
    """log(a * b) and log(a / b), where both have stable logarithms or are positive constants."""
    name, dtype = function_name(node), node.outputs[0].dtype
    if name not in ("mul", "true_div") or not depth or all(uniform_value(x, producer) for x in node.inputs):
        return None
    a, b = (_log_of_factor(x, dtype, producer, depth) for x in node.inputs)
    return None if a is None or b is None else elementwise("add" if name == "mul" else "sub", a, b)


def _log_of(node: Apply, producer: Producer) -> Variable | None:
    """A stable form of the logarithm of the node's output."""
    name, dtype = function_name(node), node.outputs[0].dtype
    if name == "sigmoid":
        return elementwise("neg", elementwise("softplus", negated(cast(node.inputs[0], dtype), producer)))
    if isinstance(node.op, Softmax) and not node.op.logarithm:
        return Softmax(node.op.axis, logarithm=True)(node.inputs[0])
    if (1, name) in _ALONE:
        return _ALONE[1, name](cast(node.inputs[0], dtype))
    if name == "neg" or (name == "sub" and _is_zero(node.inputs[0], producer)):
        return _lookup(_ALONE, *extract_sign(-1, node.inputs[-1], producer), producer)
    if name in ("mul", "true_div"):
        result = _log_of_mean_exp(node, producer) if name == "true_div" else None
        return _log_of_product(node, producer, _FACTOR_DEPTH) if result is None else result
    if name not in ("add", "sub"):
        return _log_of_summed_exp(node, producer)
    if (offset := match_unit_offset(node, producer)) and offset.one_sign > 0:
        result = _lookup(_ONE_PLUS, offset.sign, offset.x, producer)
        if result is None:
            x = cast(offset.x, dtype)
            result = elementwise("log1p", x if offset.sign > 0 else elementwise("neg", x))
        return broadcast_with(result, offset.one)
    if (excess := _without_one(node, producer)) is not None:
        return _log_near_one(node.outputs[0], excess)
    return _log_of_added_exps(node, producer) if name == "add" else None


def _is_zero(x: Variable, producer: Producer) -> bool:
    return all(x.broadcastable) and uniform_value(x, producer) == 0


def stable_log(node: Apply, producer: Producer) -> Variable | None:
    """A stable form of a node that is `log`, `log2` or `log10`."""
    chain = strip_views(node.inputs[0], producer)
    result = None if chain.node is None else _log_of(chain.node, producer)
    if result is None:
        return None
    result, base = chain.reapply(result), function_name(node).removeprefix("log")
    return elementwise("mul", result, constant(1 / math.log(int(base)), result.dtype)) if base else result


def stable_log1p(node: Apply, producer: Producer) -> Variable | None:
    """A stable form of a node that is `log1p`."""
    return _lookup(_ONE_PLUS, *extract_sign(1, node.inputs[0], producer), producer)

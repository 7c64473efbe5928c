"""Algebraic simplification of elementwise arithmetic.

None of them hides a NaN, an infinity or a shape error, so `x - x`, `x / x` and `x * 0` stay as they are.
Dropping `+ 0` may leave a zero with the other sign.
"""

from symcl.graph.core import Apply, Constant, Variable
from symcl.graph.dtypes import DTYPES, can_promote, is_float
from symcl.graph.ops.elementwise import Elemwise, cast, elementwise
from symcl.graph.ops.modifiers import GradientModifier
from symcl.graph.ops.views import Broadcast
from symcl.graph.rewriting.engine import Rewriter, rule_for
from symcl.graph.rewriting.patterns import broadcast_with, function_name, operand_of, uniform_value
from symcl.graph.types import TensorType

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "true_div": 1}


@rule_for(GradientModifier, "identity")
def drop_identity(node: Apply, graph: Rewriter) -> Variable:
    """Gradients have been taken by now, so their modifiers do nothing."""
    return node.inputs[0]


@rule_for(*_NEUTRAL)
def drop_neutral_operand(node: Apply, graph: Rewriter) -> Variable | None:
    """x + 0, x - 0, x * 1 and x / 1."""
    name, (left, right) = function_name(node), node.inputs
    if uniform_value(right) == _NEUTRAL[name]:
        return broadcast_with(left, right)
    if name in ("add", "mul") and uniform_value(left) == _NEUTRAL[name]:
        return broadcast_with(right, left)
    return None


@rule_for("neg")
def drop_double_negation(node: Apply, graph: Rewriter) -> Variable | None:
    """-(-x)."""
    return operand_of("neg", node.inputs[0])


@rule_for("add", "sub")
def absorb_negation(node: Apply, graph: Rewriter) -> Variable | None:
    """x + (-y) and x - (-y). An integer negated before it is widened may have wrapped, so the dtypes must agree."""
    left, right = node.inputs
    negated = operand_of("neg", right)
    if negated is None or right.dtype != node.outputs[0].dtype:
        return None
    return elementwise("sub" if function_name(node) == "add" else "add", left, negated)


def _holds_exactly(wide: str, narrow: str) -> bool:
    """Whether a cast keeps every value. A 64-bit integer promotes to float64, but may round."""
    rounds = not is_float(narrow) and DTYPES[narrow].max > DTYPES[wide].integer_range[1]
    return can_promote(narrow, wide) and not rounds


@rule_for(*(f"cast_{dtype}" for dtype in DTYPES))
def drop_redundant_cast(node: Apply, graph: Rewriter) -> Variable | None:
    """A cast to the same dtype, and one that only widened a value on its way to another cast."""
    (x,), dtype = node.inputs, node.outputs[0].dtype
    if x.dtype == dtype:
        return x
    inner = operand_of(f"cast_{x.dtype}", x)
    if inner is None or not _holds_exactly(x.dtype, inner.dtype):
        return None
    if is_float(x.dtype) and not is_float(inner.dtype) and not is_float(dtype) and dtype != inner.dtype:
        return None  # out of range, an integer wraps but a float need not
    return cast(inner, dtype)


@rule_for("pow")
def expand_power(node: Apply, graph: Rewriter) -> Variable | None:
    """Small constant powers become products, roots and reciprocals, which are many times cheaper."""
    exponent, dtype = uniform_value(node.inputs[1]), node.outputs[0].dtype
    if exponent is None:
        return None
    functions = _INTEGER_POWERS.get(exponent, _FLOAT_POWERS.get(exponent) if is_float(dtype) else None)
    if functions is None:
        return None
    result = x = cast(node.inputs[0], dtype)
    for name in functions:
        result = elementwise("mul", result, x) if name == "mul" else elementwise(name, result)
    return broadcast_with(result, node.inputs[1])


_INTEGER_POWERS: dict[float, tuple[str, ...]] = {1: (), 2: ("sqr",), 3: ("sqr", "mul"), 4: ("sqr", "sqr")}
_FLOAT_POWERS: dict[float, tuple[str, ...]] = {0.5: ("sqrt",), -0.5: ("rsqrt",), -1: ("inv",), -2: ("inv", "sqr")}


@rule_for("switch")
def choose_known_branch(node: Apply, graph: Rewriter) -> Variable | None:
    """A switch on a constant, if the other branch is a constant too: any other might raise an error."""
    condition, if_true, if_false = node.inputs
    value = uniform_value(condition)
    if value is None:
        return None
    chosen, other = (if_true, if_false) if value else (if_false, if_true)
    return broadcast_with(broadcast_with(chosen, other), condition) if isinstance(other, Constant) else None


@rule_for(Elemwise)
def compute_before_broadcasting(node: Apply, graph: Rewriter) -> Variable | None:
    """A function of scalars that are broadcast to one shape is computed once, and then broadcast."""
    shape, scalars = None, []
    for x in node.inputs:
        if not all(x.broadcastable):
            if x.owner is None or not isinstance(x.owner.op, Broadcast) or shape not in (None, x.owner.inputs[1:]):
                return None
            x, *shape = x.owner.inputs
            if not all(x.broadcastable):
                return None
        scalars.append(x)
    if shape is None:
        return None
    result = TensorType(node.outputs[0].dtype, scalars[0].broadcastable)()
    Apply(node.op, scalars, [result])
    return Broadcast()(result, *shape)

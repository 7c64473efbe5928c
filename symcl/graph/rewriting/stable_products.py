"""Stable forms of products and quotients whose factors overflow or underflow while the whole does not."""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from symcl.graph.constants import constant
from symcl.graph.core import Apply, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.elementwise import cast, elementwise
from symcl.graph.ops.reductions import Reduce
from symcl.graph.ops.softmax import Softmax
from symcl.graph.ops.views import DimShuffle, pad_left
from symcl.graph.rewriting.matchers import (
    ViewChain,
    exponent_of,
    extract_sign,
    match_unit_offset,
    negated,
    strip_views,
    structurally_equal,
)
from symcl.graph.rewriting.patterns import Producer, broadcast_with, function_name, operand_of, uniform_value

_FACTOR_DEPTH = 3  # how many levels of a product are searched


class _Multiplicand(NamedTuple):
    """A factor of a product, with what computes it. Its `path` from the product tells equal factors apart."""

    path: tuple[int, ...]
    power: int  # 1 or -1
    chain: ViewChain


def _operands(node: Apply, producer: Producer) -> list[tuple[int, Variable]]:
    """The powers and the factors of which the node is a product; none if it is something else."""
    name, x = function_name(node), node.inputs[0] if node.inputs else None
    if x is None or name not in ("mul", "true_div", "neg", "sqr", "inv", "pow"):
        return []
    if name in ("mul", "true_div"):
        return [(1, x), (1 if name == "mul" else -1, node.inputs[1])]
    power: float | None = {"neg": 1, "sqr": 2, "inv": -1}.get(name)
    if power is None and all(node.inputs[1].broadcastable):
        power = uniform_value(node.inputs[1], producer)
    return [(1 if power > 0 else -1, x)] * abs(int(power)) if power and power in (1, 2, -1, -2) else []


def _factors(node: Apply, producer: Producer, path: tuple[int, ...] = (), power: int = 1) -> Iterator[_Multiplicand]:
    for position, (own, x) in enumerate(_operands(node, producer)):
        inner = producer(x)
        is_open = x.dtype == node.outputs[0].dtype and len(path) + 1 < _FACTOR_DEPTH
        if inner is not None and is_open and _operands(inner, producer):
            yield from _factors(inner, producer, (*path, position), power * own)
        elif (chain := strip_views(x, producer)).node is not None:
            yield _Multiplicand((*path, position), power * own, chain)


def _without(node: Apply, paths: list[tuple[int, ...]], producer: Producer, start: Variable | None) -> Variable | None:
    """`start` times the product less the factors at these paths. None stands for 1."""
    result, dtype = start, node.outputs[0].dtype
    for position, (power, x) in enumerate(_operands(node, producer)):
        rest: Variable | None = x
        if inside := [path[1:] for path in paths if path[0] == position]:
            inner = producer(x)
            rest = None if () in inside or inner is None else _without(inner, inside, producer, None)
        if rest is None:
            continue
        if result is None:
            result = cast(rest, dtype) if power > 0 else elementwise("inv", cast(rest, dtype))
        elif uniform_value(rest, producer) == 1:
            result = broadcast_with(result, rest)
        else:
            result = elementwise("mul" if power > 0 else "true_div", result, rest)
    if function_name(node) != "neg":
        return result
    return pad_left(constant(-1, dtype), node.outputs[0].ndim) if result is None else elementwise("neg", result)


def _argument(factor: _Multiplicand, name: str) -> Variable | None:
    """`x`, if the factor is the named function of `x`, or a view of that."""
    inner = factor.chain.operand(name)
    return None if inner is None else factor.chain.reapply(inner)


def _one_plus_exp(factor: _Multiplicand, producer: Producer) -> tuple[Variable, Variable] | None:
    """`x` and the array of ones, if the factor is 1 / (1 + exp(x)) before its views."""
    offset = match_unit_offset(factor.chain.node, producer) if factor.power < 0 else None
    if offset is None or offset.one_sign < 0 or offset.sign < 0 or (x := exponent_of(offset.x, producer)) is None:
        return None
    return x, offset.one


def _is_multiple(a: Variable, sign: int, b: Variable, producer: Producer) -> bool:
    """Whether `a` is `sign * b`."""
    (first, a), (second, b) = extract_sign(1, a, producer), extract_sign(sign, b, producer)
    return first == second and structurally_equal(a, b, producer)


def _is_square(sign: int, square: Variable, x: Variable, producer: Producer) -> bool:
    """Whether `sign * square` is `x ** 2`."""
    sign, square = extract_sign(sign, square, producer)
    node = producer(square)
    operands = _operands(node, producer) if node is not None and is_float(square.dtype) else []
    if [power for power, _ in operands] != [1, 1]:
        return False
    (first, a), (second, b), (_, x) = (extract_sign(1, y, producer) for y in (operands[0][1], operands[1][1], x))
    return sign * first * second > 0 and structurally_equal(a, x, producer) and structurally_equal(b, x, producer)


def _combined(exponential: _Multiplicand, other: _Multiplicand, producer: Producer) -> Variable | None:
    """The product of two factors as one function, if the first is an exponential that the second offsets."""
    exponent, sign = _argument(exponential, "exp"), exponential.power
    assert exponent is not None
    if other.power > 0 and (x := _argument(other, "sigmoid")) is not None:
        return elementwise("sigmoid", negated(x, producer)) if _is_multiple(exponent, -sign, x, producer) else None
    if other.power < 0 and (x := _argument(other, "erfc")) is not None:
        return elementwise("inv_erfcx", x) if _is_square(-sign, exponent, x, producer) else None
    found = None if other.chain.views else _one_plus_exp(other, producer)
    if found is None or not _is_multiple(exponent, sign, found[0], producer):
        return None
    return broadcast_with(elementwise("sigmoid", found[0]), found[1])


def stable_product(node: Apply, producer: Producer) -> Variable | None:
    """A stable form of a node that multiplies or divides.

    1 / (1 + exp(x)) is a sigmoid, as are exp(x) times that, and exp(-x) * sigmoid(x). exp(-x ** 2) / erfc(x) is
    1 / erfcx(x).
    """
    if not is_float(node.outputs[0].dtype):
        return None
    factors, forms, paths = list(_factors(node, producer)), [], []
    for exponential in [factor for factor in factors if function_name(factor.chain.node) == "exp"]:
        for other in factors:
            if other.path not in paths and (form := _combined(exponential, other, producer)) is not None:
                forms.append(form)
                paths += [exponential.path, other.path]
                break
    for factor in factors:
        if factor.path not in paths and (found := _one_plus_exp(factor, producer)):
            forms.append(
                factor.chain.reapply(broadcast_with(elementwise("sigmoid", negated(found[0], producer)), found[1]))
            )
            paths.append(factor.path)
    return _without(node, paths, producer, cast(reduce(operator.mul, forms), node.outputs[0].dtype)) if forms else None


def _match_softmax(node: Apply, producer: Producer) -> Variable | None:
    """exp(x) / exp(x).sum(axis, keepdims=True)."""
    numerator, denominator = node.inputs
    if operand_of("exp", numerator, producer) is None:
        return None
    total, views = strip_views(denominator, producer)
    if total is None or not isinstance(total.op, Reduce) or total.op.kind != "sum" or len(total.op.axes) != 1:
        return None
    if not all(isinstance(view.op, DimShuffle) for view in views) or not structurally_equal(
        numerator, total.inputs[0], producer
    ):
        return None
    (axis,) = total.op.axes
    order: list[int | str] = [a for a in range(numerator.ndim) if a != axis]
    for view in reversed(views):
        assert isinstance(view.op, DimShuffle)
        order = [a if isinstance(a, str) else order[a] for a in view.op.new_order]
    if order != ["x" if a == axis else a for a in range(numerator.ndim)]:
        return None
    return Softmax(axis)(exponent_of(numerator, producer))


def stable_quotient(node: Apply, producer: Producer) -> Variable | None:
    """A stable form of a node that divides."""
    numerator, denominator = node.inputs
    if uniform_value(numerator, producer) == 1 and (x := operand_of("exp", denominator, producer)) is not None:
        return broadcast_with(elementwise("exp", negated(cast(x, node.outputs[0].dtype), producer)), numerator)
    result = _match_softmax(node, producer)
    return stable_product(node, producer) if result is None else result

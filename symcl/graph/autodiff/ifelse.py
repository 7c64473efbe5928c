"""Predicated gradients, which keep the backward pass of `ifelse` lazy.

The gradient that enters a branch is predicated: `ifelse(condition, gradient, zeros)`. Gradient rules are linear, so
the predicate can move outside each of them, and the branch's whole backward pass ends up under it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from symcl.graph.autodiff.zeros import zero_gradient
from symcl.graph.core import Apply, Variable
from symcl.graph.ops.control import MAX_NESTING, IfElse
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.rewriting.engine import conform
from symcl.graph.rewriting.patterns import is_zero
from symcl.graph.types import TensorType

Gradients = Sequence[Variable | None]


class BranchPredicate(NamedTuple):
    """The condition under which a branch runs: that the truth of `condition` is `side`."""

    condition: Variable
    side: bool

    def select(self, value: Variable, zeros: Variable) -> Variable:
        """`value`, computed only if the predicate holds, or else `zeros`."""
        return IfElse()(self.condition, *((value, zeros) if self.side else (zeros, value)))

    @property
    def holds(self) -> Variable:
        """The predicate as a bool scalar."""
        return elementwise("neq" if self.side else "eq", self.condition, 0)


class Predicated(NamedTuple):
    """A gradient that is `value` if the predicate holds, and `zeros` otherwise."""

    predicate: BranchPredicate
    value: Variable
    zeros: Variable


def match_predicated(x: Variable) -> Predicated | None:
    """The parts of `x`, if it is an `IfElse` with zeros on one side."""
    if x.owner and isinstance(x.owner.op, IfElse):
        condition, if_true, if_false = x.owner.inputs
        if is_zero(if_false):
            return Predicated(BranchPredicate(condition, True), if_true, if_false)
        if is_zero(if_true):
            return Predicated(BranchPredicate(condition, False), if_false, if_true)
    return None


def _disjunction(predicates: Sequence[BranchPredicate]) -> BranchPredicate:
    condition = predicates[0].holds
    for predicate in predicates[1:]:
        condition = elementwise("or", condition, predicate.holds)
    return BranchPredicate(condition, True)


def add(left: Variable, right: Variable, depth: int = 0) -> Variable:
    """The sum of two terms of a gradient, which is predicated if both are."""
    a, b = match_predicated(left), match_predicated(right)
    if a is None or b is None or left.type != right.type or depth > MAX_NESTING:
        return elementwise("add", left, right)
    if a.predicate == b.predicate:
        return a.predicate.select(add(a.value, b.value, depth + 1), a.zeros)
    if a.predicate.condition is not b.predicate.condition:
        return _disjunction([a.predicate, b.predicate]).select(elementwise("add", left, right), a.zeros)
    inner_a, inner_b = match_predicated(a.value), match_predicated(b.value)
    total = a.predicate.select(a.value, b.value)
    if inner_a is None or inner_b is None:
        return total
    # Neither side needs the variable for certain.
    is_needed = a.predicate.select(inner_a.predicate.holds, inner_b.predicate.holds)
    return BranchPredicate(is_needed, True).select(total, a.zeros)


def apply_rule_lazily(
    node: Apply, grad_outputs: Gradients, rule: Callable[[Gradients], Gradients]
) -> list[Variable | None]:
    """The inputs' gradients by `rule`, with the predicates that the outputs' gradients share moved outside it."""
    predicates: list[BranchPredicate] = []
    while len(predicates) <= MAX_NESTING:
        parts = {x: part for x in grad_outputs if x is not None and (part := match_predicated(x))}
        if not parts or any(x is not None and x not in parts for x in grad_outputs):
            break
        found = list(dict.fromkeys(part.predicate for part in parts.values()))
        if len(found) > 1:
            predicates.append(_disjunction(found))
            break
        predicates.append(found[0])
        grad_outputs = [None if x is None else parts[x].value for x in grad_outputs]
    results = list(rule(grad_outputs))
    for position, (result, x) in enumerate(zip(results, node.inputs, strict=False)):
        if predicates and result is not None and isinstance(result.type, TensorType):
            zeros = zero_gradient(x)
            result = conform(result, zeros.type)
            for predicate in reversed(predicates):
                result = predicate.select(result, zeros)
            results[position] = result
    return results

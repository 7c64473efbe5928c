"""Masked gradients, which stay exactly zero where a `switch` or an index discards an element.

Where `switch` does not choose a branch, the branch's gradient is 0, but its own derivative may be infinite or NaN,
and the product would be NaN. So the condition travels back with the gradient and is applied after such factors.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from symcl.graph.autodiff import ifelse
from symcl.graph.constants import constant
from symcl.graph.core import Apply, Primitive, Variable
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.elementwise import Elemwise, cast, elementwise
from symcl.graph.ops.indexing import Gather, Scatter
from symcl.graph.ops.modifiers import is_null
from symcl.graph.ops.reductions import Reduce, sum_to_pattern
from symcl.graph.ops.slicing import SetSlice, Slice
from symcl.graph.ops.views import (
    Broadcast,
    Concatenate,
    DimShuffle,
    MakeVector,
    Rebroadcast,
    Reshape,
    ShapeCheck,
    broadcast,
    extents,
    filled_like,
)
from symcl.graph.rewriting.engine import conform
from symcl.graph.rewriting.patterns import function_name, uniform_value

_DATA_MOVEMENT = (
    Assert,
    Broadcast,
    ShapeCheck,
    Concatenate,
    DimShuffle,
    Gather,
    MakeVector,
    Rebroadcast,
    Reshape,
    Scatter,
    SetSlice,
    Slice,
)
_ZERO_PRESERVING = frozenset({"add", "sub", "neg", "identity", "switch", "maximum", "minimum"})
_WITH_POLES = frozenset(
    {"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "inv", "pow", "true_div"}
    | {"arcsin", "arccos", "arccosh", "arctanh", "erfinv", "erfcinv", "xlogx", "xlogy0"}
)


class GradientMask:
    """The elements where a gradient may be nonzero. A branch's mask records how it was derived from its `parent`."""

    def __init__(
        self, where: Variable, parent: GradientMask | None = None, branch: tuple[Variable, bool] | None = None
    ) -> None:
        self.where, self.parent, self.branch = where, parent, branch


def _within_branch(parent: GradientMask | None, condition: Variable, taken: bool) -> GradientMask:
    where = cast(condition, "bool") if taken else elementwise("invert", cast(condition, "bool"))
    return GradientMask(
        where if parent is None else elementwise("and", parent.where, where), parent, (condition, taken)
    )


def _union(a: GradientMask | None, b: GradientMask | None) -> GradientMask | None:
    if a is None or b is None:
        return None
    if a is b or b.parent is a:
        return a
    if a.parent is b:
        return b
    if a.branch and b.branch and a.parent is b.parent and a.branch[0] is b.branch[0]:
        return a if a.branch[1] == b.branch[1] else a.parent
    return GradientMask(elementwise("or", a.where, b.where))


class MaskedGradient(NamedTuple):
    """A gradient term: `value` inside the mask, and zero outside. Unless `is_applied`, `value` is arbitrary there."""

    value: Variable
    mask: GradientMask | None = None
    is_applied: bool = True

    def gradient(self) -> Variable:
        """The gradient itself."""
        if self.is_applied or self.mask is None:
            return self.value
        layers = _predicates(self.value)  # a condition from a lazy branch is evaluated only inside that branch
        value = layers[-1].value if layers else self.value
        if self.mask.parent is None and self.mask.branch and not self.mask.branch[1]:
            value = elementwise("switch", self.mask.branch[0], 0, value)
        else:
            value = elementwise("switch", self.mask.where, value, 0)
        for layer in reversed(layers):
            value = layer.predicate.select(value, layer.zeros)
        return value


def _predicates(value: Variable) -> list[ifelse.Predicated]:
    """The layers of `ifelse` around a gradient, outermost first."""
    layers = []
    while layer := ifelse.match_predicated(value):
        layers.append(layer)
        value = layer.value
    return layers


def add_terms(terms: Sequence[MaskedGradient]) -> MaskedGradient:
    """The sum of a variable's gradient terms."""
    if len(terms) == 1:
        return terms[0]
    mask = terms[0].mask
    if all(term.mask is mask for term in terms):
        total = reduce(ifelse.add, (term.value for term in terms))
        return MaskedGradient(total, mask, all(term.is_applied for term in terms))
    total = reduce(ifelse.add, (term.gradient() for term in terms))
    masks = [term.mask for term in terms]
    if None in masks:
        return MaskedGradient(total)
    if len({tuple(layer.predicate for layer in _predicates(term.value)) for term in terms}) > 1:
        masks = [_predicated_mask(term) for term in terms]
    return MaskedGradient(total, reduce(_union, masks))


def _predicated_mask(term: MaskedGradient) -> GradientMask | None:
    """The term's mask in a form that can be evaluated whichever branches of `ifelse` are taken."""
    if term.mask is None or not (layers := _predicates(term.value)):
        return term.mask
    where = broadcast(term.mask.where, extents(layers[-1].zeros))
    for layer in reversed(layers):
        where = layer.predicate.select(where, filled_like(layer.zeros, 0, "bool"))
    return GradientMask(where)


def propagates_masks(node: Apply) -> bool:
    """Whether a mask on the node's output says something about its inputs' gradients."""
    op = node.op
    return isinstance(op, (Elemwise, *_DATA_MOVEMENT)) or (isinstance(op, Reduce) and op.kind == "sum")


def may_make_zero_nan(node: Apply) -> bool:
    """Whether an elementwise node multiplies the gradient by something that need not be finite."""
    name = function_name(node)
    return bool(name) and name not in _ZERO_PRESERVING and not name.startswith("cast_")


def has_poles(node: Apply) -> bool:
    """Whether an elementwise node's derivative is infinite or undefined at ordinary numbers."""
    name = function_name(node)
    if name in ("pow", "true_div") and (value := uniform_value(node.inputs[1])) is not None:
        return value == 0 if name == "true_div" else value < 0 or value % 1 != 0
    return name in _WITH_POLES


def elementwise_terms(
    node: Apply, term: MaskedGradient, needs_input_grad: Sequence[bool]
) -> list[MaskedGradient | Variable | None]:
    """The gradient terms of an elementwise node's inputs, or the marker for one that is undefined."""
    assert isinstance(node.op, Elemwise)
    unsummed: list[MaskedGradient | None]
    if function_name(node) == "switch":
        branches = [_within_branch(term.mask, node.inputs[0], taken) for taken in (True, False)]
        unsummed = [None, *(MaskedGradient(term.value, mask, is_applied=False) for mask in branches)]
    else:
        is_applied = term.mask is None or (term.is_applied and not may_make_zero_nan(node))
        values = node.op.full_gradients(node, term.value)
        unsummed = [None if value is None else MaskedGradient(value, term.mask, is_applied) for value in values]
    return [
        None
        if each is None or not needed
        else each.value
        if is_null(each.value)
        else _unbroadcast(each, x.broadcastable)
        for each, x, needed in zip(unsummed, node.inputs, needs_input_grad, strict=True)
    ]


def _unbroadcast(term: MaskedGradient, pattern: tuple[bool, ...]) -> MaskedGradient:
    """The term summed over the axes along which its variable was broadcast."""
    if term.value.broadcastable == pattern:
        return term
    total, mask = sum_to_pattern(term.gradient(), pattern), term.mask
    if mask is not None and any(flag and not own for flag, own in zip(pattern, mask.where.broadcastable)):
        mask = GradientMask(elementwise("neq", sum_to_pattern(cast(mask.where, "float32"), pattern), 0))
    return MaskedGradient(total, mask)


def discards_elements(node: Apply, position: int) -> bool:
    """Whether some elements of this input may not reach the output."""
    op = node.op
    return position == 0 and (isinstance(op, Gather | Slice) or (isinstance(op, Scatter | SetSlice) and not op.add))


def input_masks(node: Apply, mask: GradientMask | None) -> list[GradientMask | None]:
    """The inputs' masks for a node that only moves or adds elements: its own gradient rule tells what each reaches."""
    op, output = node.op, node.outputs[0]
    assert isinstance(op, Primitive)
    if mask is not None and isinstance(op, DimShuffle):
        return [GradientMask(op.gradients(node, mask.where)[0])]
    if mask is None:
        chosen = filled_like(output, 1)
    else:
        ones = elementwise("switch", mask.where, constant(1, output.dtype), 0)
        chosen = broadcast(ones, extents(output))
    counts = op.gradients(node, conform(chosen, output.type))
    return [
        None if count is None else GradientMask(elementwise("neq", conform(count, x.type), 0))
        for count, x in zip(counts, node.inputs)
    ]

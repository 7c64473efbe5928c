"""Numerical stabilisation: rewrites of expressions that overflow or cancel as written, in value or in gradient.

They see through views, gathers and float casts. Both `grad` and the optimiser apply them, so each takes a
`producer`, which says how far back it may look.
"""

from collections.abc import Callable, Collection, Sequence

from symcl.graph.core import Apply, Variable
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.modifiers import GradientModifier
from symcl.graph.rewriting.engine import Rewriter, conform, rule_for
from symcl.graph.rewriting.matchers import match_unit_offset, negated, strip_views
from symcl.graph.rewriting.patterns import Producer, broadcast_with, function_name
from symcl.graph.rewriting.stable_logarithms import stable_log, stable_log1p
from symcl.graph.rewriting.stable_products import stable_product, stable_quotient
from symcl.graph.source_info import made_by
from symcl.graph.traversal import toposort

# function(x) - 1 and 1 - function(x), for a function that comes near 1
_COMPLEMENTS: dict[tuple[str, int], Callable[[Variable], Variable]] = {
    ("exp", 1): lambda x: elementwise("expm1", x),
    ("exp", -1): lambda x: elementwise("sub", 0, elementwise("expm1", x)),
    ("erf", 1): lambda x: elementwise("sub", 0, elementwise("erfc", x)),
    ("erf", -1): lambda x: elementwise("erfc", x),
    ("erfc", 1): lambda x: elementwise("erf", elementwise("sub", 0, x)),
    ("erfc", -1): lambda x: elementwise("erf", x),
}
_INVERSES = {"arctanh": "tanh", "arcsinh": "sinh", "arccosh": "cosh"}


def _complement(node: Apply, producer: Producer) -> Variable | None:
    """A sum or difference of 1 and a function that may cancel it."""
    offset = match_unit_offset(node, producer)
    if offset is None:
        return None
    chain, sign = strip_views(offset.x, producer), offset.sign
    name = function_name(chain.node)
    if (name, sign) not in _COMPLEMENTS or (x := chain.operand(name)) is None:
        return None
    if sign == offset.one_sign:
        if name != "erf":
            return None
        sign, x = -sign, negated(x, producer)  # erf is odd
    return broadcast_with(chain.reapply(_COMPLEMENTS[name, sign](x)), offset.one)


def _inverse(node: Apply, producer: Producer) -> Variable | None:
    """A hyperbolic function, which may saturate or overflow, under its inverse."""
    chain = strip_views(node.inputs[0], producer)
    x = chain.operand(_INVERSES[function_name(node)])
    return (
        None if x is None else elementwise("abs" if function_name(node) == "arccosh" else "identity", chain.reapply(x))
    )


_STABLE_FORMS: dict[str, Callable[[Apply, Producer], Variable | None]] = {
    "log": stable_log,
    "log2": stable_log,
    "log10": stable_log,
    "log1p": stable_log1p,
    "add": _complement,
    "sub": _complement,
    "true_div": stable_quotient,
    **dict.fromkeys(["mul", "inv", "pow"], stable_product),
    **dict.fromkeys(_INVERSES, _inverse),
}


def _behind_modifiers(variable: Variable) -> Apply | None:
    while variable.owner is not None and isinstance(variable.owner.op, GradientModifier):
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

"""Provenance: the variables that an expression was written in terms of, even where its graph does not read them.

`ones_like(s)` of a scalar is a constant, and the gradient of `dot(x, y)` for `x` does not read `x`. Theano's graphs
hold those variables, so programs list them among a function's inputs, where they must not count as unused.
"""

from collections.abc import Iterable, Mapping

from symcl.graph.core import Constant, Variable
from symcl.graph.traversal import postorder


def derived_from(result: Variable, *sources: Variable) -> Variable:
    """`result`, with a record of what it was derived from. A graph input is derived from nothing, so it gets none."""
    if result.owner or isinstance(result, Constant):
        vars(result)["_sources"] = (*vars(result).get("_sources", ()), *sources)
    return result


def referenced_variables(
    outputs: Iterable[Variable], replacements: Mapping[Variable, Variable] | None = None
) -> set[Variable]:
    """The outputs, and every variable that they read or were derived from, once the replacements are made."""

    def predecessors(x: Variable) -> list[Variable]:
        if replacements and x in replacements:
            return [replacements[x]]
        return [*(x.owner.inputs if x.owner else ()), *vars(x).get("_sources", ())]

    return set(postorder(outputs, predecessors))

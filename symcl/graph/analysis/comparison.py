"""Structural equality of graphs."""

from collections.abc import Mapping, Sequence

from symcl.graph.analysis.value_numbering import ValueNumbering
from symcl.graph.core import Variable
from symcl.graph.ops.control import Subgraph
from symcl.graph.traversal import replace


def equal_computations(
    xs: Sequence[Variable],
    ys: Sequence[Variable],
    in_xs: Sequence[Variable] | None = None,
    in_ys: Sequence[Variable] | None = None,
) -> bool:
    """Whether each of `xs` applies the same operations to the same inputs as its partner in `ys`.

    Each of `in_xs` counts as the same input as its partner in `in_ys`. No algebra is applied: `a + b` is not `b + a`.
    """
    in_xs, in_ys = list(in_xs or ()), list(in_ys or ())
    if len(xs) != len(ys) or len(in_xs) != len(in_ys):
        lengths = f"{len(xs)} and {len(ys)} outputs, with {len(in_xs)} and {len(in_ys)} inputs"
        raise ValueError(f"equal_computations compares lists of equal length, but got {lengths}.")
    for x in (*xs, *ys, *in_xs, *in_ys):
        if not isinstance(x, Variable):
            raise TypeError(f"equal_computations compares symbolic variables, but got {x!r:.80}.")
    numbering = ValueNumbering(trusts_equality=True)
    left, right = Subgraph(tuple(in_xs), tuple(xs)), Subgraph(tuple(in_ys), tuple(ys))
    return numbering.of_graph(left) == numbering.of_graph(right)


def is_same_graph(
    var1: Variable, var2: Variable, givens: Mapping[Variable, Variable] | None = None, debug: bool = False
) -> bool:
    """Whether two variables are computed in the same way, once `givens` has been applied to both."""
    first, second = replace([var1, var2], dict(givens)) if givens else (var1, var2)
    return equal_computations([first], [second])

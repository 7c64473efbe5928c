"""Value dependencies: the variables that are needed for their values, and not only for their shapes."""

from collections.abc import Collection, Iterable

from symcl.graph.core import Apply, Variable
from symcl.graph.ops.slicing import SumToShape
from symcl.graph.ops.views import Extent
from symcl.graph.traversal import postorder


def value_inputs(node: Apply) -> list[Variable]:
    """The inputs whose values the node reads."""
    if isinstance(node.op, Extent):
        return []
    return node.inputs[:1] if isinstance(node.op, SumToShape) else node.inputs


def value_ancestors(outputs: Iterable[Variable], stop: Collection[Variable] = ()) -> list[Variable]:
    """The outputs and the variables whose values flow into them, each after its own inputs."""
    blocked = set(stop)
    return postorder(outputs, lambda x: value_inputs(x.owner) if x.owner and x not in blocked else ())

"""The removal of collectives from a process that has no peers."""

from symcl.graph.core import Apply, Variable
from symcl.graph.ops.collectives import Collective
from symcl.graph.rewriting.engine import Rewriter, rule_for


@rule_for(Collective)
def drop_without_peers(node: Apply, graph: Rewriter) -> list[Variable] | None:
    """With one process, a collective gives back its inputs."""
    assert isinstance(node.op, Collective)
    return node.op.without_peers(node)

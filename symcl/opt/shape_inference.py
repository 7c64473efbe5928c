"""Shape inference: a stage's shape rules alone, without lowering."""

from symcl.graph.core import Constant, Primitive
from symcl.graph.shapes.integers import Expression
from symcl.graph.source_info import CALL_ERRORS
from symcl.opt.host_values import HostValues
from symcl.opt.partition import Stage
from symcl.opt.request import Request


def required_equalities(stage: Stage, request: Request) -> list[Expression]:
    """The polynomials in the request's symbols that are zero at every call which its plan would accept."""
    shapes = dict(zip(stage.inputs, request.shapes, strict=True))
    host = HostValues(shapes.__getitem__, request.host_values)
    host.shape_env.values.update(request.symbols)
    for variable, integer in request.integers.items():
        host.set_integer(variable, integer)
    try:
        for node in stage.nodes:
            assert isinstance(node.op, Primitive)
            for x in node.inputs:
                if isinstance(x, Constant):
                    shapes[x] = x.data.shape
                    host.add_constant(x)
            shape = node.op.output_shapes(node, host.shape_env)[0]
            for output in node.outputs:
                shapes.setdefault(output, shape)
            host.visit(node)
    except CALL_ERRORS:
        return []  # lowering raises the error with its context
    return [left for left, comparison in host.shape_env.guards if comparison == "=="]

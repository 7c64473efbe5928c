"""The basic pattern matchers of the rewrites: scalar functions by name, and uniform constants."""

from collections.abc import Callable
from typing import TypeAlias

from symcl.graph.core import Apply, Constant, Variable
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.views import Broadcast, DimShuffle, Rebroadcast, broadcast, extents

Producer: TypeAlias = Callable[[Variable], Apply | None]  # the node behind a variable, if a rule may look there

MAX_MATCH_DEPTH = 16  # how many nodes back a rule looks, which keeps a pass linear


def owner(variable: Variable) -> Apply | None:
    """The producer for rules that may look everywhere."""
    return variable.owner


def function_name(node: Apply | None) -> str:
    """The name of an elementwise node's scalar function, or "" for anything else."""
    return node.op.scalar_op.name if node is not None and isinstance(node.op, Elemwise) else ""


def operand_of(name: str, variable: Variable, producer: Producer = owner) -> Variable | None:
    """`x`, if the variable is the named function of `x`."""
    node = producer(variable)
    return node.inputs[0] if node is not None and function_name(node) == name else None


def uniform_value(variable: Variable, producer: Producer = owner) -> float | None:
    """The Python number in every element, if the variable is a constant, perhaps repeated or cast; else None."""
    is_cast = False
    for _ in range(MAX_MATCH_DEPTH):
        if isinstance(variable, Constant):
            data = variable.data.ravel()
            if not data.size or (data.size > 1 and not (data[0] == data[-1] and (data == data[0]).all())):
                return None
            value = data[0].item()
            # Every dtype holds 0 and 1. For other numbers, folding settles what a cast does.
            return value if not is_cast or value in (0, 1) else None
        node = producer(variable)
        if node is None:
            return None
        if function_name(node).startswith("cast_"):
            is_cast = True
        elif not isinstance(node.op, Broadcast | DimShuffle):
            return None
        variable = node.inputs[0]
    return None


def is_zero(x: Variable) -> bool:
    """Whether `x` is a constant zero, perhaps broadcast."""
    while x.owner and isinstance(x.owner.op, Broadcast | DimShuffle | Rebroadcast):
        x = x.owner.inputs[0]
    return isinstance(x, Constant) and not x.data.any()


def broadcast_with(x: Variable, other: Variable) -> Variable:
    """`x` as it would come out of an elementwise operation with `other`: broadcast, and checked against its shape."""
    if all(other.broadcastable):
        return x
    pairs = zip(extents(x), extents(other), other.broadcastable, strict=True)
    return broadcast(x, [own if flag else theirs for own, theirs, flag in pairs])

"""Static evaluation while a graph is built: the values of constant expressions, and the elements of shapes."""

from symcl.graph import constants
from symcl.graph.constants import as_size
from symcl.graph.core import Array, Constant, Op, Variable
from symcl.graph.dtypes import INTEGER_DTYPES
from symcl.graph.interpreter.evaluation import evaluate
from symcl.graph.ops.elementwise import Elemwise, cast
from symcl.graph.ops.indexing import Gather, Scatter
from symcl.graph.ops.slicing import SetSlice, Slice
from symcl.graph.ops.views import (
    Broadcast,
    Concatenate,
    DimShuffle,
    MakeVector,
    Rebroadcast,
    Reshape,
    ShapeCheck,
)
from symcl.graph.traversal import postorder


def made_by_op(x: Variable, kinds: type[Op] | tuple[type[Op], ...]) -> bool:
    """Whether an operation of one of these classes made the variable."""
    return x.owner is not None and isinstance(x.owner.op, kinds)


def known_value(x: Variable) -> Array | None:
    """The value of a constant, or of cheap arithmetic on constants; otherwise None."""
    if isinstance(x, Constant):
        return x.data
    pending, seen = [x], {x}
    while pending:
        variable = pending.pop()
        if isinstance(variable, Constant):
            continue
        if not variable.owner or not made_by_op(
            variable, (Elemwise, DimShuffle, Rebroadcast, MakeVector, Gather, Slice)
        ):
            return None
        pending.extend(set(variable.owner.inputs) - seen)
        seen.update(variable.owner.inputs)
    try:
        return evaluate([x], {})[0]
    except (ValueError, IndexError):
        return None  # the error belongs to the call that reaches it


def _vector_inputs(x: Variable) -> list[Variable]:
    kinds = (Elemwise, Concatenate, Slice, Rebroadcast, ShapeCheck, SetSlice, Scatter)
    return [v for v in x.owner.inputs if v.ndim == 1] if x.owner and made_by_op(x, kinds) else []


def _elements(x: Variable, found: dict[Variable, list[Variable] | None]) -> list[Variable] | None:
    """The scalars in a vector, given those of the vectors that it was made from."""
    if isinstance(x, Constant):
        return [constants.constant(item) for item in x.data]
    length = 1 if x.broadcastable[0] else None
    if x.owner:
        op, inputs = x.owner.op, x.owner.inputs
        parts = [part for v in _vector_inputs(x) if (part := found[v]) is not None]
        complete = len(parts) == len(_vector_inputs(x))
        if isinstance(op, MakeVector):
            return list(inputs)
        if isinstance(op, DimShuffle) and inputs[0].ndim == 0:
            return list(inputs)
        if isinstance(op, Concatenate) and complete:
            return [item for part in parts for item in part]
        if isinstance(op, Slice) and complete:
            values = [known_value(bound) for bound in inputs[1:]]
            if all(value is not None for value in values):
                bounds = iter(values)
                return parts[0][slice(*(next(bounds) if given else None for given in op.given[0]))]
        elif isinstance(op, Elemwise):
            lengths = {len(part) for v in inputs if not v.broadcastable[0] and (part := found[v]) is not None}
            length = min(lengths, default=length)
            if complete and len(lengths) <= 1 and length is not None:
                columns = [part * length if v.broadcastable[0] else part for v, part in zip(inputs, parts)]
                return [cast(op(*operands), x.dtype) for operands in zip(*columns)]
        elif isinstance(op, Rebroadcast | ShapeCheck | SetSlice | Scatter) and (first := found[inputs[0]]) is not None:
            length = len(first)
        elif isinstance(op, Broadcast | Reshape) and isinstance(inputs[1], Constant) and inputs[1].data >= 0:
            length = int(inputs[1].data)
    return None if length is None else [Gather((0,))(x, as_size(i)) for i in range(length)]


def vector_elements(x: Variable) -> list[Variable] | None:
    """The scalars in a vector whose length is known while the graph is built; otherwise None."""
    found: dict[Variable, list[Variable] | None] = {}
    for vector in postorder([x], _vector_inputs):
        found[vector] = _elements(vector, found)
    return found[x]


def integer_entries(x: Variable) -> list[Variable] | None:
    """The scalars from which an integer vector such as a shape was put together; otherwise None."""
    return list(x.owner.inputs) if x.owner and made_by_op(x, MakeVector) and x.dtype in INTEGER_DTYPES else None

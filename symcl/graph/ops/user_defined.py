"""The default `make_node` of user-defined operations that declare `itypes` and `otypes`."""

from collections.abc import Sequence

from numpy.typing import ArrayLike

from symcl.graph.constants import as_variable, constant
from symcl.graph.core import Apply, Op, Variable
from symcl.graph.dtypes import upcast
from symcl.graph.ops.views import rebroadcast
from symcl.graph.types import TensorType


def typed_node(
    op: Op, inputs: Sequence[Variable | ArrayLike], itypes: Sequence[TensorType], otypes: Sequence[TensorType]
) -> Apply:
    """The node that applies `op` to inputs of the declared types. A number or array may be widened to fit."""
    if len(inputs) != len(itypes):
        raise ValueError(f"{op} takes {len(itypes)} inputs, but got {len(inputs)}.")
    fitted = []
    for position, (value, wanted) in enumerate(zip(inputs, itypes, strict=True)):
        x = as_variable(value)
        if not isinstance(value, Variable) and upcast(x.dtype, wanted.dtype) == wanted.dtype:
            x = constant(value, wanted.dtype)
        if (x.dtype, x.ndim) != (wanted.dtype, wanted.ndim):
            raise TypeError(f"Input {position} of {op} must be a {wanted}, but is a {x.type}.")
        fitted.append(rebroadcast(x, wanted.broadcastable))
    return Apply(op, fitted, [output_type() for output_type in otypes])

"""The type of a variable's gradient, and zeros of that type."""

from symcl.configuration import config
from symcl.graph.core import Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.views import filled_like
from symcl.graph.types import TensorType


def gradient_type(variable: Variable) -> TensorType:
    """The variable's own type, or floatX in place of a dtype that is not floating point."""
    return variable.type if is_float(variable.dtype) else variable.type.clone(dtype=config.floatX)


def zero_gradient(variable: Variable) -> Variable:
    """Zeros in the shape of the variable."""
    return filled_like(variable, 0, gradient_type(variable).dtype)

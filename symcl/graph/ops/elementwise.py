"""The elementwise operation, which applies a scalar function to broadcast operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from numpy.typing import ArrayLike

from symcl.errors import ShapeError
from symcl.graph.constants import as_variable
from symcl.graph.core import Apply, Array, Primitive, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.ops.views import pad_left
from symcl.graph.scalar.function import Ops, ScalarFunction, Undefined
from symcl.graph.scalar.table import FUNCTIONS
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Integer, Shape
from symcl.graph.types import TensorType
from symcl.graph.typing import TensorLike


def broadcast_shape(variables: Sequence[Variable], shape_env: ShapeEnv, what: str) -> Shape:
    """The common shape of variables of equal rank, of which only the marked axes broadcast."""
    shape: list[Integer] = []
    for axis in range(variables[0].ndim):
        lengths = [shape_env.shape(x)[axis] for x in variables if not x.broadcastable[axis]] or [1]
        if not all(shape_env.equal(lengths[0], length) for length in lengths[1:]):
            shapes = " and ".join(str(shape_env.shown(x)) for x in variables)
            remedy = f" An axis of extent 1 broadcasts only if it is marked so: use addbroadcast(x, {axis})."
            hint = remedy if 1 in map(shape_env.value, lengths) else ""
            raise ShapeError(f"The operands of {what} have shapes {shapes}, which differ on axis {axis}.{hint}")
        shape.append(next((length for length in lengths if isinstance(length, int)), lengths[0]))
    return tuple(shape)


@lru_cache(1024)  # most nodes of a graph share a few types
def _result_type(dtype: str, *patterns: tuple[bool, ...]) -> TensorType:
    return TensorType(dtype, map(all, zip(*patterns, strict=True)))


@dataclass(frozen=True)
class Elemwise(Primitive):
    """A scalar function applied to each element of inputs of equal rank.

    In place of `gradients` it has `full_gradients`, since reverse mode masks them before it sums over broadcast axes.
    """

    scalar_op: ScalarFunction

    def operand_dtypes(self, node: Apply) -> tuple[str, ...]:
        """What each input is cast to first."""
        operands, result = self.scalar_op.signature(*(x.dtype for x in node.inputs))
        # A quotient of integers took the floatX of the moment when it was made.
        return operands if result == node.outputs[0].dtype else (node.outputs[0].dtype,) * len(operands)

    def output_types(self, *inputs: Variable) -> list[TensorType]:
        if len(inputs) != self.scalar_op.arity:
            raise TypeError(f"{self.scalar_op} takes {self.scalar_op.arity} arguments, but got {len(inputs)}.")
        dtype = self.scalar_op.signature(*(x.dtype for x in inputs))[1]
        return [_result_type(dtype, *(x.broadcastable for x in inputs))]

    def output_shapes(self, node: Apply, shape_env: ShapeEnv) -> list[Shape]:
        return [broadcast_shape(node.inputs, shape_env, self.scalar_op.name)]

    def compute(self, node: Apply, values: list[Array], shapes: list[tuple[int, ...]]) -> list[ArrayLike]:
        operands = zip(values, self.operand_dtypes(node), strict=True)
        return [self.scalar_op.numpy(*(value.astype(dtype, copy=False) for value, dtype in operands))]

    def full_gradients(self, node: Apply, grad_output: Variable) -> Sequence[Variable | None]:
        """The inputs' gradients before they are summed over the axes that broadcast."""
        if self.scalar_op.derivative is None:
            return [None] * len(node.inputs)
        # Integer operands would wrap or truncate in the derivative's arithmetic.
        pairs = zip(node.inputs, self.operand_dtypes(node), strict=True)
        operands = [cast(x, dtype) if is_float(dtype) else x for x, dtype in pairs]
        gradients = self.scalar_op.derivative(_OPS, grad_output, node.outputs[0], *operands)
        return [_null_gradient(each) if isinstance(each, Undefined) else each for each in gradients]

    def __str__(self) -> str:
        return f"Elemwise{{{self.scalar_op}}}"


def _null_gradient(reason: Undefined) -> Variable:
    from symcl.graph.ops.modifiers import NullType  # its gradient rules build on this module

    return NullType(reason.message)()


_TABLE_OPS: dict[str, Elemwise] = {}  # one for each row that has been used


def _operation(function: str | ScalarFunction) -> Elemwise:
    row = FUNCTIONS[function] if isinstance(function, str) else function
    if FUNCTIONS.get(row.name) is not row:
        return Elemwise(row)
    return _TABLE_OPS.get(row.name) or _TABLE_OPS.setdefault(row.name, Elemwise(row))


def elementwise(function: str | ScalarFunction, *operands: TensorLike) -> Variable:
    """Apply a scalar function, or the table's row of that name, to variables and numbers of any ranks."""
    variables = [as_variable(operand) for operand in operands]
    ndim = max(x.ndim for x in variables)
    return _operation(function)(*(pad_left(x, ndim) for x in variables))


_OPS = Ops(elementwise)


def cast(x: Variable, dtype: str) -> Variable:
    """`x` in another dtype, or `x` itself if it has it."""
    return x if x.dtype == dtype else elementwise(f"cast_{dtype}", x)

"""Values that the host works out itself: shapes, and arithmetic on them and on scalar arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from symcl.graph.core import Apply, Array, Constant, Variable
from symcl.graph.dtypes import DTYPES, INTEGER_DTYPES, is_float
from symcl.graph.interpreter.evaluation import evaluate, evaluate_node
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.indexing import Gather, Scatter
from symcl.graph.ops.prefix_scans import Cumulative
from symcl.graph.ops.reductions import Reduce
from symcl.graph.ops.slicing import SetSlice, Slice
from symcl.graph.ops.views import Concatenate, DimShuffle, Extent, MakeVector, Rebroadcast, Reshape, ShapeCheck
from symcl.graph.scalar.table import FUNCTIONS
from symcl.graph.shapes.dims import LARGEST_SIZE
from symcl.graph.shapes.environment import ShapeEnv
from symcl.graph.shapes.integers import Expression, Integer, Shape, Symbol, symbol_of, symbols_of, unknown
from symcl.graph.traversal import leaves

_LARGEST_CONSTANT = 64
_SMALL_OPS = (
    ShapeCheck,
    Concatenate,
    Cumulative,
    DimShuffle,
    Gather,
    MakeVector,
    Rebroadcast,
    Reduce,
    Reshape,
    Scatter,
)
# A plan serves one bucket of each dynamic size. Bounds let the algebra prove more, and tiles suit the sizes.
_BUCKET_STARTS = (0, 1, 16, 1024, 65536, 2**22, 2**31, 2**63)


def is_small_constant(variable: Variable) -> bool:
    """Whether the host may compute with this constant."""
    return isinstance(variable, Constant) and variable.data.size <= _LARGEST_CONSTANT


def runs_on_host(node: Apply) -> bool:
    """Whether the node gives small results from small inputs, so that the host may run it for a shape."""
    if isinstance(node.op, Elemwise):
        return FUNCTIONS.get(node.op.scalar_op.name) is node.op.scalar_op
    return isinstance(node.op, (*_SMALL_OPS, Assert, Slice, SetSlice))


def bucketed(name: str, value: int) -> Expression:
    """An unknown size, bounded by the bucket that `value` lies in."""
    if value < 0:
        return unknown(name, -(2**63), -1)
    high = next((start - 1 for start in _BUCKET_STARTS if start > value), 2**64)
    return unknown(name, max(start for start in _BUCKET_STARTS if start <= value), high)


@dataclass(frozen=True)
class HostExpression:
    """A variable that the host computes at each call, with the leaves that it is computed from."""

    variable: Variable
    known: Mapping[Variable, Array]
    integers: Mapping[Variable, Integer]
    inputs: tuple[Variable, ...]

    def run(self, value: Callable[[Integer], int], inputs: Mapping[Variable, Array]) -> Array:
        """The variable's value, given those of the sizes and of the stage's host inputs."""
        if self.variable in self.integers:
            return np.asarray(value(self.integers[self.variable])).astype(self.variable.dtype)
        given = {x: np.asarray(value(integer)).astype(x.dtype) for x, integer in self.integers.items()}
        return evaluate([self.variable], {**self.known, **given, **{x: inputs[x] for x in self.inputs}})[0]


class HostValues:
    """Partial evaluation of a graph on the host.

    A variable is `known` if every call of the plan gives it one value, an entry of `integers` if it is a polynomial
    in the plan's symbols, and otherwise `computable` if NumPy can work it out from those at each call.
    """

    def __init__(self, shape: Callable[[Variable], Shape], inputs: Mapping[Variable, Array]) -> None:
        self.shape_env = ShapeEnv(shape, self.integer)
        self.known: dict[Variable, Array] = {}
        self.integers: dict[Variable, Integer] = {}
        self.computable: set[Variable] = set(inputs)
        self.from_arguments: set[Variable] = set()  # depends on a caller's numbers, and not on shapes alone
        self.derived: list[tuple[Symbol, HostExpression]] = []
        self._inputs = inputs

    def set_integer(self, variable: Variable, integer: Integer) -> None:
        """Record the value of an integer scalar."""
        self.computable.add(variable)
        if isinstance(integer, int):
            self.known[variable] = np.asarray(integer).astype(variable.dtype)
        else:
            self.integers[variable] = integer

    def add_constant(self, constant: Constant) -> None:
        """Take note of a constant."""
        if is_small_constant(constant):
            self.known[constant] = constant.data
            self.computable.add(constant)

    def visit(self, node: Apply) -> None:
        """Work out what can be known about the node's output."""
        output = node.outputs[0]
        if isinstance(node.op, Extent):
            self.set_integer(output, self.shape_env.shape(node.inputs[0])[node.op.axis])
        elif runs_on_host(node) and self.computable.issuperset(node.inputs):
            self.computable.add(output)
            if not self.from_arguments.isdisjoint(node.inputs):
                self.from_arguments.add(output)
            if all(x in self.known for x in node.inputs):
                self.known[output] = evaluate_node(node, [self.known[x] for x in node.inputs])[0]
            elif (integer := self._polynomial(node)) is not None:
                self.set_integer(output, integer)

    def _exact(self, variable: Variable) -> Integer | None:
        if variable in self.known and not is_float(variable.dtype):
            return int(self.known[variable])
        return self.integers.get(variable)

    def _polynomial(self, node: Apply) -> Integer | None:
        """Integer arithmetic that stays symbolic. What wraps is left to NumPy."""
        output = node.outputs[0]
        if isinstance(node.op, Assert):
            return self._exact(node.inputs[0]) if self.known.get(node.inputs[1]) and not output.ndim else None
        if not isinstance(node.op, Elemwise) or output.ndim or output.dtype not in INTEGER_DTYPES:
            return None
        operands = [integer for x in node.inputs if (integer := self._exact(x)) is not None]
        if len(operands) < len(node.inputs):
            return None
        name, first, last = node.op.scalar_op.name, operands[0], operands[-1]
        if name in ("int_div", "mod") and isinstance(last, int) and last > 0:
            return first // last if name == "int_div" else first % last
        if name in (f"cast_{output.dtype}", "identity"):
            result = first
        elif name in ("add", "sub", "mul", "neg"):
            result = {"add": first + last, "sub": first - last, "mul": first * last, "neg": -first}[name]
        else:
            return None
        least, greatest = DTYPES[output.dtype].integer_range
        wraps = not (self.shape_env.at_least(result, least) and self.shape_env.at_least(greatest, result))
        return None if wraps else result

    def expression(self, variable: Variable) -> HostExpression:
        """How to compute a `computable` variable."""
        ends = leaves([variable], {*self.known, *self.integers, *self._inputs})
        return HostExpression(
            variable,
            {x: self.known[x] for x in ends if x in self.known},
            {x: self.integers[x] for x in ends if x in self.integers},
            tuple(x for x in ends if x not in self.known and x not in self.integers),
        )

    def integer(self, variable: Variable) -> Integer:
        """The value of a shape operand. One that is no polynomial becomes a symbol of its own."""
        if (exact := self._exact(variable)) is not None:
            return exact
        expression = self.expression(variable)
        value = int(expression.run(self.shape_env.value, self._inputs))
        # It needs no bucket: it follows other sizes, and those say when the kernels no longer suit.
        name, followed = f"derived{len(self.derived)}", [s for x in expression.integers.values() for s in symbols_of(x)]
        typical = max((symbol.typical for symbol in followed), default=0)
        size = (
            unknown(name, 1, LARGEST_SIZE, typical) if followed and 0 < value <= LARGEST_SIZE else bucketed(name, value)
        )
        self.shape_env.values[symbol_of(size)] = value
        self.derived.append((symbol_of(size), expression))
        self.integers[variable] = size
        return size

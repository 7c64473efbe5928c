"""The state of one lowering, and the building blocks that its rules share."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

from symcl.graph.core import Apply, Array, Constant, Primitive, Variable
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.indexing import Gather, Scatter
from symcl.graph.shapes.integers import Integer, Shape, bounds, flatten, substitute, unflatten
from symcl.graph.source_info import blame
from symcl.graph.traversal import postorder
from symcl.opt.host_values import HostValues
from symcl.opt.ir.expansion import bind, moved
from symcl.opt.ir.tensors import Map, Setting, Source, Tensor, axes_of
from symcl.opt.ir.values import (
    ALWAYS,
    MOST_DIVISION_DEPTH,
    Choose,
    IndexCheck,
    IndexValue,
    Literal,
    Read,
    Value,
    convert,
    division_depth,
    literal,
)
from symcl.opt.target import Target

LoweringRule = Callable[["Lowering", Any, Apply, Shape], Tensor | Sequence[Tensor]]
_RULES: dict[type, LoweringRule] = {}


def lowers(*op_types: type[Primitive]) -> Callable[[LoweringRule], LoweringRule]:
    """Register a rule. It gets the lowering, the operation, the node and the shape of its outputs."""

    def register(rule: LoweringRule) -> LoweringRule:
        _RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def is_view(value: Value) -> bool:
    """Whether the value is at most one load, so that copying its formula costs nothing."""
    if max(map(division_depth, (value, *value.children))) > MOST_DIVISION_DEPTH:
        return False
    if isinstance(value, Choose) and isinstance(value.outside, Literal):
        value = value.inside
    return isinstance(value, Literal | IndexValue) or (isinstance(value, Read) and not value.lookups)


def read(tensor: Tensor, position: Sequence[Integer]) -> Value:
    """One element. Views are seen through, so no formula ever reads one."""
    if 0 in tensor.shape:
        return literal(0, tensor.dtype)
    if (
        isinstance(tensor, Map)
        and not (tensor.materialised or tensor.wanted_order or tensor.order)
        and is_view(tensor.body)
    ):
        return moved(tensor.body, bind(tensor.axes, position))
    place = tuple(0 if extent == 1 else i for i, extent in zip(position, tensor.shape, strict=True))
    return Read(tensor.dtype, tensor, place, ALWAYS, ())


def read_broadcast(tensor: Tensor, position: Sequence[Integer]) -> Value:
    """One element, with the axes of extent 1 repeated."""
    return read(tensor, [0 if extent == 1 else i for i, extent in zip(position, tensor.shape, strict=True)])


class _MapProperties(TypedDict, total=False):
    """The optional fields of a `Map`."""

    order: tuple[int, ...] | None
    materialised: bool
    node: Apply | None
    wanted_order: tuple[int, ...] | None
    spared_by: Tensor | None


def define(shape: Sequence[Integer], body: Callable[..., Value], **properties: Unpack[_MapProperties]) -> Map:
    """A tensor from a function of one index for each axis."""
    value = body(*axes_of(tuple(shape)))
    return Map(tuple(shape), value.dtype, value, **properties)


def reshaped(tensor: Tensor, shape: Sequence[Integer]) -> Tensor:
    """A view with the same elements in row-major order."""
    return define(shape, lambda *i: read(tensor, unflatten(flatten(i, shape), tensor.shape)))


def transposed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A view whose axes are the given ones."""
    shape = [tensor.shape[axis] for axis in order]
    return define(shape, lambda *i: read(tensor, [i[list(order).index(axis)] for axis in range(len(order))]))


def converted(tensor: Tensor, dtype: str) -> Tensor:
    """The tensor in another dtype."""
    return tensor if tensor.dtype == dtype else define(tensor.shape, lambda *i: convert(read(tensor, i), dtype))


def stored(tensor: Tensor) -> Tensor:
    """A row-major copy in memory, for library kernels, which index it themselves. Layout drops a needless one."""
    return define(tensor.shape, lambda *i: read(tensor, i), order=tuple(range(len(tensor.shape))), materialised=True)


class Lowering:
    """The state of one stage's lowering, to which nodes are added in order."""

    def __init__(self, target: Target, excluding: frozenset[str], host_inputs: Mapping[Variable, Array]) -> None:
        self.target, self.heuristics = target, target.heuristics
        self.setting = Setting(target, self.estimate, excluding)
        self.tensors: dict[Variable, Tensor] = {}
        self.host = HostValues(lambda variable: self.tensors[variable].shape, host_inputs)
        self.shape_env = self.host.shape_env
        self.checks: dict[IndexCheck, Tensor] = {}  # each is run in full, even if few of its results are used
        self.demoted: Apply | None = None  # the first node computed in float32 for want of float64
        self.shared: dict[Hashable, Tensor] = {}  # copies and checks that several nodes can use
        self.much_used: set[Tensor] = set()  # inputs that many matmuls read, so that a copy made once pays
        self.states: list[Source] = []  # the inputs of a loop's body that each step replaces
        self.donated_chains: Mapping[Apply, int] = {}  # the updates of donated inputs, with the length of each chain
        self.last_readers: Collection[Apply] = ()  # the updates of arrays that nothing else needs

    def estimate(self, size: Integer) -> int:
        """A typical value of a size over the calls that the plan will serve."""
        if isinstance(size, int):
            return size
        values = self.shape_env.values
        typical = {symbol: max(values[symbol], symbol.typical) for symbol in size.symbols}
        now = self.shape_env.value(size)
        try:
            grown = substitute(size, typical)
        except ZeroDivisionError:
            return now
        assert isinstance(grown, int)
        # The grown sizes may break the guards: what is left of a constant extent would come out negative.
        return max(grown, now, key=abs) if grown * now >= 0 else now

    def dtype(self, dtype: str) -> str:
        """The dtype that the device uses in place of the graph's."""
        return "float32" if dtype == "float64" and not self.target.float64 else dtype

    def constant(self, data: Array) -> Tensor:
        """A literal if all elements are equal, else an array to upload."""
        data = data.astype(self.dtype(data.dtype.name), copy=False)
        if data.size == 0 or (data.size <= 4096 and data.tobytes() == data.flat[0].tobytes() * data.size):
            return Map(data.shape, data.dtype.name, literal(data.flat[0] if data.size else 0, data.dtype.name))
        return Source(data.shape, data.dtype.name, data)

    def operands(self, node: Apply) -> list[Tensor]:
        """The tensors of the node's inputs, apart from its shape operands."""
        assert isinstance(node.op, Primitive)
        return [self.tensors[x] for x in node.inputs[: node.op.first_shape_operand]]

    def add(self, node: Apply, needs_values: bool = True) -> None:
        """Lower one node, whose inputs are constants or lowered already. It may be needed only for its shape."""
        assert isinstance(node.op, Primitive)
        for x in node.inputs:
            if isinstance(x, Constant) and x not in self.tensors:
                self.tensors[x] = self.constant(x.data)
                self.host.add_constant(x)
        with blame(node.origin):
            shape = node.op.output_shapes(node, self.shape_env)[0]
            # Emptiness is settled here, so that every later step may take extents to be positive.
            shape = tuple((n if bounds(n)[1] > 1 else 1) if self.shape_env.at_least(n, 1) else 0 for n in shape)
            if needs_values or not isinstance(node.op, Assert):
                self.host.visit(node)
            results = self._lower(node, shape) if needs_values else self._zeros(node, shape)
        for output, tensor in zip(node.outputs, results, strict=True):
            tensor = converted(tensor, self.dtype(output.dtype))
            for made in postorder([tensor], lambda t: () if t.node else t.sources):  # the rule's helpers too
                made.node = made.node or node
            self.tensors.setdefault(output, tensor)
            if tensor.dtype != output.dtype and output not in self.host.known:
                self.demoted = self.demoted or node

    def _zeros(self, node: Apply, shape: Shape) -> Sequence[Tensor]:
        return [Map(shape, self.dtype(x.dtype), literal(0, self.dtype(x.dtype))) for x in node.outputs]

    def _lower(self, node: Apply, shape: Shape) -> Sequence[Tensor]:
        if node.outputs[0] in self.host.known:
            return [self.constant(self.host.known[node.outputs[0]])]
        if 0 in shape and not isinstance(node.op, Gather | Scatter):  # those still check their indices
            return self._zeros(node, shape)
        rule = next(_RULES[kind] for kind in type(node.op).__mro__ if kind in _RULES)
        results = rule(self, node.op, node, shape)
        return [results] if isinstance(results, Tensor) else results

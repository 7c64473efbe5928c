"""Shadow values: what the host knows of a buffer's contents without waiting for the device.

It keeps a copy of the labels, tokens and masks that it uploads. For integers that operations compute, it keeps the
formula, and works out their bounds or their values only if a check asks.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np

from symcl.graph.analysis.dependencies import value_ancestors, value_inputs
from symcl.graph.core import Apply, Array, Constant, Primitive, Variable
from symcl.graph.dtypes import is_float
from symcl.graph.interpreter.evaluation import GraphEvaluator
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.slicing import SetSlice
from symcl.graph.ops.views import Concatenate, Extent
from symcl.graph.traversal import ancestors, postorder
from symcl.linker.array import DeviceArray
from symcl.torch._values.bounds import SELECTING, Bounds, limits, measured, transfer_function

# Copying or computing more elements on the host would cost more than a wait for the device.
_MOST_INTEGERS = 2**23
_MOST_FLOATS = 2**16


def _suits_host(dtype: str, size: int) -> bool:
    return size <= (_MOST_FLOATS if is_float(dtype) else _MOST_INTEGERS)


def _rounds(node: Apply) -> bool:
    """Whether the host's result could differ from the device's."""
    op = node.op
    only_casts = isinstance(op, Elemwise) and op.scalar_op.name.startswith("cast_")
    return is_float(node.outputs[0].dtype) and not (only_casts or isinstance(op, (*SELECTING, Concatenate, SetSlice)))


class ShapedGraph:
    """Expressions of a traced operation's inputs, whose shapes are static."""

    def __init__(self, inputs: list[Variable], shapes: Sequence[tuple[int, ...]], outputs: list[Variable]) -> None:
        self.inputs, self._shapes, self._outputs = inputs, shapes, outputs

    @cached_property
    def examples(self) -> dict[Variable, Array] | None:
        """For each variable an array of its shape, which takes no memory. None if that takes running a loop."""
        variables = ancestors(self._outputs)
        if not all(isinstance(x.owner.op, Primitive) for x in variables if x.owner):
            return None
        zeros = {x: np.broadcast_to(np.zeros((), x.dtype), shape) for x, shape in zip(self.inputs, self._shapes)}
        return dict(zip(variables, GraphEvaluator(variables, zeros, shapes_only=True).run(zeros)))

    @cached_property
    def on_host(self) -> set[Variable]:
        """The variables that the host can compute cheaply, and just as the device would."""
        found, varying = set(self.inputs), set(self.inputs)
        for x, example in (self.examples or {}).items():
            operands = value_inputs(x.owner) if x.owner else []
            if not varying.isdisjoint(operands):
                varying.add(x)
            may_differ = x.owner is not None and x in varying and _rounds(x.owner)
            if found.issuperset(operands) and example.size <= _MOST_INTEGERS and not may_differ:
                found.add(x)
        return found


class IntegerFormula:
    """An integer or boolean expression of a graph. The host can use what it knows of the inputs at `positions`."""

    def __init__(self, graph: ShapedGraph, output: Variable) -> None:
        self.output, self._graph = output, graph
        self.runs_on_host = graph.examples is not None and output in graph.on_host
        self._integers = postorder([output], lambda x: _integer_operands(x) if graph.examples else ())
        self._variables = value_ancestors([output]) if self.runs_on_host else self._integers
        used = set(self._variables)
        self.size = max(examples[x].size for x in used) if (examples := graph.examples) else 0  # of its largest array
        self.positions = [n for n, x in enumerate(graph.inputs) if x in used]
        self._inputs = [graph.inputs[n] for n in self.positions]

    @cached_property
    def _intervals(
        self,
    ) -> tuple[dict[Variable, Bounds], list[tuple[Variable, list[Variable], Callable[..., Bounds]]]]:
        """The bounds that are fixed, and for the others each variable with its operands and its transfer function."""
        fixed: dict[Variable, Bounds] = {}
        examples, transfers = self._graph.examples, []
        varying = {x for x in self._inputs if not is_float(x.dtype)}
        for x in self._integers:
            if isinstance(x, Constant):
                fixed[x] = measured(x.data)
            elif x.owner and examples is None:
                fixed[x] = limits(x.dtype)
            elif (node := x.owner) and examples:
                shapes = [examples[operand].shape for operand in node.inputs]
                if isinstance(node.op, Extent):
                    fixed[x] = (shapes[0][node.op.axis],) * 2
                elif varying.isdisjoint(node.inputs):
                    fixed[x] = transfer_function(node, shapes)(*map(fixed.get, node.inputs))
                else:
                    varying.add(x)
                    transfers.append((x, node.inputs, transfer_function(node, shapes)))
        return fixed, transfers

    def bounds(self, operands: Iterable["ShadowValue | None"]) -> Bounds:
        """Bounds of the result. None stands for an operand of which nothing is known."""
        fixed, transfers = self._intervals
        found = dict(fixed)
        for x, shadow in zip(self._inputs, operands):
            if not is_float(x.dtype):
                found[x] = shadow.bounds() if shadow else limits(x.dtype)
        for x, inputs, transfer in transfers:
            found[x] = transfer(*map(found.get, inputs))
        return found[self.output]

    @cached_property
    def _nodes(self) -> list[tuple[Apply, list[tuple[int, ...]]]]:
        """Each node with the shapes of its results."""
        examples, nodes = self._graph.examples or {}, dict.fromkeys(x.owner for x in self._variables if x.owner)
        return [(node, [examples[x].shape if x in examples else () for x in node.outputs]) for node in nodes]

    def values(self, operands: Iterable[Array]) -> Array:
        """The result, from the operands' arrays, if it `runs_on_host`."""
        examples, found = self._graph.examples or {}, dict(zip(self._inputs, operands))
        with np.errstate(all="ignore"):
            for node, shapes in self._nodes:
                assert isinstance(node.op, Primitive)
                results = node.op.compute(node, [found[x] if x in found else examples[x] for x in node.inputs], shapes)
                for x, result in zip(node.outputs, results):
                    found[x] = np.asarray(result).astype(x.dtype, copy=False)
        return found[self.output] if self.output in found else examples[self.output]


class DeferredFormula:
    """A formula that is made only if it is asked for something, since most never are.

    It is expected to use the inputs at `positions`. If it turns out to use others, it tells nothing.
    """

    def __init__(self, make: Callable[[], IntegerFormula], positions: list[int]) -> None:
        self._make, self.positions = make, positions

    @cached_property
    def formula(self) -> IntegerFormula | None:
        """The formula itself."""
        formula = self._make()
        return formula if formula.positions == self.positions else None


def _integer_operands(x: Variable) -> list[Variable]:
    return [operand for operand in value_inputs(x.owner) if not is_float(operand.dtype)] if x.owner else []


class ShadowValue:
    """The shadow of one value of a buffer: a copy, or the formula and operands that give it, or where it lies."""

    __slots__ = ("_array", "_bounds", "_deferred", "_dtype", "_operands", "_values")

    def __init__(
        self,
        dtype: str,
        values: Array | None = None,
        formula: DeferredFormula | None = None,
        operands: Sequence["ShadowValue | None"] = (),
    ) -> None:
        self._dtype, self._values, self._deferred, self._operands = dtype, values, formula, operands
        self._bounds: Bounds | None = None
        self._array: Callable[[], DeviceArray | None] = type(None)

    @property
    def _formula(self) -> IntegerFormula | None:
        return self._deferred.formula if self._deferred else None

    @staticmethod
    def of_upload(values: Array, array: DeviceArray) -> "ShadowValue":
        """What is worth keeping of an array that has gone to the device."""
        dtype = values.dtype.name
        shadow = ShadowValue(dtype, values.copy() if _suits_host(dtype, values.size) else None).held_in(array)
        shadow._bounds = array._range
        if shadow._values is None and array._range is None and not is_float(dtype) and values.itemsize > 1:
            shadow._bounds = measured(values)
        return shadow

    def held_in(self, array: DeviceArray) -> "ShadowValue":
        """Note where the device has the value."""
        self._array = weakref.ref(array)
        return self

    def forget_formula(self) -> None:
        """Let the operands go, which may hold copies of whole batches."""
        if (array := self._array()) is not None and array.size > 1:
            self.bounds()
        self._deferred, self._operands = None, ()

    def bounds(self) -> Bounds:
        """Bounds of an integer or boolean value."""
        if self._bounds is None:
            for x in postorder([self], ShadowValue._unbounded_operands):
                if x._values is not None:
                    x._bounds = measured(x._values)
                else:
                    x._bounds = x._formula.bounds(x._operands) if x._formula else limits(x._dtype)
        assert self._bounds is not None
        return self._bounds

    def _unbounded_operands(self) -> list["ShadowValue"]:
        return [x for x in self._operands if x and x._bounds is None and not is_float(x._dtype)]

    def values(self, may_wait: bool, most: int = _MOST_INTEGERS) -> Array | None:
        """The value, if the host can work it out. With `may_wait` it can read what the device has been told to make.

        It computes no array of more than `most` elements.
        """

        def source(x: ShadowValue) -> DeviceArray | None:
            array = x._array() if may_wait else None
            return array if array is not None and _suits_host(x._dtype, array.size) else None

        def operands(x: ShadowValue | None) -> Sequence[ShadowValue | None]:
            if x is None or x._values is not None or source(x) is not None:
                return ()
            return x._operands if x._formula and x._formula.runs_on_host and x._formula.size <= most else [None]

        roots: list[ShadowValue | None] = [self]
        order = postorder(roots, operands)
        if None in order:
            return None
        for x in filter(None, order):
            if x._values is None:
                array = source(x)
                x._values = x._evaluated() if array is None else array.get()
                x._bounds, x._deferred, x._operands = None, None, ()
        return self._values

    def _evaluated(self) -> Array:
        """The formula's value, once all its operands have theirs."""
        assert self._formula is not None
        return self._formula.values(x._values for x in self._operands if x and x._values is not None)

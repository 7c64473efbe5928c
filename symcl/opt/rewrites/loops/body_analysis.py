"""Loop body analysis: which variables are invariant, and how to compute those outside the loop."""

from collections import defaultdict
from collections.abc import Iterable

from symcl.graph.analysis.dependencies import value_ancestors, value_inputs
from symcl.graph.constants import as_size, constant
from symcl.graph.core import Apply, Primitive, Variable
from symcl.graph.ops.assertions import Assert
from symcl.graph.ops.elementwise import elementwise
from symcl.graph.ops.indexing import Gather, Scatter
from symcl.graph.ops.loop_builder import LoopBuilder
from symcl.graph.ops.reductions import ArgReduce, Reduce
from symcl.graph.ops.slicing import write_slices
from symcl.graph.ops.views import ShapeCheck, broadcast, extents, rebroadcast
from symcl.graph.source_info import made_by
from symcl.graph.traversal import postorder, toposort


class BodyAnalysis:
    """A classification of the variables in a loop's body.

    - `varying`: the value may differ between steps. The others are invariant.
    - `ragged`: the shape may differ too.
    - `stateful`: the value depends on a state.
    - `may_fail`: computing it might raise an error, so it cannot be speculated for a loop of no steps.
    """

    def __init__(self, loop: LoopBuilder) -> None:
        self.loop, self.inputs = loop, set(loop.inputs)
        self.nodes = toposort(loop.outputs, self.inputs)
        self.varying, self.stateful = {*loop.sequences, *loop.states}, set(loop.states)
        self.ragged: set[Variable] = set()
        self.may_fail: set[Variable] = set()
        for node in self.nodes:
            self._classify(node, [x for x in node.outputs if x not in self.inputs])

        self.needed = self.needed_for(loop.outputs)
        self.readers: defaultdict[Variable, list[Apply]] = defaultdict(list)  # of values, once for each read
        for node in self.nodes:
            if not self.needed.isdisjoint(node.outputs):
                for x in value_inputs(node):
                    self.readers[x].append(node)
        self._outer = loop.fixed | {x: state.initial for x, state in loop.states.items()}
        for row, sequence in loop.sequences.items():
            zeros = broadcast(constant(0, row.dtype), extents(sequence)[1:])
            self._outer[row] = rebroadcast(zeros, row.broadcastable)

    def _classify(self, node: Apply, outputs: list[Variable]) -> None:
        op = node.op
        sizes = op.shape_operands(node) if isinstance(op, Primitive) else node.inputs
        if not (self.ragged.isdisjoint(node.inputs) and self.varying.isdisjoint(sizes)):
            for group in (self.ragged, self.varying, self.stateful):
                group.update(outputs)
        for group in (self.varying, self.stateful):
            if not group.isdisjoint(value_inputs(node)):
                group.update(outputs)
        can_raise = isinstance(op, ArgReduce | ShapeCheck) or (isinstance(op, Reduce) and op.kind in ("max", "min"))
        is_invariant = self.varying.isdisjoint(outputs)
        if (
            not isinstance(op, Primitive)
            or (is_invariant and (can_raise or isinstance(op, Scatter)))
            or not self.may_fail.isdisjoint(node.inputs)
        ):
            self.may_fail.update(outputs)

    def producer(self, x: Variable) -> Apply | None:
        """The node in the body that computes `x`."""
        return None if x in self.inputs else x.owner

    def needed_for(self, outputs: Iterable[Variable]) -> set[Variable]:
        """The variables whose values one step needs for these."""
        return set(value_ancestors(outputs, self.inputs))

    def frontier(self, chosen: set[Variable], outputs: Iterable[Variable]) -> list[Variable]:
        """The chosen variables whose values the outputs would still need if all of those came from outside."""

        def operands(x: Variable) -> list[Variable]:
            node = self.producer(x)
            return [] if node is None or x in chosen else value_inputs(node)

        return [x for x in postorder(outputs, operands) if x in chosen]

    def is_hoistable(self, x: Variable) -> bool:
        """Whether `x` is invariant and may be computed before the loop."""
        return x not in self.varying and x not in self.may_fail

    def has_known_shape(self, x: Variable) -> bool:
        """Whether the shape of `x` can be found before the loop."""
        return x not in self.ragged and x not in self.may_fail

    def hoist(self, x: Variable) -> Variable:
        """The outer variable with the value of a movable `x`. For a varying one, only its shape means anything."""
        for node in toposort([x], self._outer):
            inputs = [self._outer.get(y, y) for y in node.inputs]
            with made_by(node.origin):
                if isinstance(node.op, Gather) and node.outputs[0] not in self.varying:
                    outputs = [self._gather_if_any_step(node, inputs)]
                elif isinstance(node.op, Assert):
                    outputs = [inputs[0] if node.outputs[0] in self.varying else self._assert_if_any_step(node, inputs)]
                else:
                    outputs = node.with_inputs(inputs).outputs
            for old, new in zip(node.outputs, outputs, strict=True):
                self._outer.setdefault(old, new)
        return self._outer.get(x, x)

    def _assert_if_any_step(self, node: Apply, inputs: list[Variable]) -> Variable:
        return node.op(inputs[0], elementwise("or", inputs[1], elementwise("le", self.loop.steps, 0)))

    def _gather_if_any_step(self, node: Apply, inputs: list[Variable]) -> Variable:
        """An index may be out of range if no step uses it, so it is read `min(steps, 1)` times."""
        array, *indices = inputs
        times = elementwise("minimum", elementwise("maximum", self.loop.steps, 0), 1)
        read = node.op(array, *(broadcast(index, [times, *extents(index)]) for index in indices))
        zeros = broadcast(constant(0, read.dtype), [as_size(1), *extents(read)[1:]])
        written = write_slices(zeros, [slice(times)], read)
        return rebroadcast(written.dimshuffle(*range(1, read.ndim)), node.outputs[0].broadcastable)

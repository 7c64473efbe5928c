"""Accumulator sinking: a state that only adds up the steps' terms becomes one matmul or sum over all of them."""

import dataclasses

from symcl.graph.core import Apply, Variable
from symcl.graph.dtypes import FLOAT_DTYPES, is_float, is_narrow_float
from symcl.graph.ops.contractions import Contraction, Convolution
from symcl.graph.ops.elementwise import Elemwise, elementwise
from symcl.graph.ops.indexing import Scatter
from symcl.graph.ops.loop_builder import LoopBuilder
from symcl.graph.ops.reductions import Reduce, plain_sum
from symcl.graph.ops.slicing import SetSlice, Slice, SumToShape
from symcl.graph.ops.views import Broadcast, Concatenate, DimShuffle, Rebroadcast, Reshape, rebroadcast
from symcl.graph.rewriting.patterns import function_name, is_zero
from symcl.graph.source_info import made_by
from symcl.graph.traversal import postorder
from symcl.opt.rewrites.loops.batching import Batcher
from symcl.opt.rewrites.loops.body_analysis import BodyAnalysis
from symcl.opt.rewrites.loops.drivers import Readers

_WIDE_FLOATS = [dtype for dtype in FLOAT_DTYPES if not is_narrow_float(dtype)]
_LINEAR_FUNCTIONS = {"add", "sub", "neg", *(f"cast_{dtype}" for dtype in _WIDE_FLOATS)}


def is_accumulator(body: BodyAnalysis, state: Variable) -> bool:
    """Whether each step only adds to the state, and nothing else in the loop reads it."""
    x, outputs = state, body.loop.outputs
    while x not in outputs and len(body.readers[x]) == 1:
        node = body.readers[x][0]
        name, is_first = function_name(node), node.inputs[0] is x
        adds = name == "sub" or (isinstance(node.op, SetSlice | Scatter) and node.op.add)
        keeps = is_first and (adds or isinstance(node.op, Broadcast))
        if not (name == "add" or keeps) or node.outputs[0].type != state.type:
            return False
        x = node.outputs[0]
    is_next = x is body.loop.states[state].next_value and x is not state
    return is_next and is_float(x.dtype) and not body.readers[x] and outputs.count(x) == 1


class AccumulatorState:
    """A state that only adds up terms. Its final value is found by moving the sum inside linear operations."""

    def __init__(self, batcher: Batcher, state: Variable) -> None:
        self.batcher, self.body, self.state = batcher, batcher.body, state
        self._terms = postorder([self.body.loop.states[state].next_value], self._linear_operands)

    def _linear_operands(self, x: Variable) -> list[Variable]:
        """The operands whose sums give that of `x`, if it is best found so."""
        node = self.body.producer(x)
        if node is None or x not in self.body.varying or x in self.body.ragged:
            return []
        op, name = node.op, function_name(node)
        if x in self.batcher.batchable and not isinstance(op, Broadcast | Concatenate | DimShuffle | SetSlice):
            return []
        if name in _LINEAR_FUNCTIONS or isinstance(op, Concatenate):
            operands = node.inputs
        elif name == "mul":
            varying = [y for y in node.inputs if y in self.body.varying]
            operands = varying if len(varying) == 1 else []
        elif isinstance(op, Broadcast | DimShuffle | Rebroadcast | Reshape | Slice | SumToShape):
            operands = node.inputs[:1]
        elif isinstance(op, SetSlice):
            operands = node.inputs[:2]
        else:
            operands = node.inputs[:1] if isinstance(op, Scatter) and op.add else []
        # A sum of integers or narrow floats could overflow where the sum of their casts would not.
        is_wide = all(y.dtype in (x.dtype, *_WIDE_FLOATS) or is_zero(y) for y in operands)
        return operands if is_wide else []

    def _is_matmul(self, node: Apply | None) -> bool:
        """Whether the node multiplies two varying arrays in a way that can also sum over the steps."""
        if node is None or not self.batcher.batchable.issuperset(node.inputs[:2]):
            return False
        if isinstance(node.op, Convolution):
            return node.op.result == "filters" and all(map(self.body.is_hoistable, node.inputs[2:]))
        return isinstance(node.op, Contraction)

    def is_possible(self) -> bool:
        """Whether the final value can be computed without the loop."""
        for x in self._terms:
            node, operands = self.body.producer(x), self._linear_operands(x)
            if node is not None and operands:
                others = [y for y in node.inputs if y not in operands]
                usable = self.batcher.is_available if isinstance(node.op, Scatter) else self.body.is_hoistable
                if not all(map(self.body.has_known_shape if isinstance(node.op, SumToShape) else usable, others)):
                    return False
            elif not (x is self.state or self.batcher.is_available(x) or self._is_matmul(node)):
                return False
        return True

    def final_value(self) -> Variable:
        """The state's value after the last step."""
        sums: dict[Variable, Variable] = {}
        for x in self._terms:
            node = self.body.producer(x)
            with made_by(node.origin if node else self.state.origin):
                total = self._from_sums(node, sums) if node and self._linear_operands(x) else self._summed(x, node)
                sums[x] = rebroadcast(total, x.broadcastable)
        return sums[self._terms[-1]]

    def _from_sums(self, node: Apply, sums: dict[Variable, Variable]) -> Variable:
        operands = self._linear_operands(node.outputs[0])
        other = self.batcher.rows if isinstance(node.op, Scatter) else self.body.hoist
        inputs = [sums[y] if y in operands else other(y) for y in node.inputs]
        if isinstance(node.op, Scatter):
            inputs[1:] = map(self.batcher.rows, node.inputs[1:])
        result = node.with_inputs(inputs).outputs[0]
        if isinstance(node.op, Elemwise) and function_name(node) == "mul":
            return elementwise("switch", self.batcher.steps, result, 0)  # an infinite factor times no terms is 0
        return result

    def _summed(self, x: Variable, node: Apply | None) -> Variable:
        if x is self.state or (x not in self.body.varying and is_zero(x)):
            return self.body.hoist(x)
        if node is not None and self._is_matmul(node):
            if isinstance(node.op, Contraction):
                return self.batcher.contraction(node, summed=True)
            arrays = map(self.batcher.merged_with_batch, node.inputs[:2])
            return node.with_inputs([*arrays, *map(self.body.hoist, node.inputs[2:])]).outputs[0]
        if node is not None and isinstance(node.op, Reduce) and node.op.kind == "sum" and is_float(x.dtype):
            wider = dataclasses.replace(node.op, axes=(0, *(axis + 1 for axis in node.op.axes)))
            return wider.make_node(self.batcher.rows(node.inputs[0])).outputs[0]
        return plain_sum(self.batcher.rows(x), [0])


def sink_accumulators(loop: LoopBuilder, readers: Readers) -> list[Variable] | None:
    """Take out of the loop each accumulator whose terms need no other state."""
    if loop.condition is not None:
        return None
    body, new = BodyAnalysis(loop), loop.copy()
    batcher = Batcher(body)
    totals = {}
    for x, state in loop.states.items():
        # Without a sequence among its terms, the sum would be no faster, and would round differently.
        if not is_accumulator(body, x) or body.needed_for([state.next_value]).isdisjoint(loop.sequences):
            continue
        if (accumulator := AccumulatorState(batcher, x)).is_possible():
            totals[x] = accumulator.final_value()
            new.freeze(x)
    if not totals:
        return None
    finals, histories = new.build()
    return [*map((finals | totals).__getitem__, loop.states), *(histories[x] for x in loop.collected)]

"""Batching rules, which compute for all steps at once the work in a loop that does not depend on its states."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

from symcl.graph.core import Apply, Op, Variable
from symcl.graph.ops.assertions import Assert, all_true
from symcl.graph.ops.contractions import Contraction, Convolution
from symcl.graph.ops.control import stacked_type
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.indexing import Gather
from symcl.graph.ops.prefix_scans import Cumulative
from symcl.graph.ops.reductions import ArgReduce, Moments, Reduce
from symcl.graph.ops.slicing import SetSlice, Slice
from symcl.graph.ops.softmax import Softmax
from symcl.graph.ops.sorting import ArgSort
from symcl.graph.ops.views import (
    Broadcast,
    Concatenate,
    DimShuffle,
    Iota,
    Rebroadcast,
    Reshape,
    broadcast,
    dimshuffle,
    extents,
    pad_left,
    pad_right,
    rebroadcast,
    reshape,
)
from symcl.graph.source_info import made_by
from symcl.graph.traversal import postorder
from symcl.opt.rewrites.loops.body_analysis import BodyAnalysis

_WHOLE_AXIS = (False, False, False)


class Batcher:
    """A vmap over a loop's steps: it gives each `batchable` variable as an outer array with a row for each step."""

    def __init__(self, body: BodyAnalysis) -> None:
        self.body, self.steps = body, body.loop.steps
        self.batchable = set(body.loop.sequences)
        self._rows: dict[Variable, Variable] = {}
        for node in body.nodes:
            if self._accepts(node):
                self.batchable.update(x for x in node.outputs if x not in body.inputs)

    def is_available(self, x: Variable) -> bool:
        """Whether the values of `x` at all steps can be had outside the loop."""
        return x in self.batchable or self.body.is_hoistable(x)

    def _accepts(self, node: Apply) -> bool:
        op, output, varies = node.op, node.outputs[0], [x in self.batchable for x in node.inputs]
        if _rule(op) is None or not any(varies) or not all(map(self.is_available, node.inputs)):
            return False
        if isinstance(op, Convolution) and (op.result == "filters" or varies[op.result == "output"]):
            return False
        if isinstance(op, Contraction) and all(varies) and self.body.loop.op.is_gradient:
            return False  # most likely a weight's gradient, of which only the sum over the steps should be stored
        return self.body.has_known_shape(output)

    def rows(self, x: Variable) -> Variable:
        """The values of an available variable at all steps."""
        body = self.body
        if x not in self.batchable:
            value = body.hoist(x)
            return rebroadcast(broadcast(value, [self.steps, *extents(value)]), stacked_type(x).broadcastable)

        def unfinished(y: Variable) -> list[Variable]:
            node = body.producer(y)
            return [] if node is None or y in self._rows else [z for z in node.inputs if z in self.batchable]

        for y in postorder([x], unfinished):
            if y in self._rows:
                continue
            if (node := body.producer(y)) is None:
                self._keep(y, body.loop.rows(body.loop.sequences[y]))
                continue
            with made_by(node.origin):
                rule = _rule(node.op)
                assert rule is not None
                results = rule(self, node.op, node)
                for output, result in zip(node.outputs, results if isinstance(results, list) else [results]):
                    self._keep(output, result)
        return self._rows[x]

    def _keep(self, x: Variable, rows: Variable) -> None:
        self._rows.setdefault(x, rebroadcast(rows, stacked_type(x).broadcastable))

    def operand(self, x: Variable) -> Variable:
        """The rows of a varying variable, or the one value of an invariant."""
        return self.rows(x) if x in self.batchable else self.body.hoist(x)

    def contraction(self, node: Apply, summed: bool = False) -> Variable:
        """A contraction at all steps, or its sum over them if both operands vary."""
        op = node.op
        assert isinstance(op, Contraction)
        time = (max((*op.left, *op.right), default=0) + 1,)
        left, right = (time * (x in self.batchable) + own for x, own in zip(node.inputs, (op.left, op.right)))
        return Contraction(left, right, op.result if summed else time + op.result)(*map(self.operand, node.inputs))

    def merged_with_batch(self, x: Variable) -> Variable:
        """The rows of a varying variable, joined along its first axis."""
        rows = self.rows(x)
        steps, batch, *rest = extents(rows)
        return reshape(rows, [steps * batch, *rest])


def _elementwise(batcher: Batcher, op: Elemwise, node: Apply) -> list[Variable]:
    output = stacked_type(node.outputs[0])()
    return Apply(op, [pad_left(batcher.operand(x), output.ndim) for x in node.inputs], [output]).outputs


def _dimshuffle(batcher: Batcher, op: DimShuffle, node: Apply) -> Variable:
    return dimshuffle(batcher.rows(node.inputs[0]), [0, *(a if isinstance(a, str) else a + 1 for a in op.new_order)])


def _rebroadcast(batcher: Batcher, op: Rebroadcast, node: Apply) -> Variable:
    return rebroadcast(batcher.rows(node.inputs[0]), (False, *op.pattern))


def _resize(batcher: Batcher, op: Broadcast | Reshape, node: Apply) -> Variable:
    # The resolved extents, because -1 is ambiguous when there are no rows.
    return op(batcher.rows(node.inputs[0]), batcher.steps, *extents(batcher.body.hoist(node.outputs[0])))


def _sliced(batcher: Batcher, op: Slice | SetSlice, node: Apply) -> Variable:
    arrays = map(batcher.rows, node.inputs[: op.first_shape_operand])
    bounds = map(batcher.body.hoist, op.shape_operands(node))
    return dataclasses.replace(op, given=(_WHOLE_AXIS, *op.given))(*arrays, *bounds)


def _along_axes(batcher: Batcher, op: Reduce | ArgReduce | Moments, node: Apply) -> Variable | list[Variable]:
    return dataclasses.replace(op, axes=tuple(axis + 1 for axis in op.axes))(batcher.rows(node.inputs[0]))


def _along_axis(batcher: Batcher, op: Softmax | Cumulative | ArgSort | Concatenate, node: Apply) -> Variable:
    return dataclasses.replace(op, axis=op.axis + 1)(*map(batcher.rows, node.inputs))


def _gather(batcher: Batcher, op: Gather, node: Apply) -> Variable:
    array, *indices = node.inputs
    rows = [batcher.rows(index) for index in indices]
    if array not in batcher.batchable:
        return op(batcher.body.hoist(array), *rows)
    step = pad_right(Iota()(batcher.steps), rows[0].ndim)
    return Gather((0, *(axis + 1 for axis in op.axes)))(batcher.rows(array), step, *rows)


def _assert(batcher: Batcher, op: Assert, node: Apply) -> Variable:
    return op(batcher.rows(node.inputs[0]), all_true(batcher.operand(node.inputs[1])))


def _convolution(batcher: Batcher, op: Convolution, node: Apply) -> Variable:
    inputs = [batcher.merged_with_batch(x) if x in batcher.batchable else batcher.body.hoist(x) for x in node.inputs]
    return reshape(op(*inputs), [batcher.steps, *extents(batcher.body.hoist(node.outputs[0]))])


_BatchingRule: TypeAlias = Callable[[Batcher, Any, Apply], Variable | list[Variable]]  # each takes its own class of op
_BATCHING_RULES: dict[type, _BatchingRule] = {
    Assert: _assert,
    Elemwise: _elementwise,
    DimShuffle: _dimshuffle,
    Rebroadcast: _rebroadcast,
    Gather: _gather,
    Contraction: lambda batcher, op, node: batcher.contraction(node),
    Convolution: _convolution,
    **dict.fromkeys([Broadcast, Reshape], _resize),
    **dict.fromkeys([Slice, SetSlice], _sliced),
    **dict.fromkeys([Reduce, ArgReduce, Moments], _along_axes),
    **dict.fromkeys([Softmax, Cumulative, ArgSort, Concatenate], _along_axis),
}


def _rule(op: Op) -> _BatchingRule | None:
    return next((_BATCHING_RULES[kind] for kind in type(op).__mro__ if kind in _BATCHING_RULES), None)

"""The rewrite engine: one pass from inputs to outputs that applies local rules until none matches.

A rule looks at one node, whose inputs are already in their final form, and returns replacements for its outputs or
None. The nodes that it makes are rewritten in turn, so every rule must make progress. No existing node is changed.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from symcl.graph.core import Apply, Constant, Op, Primitive, Variable
from symcl.graph.ops.elementwise import Elemwise, cast
from symcl.graph.ops.views import rebroadcast
from symcl.graph.source_info import made_by
from symcl.graph.traversal import toposort
from symcl.graph.types import TensorType

RuleFunction: TypeAlias = "Callable[[Apply, Rewriter], Variable | Sequence[Variable] | None]"

_COMMUTATIVE = frozenset({"add", "mul", "eq", "neq", "and", "or", "xor"})
_LONGEST_PLAIN_KEY = 256  # bytes; larger constants are compared by digest, so that no copy of them is kept


@dataclass(frozen=True)
class Rule:
    """A local rewrite, and the operations that it is tried on: classes, or names of scalar functions."""

    function: RuleFunction
    targets: tuple[type[Op] | str, ...]


def rule_for(*targets: type[Op] | str) -> Callable[[RuleFunction], Rule]:
    """Make the decorated function a rule for the given operations."""
    return lambda function: Rule(function, targets)


def conform(variable: Variable, wanted: TensorType) -> Variable:
    """The variable with the dtype and broadcast pattern of the one that it replaces."""
    return rebroadcast(cast(variable, wanted.dtype), wanted.broadcastable)


class Rewriter:
    """One rewriting pass over the graph of `outputs`. `merge` adds common subexpression elimination."""

    def __init__(self, outputs: Sequence[Variable], rules: Iterable[Rule], merge: bool = False) -> None:
        self._outputs, self._rules, self._merge = outputs, list(rules), merge
        self._rules_by_kind: dict[tuple[type, str | None], list[RuleFunction]] = {}
        self._final: dict[Variable, Variable] = {}  # each variable met so far, old or new, and what it became
        self._canonical: dict[Hashable, Sequence[Variable]] = {}  # the first outputs met with each merge key
        self._pending: dict[Apply, Sequence[Variable]] = {}  # replacements that are still being rewritten
        self._readers: Counter[Variable] | None = None  # counted when a rule first asks
        self._uncounted: list[tuple[Apply, Sequence[Variable]]] = []  # replacements that those counts do not show yet

    def run(self) -> list[Variable]:
        """The rewritten outputs."""
        final, pending = self._final, self._pending
        stack: list[Apply] = []
        self._schedule(self._outputs, stack)
        while stack:
            node = stack[-1]
            if node.outputs[0] in final:
                stack.pop()
            elif node not in pending:
                if not self._schedule(node.inputs, stack):
                    self._visit(node, stack)
            elif not self._schedule(pending[node], stack):
                self._finish(node, [final[variable] for variable in pending.pop(node)])
        return [final[output] for output in self._outputs]

    def readers(self, variable: Variable) -> int:
        """How often the variable was used when the pass began; a replacement takes over the uses of its original.

        It counts the outputs too. A variable that a rule made along the way counts as used once.
        """
        if self._readers is None:
            nodes = toposort(self._outputs)
            self._readers = Counter({output: 0 for node in nodes for output in node.outputs})
            self._readers.update([*self._outputs, *(x for node in nodes for x in node.inputs)])
        for node, replacements in self._uncounted:
            for old, new in zip(node.outputs, replacements):
                if old is not new and old in self._readers:
                    self._readers[new] += self._readers.pop(old)
        self._uncounted.clear()
        return self._readers.get(variable, 1)

    def _schedule(self, variables: Sequence[Variable], stack: list[Apply]) -> bool:
        """Stack the nodes that must be rewritten before these variables are final, and say if there were any."""
        waiting = False
        for variable in reversed(variables):
            if variable in self._final:
                continue
            if variable.owner is not None:
                stack.append(variable.owner)
                waiting = True
            elif self._merge and isinstance(variable, Constant):
                self._final[variable] = self._canonical.setdefault(_constant_key(variable), [variable])[0]
            else:
                self._final[variable] = variable
        return waiting

    def _visit(self, node: Apply, stack: list[Apply]) -> None:
        inputs = [self._final[variable] for variable in node.inputs]
        key = _node_key(node, inputs) if self._merge and not node.op.has_effects else None
        if key is not None and (duplicates := self._canonical.get(key)):
            self._replace(node, [self._final.get(x, x) for x in duplicates])
            return
        current, functions, results = node, self._rules_for(node.op), None
        if functions or inputs != node.inputs:
            with made_by(node.origin):
                if inputs != node.inputs:
                    current = node.with_inputs(inputs)
                    self._uncounted.append((node, current.outputs))
                results = self._apply(functions, current)
        if key is not None:
            self._canonical[key] = current.outputs
        if results is None:
            self._finish(current, current.outputs)
            self._finish(node, current.outputs)
            return
        if current is not node:
            self._pending[node] = current.outputs
            stack.append(current)
        self._replace(current, results)

    def _apply(self, functions: list[RuleFunction], node: Apply) -> list[Variable] | None:
        """The replacements from the first rule that matches."""
        for function in functions:
            if (result := function(node, self)) is not None:
                results = [result] if isinstance(result, Variable) else result
                return [conform(new, old.type) for new, old in zip(results, node.outputs, strict=True)]
        return None

    def _replace(self, node: Apply, replacements: Sequence[Variable]) -> None:
        self._pending[node] = replacements
        self._uncounted.append((node, replacements))

    def _finish(self, node: Apply, results: Sequence[Variable]) -> None:
        self._final.update(zip(node.outputs, results))

    def _rules_for(self, op: Op) -> list[RuleFunction]:
        name = op.scalar_op.name if isinstance(op, Elemwise) else None
        kind = (type(op), name)
        if kind not in self._rules_by_kind:
            self._rules_by_kind[kind] = [
                rule.function
                for rule in self._rules
                if any(t == name if isinstance(t, str) else isinstance(op, t) for t in rule.targets)
            ]
        return self._rules_by_kind[kind]


def _constant_key(constant: Constant) -> Hashable:
    """Bytes tell -0.0 from 0.0, and find NaN equal to itself."""
    data = constant.data
    content = data.tobytes() if data.nbytes <= _LONGEST_PLAIN_KEY else hashlib.sha256(data.data).digest()
    return constant.dtype, constant.broadcastable, data.shape, content


def _node_key(node: Apply, inputs: list[Variable]) -> Hashable:
    op, output = node.op, node.outputs[0].type
    if isinstance(op, Elemwise):
        operands = frozenset(inputs) if op.scalar_op.name in _COMMUTATIVE else tuple(inputs)
        return op.scalar_op, output.dtype, operands  # the dtype of a quotient of integers depends on floatX
    if isinstance(op, Primitive):
        return op, output.broadcastable, *inputs
    types = tuple(variable.type for variable in node.outputs)
    try:
        hash(op)
    except TypeError:  # a user's operation with a list or an array among its properties
        return id(op), types, *inputs
    return op, types, *inputs

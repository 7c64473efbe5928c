"""Runs graphs with NumPy: the reference meaning, also used to fold constants."""

from collections.abc import Sequence

import numpy as np

from symcl.graph.core import Apply, Array, Constant, Primitive, Variable
from symcl.graph.facts import Facts
from symcl.graph.origin import blame, located
from symcl.graph.traversal import toposort


def evaluate_node(node: Apply, values: list[Array]) -> list[Array]:
    """The values of a node's outputs. The inputs are not written to, but the results may be views of them."""
    op = node.op
    if not isinstance(op, Primitive):
        return _perform(node, values)
    known = dict(zip(node.inputs, values, strict=True))
    facts = Facts(lambda variable: known[variable].shape, lambda variable: int(known[variable]))
    with blame(node.origin), np.errstate(all="ignore"):
        shapes = [tuple(map(facts.value, shape)) for shape in op.output_shapes(node, facts)]
        results = op.compute(node, values, shapes)
        return [np.asarray(r).astype(out.dtype, copy=False) for r, out in zip(results, node.outputs, strict=True)]


def _perform(node: Apply, values: list[Array]) -> list[Array]:
    """Run a user's operation on copies, which it may overwrite, and check what it gives back."""
    storage: list[list[Array | None]] = [[None] for _ in node.outputs]
    node.op.perform(node, [np.array(value) for value in values], storage)
    results = []
    for (result,), output in zip(storage, node.outputs, strict=True):
        value = np.array(result)
        fits = value.ndim == output.ndim and np.can_cast(value.dtype, output.dtype, "same_kind")
        if not fits or any(flag and n != 1 for flag, n in zip(output.broadcastable, value.shape, strict=True)):
            came = "nothing" if result is None else f"{value.dtype} of shape {value.shape}"
            complaint = f"{node.op}.perform must store a {output.type} as output {output.index}, but stored {came}."
            raise TypeError(located(complaint, node.origin))
        results.append(value.astype(output.dtype, copy=False))
    return results


def evaluate(outputs: Sequence[Variable], values: dict[Variable, Array]) -> list[Array]:
    """The outputs' values, given those of the inputs and shared variables."""
    known = dict(values)

    def value(variable: Variable) -> Array:
        return variable.data if isinstance(variable, Constant) and variable not in known else known[variable]

    nodes = toposort(outputs, values)
    last_reader = {variable: node for node in nodes for variable in node.inputs}
    wanted = set(outputs)
    for node in nodes:
        results = evaluate_node(node, [value(variable) for variable in node.inputs])
        for output, result in zip(node.outputs, results, strict=True):
            known.setdefault(output, result)
        for variable in node.inputs:
            if last_reader[variable] is node and variable not in wanted:
                known.pop(variable, None)
    return [value(variable) for variable in outputs]

"""Graph traversals and substitution. None of them recurses, so a graph may be of any depth."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from symcl.graph.core import Apply, Variable

Node = TypeVar("Node")


def postorder(roots: Iterable[Node], children: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Everything reachable from the roots, each item after its children."""
    order: list[Node] = []
    seen: set[Node] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(children(root)))]
        while stack:
            item, pending = stack[-1]
            for child in pending:
                if child not in seen:
                    seen.add(child)
                    if below := children(child):
                        stack.append((child, iter(below)))
                        break
                    order.append(child)
            else:
                order.append(item)
                stack.pop()
    return order


def toposort(outputs: Iterable[Variable], stop: Collection[Variable] = ()) -> list[Apply]:
    """The nodes that the outputs need, in an order that can be run. The walk ends at the `stop` variables."""
    blocked = set(stop)

    def owners(variables: Iterable[Variable]) -> list[Apply]:
        return [variable.owner for variable in variables if variable.owner and variable not in blocked]

    return postorder(owners(outputs), lambda node: owners(node.inputs))


def ancestors(outputs: Iterable[Variable], stop: Collection[Variable] = ()) -> list[Variable]:
    """The outputs and every variable that they depend on, each after its own inputs."""
    blocked = set(stop)
    return postorder(
        outputs, lambda variable: variable.owner.inputs if variable.owner and variable not in blocked else ()
    )


def leaves(outputs: Iterable[Variable], stop: Collection[Variable] = ()) -> list[Variable]:
    """The inputs, constants and shared variables that the outputs depend on."""
    blocked = set(stop)
    return [variable for variable in ancestors(outputs, blocked) if variable.owner is None or variable in blocked]


def replace(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """The outputs with variables swapped for others of the same types. Unaffected nodes are shared, not copied."""
    current = dict(replacements)
    for node in toposort(outputs, replacements):
        if any(variable in current for variable in node.inputs):
            copy = node.with_inputs([current.get(variable, variable) for variable in node.inputs])
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                current.setdefault(old, new)
    return [current.get(variable, variable) for variable in outputs]

"""A graph as text: a formula or a tree."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from symcl.compile.function import Function
from symcl.compile.io import Out
from symcl.compile.maker import FunctionGraph
from symcl.graph.core import Apply, Variable
from symcl.graph.ops.control import Control
from symcl.graph.traversal import ancestors
from symcl.inspection.notation import formula

_LONGEST_REPEATED, _LONGEST_INLINE = 120, 2000  # characters; without limits, sharing makes the text exponential
_DEEPEST_INDENT = 40


def outputs_of(graph: Any) -> list[Variable]:
    """The outputs of a variable, node, function or list of them."""
    roots: list[Variable] = []
    for item in graph if isinstance(graph, list | tuple) else [graph]:
        if isinstance(item, Function):
            item = item.maker.fgraph
        if isinstance(item, Apply | FunctionGraph):
            roots += item.outputs
        elif isinstance(item, Variable | Out):
            roots.append(item.variable if isinstance(item, Out) else item)
        else:
            raise TypeError(f"Expected a variable, a node, a function or a list of them, but got {item!r:.80}.")
    return roots


def pp(variable: Any) -> str:
    """The expression as a formula. Long parts get lines of their own, as `t1 = ...`."""
    roots = outputs_of(variable)
    order = ancestors(roots)
    uses = Counter(y for x in order if x.owner for y in x.owner.inputs)
    texts: dict[Variable, str] = {}
    lines: list[str] = []
    for x in order:
        texts[x] = formula(x, [texts[y] for y in x.owner.inputs]) if x.owner else str(x)
        if uses[x] and len(texts[x]) > (_LONGEST_REPEATED if uses[x] > 1 else _LONGEST_INLINE):
            lines.append(f"t{len(lines) + 1} = {texts[x]}")
            texts[x] = f"t{len(lines)}"
    return "\n".join(lines + [texts[x] for x in roots])


def _tree(roots: Sequence[Variable], depth: int, print_type: bool, stop_on_name: bool) -> Iterator[str]:
    numbers: dict[Apply | Variable, int] = {}
    expanded: set[Apply] = set()
    graphs = [("", roots)]
    for heading, outputs in graphs:  # grows as inner graphs are met
        if heading:
            yield heading
        stack = [(x, 0) for x in reversed(outputs)]
        while stack:
            x, level = stack.pop()
            node, number = x.owner, numbers.setdefault(x.owner or x, len(numbers))
            label = str(x) if node is None else f"{node.op}.{x.index}" if len(node.outputs) > 1 else str(node.op)
            indent = " |" * level if level <= _DEEPEST_INDENT else f"{' |' * _DEEPEST_INDENT}({level}) "
            details = (f" <{x.type}>" if print_type else "") + (f" {x.name!r}" if node and x.name else "")
            yield f"{indent}{label} [id {number}]{details}"
            if node is None or node in expanded or level + 1 == depth or (stop_on_name and x.name and level):
                continue
            expanded.add(node)
            stack += [(y, level + 1) for y in reversed(node.inputs)]
            if isinstance(node.op, Control):
                graphs += [(f"\nInner graph of [id {number}]:", inner.outputs) for inner in node.op.subgraphs]


def debugprint(
    obj: Any,
    depth: int = -1,
    print_type: bool = False,
    file: Any = None,
    ids: str = "CHAR",
    stop_on_name: bool = False,
    done: Any = None,
    print_storage: bool = False,
    print_clients: bool = False,
    used_ids: Any = None,
) -> Any:
    """Print the graph of a variable, or the simplified graph of a function, as a tree with `depth` levels.

    A node's inputs are listed once; later it appears by its id alone. `file="str"` returns the text. `ids`, `done`,
    `print_storage`, `print_clients` and `used_ids` have no effect.
    """
    text = "".join(f"{line}\n" for line in _tree(outputs_of(obj), depth, print_type, stop_on_name))
    if file == "str":
        return text
    (file or sys.stdout).write(text)
    return file

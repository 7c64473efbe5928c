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
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.products import Contraction
from symcl.graph.ops.views import DimShuffle
from symcl.graph.traversal import ancestors

_INFIX = {"add": "+", "sub": "-", "mul": "*", "true_div": "/", "int_div": "//", "mod": "%", "pow": "**"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&", "or": "|", "xor": "^"}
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


def formula(x: Variable, operands: list[str], label: str | None = None) -> str:
    """The operation that makes `x`, written around its operands. `label` names one that has no notation."""
    assert x.owner is not None
    op = x.owner.op
    name = op.scalar_op.name if isinstance(op, Elemwise) else None
    if name in _INFIX:
        return f"({f' {_INFIX[name]} '.join(operands)})"
    if name == "neg":
        return f"(-{operands[0]})"
    if isinstance(op, DimShuffle):
        rank = x.owner.inputs[0].ndim
        if op.new_order == (*"x" * (x.ndim - rank), *range(rank)):  # what broadcasting adds
            return operands[0]
        if op.new_order == tuple(reversed(range(rank))):
            return f"{operands[0]}.T"
    if isinstance(op, Contraction) and op.left[-1:] == op.right[:1] and op.result == op.left[:-1] + op.right[1:]:
        name = "dot"
    call = f"{name or label or op}({', '.join(operands)})"
    return call if len(x.owner.outputs) == 1 else f"{call}[{x.index}]"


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

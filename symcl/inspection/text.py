"""Text forms of a graph: the formula that `pp` returns, and the tree that `debugprint` writes."""

from collections import Counter
from collections.abc import Iterator, Sequence

from symcl.graph.core import Apply, Variable
from symcl.graph.ops.control import Control
from symcl.graph.traversal import ancestors
from symcl.inspection.notation import formula

_LONGEST_REPEATED, _LONGEST_INLINE = 120, 2000  # characters; without limits, sharing makes the text exponential
_DEEPEST_INDENT = 40


def formula_text(roots: Sequence[Variable]) -> str:
    """One formula for each root. Long subexpressions come first, on lines of their own."""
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


def tree_lines(roots: Sequence[Variable], depth: int, print_type: bool, stop_on_name: bool) -> Iterator[str]:
    """An indented tree for each root, then one for each inner graph. A node is expanded only where it first appears."""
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

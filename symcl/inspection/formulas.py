"""Short formulas for pieces of a compiled graph, in which materialised values have names."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from symcl.graph.analysis.dependencies import value_inputs
from symcl.graph.core import Apply, Constant, Op, Primitive, SharedVariable, Variable
from symcl.graph.ops.contractions import Contraction, Convolution
from symcl.graph.ops.control import Conditional, Loop
from symcl.graph.ops.reductions import Reduce
from symcl.graph.ops.slicing import Slice
from symcl.graph.ops.views import Broadcast, DimShuffle, Extent, Rebroadcast
from symcl.graph.traversal import postorder
from symcl.inspection.notation import bare, formula, function_name
from symcl.opt.partition import shape_operands

_LONGEST_REPEATED, _LONGEST_INLINE = 24, 90  # characters


def operation_name(op: Op) -> str:
    """An operation in one word."""
    if name := function_name(op):
        return name
    if isinstance(op, DimShuffle):
        return "dimshuffle"
    if isinstance(op, Convolution):
        return "conv" if op.result == "output" else f"conv_{op.result}_gradient"
    if isinstance(op, Contraction | Loop | Conditional):
        return "dot" if isinstance(op, Contraction) else "scan" if isinstance(op, Loop) else "ifelse"
    return re.sub("(?<=.)([A-Z])", r"_\1", type(op).__name__).lower() if isinstance(op, Primitive) else str(op)


def constant_text(x: Constant) -> str:
    """A number, or the size of a table of them."""
    return str(x.name or (x.data.flat[0] if x.data.size == 1 else f"constant{list(x.data.shape)}"))


class ValueNames:
    """The names of one function's values: the user's own, or else numbered in the order of first use."""

    def __init__(self) -> None:
        self._given: dict[Variable, str] = {}
        self._outer: dict[Variable, tuple[Variable, str]] = {}
        self._counts: Counter[str] = Counter()

    def enter(self, node: Apply) -> None:
        """Name the inputs of a loop's body or of a branch after the outer values that they stand for."""
        op, outer = node.op, [(x, "") for x in node.inputs[1:]]
        assert isinstance(op, Loop | Conditional)
        if isinstance(op, Loop):
            sequences, _, fixed = op.split_inputs(outer)
            states = [(x, "[step - 1]") for x in node.outputs[: op.states]]
            outer = [(x, "[step]") for x, _ in sequences] + states + fixed
        for graph in op.subgraphs:
            self._outer.update((x, pair) for x, pair in zip(graph.inputs, outer, strict=True) if x is not pair[0])

    def __call__(self, x: Variable) -> str:
        suffix = ""
        while x in self._outer:
            x, more = self._outer[x]
            suffix = more + suffix
        if x not in self._given:
            if isinstance(x, Constant):
                self._given[x] = constant_text(x)
            elif x.name:
                self._given[x] = str(x.name)
            else:
                stem = "t" if x.owner else "shared" if isinstance(x, SharedVariable) else "input"
                self._counts[stem] += 1
                self._given[x] = f"{stem}{self._counts[stem]}"
        return self._given[x] + suffix


def operands(node: Apply) -> list[Variable]:
    """The inputs whose values are computed with, as opposed to those that give sizes and positions."""
    values, sizes = value_inputs(node), len(shape_operands(node))
    return values[: len(node.inputs) - sizes]


def only_broadcasts(op: Op) -> bool:
    """Whether the operation at most repeats its operand, or adds or drops axes of extent 1."""
    kept = [axis for axis in op.new_order if axis != "x"] if isinstance(op, DimShuffle) else None
    return isinstance(op, Broadcast | Rebroadcast) or (kept is not None and kept == sorted(kept))


def statements(targets: Sequence[Variable], materialised: Collection[Variable], names: ValueNames) -> list[str]:
    """Assignments that compute the targets from the other materialised values."""
    wanted = set(targets)

    def children(x: Variable) -> list[Variable]:
        return operands(x.owner) if x.owner and (x in wanted or x not in materialised) else []

    order = postorder(targets, children)
    uses = Counter(y for x in order for y in children(x))
    texts: dict[Variable, str] = {}
    lines = []
    for x in order:
        if x.owner is None or (x in materialised and x not in wanted):
            texts[x] = names(x)
            continue
        op, parts, sizes = x.owner.op, [texts[y] for y in children(x)], shape_operands(x.owner)
        if isinstance(op, Slice):
            parts += [constant_text(y) if isinstance(y, Constant) else y.name or "..." for y in sizes]
        elif sizes:
            parts.append("...")
        text = "size" if isinstance(op, Extent) else formula(x, parts, operation_name(op))
        text = texts[x] = parts[0] if only_broadcasts(op) else text
        is_costly = op.is_costly or isinstance(op, Reduce)  # written twice, it would seem to run twice
        if x in wanted or len(text) > (_LONGEST_INLINE if uses[x] <= 1 else 0 if is_costly else _LONGEST_REPEATED):
            texts[x] = names(x)
            lines.append(f"{texts[x]} = {bare(text)}")
    return lines


def call_text(node: Apply, names: ValueNames) -> str:
    """A host step, as an assignment."""
    arguments = ", ".join(map(names, node.inputs[isinstance(node.op, Loop) :]))
    return f"{', '.join(map(names, node.outputs))} = {operation_name(node.op)}({arguments})"

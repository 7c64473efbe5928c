"""Showing graphs as text or drawings, and values as they are computed."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from symcl.compile.function import Function
from symcl.compile.io import Out
from symcl.compile.maker import FunctionGraph
from symcl.graph.core import Apply, Array, Op, Variable
from symcl.graph.ops.control import Control
from symcl.graph.ops.elementwise import Elemwise
from symcl.graph.ops.products import Contraction
from symcl.graph.ops.views import DimShuffle
from symcl.graph.traversal import ancestors, toposort
from symcl.tensor.conversion import as_tensor_variable

__all__ = ["Print", "debugprint", "pp", "pprint", "pydotprint"]

_INFIX = {"add": "+", "sub": "-", "mul": "*", "true_div": "/", "int_div": "//", "mod": "%", "pow": "**"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&", "or": "|", "xor": "^"}
_LONGEST_REPEATED, _LONGEST_INLINE = 120, 2000  # characters; without limits, sharing makes the text exponential
_DEEPEST_INDENT = 40


class Print(Op):
    """`Print("message")(x)` is `x`, and prints its value on the host each time it is computed.

    `attrs` names the attributes or methods of the NumPy array to show. `global_fn(op, value)` replaces the printing.
    """

    has_effects = True

    def __init__(
        self, message: str = "", attrs: Sequence[str] = ("__str__",), global_fn: Callable[..., Any] | None = None
    ) -> None:
        self.message, self.global_fn = message, global_fn
        self.attrs = (attrs,) if isinstance(attrs, str) else tuple(attrs)

    def make_node(self, *inputs: Any) -> Apply:
        (x,) = map(as_tensor_variable, inputs)
        return Apply(self, [x], [x.type()])

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        value = output_storage[0][0] = inputs[0]
        if self.global_fn:
            self.global_fn(self, value)
            return
        for name in self.attrs:
            shown = getattr(value, name)
            print(self.message, name, "=", shown() if callable(shown) else shown)

    def grad(self, inputs: list[Variable], output_gradients: list[Variable]) -> list[Variable]:
        """The gradient passes through, and is not printed."""
        return output_gradients

    def __str__(self) -> str:
        return f"Print{{{self.message}}}"


def _roots(graph: Any) -> list[Variable]:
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


def _formula(x: Variable, operands: list[str]) -> str:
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
    call = f"{name or op}({', '.join(operands)})"
    return call if len(x.owner.outputs) == 1 else f"{call}[{x.index}]"


def pp(variable: Any) -> str:
    """The expression as a formula. Long parts get lines of their own, as `t1 = ...`."""
    roots = _roots(variable)
    order = ancestors(roots)
    uses = Counter(y for x in order if x.owner for y in x.owner.inputs)
    texts: dict[Variable, str] = {}
    lines: list[str] = []
    for x in order:
        texts[x] = _formula(x, [texts[y] for y in x.owner.inputs]) if x.owner else str(x)
        if uses[x] and len(texts[x]) > (_LONGEST_REPEATED if uses[x] > 1 else _LONGEST_INLINE):
            lines.append(f"t{len(lines) + 1} = {texts[x]}")
            texts[x] = f"t{len(lines)}"
    return "\n".join(lines + [texts[x] for x in roots])


pprint = pp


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
    text = "".join(f"{line}\n" for line in _tree(_roots(obj), depth, print_type, stop_on_name))
    if file == "str":
        return text
    (file or sys.stdout).write(text)
    return file


def _dot_source(roots: list[Variable], simple_names: bool) -> str:
    numbers: dict[Apply | Variable, int] = {}
    lines = ["digraph {"]

    def declare(item: Apply | Variable, label: str, style: str) -> int:
        if item not in numbers:
            numbers[item] = len(numbers)
            quoted = label.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;").replace("\n", "\\n")
            lines.append(f'  n{numbers[item]} [label="{quoted}", {style}];')
        return numbers[item]

    def source(x: Variable) -> int:
        label = str(x) if simple_names or not x.name else f"{x}: {x.type}"
        return numbers[x.owner] if x.owner else declare(x, label, "shape=box")

    for node in toposort(roots):
        number = declare(node, str(node.op), "shape=ellipse")
        for position, x in enumerate(node.inputs):
            start = source(x)
            lines.append(f'  n{start} -> n{number} [label="{position if len(node.inputs) > 1 else ""}"];')
    for x in roots:
        start = source(x)
        if x.owner:
            end = declare(x, str(x.name or x.type), "shape=box, style=bold")
            lines.append(f"  n{start} -> n{end};")
    return "\n".join([*lines, "}\n"])


def pydotprint(
    fct: Any,
    outfile: str | os.PathLike[str] | None = None,
    compact: bool = True,
    format: str = "png",
    *,
    var_with_name_simple: bool = False,
    return_image: bool = False,
    **appearance: Any,
) -> bytes | None:
    """Draw a graph into `outfile`, or return the image. Any format but "dot" needs Graphviz's `dot` program.

    The file's suffix, if it has one, chooses the format. Theano's options for the appearance have no effect.
    """
    if outfile is None and not return_image:
        raise ValueError("pydotprint needs outfile= or return_image=True.")
    path = None if outfile is None else Path(outfile)
    format = path.suffix[1:].lower() if path and path.suffix else format
    image = _dot_source(_roots(fct), var_with_name_simple).encode()
    if format not in ("dot", "gv"):
        if not shutil.which("dot"):
            raise RuntimeError(f"Drawing a {format} needs Graphviz's `dot` program. Install it, or write a .dot file.")
        drawn = subprocess.run(["dot", f"-T{format}"], input=image, capture_output=True)
        if drawn.returncode:
            raise RuntimeError(f"Graphviz could not draw a {format}: {drawn.stderr.decode(errors='replace')}")
        image = drawn.stdout
    if path and not return_image:
        (path if path.suffix else path.with_suffix(f".{format}")).write_bytes(image)
    return image if return_image else None

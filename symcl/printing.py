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
from symcl.graph.traversal import ancestors
from symcl.tensor.conversion import as_tensor_variable

__all__ = ["Print", "debugprint", "pp", "pprint", "pydotprint", "to_networkx"]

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
    roots = _roots(variable)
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


def to_networkx(graph: Any) -> Any:
    """The graph of variables, or the optimised graph of a function, as a `networkx.MultiDiGraph`.

    Its nodes are numbers with the text attributes `label`, `kind` (input, shared, constant, operation or output),
    `type`, `line` and `kernels`: the numbers of the kernels that compute the operation, once the function has been
    called. An edge has its `position` among the inputs, or is `inner` if it leads from an inner graph to its node.
    """
    from symcl.inspection.graphs import export, kernel_numbers  # these bring in the code generator
    from symcl.linker.program import CompiledProgram

    if isinstance(graph, Function) and isinstance(program := graph._runner, CompiledProgram):
        return export(program.inputs, program.outputs, kernel_numbers(program))
    return export(graph.maker.fgraph.inputs if isinstance(graph, Function) else [], _roots(graph), {})


class _Drawing(bytes):
    """An SVG image, which a notebook shows."""

    def _repr_svg_(self) -> str:
        return self.decode()

    def __repr__(self) -> str:
        return "<symcl drawing: a notebook shows it, and pydotprint(..., outfile) saves it>"


def _image(graph: Any, format: str, with_types: bool) -> bytes:
    from symcl.inspection.drawing import dot_source, svg_source

    if format in ("dot", "gv"):
        return dot_source(graph, with_types).encode()
    if not shutil.which("dot"):
        if format == "svg":
            return svg_source(graph, with_types).encode()
        raise RuntimeError(f"Drawing a {format} needs Graphviz's `dot` program. Install it, or write an .svg file.")
    drawn = subprocess.run(["dot", f"-T{format}"], input=dot_source(graph, with_types).encode(), capture_output=True)
    if drawn.returncode:
        raise RuntimeError(f"Graphviz could not draw a {format}: {drawn.stderr.decode(errors='replace')}")
    return drawn.stdout


def pydotprint(
    fct: Any,
    outfile: str | os.PathLike[str] | None = None,
    compact: bool = True,
    format: str = "png",
    with_ids: bool = False,
    high_contrast: bool = True,
    cond_highlight: Any = None,
    colorCodes: Any = None,
    max_label_size: int = 70,
    scan_graphs: bool = False,
    var_with_name_simple: bool = False,
    print_output_file: bool = True,
    return_image: bool = False,
) -> bytes | None:
    """Draw a graph into `outfile`, or return the image. With neither, it returns an SVG image that a notebook shows.

    A function is drawn as optimised, and once it has been called, with each operation marked with its kernel.
    The file's suffix, if it has one, chooses the format. Any but "svg" and "dot" needs Graphviz's `dot` program.
    Theano's options for the appearance have no effect.
    """
    if outfile is None and not return_image:
        return _Drawing(_image(to_networkx(fct), "svg", with_types=False))
    path = None if outfile is None else Path(outfile)
    format = path.suffix[1:].lower() if path and path.suffix else format
    image = _image(to_networkx(fct), format, not var_with_name_simple)
    if path and not return_image:
        (path if path.suffix else path.with_suffix(f".{format}")).write_bytes(image)
    return image if return_image else None

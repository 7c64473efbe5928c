"""Graphs as text or drawings, and an operation that prints values as they are computed."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TextIO, TypeAlias, overload

from symcl.compile.function import Function
from symcl.compile.io import Out
from symcl.compile.maker import FunctionGraph
from symcl.graph.core import Apply, Array, Op, Variable
from symcl.graph.typing import TensorLike
from symcl.inspection.text import formula_text, tree_lines
from symcl.tensor.conversion import as_tensor_variable

if TYPE_CHECKING:
    import networkx as nx

__all__ = ["Print", "debugprint", "pp", "pprint", "pydotprint", "to_networkx"]

GraphItem: TypeAlias = Variable | Out | Apply | Function | FunctionGraph
Printable: TypeAlias = GraphItem | Sequence[GraphItem]


class Print(Op):
    """An identity operation that prints its input on the host each time it runs, as in `Print("message")(x)`.

    `attrs` names the attributes or methods of the NumPy array to show. `global_fn(op, value)` replaces the printing.
    """

    has_effects = True

    def __init__(
        self,
        message: str = "",
        attrs: Sequence[str] = ("__str__",),
        global_fn: Callable[["Print", Array], object] | None = None,
    ) -> None:
        self.message, self.global_fn = message, global_fn
        self.attrs = (attrs,) if isinstance(attrs, str) else tuple(attrs)

    def make_node(self, *inputs: TensorLike) -> Apply:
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


def _outputs_of(graph: Printable) -> list[Variable]:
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


def pp(variable: Printable) -> str:
    """The expression as a formula. Long parts get lines of their own, as `t1 = ...`."""
    return formula_text(_outputs_of(variable))


pprint = pp


@overload
def debugprint(
    obj: Printable,
    depth: int = ...,
    print_type: bool = ...,
    *,
    file: Literal["str"],
    ids: str = ...,
    stop_on_name: bool = ...,
) -> str: ...
@overload
def debugprint(
    obj: Printable,
    depth: int = ...,
    print_type: bool = ...,
    file: TextIO | Literal["str"] | None = ...,
    ids: str = ...,
    stop_on_name: bool = ...,
    done: object = ...,
    print_storage: bool = ...,
    print_clients: bool = ...,
    used_ids: object = ...,
) -> TextIO | str | None: ...
def debugprint(
    obj: Printable,
    depth: int = -1,
    print_type: bool = False,
    file: TextIO | Literal["str"] | None = None,
    ids: str = "CHAR",
    stop_on_name: bool = False,
    done: object = None,
    print_storage: bool = False,
    print_clients: bool = False,
    used_ids: object = None,
) -> TextIO | str | None:
    """Print the graph of a variable, or the simplified graph of a function, as a tree with `depth` levels.

    A node's inputs are listed once; later it appears by its id alone. `file="str"` returns the text. `ids`, `done`,
    `print_storage`, `print_clients` and `used_ids` have no effect.
    """
    text = "".join(f"{line}\n" for line in tree_lines(_outputs_of(obj), depth, print_type, stop_on_name))
    if file == "str":
        return text
    (file or sys.stdout).write(text)
    return file


def _exported(graph: Printable, compact: bool) -> "nx.MultiDiGraph":
    # Imported on use, since they bring in networkx and the code generator.
    from symcl.inspection.graphs import export
    from symcl.linker.execution.program import CompiledProgram

    if not isinstance(graph, Function):
        return export([], _outputs_of(graph), compact=compact)
    runner, updated = graph._runner, list(graph._definition.updates)
    if isinstance(runner, CompiledProgram):
        return export(runner.inputs, runner.outputs, updated, runner, compact)
    return export(graph.maker.fgraph.inputs, graph.maker.fgraph.outputs, updated, compact=compact)


def to_networkx(graph: Printable) -> "nx.MultiDiGraph":
    """The graph of variables, or the optimised graph of a function, as a `networkx.MultiDiGraph`.

    Its nodes are numbers with the text attributes `label`, `kind` (input, shared, constant, operation or output),
    `type`, `line` and `kernels`: the numbers of the kernels that compute the operation, once the function has been
    called. An edge has its `position` among the inputs, or is `inner` if it leads from an inner graph to its node.
    """
    return _exported(graph, compact=False)


def pydotprint(
    fct: Printable,
    outfile: str | os.PathLike[str] | None = None,
    compact: bool = True,
    format: str = "png",
    with_ids: bool = False,
    high_contrast: bool = True,
    cond_highlight: object = None,
    colorCodes: object = None,
    max_label_size: int = 70,
    scan_graphs: bool = False,
    var_with_name_simple: bool = False,
    print_output_file: bool = True,
    return_image: bool = False,
) -> bytes | None:
    """Draw a graph into `outfile`, or return the image. With neither, it returns an SVG image that a notebook shows.

    A function is drawn as optimised, and once it has been called, with each operation marked with its kernel.
    The file's suffix, if it has one, chooses the format. Any but "svg" and "dot" needs Graphviz's `dot` program.
    `compact=False` also draws broadcasts and shape arithmetic, and `var_with_name_simple=True` leaves out
    types. Theano's other options for the appearance have no effect.
    """
    from symcl.inspection import drawing  # which brings in networkx

    if outfile is None and not return_image:
        return drawing.Drawing(drawing.image(_exported(fct, compact), "svg", with_types=False))
    path = None if outfile is None else Path(outfile)
    format = path.suffix[1:].lower() if path and path.suffix else format
    image = drawing.image(_exported(fct, compact), format, not var_with_name_simple)
    if path and not return_image:
        (path if path.suffix else path.with_suffix(f".{format}")).write_bytes(image)
    return image if return_image else None
